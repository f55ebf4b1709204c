"""Rows as model inputs. Each row's encoding depends on that row and the public task alone."""

from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

from wardsum.data.readers.cells import Mask
from wardsum.data.rows.values import holds, level_places, numbers
from wardsum.data.table import Table
from wardsum.learning.formulas.derived import with_formulas
from wardsum.learning.scans import deepened, scaled
from wardsum.learning.task import Task, input_width


def with_derived(task: Task, table: Table) -> Table:
    """The same rows with the task's derived columns in their frame, unless they are there."""
    if all(name in table.frame for name in task.formulas):
        return table
    return replace(table, frame=with_formulas(table.frame, task.formulas))


def passes_filter(task: Task, table: Table) -> Mask:
    table = with_derived(task, table)
    return holds(task.where, table.frame) if task.where else np.ones(len(table), dtype=bool)


def select_rows(task: Task, table: Table) -> Mask:
    """The rows that pass the filter and whose outcome is known."""
    table = with_derived(task, table)
    return passes_filter(task, table) & task.outcome.known(table.frame)


def encode_features(task: Task, table: Table) -> NDArray[np.float32]:
    """Numbers and pixels run from -1 to 1 over their bounds, and a missing number is NaN.

    Two levels are -1 and 1, more are one-hot, and a missing level is all zeros.
    """
    if task.image:
        assert table.images is not None, "Task.mismatches refuses a table without images"
        if task.pixels:
            return np.asarray(scaled(deepened(table.images, task.image), task.pixels))
        return np.asarray(np.linspace(-1, 1, 256, dtype=np.float32)[table.images])
    table = with_derived(task, table)
    inputs = np.zeros((*task.input_shape, len(table)), dtype=np.float32)
    start = 0
    for column in task.features:
        if column.bounds:
            low, high = column.bounds
            values = numbers(column, table.frame).clip(*task.input_limits(column))
            inputs[start] = (values - low) / (high - low) * 2 - 1
        elif len(column.levels) == 2:
            inputs[start] = np.array([-1, 1, 0])[level_places(column, table.frame)]
        else:
            places = level_places(column, table.frame)
            known = np.flatnonzero(places >= 0)
            inputs[start + places[known], known] = 1
        start += input_width(column)
    return np.ascontiguousarray(inputs.T)
