"""Everything that a model may declare about its own training, with its type and its default."""

from collections.abc import Callable
from typing import Any, Self

from pydantic import BaseModel, Field

from wardsum.record import Positive, explained

_FIT_OPTIONS = {"learning_rate", "batch_size", "epochs", "anneal", "momentum"}


class Hooks(BaseModel, frozen=True, from_attributes=True):
    """A model declares each as an attribute or a method of the same name."""

    rounds: int = Field(default=20, ge=0)
    learning_rate: Positive = 1e-3
    batch_size: int | None = Field(default=None, ge=1)
    epochs: int | None = Field(default=None, ge=0)
    anneal: bool = False
    momentum: float | None = Field(default=None, ge=0)  # None means Adam, and a number SGD
    augment: Callable[[Any], Any] = lambda x: x
    # In place of `data.batches(size)`, `fit` takes its batches from `slice_batches(data, size)`.
    slice_batches: Callable[[Any, int], Any] | None = None

    # The "rounds", "rate", "bias_rate" and "penalty" with which a study that leaves training to
    # us descends the cohort's summed gradient, in place of `fit`.
    cohort_descent: dict[str, float] | None = None
    # About how far DP-SGD may move the weights, which sets its default learning rate.
    private_distance: Positive = 3.5
    before_dp_sgd: Callable[[], None] = lambda: None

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
            hooks = cls.model_validate(model)
        if _overrides_descent(model):
            return hooks.model_copy(update={"cohort_descent": None})
        return hooks


def _overrides_descent(model: object) -> bool:
    """A subclass or an instance that sets an option of `fit` means `fit` to be used."""
    for owner in (model, *type(model).__mro__):
        if "cohort_descent" in vars(owner):
            return False
        if _FIT_OPTIONS & vars(owner).keys():
            return True
    return False
