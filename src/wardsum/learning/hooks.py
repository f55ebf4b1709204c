"""Everything that a model may declare about its own training, with its type and its default."""

from collections.abc import Callable
from typing import Any, Self

from pydantic import BaseModel, Field

from wardsum.record import Positive, explained


class Hooks(BaseModel, frozen=True, from_attributes=True):
    """A model declares each as an attribute or a method of the same name."""

    rounds: int = Field(default=20, ge=0)
    learning_rate: Positive = 1e-3
    batch_size: int | None = Field(default=None, ge=1)
    epochs: int | None = Field(default=None, ge=0)
    anneal: bool = False
    momentum: float | None = Field(default=None, ge=0)  # None means Adam, and a number SGD
    augment: Callable[[Any], Any] = lambda x: x

    # For each step of `pretrain(step, x)`, the names of the tensors that it changes.
    pretraining_plan: Callable[[], list[list[str]]] = list
    pretraining_rounds: int = Field(default=1, ge=0)

    # A dict of "trees", "depth" and "bins" puts a forest on the model's `latent` outputs. Other
    # values are ignored, since ordinary layers go by these names too.
    forest: Any = None
    latent: Any = None

    @classmethod
    def of(cls, model: object) -> Self:
        with explained(f"A setting of {type(model).__name__}", "docs/models.md lists them."):
            return cls.model_validate(model)
