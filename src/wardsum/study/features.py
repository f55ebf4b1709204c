"""Having a public network turn a task's images into features, a batch in each run."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.task import Task
from wardsum.learning.tensors import pack
from wardsum.study.code.job import Job

# A run takes some seconds, so that loading the weights costs little, and a stop loses little.
_RESIZED_PIXELS_AT_ONCE, _STORED_VALUES_AT_ONCE = 2**22, 2**22


@dataclass(frozen=True)
class Features:
    """For a task with an encoder. Its runs hold no submitted code."""

    task: Task

    @cached_property
    def weights(self) -> bytes:
        assert self.task.encoder
        return self.task.encoder.weights()

    @property
    def batch(self) -> int:
        assert self.task.encoder and self.task.image
        resized = _RESIZED_PIXELS_AT_ONCE // self.task.encoder.size**2
        return max(min(resized, _STORED_VALUES_AT_ONCE // math.prod(self.task.image)), 1)

    @property
    def byte_limit(self) -> int:
        """Of one run's answer."""
        return 4 * self.batch * self.task.input_shape[0] + 1024

    def parts(self, images: NDArray[np.float32], **job: Any) -> Mapping[str, bytes]:
        assert self.task.encoder
        fields = {"action": "features", "architecture": self.task.encoder.architecture}
        sent = Job.model_validate(fields | job)
        return {"job": sent.to_bytes(), "weights": self.weights, "rows": pack({"x": images})}

    def of(
        self, images: NDArray[np.float32], run: Callable[[NDArray[np.float32]], NDArray[Any]]
    ) -> NDArray[np.float32]:
        """`run` gives the features of one batch."""
        found = np.empty((len(images), *self.task.input_shape), np.float32)
        for start in range(0, len(images), self.batch):
            found[start : start + self.batch] = run(images[start : start + self.batch])
        return found

    def made_up(self, rows: int) -> NDArray[np.float32]:
        """As much work for later steps as real ones."""
        values = np.random.default_rng(0).standard_normal((rows, *self.task.input_shape), "f4")
        return values / np.float32(math.sqrt(values.shape[1]))
