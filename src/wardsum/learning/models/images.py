"""Small models for images."""

from itertools import pairwise

from torch import Tensor, nn

from wardsum.errors import WardsumError
from wardsum.learning import imaging
from wardsum.learning.models.inputs import Inputs, image_shape
from wardsum.learning.models.tables import Logistic
from wardsum.learning.training import fitting_batch

_GRID = 8
WORKING_SIDE = 64


class CNN(nn.Sequential):
    """Three convolutions for small images. GroupNorm keeps rows apart, as DP-SGD requires.

    Of a volume it reads each slice, and keeps each feature's strongest response.

    Args:
        inputs: An image's channels, depth if it is a volume, height and width, from the study.
        classes: The number of outputs, which the study also gives.
        width: The first convolution's channels, a multiple of 4. Each later one doubles them.
        size: Longer sides are averaged down to this. A study gives 64, unless it has its own.
    """

    learning_rate = 0.003
    batch_size = 32
    epochs = 2
    anneal = True
    rounds = 20

    def __init__(
        self, inputs: Inputs, classes: int, width: int = 16, size: int | None = None
    ) -> None:
        depth, whole = 0, (inputs,) if isinstance(inputs, int) else inputs
        if not isinstance(inputs, int) and len(inputs) == 4:
            depth, inputs, size = inputs[1], (inputs[0], *inputs[2:]), size or WORKING_SIDE
        channels, rows, columns = image_shape(inputs, self, smallest=8)
        if size is not None and size < 8:
            raise WardsumError(f"CNN needs 8 pixels a side, not {size}.", "Give a larger `size`.")
        layers: list[nn.Module] = []
        if size and max(rows, columns) > size:
            rows, columns = min(rows, size), min(columns, size)
            layers.append(_Shrunk(rows, columns))
        # Scanners differ in brightness and contrast, so each image is standardised.
        layers.append(nn.GroupNorm(1, channels, affine=False))
        if depth:
            layers.append(_Slices())
        for before, after in pairwise([channels, width, 2 * width, 4 * width]):
            convolution = nn.Conv2d(before, after, 3, padding=1)
            layers += [convolution, nn.MaxPool2d(2), nn.GroupNorm(4, after), nn.ReLU()]
        if depth:
            layers.append(_Strongest(depth))
        features = 4 * width * (rows // 8) * (columns // 8)
        super().__init__(*layers, nn.Flatten(), nn.Dropout(0.25), nn.Linear(features, classes))
        if type(self).batch_size == CNN.batch_size:
            self.batch_size = fitting_batch(CNN.batch_size, whole)

    def augment(self, x: Tensor) -> Tensor:
        if isinstance(first := self[0], _Shrunk):
            x = first(x)  # Moving a large image would take longer than learning from it.
        return imaging.augment(x.flatten(1, -3)).view_as(x)  # a volume's slices move as one


class _Shrunk(nn.Module):
    def __init__(self, rows: int, columns: int) -> None:
        super().__init__()
        self.sides = rows, columns

    def forward(self, x: Tensor) -> Tensor:
        planes = nn.functional.adaptive_avg_pool2d(x.flatten(1, -3), self.sides)
        return planes.reshape(-1, *x.shape[1:-2], *self.sides)


class _Slices(nn.Module):
    def forward(self, volumes: Tensor) -> Tensor:
        return volumes.transpose(1, 2).flatten(0, 1)


class _Strongest(nn.Module):
    def __init__(self, depth: int) -> None:
        super().__init__()
        self.depth = depth

    def forward(self, slices: Tensor) -> Tensor:
        return slices.reshape(-1, self.depth, *slices.shape[1:]).amax(1)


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
