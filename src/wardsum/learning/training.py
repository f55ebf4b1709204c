"""What a training function is given, and the default one."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor, nn

from wardsum.learning.hooks import Hooks
from wardsum.learning.tensors import Tensors

if TYPE_CHECKING:
    import pandas as pd

_SAMPLED, _ROWS_AT_ONCE = 0.8, 2048
_VALUES_AT_ONCE, _VALUES_A_BATCH = 1 << 21, 1 << 26
_MASK_VOXELS = 1 << 15  # in a batch


@dataclass(frozen=True)
class Round:
    """Where a training function stands in its study.

    Attributes:
        number: This round's, counted from 1.
        total: How many rounds the fit has.
        state: Tensors, numbers and text that stay at the site from round to round of one fit.
            A study with noise cannot use it.
    """

    number: int
    total: int
    state: dict[Any, Any] = field(default_factory=dict, repr=False)


@dataclass(frozen=True)
class Data:
    """The rows that one run of a training function may see.

    Attributes:
        x: The scaled inputs, one row each, with no missing values.
        y: Each row's outcome: for classes, its place in `classes`. docs/outcomes.md has the others.
        classes: The names of the outcome's classes, if it has any.
        class_weights: The study's weight for each class.
        read_frame: What `frame` calls the first time that it is read.
        loss: The outcome's default loss, as `loss(outputs, y, class_weights)`.
    """

    x: Tensor
    y: Tensor
    classes: tuple[str, ...]
    class_weights: Tensor
    read_frame: Callable[[], "pd.DataFrame"] = field(repr=False)
    loss: Callable[[Tensor, Tensor, Tensor], Tensor] = field(
        default=nn.functional.cross_entropy, repr=False
    )

    @cached_property
    def frame(self) -> "pd.DataFrame":
        """The same rows in the schema's own units, with the study's columns only."""
        return self.read_frame()

    def __len__(self) -> int:
        return len(self.y)

    def batches(self, size: int) -> Iterator[tuple[Tensor, Tensor]]:
        """One pass over the rows, shuffled. A single row left over joins the last batch."""
        order = torch.randperm(len(self))
        starts = list(range(0, len(self), size))
        if size > 1 and len(starts) > 1 and len(self) % size == 1:
            starts.pop()
        for start, end in pairwise([*starts, len(self)]):
            rows = order[start:end]
            yield self.x[rows], for_a_loss(self.y[rows])


def for_a_loss(y: Tensor) -> Tensor:
    """Masks are held in a byte a voxel, which torch's losses do not take."""
    return y.long() if y.dtype == torch.int8 else y


def rows_at_once(x: Tensor, most: int) -> int:
    """How many to give a model together. Its activations are many times as large as its input."""
    return min(max(_VALUES_AT_ONCE // max(math.prod(x.shape[1:]), 1), 1), most)


def fitting_batch(usual: int, row_shape: Sequence[int]) -> int:
    """Fewer rows where they are as large as whole scans."""
    return min(max(_VALUES_A_BATCH // max(math.prod(row_shape), 1), 1), usual)


def default_epochs(rows: int, batch_size: int) -> int:
    """Five, or fewer once they pass 100 batches."""
    return min(5, math.ceil(100 * batch_size / max(rows, 1)))


def _one_layer_rate(steps: int) -> float:
    """A step moves a weight by about the rate. With no layers to multiply that, few fall short."""
    return min(max(1e-3, 4 / max(steps, 1)), 0.03)


def fit(
    model: nn.Module,
    data: Data,
    round: Round,
    *,
    epochs: int | None = None,
    batch_size: int | None = None,
    learning_rate: float | None = None,
    momentum: float | None = None,
    anneal: bool | None = None,
) -> None:
    """Minimise the outcome's loss with Adam, or with SGD if there is a `momentum`.

    An option left out is taken from the model's attribute of that name, if it has one.

    Args:
        model: It is changed in place.
        data: The site's training rows.
        round: The round, from which `anneal` sets the rate.
        epochs: Passes over the rows. By default 5, or fewer once they pass 100 batches.
        batch_size: By default 64, or a sixteenth of a table's rows if that is more, up to 1,024.
            With masks, the rows that have about 32,000 pixels, or else one.
        learning_rate: By default 0.001, or up to 0.03 for one linear layer on a small table.
        momentum: A number chooses SGD with that momentum.
        anneal: Lower the rate along a half cosine over the study's rounds.
    """
    hooks = Hooks.of(model)
    if batch_size is None:
        # On a large table, small batches leave more jitter in the weights than there is signal.
        usual = min(max(64, len(data) // 16), 1024) if data.x.dim() == 2 else 64
        if data.y.dim() > 2:
            usual = max(_MASK_VOXELS // math.prod(data.y.shape[1:]), 1)
        batch_size = hooks.batch_size or fitting_batch(usual, data.x.shape[1:])
    if epochs is None:
        epochs = default_epochs(len(data), batch_size) if hooks.epochs is None else hooks.epochs
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    if learning_rate is None:
        learning_rate = hooks.learning_rate
        is_linear = data.x.dim() == 2 and sum(p.dim() > 1 for p in trainable) == 1
        if is_linear and "learning_rate" not in hooks.model_fields_set:
            learning_rate = _one_layer_rate(
                round.total * epochs * math.ceil(len(data) / batch_size)
            )
    if momentum is None:
        momentum = hooks.momentum
    if hooks.anneal if anneal is None else anneal:
        learning_rate *= (1 + math.cos(math.pi * (round.number - 1) / round.total)) / 2

    optimizer = (
        torch.optim.Adam(trainable, lr=learning_rate, fused=True)
        if momentum is None
        else torch.optim.SGD(trainable, lr=learning_rate, momentum=momentum)
    )
    device = trainable[0].device
    class_weights = data.class_weights.to(device)
    for _ in range(epochs):
        for x, y in (hooks.slice_batches or Data.batches)(data, batch_size):
            optimizer.zero_grad()
            outputs = model(hooks.augment(x.to(device)))
            torch.autograd.backward(data.loss(outputs, y.to(device), class_weights))
            optimizer.step()


def summed_gradient(model: nn.Module, data: Data, names: Sequence[str]) -> Tensors:
    """Of the loss summed over the rows, estimated from most of them.

    Over all of them, a linear model's first gradient would be an exact table of level by outcome.
    """
    parameters, augment = [model.get_parameter(name) for name in names], Hooks.of(model).augment
    totals = [torch.zeros_like(parameter, dtype=torch.float32) for parameter in parameters]
    sample = torch.nonzero(torch.rand(len(data)) < _SAMPLED).flatten()
    at_once = rows_at_once(data.x, _ROWS_AT_ONCE)
    for start in range(0, len(sample), at_once):
        rows = sample[start : start + at_once]
        y = data.y[rows]
        mean = data.loss(model(augment(data.x[rows])), y, data.class_weights)
        # The mean is over the rows' class weights, which differ from site to site.
        weight = data.class_weights[y].sum() if data.classes and y.ndim == 1 else len(y)
        loss = mean * weight / _SAMPLED
        gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
        for total, gradient in zip(totals, gradients, strict=True):
            total += gradient
    return {name: total.numpy(force=True) for name, total in zip(names, totals, strict=True)}
