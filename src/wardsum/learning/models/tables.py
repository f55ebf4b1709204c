"""Models for tables. They also take images, as flat rows."""

from itertools import pairwise
from typing import ClassVar

import torch
from torch import Tensor, nn

from wardsum.learning.models.inputs import Inputs, flat_width
from wardsum.learning.models.rbm import contrastive_divergence
from wardsum.learning.models.unlabelled import minimise


class Linear(nn.Linear):
    """One linear layer: a linear, logistic or Cox model, as the outcome's loss makes it.

    Args:
        inputs: The number of features, or an image's shape. The study gives it.
        classes: The number of outputs, which the study also gives.
    """

    learning_rate, anneal = 0.02, True
    cohort_descent: ClassVar = {"rounds": 20, "rate": 1.2, "bias_rate": 0.3, "penalty": 2}

    def __init__(self, inputs: Inputs, classes: int) -> None:
        super().__init__(flat_width(inputs), classes)
        # The loss is convex, so random starting weights would only be noise to unlearn.
        nn.init.zeros_(self.weight)
        nn.init.zeros_(self.bias)

    def forward(self, input: Tensor) -> Tensor:
        return super().forward(input.flatten(1))


class Logistic(Linear):
    """`Linear` under its name for classes: multinomial logistic regression.

    Args:
        inputs: The number of features, or an image's shape. The study gives it.
        classes: The number of outputs, which the study also gives.
    """


class MLP(nn.Sequential):
    """Fully connected ReLU layers.

    Args:
        inputs: The number of features, or an image's shape. The study gives it.
        classes: The number of outputs, which the study also gives.
        hidden: The width of each hidden layer.
        dropout: The share of each hidden layer that training drops.
    """

    learning_rate = 0.003
    cohort_descent: ClassVar = {"rounds": 30, "rate": 0.2, "bias_rate": 0.03, "penalty": 6}
    private_distance = 15

    def __init__(
        self, inputs: Inputs, classes: int, hidden: tuple[int, ...] = (64, 64), dropout: float = 0.1
    ) -> None:
        widths = [flat_width(inputs), *hidden]
        layers: list[nn.Module] = [nn.Flatten()]
        for before, after in pairwise(widths):
            layers += [nn.Linear(before, after), nn.ReLU(), nn.Dropout(dropout)]
        super().__init__(*layers, nn.Linear(widths[-1], classes))


class RDBN(nn.Module):
    """Paper 1's residual deep belief network: RBMs trained one by one, then tuned together.

    Args:
        inputs: The number of features, or an image's shape. The study gives it.
        classes: The number of outputs, which the study also gives.
        layers: How many hidden layers.
        width: Of each hidden layer.
        dropout: The share of units that training drops. By default 0.5, or 0 with DP-SGD.
    """

    # Chosen on scikit-learn's digits and on synthetic sets. The paper has 0.001, for 100 rounds.
    learning_rate, anneal = 0.006, True
    cohort_descent: ClassVar = {"rounds": 30, "rate": 0.1, "bias_rate": 0.01, "penalty": 3}
    private_distance = 50

    def __init__(
        self,
        inputs: Inputs,
        classes: int,
        layers: int = 5,
        width: int = 256,
        dropout: float | None = None,
    ) -> None:
        super().__init__()
        widths = [flat_width(inputs), *[width] * layers]
        self.hidden = nn.ModuleList(nn.Linear(*shape) for shape in pairwise(widths))
        # Only pre-training uses these, so they are frozen and stay out of later uploads.
        self.visible_bias = nn.ParameterList(
            nn.Parameter(torch.zeros(size), requires_grad=False) for size in widths[:-1]
        )
        self.dropout = nn.Dropout(0.5 if dropout is None else dropout)
        self._private_dropout = dropout or 0
        self.output = nn.Linear(width, classes)

    def before_dp_sgd(self) -> None:
        """Dropout would fill each patient's clipped gradient with noise of its own."""
        self.dropout.p = self._private_dropout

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

        def inputs(rows: Tensor) -> Tensor:
            for trained in below:
                rows = trained(rows).sigmoid()
            return rows

        bias = self.visible_bias[step]
        contrastive_divergence(layer, bias, x.flatten(1), gaussian=step == 0, below=inputs)


class Autoencoder(nn.Module):
    """Paper 2's model for wide tables: learn a short code for each row, then classify the code.

    Args:
        inputs: The number of features, or an image's shape. The study gives it.
        classes: The number of outputs, which the study also gives.
        code: The length of a row's code.
        hidden: The width of the layer between a row and its code.
        dropout: The share of the code that the classifier drops in training.
    """

    learning_rate = 0.003
    pretraining_rounds = 5
    cohort_descent: ClassVar = {"rounds": 30, "rate": 0.2, "bias_rate": 0.03, "penalty": 6}
    private_distance = 12

    def __init__(
        self, inputs: Inputs, classes: int, code: int = 16, hidden: int = 64, dropout: float = 0.1
    ) -> None:
        super().__init__()
        width = flat_width(inputs)
        self.encoder = nn.Sequential(nn.Linear(width, hidden), nn.ReLU(), nn.Linear(hidden, code))
        self.decoder = nn.Sequential(nn.Linear(code, hidden), nn.ReLU(), nn.Linear(hidden, width))
        # Only pre-training uses the decoder, so it is frozen and stays out of later uploads.
        self.decoder.requires_grad_(False)
        self.classifier = nn.Sequential(nn.Dropout(dropout), nn.Linear(code, classes))

    def forward(self, x: Tensor) -> Tensor:
        logits: Tensor = self.classifier(self.encoder(x.flatten(1)))
        return logits

    def pretraining_plan(self) -> list[list[str]]:
        return [[name for name in self.state_dict() if not name.startswith("classifier.")]]

    def pretrain(self, step: int, x: Tensor) -> None:
        def error(rows: Tensor) -> Tensor:
            return nn.functional.mse_loss(self.decoder(self.encoder(rows)), rows)

        parameters = [*self.encoder.parameters(), *self.decoder.parameters()]
        minimise(error, parameters, x.flatten(1), learning_rate=self.learning_rate)
