"""Ready models. Each takes `(inputs, classes)`, so a study can name it as its `model`."""

import math
from itertools import pairwise

import torch
from torch import Tensor, nn

from wardsum.learning.rbm import contrastive_divergence

Inputs = int | tuple[int, ...]


def _width(inputs: Inputs) -> int:
    return inputs if isinstance(inputs, int) else math.prod(inputs)


class Logistic(nn.Linear):
    """Multinomial logistic regression."""

    learning_rate = 0.02

    def __init__(self, inputs: Inputs, classes: int) -> None:
        super().__init__(_width(inputs), classes)
        # The loss is convex, so random starting weights would only be noise to unlearn.
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(1))


class MLP(nn.Sequential):
    """Fully connected ReLU layers."""

    learning_rate = 0.003

    def __init__(
        self, inputs: Inputs, classes: int, hidden: tuple[int, ...] = (64, 64), dropout: float = 0.1
    ) -> None:
        widths = [_width(inputs), *hidden]
        layers: list[nn.Module] = [nn.Flatten()]
        for before, after in pairwise(widths):
            layers += [nn.Linear(before, after), nn.ReLU(), nn.Dropout(dropout)]
        super().__init__(*layers, nn.Linear(widths[-1], classes))


class CNN(nn.Sequential):
    """Two convolutions for small images. GroupNorm keeps rows apart, as DP-SGD requires."""

    def __init__(self, inputs: Inputs, classes: int, width: int = 16) -> None:
        if isinstance(inputs, int):
            raise ValueError("A CNN needs images, and this dataset is a table.")
        channels, rows, columns = inputs
        layers: list[nn.Module] = []
        for before, after in pairwise([channels, width, 2 * width]):
            convolution = nn.Conv2d(before, after, 3, padding=1)
            layers += [convolution, nn.GroupNorm(4, after), nn.ReLU(), nn.MaxPool2d(2)]
        features = 2 * width * (rows // 4) * (columns // 4)
        super().__init__(*layers, nn.Flatten(), nn.Dropout(0.25), nn.Linear(features, classes))


class RDBN(nn.Module):
    """Paper 1's residual deep belief network: RBMs trained one by one, then tuned together."""

    def __init__(
        self, inputs: Inputs, classes: int, layers: int = 5, width: int = 256, dropout: float = 0.5
    ) -> None:
        super().__init__()
        widths = [_width(inputs), *[width] * layers]
        self.hidden = nn.ModuleList(nn.Linear(*shape) for shape in pairwise(widths))
        # Only pre-training uses these, so they are frozen and stay out of later uploads.
        self.visible_bias = nn.ParameterList(
            nn.Parameter(torch.zeros(size), requires_grad=False) for size in widths[:-1]
        )
        self.dropout = nn.Dropout(dropout)
        self.output = nn.Linear(width, classes)

    def forward(self, x: Tensor) -> Tensor:
        first, *rest = self.hidden
        x = self.dropout(first(x.flatten(1)).relu())
        for layer in rest:
            x = x + self.dropout(layer(x).relu())
        logits: Tensor = self.output(x)
        return logits

    def pretraining_plan(self) -> list[list[str]]:
        """The tensors that each step of pre-training changes."""
        return [
            [f"hidden.{index}.weight", f"hidden.{index}.bias", f"visible_bias.{index}"]
            for index in range(len(self.hidden))
        ]

    @torch.no_grad()
    def pretrain(self, step: int, x: Tensor) -> None:
        *below, layer = list(self.hidden)[: step + 1]
        assert isinstance(layer, nn.Linear)
        x = x.flatten(1)
        for trained in below:
            x = trained(x).sigmoid()
        contrastive_divergence(layer, self.visible_bias[step], x, gaussian=step == 0)
