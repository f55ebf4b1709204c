"""Ending training once the model stops improving on patients who are kept apart for that."""

import math
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np
from pydantic import Field

from wardsum.learning.findings import Findings
from wardsum.learning.methods.chain import MODEL
from wardsum.learning.methods.evaluate.counting import Counting, judged
from wardsum.learning.methods.method import Method, Runner, State
from wardsum.learning.methods.releases import RowSums, Total
from wardsum.learning.tensors import Integers, Tensors, prefixed, under
from wardsum.text import counted

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows


class EarlyStopping(Method):
    """After each round it says only whether the model is the best so far, and whether to stop.

    It goes by the figure that an evaluation could show, which no lone extreme score can move.
    """

    reads = "stopping"
    protects_one_site = True

    kind: Literal["early-stopping"] = "early-stopping"
    name: str = "stopping"
    patience: int = Field(ge=1)

    @cached_property
    def _counting(self) -> Counting:
        return Counting.of(self.setup)

    def describe(self) -> str:
        return "whether the model has improved on the patients kept apart for early stopping"

    def warnings(self) -> list[str]:
        return [
            "Early stopping says after each round whether the model improved. Code that changes "
            "one patient's score between rounds could learn that patient's outcome from it."
        ]

    def release(self) -> RowSums:
        return RowSums(self._counting.size)

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Integers:
        return self._counting.count(*judged(self.task.outcome, runner.outputs(rows), rows))

    def start(self) -> Tensors:
        """The latest round, the best one, and how many have gone by without a gain."""
        return {name: np.zeros(1, np.int64) for name in ("round", "best", "waited")}

    def absorb(self, total: Total, state: State) -> Tensors:
        metrics, number = self._counting.everyone(total.values), state["round"] + 1
        loss, least = metrics.loss() if metrics else None, float(state.get("least", math.inf))
        if not metrics or loss is None:  # Too few patients to tell, so training goes on.
            return {"round": number, "best": state["best"] if least < math.inf else number}
        # A figure that was rounded for a small cell tells no smaller change from a gain.
        was_rough, is_rough = bool(state.get("rough", False)), bool(metrics.rough)
        gained = loss < least + (1 / metrics.rows if was_rough or is_rough else 0)
        if gained:
            notes = {"least": np.array(loss), "rough": np.array(is_rough)}
            return {"round": number, "best": number, "waited": state["waited"] * 0, **notes}
        best = number if loss == least else state["best"]
        return {"round": number, "best": best, "waited": state["waited"] + 1}

    def disclose(self, state: State) -> Tensors:
        return {name: state[name] for name in self.start()}

    def ends_training(self, state: State) -> bool:
        return bool(state["waited"][0] >= self.patience)

    def concluded(self, state: State) -> Tensors:
        if state["best"] == state["round"]:
            return prefixed("weights", under(MODEL, state))
        if self.ends_training(state) or state["round"] == self.rounds:
            return prefixed(MODEL, under("weights", state))
        return {}

    def result(self, state: State) -> Findings | None:
        last, best = int(state["round"][0]), int(state["best"][0])
        note = f"Training ended after round {last} of {self.rounds}, with round {best}'s model."
        return Findings(notes=(note,)) if last else None

    def sentence(self) -> str:
        return (
            f"Training was to end sooner after {counted(self.patience, 'round')} without "
            "improvement on patients who were used neither to train nor to evaluate the model, and "
            "the best round's model was kept."
        )
