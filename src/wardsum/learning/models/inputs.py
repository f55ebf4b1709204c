"""What a model is told about its inputs."""

import math

from wardsum.errors import WardsumError

Inputs = int | tuple[int, ...]


def flat_width(inputs: Inputs) -> int:
    return inputs if isinstance(inputs, int) else math.prod(inputs)


def image_shape(inputs: Inputs, model: object, smallest: int = 1) -> tuple[int, int, int]:
    """Channels, rows and columns, for a model that takes only images."""
    name = type(model).__name__
    if isinstance(inputs, int):
        raise WardsumError(
            f"{name} needs images, and this dataset is a table.", "Use Logistic, MLP or RDBN."
        )
    if len(inputs) == 4:
        raise WardsumError(
            f"{name} takes flat images, and this dataset holds volumes.",
            "Use CNN, or a model of your own.",
        )
    channels, rows, columns = inputs
    if min(rows, columns) < smallest:
        raise WardsumError(
            f"{name} needs {smallest} pixels a side, and these images are {rows} by {columns}.",
            "Use Logistic or MLP.",
        )
    return channels, rows, columns
