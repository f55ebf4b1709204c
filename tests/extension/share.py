"""An example method: the share of patients in whom a number is above a threshold."""

from typing import Literal

import numpy as np

from wardsum.learning.findings import Findings, text_table
from wardsum.learning.methods.groups import Partition
from wardsum.learning.methods.method import Method
from wardsum.learning.methods.releases import RowSums, in_cells


class ShareFound(Findings):
    percent: int

    def tables(self):
        return [text_table("Above the threshold", ["", "Share"], [["All", f"{self.percent}%"]])]


class Share(Method):
    is_analysis = True

    kind: Literal["share"] = "share"
    name: str = "share"
    rounds: Literal[1] = 1
    column: str
    above: float

    def named_columns(self):
        return [self.column]

    def describe(self):
        return f"the share of patients whose {self.column} is above {self.above:g}"

    def release(self):
        return RowSums(2, sensitivity=in_cells(1))

    def uses(self, rows):
        return rows.frame[self.column].notna().to_numpy()

    def groups(self):
        return {"sides": Partition(2, self._side)}

    def measure(self, rows, state, runner):
        rows, sums = rows.take(self.uses(rows)), np.zeros(2, np.int64)
        np.add.at(sums, self._side(rows), rows.patient_weights)
        return sums

    def start(self):
        return {"percent": np.array([-1.0])}

    def absorb(self, total, state):
        return {"sides": total.values.clip(1e-9)}

    def disclose(self, state):
        if state["small/sides"].any():
            return {}
        return {"percent": np.rint(100 * state["sides"][1:] / state["sides"].sum())}

    def result(self, state):
        if state["percent"][0] < 0:
            return Findings(notes=("Too few patients are on one side of the threshold.",))
        return ShareFound(percent=state["percent"][0])

    def sentence(self):
        return "Each patient counted once in the share."

    def _side(self, rows):
        return (rows.frame[self.column].to_numpy(float) > self.above).astype(np.int64)
