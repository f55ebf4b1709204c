"""A linear head on a frozen public network."""

from typing import ClassVar

from wardsum.learning.features.encoder import Encoder
from wardsum.learning.models.inputs import Inputs
from wardsum.learning.models.tables import Linear
from wardsum.record import explained


class Probe(Linear):
    """One linear layer on the features that a frozen public network finds in each image.

    Each site computes the features once, with its own code and its own copy of the weights. Only
    this layer is trained. It suits small sets, and studies with noise.

    Example:
        >>> ws.Study(..., model=ws.models.Probe, privacy=ws.DPSGD(epsilon=1))

    Args:
        inputs: The number of features. The study gives it.
        classes: The number of outputs, which the study also gives.
        network: The public network's name.
        size: The side to which images are resized: a multiple of 14, from 28 to 518.
        layers: How many of the network's layers are run. The last ones are fitted to photographs.
    """

    # These, and the size and layers, were chosen on the training and validation images of
    # PneumoniaMNIST and RetinaMNIST.
    cohort_descent: ClassVar = {"rounds": 30, "rate": 0.6, "bias_rate": 0.3, "penalty": 20}
    private_distance = 8

    def __init__(
        self,
        inputs: Inputs,
        classes: int,
        network: str = "dinov2-small",
        size: int = 112,
        layers: int = 8,
    ) -> None:
        with explained("ws.models.Probe", "docs/models.md lists its options."):
            self.encoder = Encoder.of(network, size, layers)
        # The planner first gives it the images' shape, to learn which network it asks for.
        super().__init__(inputs if isinstance(inputs, int) else self.encoder.width, classes)
