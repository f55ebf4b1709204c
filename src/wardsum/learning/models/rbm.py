"""Training one layer as a restricted Boltzmann machine."""

from collections.abc import Callable

import torch
from torch import Tensor, nn


@torch.no_grad()
def contrastive_divergence(
    layer: nn.Linear,
    visible_bias: Tensor,
    x: Tensor,
    *,
    gaussian: bool,
    below: Callable[[Tensor], Tensor] = lambda rows: rows,
    epochs: int = 5,
    batch_size: int = 64,
    learning_rate: float = 0.01,
) -> None:
    """CD-1 (Hinton, 2002), in place. Standardised inputs need `gaussian` visible units.

    `below` turns a batch of `x` into this layer's inputs.
    """
    for _ in range(epochs):
        order = torch.randperm(len(x))
        for start in range(0, len(x), batch_size):
            visible = below(x[order[start : start + batch_size]])
            hidden = layer(visible).sigmoid()
            rebuilt = torch.bernoulli(hidden) @ layer.weight + visible_bias
            rebuilt = rebuilt if gaussian else rebuilt.sigmoid()
            echo = layer(rebuilt).sigmoid()
            step = learning_rate / max(len(visible), 1)
            layer.weight.add_(hidden.T @ visible - echo.T @ rebuilt, alpha=step)
            layer.bias.add_((hidden - echo).sum(0), alpha=step)
            visible_bias.add_((visible - rebuilt).sum(0), alpha=step)
