"""Judging a saved regression. It has no code, so the site works out its predictions itself."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from wardsum.errors import WardsumError
from wardsum.learning.formulas.predictor import Predictor
from wardsum.learning.methods.evaluate.evaluated import Evaluated
from wardsum.learning.methods.evaluate.evaluation import Evaluation
from wardsum.learning.methods.evaluate.saved import Saved
from wardsum.learning.methods.method import Method, Runner, State
from wardsum.learning.methods.statistics.regression.generalised import GeneralisedLinear
from wardsum.learning.methods.statistics.survival.method import Survival
from wardsum.learning.outcomes.survival import TimeUntil
from wardsum.learning.task import Task
from wardsum.learning.tensors import Flags, Floats

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows


class SavedRegression(Evaluation):
    """A row that lacks a value of a term has no prediction, and is left out."""

    unknown = "an unknown outcome or a missing value"

    kind: Literal["saved-regression"] = "saved-regression"  # type: ignore[assignment]
    saved: Saved
    # A Cox model's own study had the time among its features, and the event as its outcome.
    made_for: Task | None = None

    @cached_property
    def _saved(self) -> Saved:
        return self.saved.within(replace(self.setup, task=self.made_for or self.task))

    @property
    def _by_shard(self) -> bool:
        return False

    def _lacks_a_model(self) -> bool:
        steps = self.saved.methods
        if isinstance(self.task.outcome, TimeUntil):
            return not (len(steps) == 1 and isinstance(steps[0], Survival) and self.made_for)
        return bool(self.made_for) or not (
            len(steps) == 1 and isinstance(steps[0], GeneralisedLinear)
        )

    def problems(self) -> list[str]:
        if problems := super().problems() or self._saved.problems():
            return problems
        self._predictor.reading(self.task)
        # With noise, concordance has a few bins around 0, and these scores may all lie in one.
        if self.setup.noised and self.made_for:
            return ["a Cox model's scores are not centred, so it is judged only without noise"]
        return []

    def opens_validation(self, later: Sequence[Method]) -> bool:
        return not later and super()._lacks_a_model()

    def describe(self) -> str:
        return (
            f"for the researcher's {self._predictor.scale} {self._predictor}, {super().describe()}"
        )

    def warnings(self) -> list[str]:
        return [
            "The researcher's coefficients give the scores, so they choose which patients share a "
            "group. Someone who knows the outcomes of the rest of a group can work out the last."
        ]

    @cached_property
    def _predictor(self) -> Predictor:
        regression, state = self._saved.last_step()
        if not (predictor := regression.predictor(state)):
            raise WardsumError("The saved regression has no estimates.", "Fit it again.")
        return predictor

    def predictor(self, state: State) -> Predictor:
        return self._predictor

    def _linear_predictor(self, rows: "Rows") -> Floats:
        with np.errstate(all="ignore"):
            return self._predictor.scores(rows.frame)

    def working_bytes(self) -> int:
        return super().working_bytes() + 16 * len(self.task.columns)

    def uses(self, rows: "Rows") -> Flags:
        return ~np.isnan(self._linear_predictor(rows))

    def measure(self, rows: "Rows", state: State, runner: Runner) -> NDArray[Any]:
        kept, (filtered, unknown) = rows.take(self.uses(rows)), rows.excluded_patients
        patients = len(kept.by_patient[1])
        excluded = filtered, unknown + rows.included_patients - patients
        kept = kept.changed(excluded_patients=excluded, included_patients=patients)
        return super().measure(kept, state, runner)

    def _outputs(self, rows: "Rows", runner: Runner) -> NDArray[Any]:
        largest = 700 if self._predictor.scale == "log mean" else 1e30
        return np.asarray(
            self._predictor.outputs(self._linear_predictor(rows).clip(-1e30, largest))
        )

    def result(self, state: State) -> Evaluated | None:
        found = super().result(state)
        return found and found.changed(notes=(*self.saved.remarks, *found.notes))

    def sentence(self) -> str:
        return (
            "An existing regression was applied, with its coefficients unchanged, to all eligible "
            f"patients who had a value for each of its terms. {super().sentence()}"
        )
