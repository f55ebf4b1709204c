"""Filling in a missing number with the cohort's mean, in a study that does not scale."""

from typing import Literal

import numpy as np

from wardsum.learning.methods.method import State
from wardsum.learning.methods.prepare.inputs import Inputs, within
from wardsum.learning.methods.prepare.scaling import Scaling
from wardsum.learning.tensors import Tensors


class Means(Scaling):
    """It takes the sums that scaling does, and keeps the centre alone."""

    kind: Literal["means"] = "means"  # type: ignore[assignment]
    name: str = "imputation"

    def describe(self) -> str:
        rounded = "" if self.setup.noised else "rounded "
        return f"each column's {rounded}mean, for filling in missing values"

    def disclose(self, state: State) -> Tensors:
        return {"centre": state["centre"]}

    def inputs(self, x: Inputs, state: State) -> Inputs:
        return np.where(np.isnan(x), within(state["centre"]).astype(np.float32), x)

    def sentence(self) -> str:
        return "Missing numbers were imputed by their mean."
