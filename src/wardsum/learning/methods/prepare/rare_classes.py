"""Keeping a model from learning a class that only a few patients have.

Its weights for that class would be little more than those patients' rows.
"""

from typing import TYPE_CHECKING, Literal

import numpy as np

from wardsum.data.schema import listed
from wardsum.learning.findings import Findings
from wardsum.learning.methods.groups import Groups
from wardsum.learning.methods.method import Safeguard, State
from wardsum.learning.tensors import Flags

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows


class RareClasses(Safeguard):
    kind: Literal["rare-classes"] = "rare-classes"
    name: str = "rare-classes"

    def groups(self) -> dict[str, Groups]:
        groups = self.task.outcome.groups()
        assert groups
        return {"classes": groups}

    def may_drop_rows(self) -> bool:
        return len(self.task.classes) > 2

    def keeps(self, rows: "Rows", state: State) -> Flags:
        return np.asarray(~state["small/classes"][rows.y])

    def obstacle(self, state: State) -> str | None:
        if np.count_nonzero(~state["small/classes"]) > 1:
            return None
        return f"{self._few(state)}, which leaves no two outcomes to tell apart"

    def result(self, state: State) -> Findings | None:
        if not state["small/classes"].any():
            return None
        return Findings(notes=(f"Training left some outcomes out: {self._few(state)}.",))

    def _few(self, state: State) -> str:
        names = [self.task.classes[place] for place in np.flatnonzero(state["small/classes"])]
        return f"fewer than {self.setup.rules.min_cell} training patients have {listed(names, 40)}"
