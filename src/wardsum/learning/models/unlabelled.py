"""Gradient training without labels, for a model's `pretrain`."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor, nn

from wardsum.learning.training import default_epochs


def minimise(
    loss: Callable[[Tensor], Tensor],
    parameters: Sequence[nn.Parameter],
    x: Tensor,
    *,
    learning_rate: float,
    batch_size: int = 64,
    epochs: int | None = None,
) -> None:
    """Adam on `loss(batch)`. Frozen parameters are trained too, and are frozen again after."""
    frozen = [parameter for parameter in parameters if not parameter.requires_grad]
    for parameter in frozen:
        parameter.requires_grad_(True)
    optimizer = torch.optim.Adam(parameters, lr=learning_rate, fused=True)
    for _ in range(default_epochs(len(x), batch_size) if epochs is None else epochs):
        order = torch.randperm(len(x))
        for start in range(0, len(x), batch_size):
            batch = x[order[start : start + batch_size]].to(parameters[0].device)
            torch.autograd.backward(loss(batch))
            optimizer.step()
            optimizer.zero_grad()
    for parameter in frozen:
        parameter.requires_grad_(False)
