"""Small models for images."""

from itertools import pairwise

from torch import Tensor, nn

from wardsum.learning import imaging
from wardsum.learning.models.inputs import Inputs, image_shape
from wardsum.learning.models.tables import Logistic

_GRID = 8


class CNN(nn.Sequential):
    """Three convolutions for small images. GroupNorm keeps rows apart, as DP-SGD requires.

    Args:
        inputs: An image's channels, height and width. The study gives them.
        classes: The number of outputs, which the study also gives.
        width: The first convolution's channels, a multiple of 4. Each later one doubles them.
    """

    learning_rate = 0.003
    batch_size = 32
    epochs = 2
    anneal = True
    rounds = 20

    def __init__(self, inputs: Inputs, classes: int, width: int = 16) -> None:
        channels, rows, columns = image_shape(inputs, self, smallest=8)
        # Scanners differ in brightness and contrast, so each image is standardised first.
        layers: list[nn.Module] = [nn.GroupNorm(1, channels, affine=False)]
        for before, after in pairwise([channels, width, 2 * width, 4 * width]):
            convolution = nn.Conv2d(before, after, 3, padding=1)
            layers += [convolution, nn.MaxPool2d(2), nn.GroupNorm(4, after), nn.ReLU()]
        features = 4 * width * (rows // 8) * (columns // 8)
        super().__init__(*layers, nn.Flatten(), nn.Dropout(0.25), nn.Linear(features, classes))

    def augment(self, x: Tensor) -> Tensor:
        return imaging.augment(x)


class PooledLogistic(Logistic):
    """Paper 5's model: the mean grey level in each cell of an 8 by 8 grid, then regression.

    Args:
        inputs: An image's channels, height and width. The study gives them.
        classes: The number of outputs, which the study also gives.
    """

    def __init__(self, inputs: Inputs, classes: int) -> None:
        image_shape(inputs, self)
        super().__init__(_GRID**2, classes)

    def forward(self, input: Tensor) -> Tensor:
        # Without each image's overall brightness, clipping leaves more room for what matters.
        grey = input.mean(1, keepdim=True) - input.mean((1, 2, 3), keepdim=True)
        return super().forward(nn.functional.adaptive_avg_pool2d(grey, _GRID))
