"""What a training function is given, and the default one."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING

import torch
from torch import Tensor, nn

if TYPE_CHECKING:
    import pandas as pd


@dataclass(frozen=True)
class Round:
    """This is round `number` of `total`, counted from 1."""

    number: int
    total: int


@dataclass(frozen=True)
class Data:
    """The rows that one run may see: scaled inputs `x` and class numbers `y`."""

    x: Tensor
    y: Tensor
    classes: tuple[str, ...]
    class_weights: Tensor
    read_frame: Callable[[], "pd.DataFrame"] = field(repr=False)

    @cached_property
    def frame(self) -> "pd.DataFrame":
        """The same rows in the schema's own units, with the study's columns only."""
        return self.read_frame()

    def __len__(self) -> int:
        return len(self.y)

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """One pass over the rows, shuffled."""
        order = torch.randperm(len(self))
        for start in range(0, len(self), size):
            rows = order[start : start + size]
            yield self.x[rows], self.y[rows]


def fit(
    model: nn.Module,
    data: Data,
    round: Round,
    *,
    epochs: int | None = None,
    batch_size: int = 64,
    learning_rate: float | None = None,
) -> None:
    """Adam on cross-entropy. By default five epochs, or fewer once they pass 100 batches."""
    if epochs is None:
        epochs = min(5, math.ceil(100 * batch_size / max(len(data), 1)))
    if learning_rate is None:
        learning_rate = float(getattr(model, "learning_rate", 1e-3))
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    optimizer = torch.optim.Adam(trainable, lr=learning_rate, fused=True)
    for _ in range(epochs):
        for x, y in data.batches(batch_size):
            optimizer.zero_grad()
            loss = nn.functional.cross_entropy(model(x), y, weight=data.class_weights)
            torch.autograd.backward(loss)
            optimizer.step()
