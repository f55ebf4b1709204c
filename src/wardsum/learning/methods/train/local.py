"""What the methods that run submitted code on a model have in common."""

from abc import ABC
from typing import Annotated

import numpy as np
from pydantic import Field

from wardsum.learning.methods.chain import MODEL
from wardsum.learning.methods.method import Method, State
from wardsum.learning.methods.releases import Update
from wardsum.learning.tensors import Floats, Tensors
from wardsum.record import Positive


class LocalTraining(Method, ABC):
    """Each site runs the code on its rows, and releases how `tensors` changed."""

    protects_one_site = True

    tensors: tuple[Annotated[str, Field(max_length=300)], ...] = Field(max_length=10_000)
    clip: Positive = 1

    def problems(self) -> list[str]:
        movable = {
            name
            for name, spec in self.setup.tensors.items()
            if spec.dtype == "float32" or (spec.is_counter and not self.setup.noised)
            if not spec.tied_to
        }
        if not self.setup.has_code:
            return ["training needs submitted code"]
        if not self.tensors or len(set(self.tensors) & movable) != len(self.tensors):
            return ["training must change at least one of the model's float tensors, each once"]
        return []

    def warnings(self) -> list[str]:
        return ["The code can hide records in its changes to the model, so read it."]

    def release(self) -> Update:
        return self._changes

    @property
    def _changes(self) -> Update:
        return Update({name: self.setup.tensors[name].shape for name in self.tensors}, self.clip)

    def change(self, trained: Tensors, state: State) -> Floats:
        release = self._changes
        update = np.empty(release.size)
        with np.errstate(all="ignore"):
            for name, place in release.places():
                before = state[f"{MODEL}/{name}"]
                np.subtract(trained[name].ravel(), before.ravel(), update[place], dtype=float)
        return update
