"""Keeping a model from learning an outcome that sets only a few patients apart."""

from typing import Literal

from wardsum.learning.methods.groups import Groups
from wardsum.learning.methods.method import Safeguard, State


class RareOutcomes(Safeguard):
    """For an outcome without classes, of which no part can be left out."""

    kind: Literal["rare-outcomes"] = "rare-outcomes"
    name: str = "rare-outcomes"

    def groups(self) -> dict[str, Groups]:
        groups = self.task.outcome.groups()
        return {"outcome": groups} if groups else {}

    def obstacle(self, state: State) -> str | None:
        if not (self.groups() and state["small/outcome"].any()):
            return None
        scarce = self.task.outcome.scarcity(state["small/outcome"].astype(bool))
        return f"fewer than {self.setup.rules.min_cell} training patients {scarce}"
