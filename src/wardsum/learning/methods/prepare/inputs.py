"""What the methods that prepare a table's inputs have in common.

Each counts a patient once, however many rows that patient has.
"""

from abc import ABC

import numpy as np
from numpy.typing import NDArray

from wardsum.data.schema import Column
from wardsum.learning.methods.method import Method
from wardsum.learning.task import input_width
from wardsum.learning.tensors import Floats

Inputs = NDArray[np.float32]

# Weights are rounded down, so a count of patients can fall short by this much.
ROUNDING = 0.01


class Preparation(Method, ABC):
    @property
    def width(self) -> int:
        return self.task.input_shape[0]

    def problems(self) -> list[str]:
        return [f"images have no {self.name} step"] if self.task.image else []

    def reach(self, deviations: Floats) -> Floats:
        """About how far one patient's input lies from the next patient's."""
        jumps = [_jump(column) for column in self.task.features for _ in range(input_width(column))]
        return np.maximum(2 * deviations, jumps)


def within(values: Floats, limit: float = 1) -> Floats:
    return np.nan_to_num(values).clip(-limit, limit)


def _jump(column: Column) -> float:
    """Between two neighbouring values, once they are encoded."""
    if column.bounds:
        return 2 / (column.bounds[1] - column.bounds[0]) if column.kind == "integer" else 0
    return 1 if input_width(column) > 1 else 2
