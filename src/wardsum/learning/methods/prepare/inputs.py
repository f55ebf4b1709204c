"""What the methods that prepare a table's inputs have in common."""

from abc import ABC

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.methods.method import Method
from wardsum.learning.tensors import Floats

Inputs = NDArray[np.float32]


class Preparation(Method, ABC):
    @property
    def width(self) -> int:
        return self.task.input_shape[0]

    def problems(self) -> list[str]:
        return [f"images have no {self.name} step"] if self.task.image else []


def within(values: Floats, limit: float = 1) -> Floats:
    return np.nan_to_num(values).clip(-limit, limit)
