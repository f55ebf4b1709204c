"""Before a method reads derived columns: whether one of them singles a few patients out.

The mean of `age + cholesterol * (age == 87)`, beside that of `age`, is one patient's cholesterol.
So the derived columns must pass the test of a regression's terms, after the columns they read.
One that adds nothing fails too, or the answer would say whether anybody is 87.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal

import numpy as np

from wardsum.learning.formulas.expression import Read, columns_in, is_linear
from wardsum.learning.formulas.terms import Variable
from wardsum.learning.methods.groups import Groups
from wardsum.learning.methods.method import Method, Runner, Setup, State
from wardsum.learning.methods.releases import RowSums, Total
from wardsum.learning.methods.statistics.procedure import Procedure, Status, status
from wardsum.learning.methods.statistics.regression.basis import PATIENTS_A_TERM, Basis
from wardsum.learning.methods.statistics.regression.census import Census, Scale
from wardsum.learning.methods.statistics.regression.design import Design, Role
from wardsum.learning.methods.statistics.regression.families import Generalised
from wardsum.learning.methods.statistics.regression.model import Model
from wardsum.learning.methods.statistics.regression.sample import Sample
from wardsum.learning.tensors import Flags, Integers, Tensors

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows


def derived_checks(setup: Setup, methods: Sequence[Method]) -> Iterator[Method]:
    """No manifest can leave it out. With noise there is no need of it."""
    check = DerivedCheck().within(setup)
    if setup.rules.min_cell > 1 and check.derived and not all(m.checks_leverage for m in methods):
        yield check


def _everyone(rows: "Rows") -> Flags:
    return np.ones(len(rows), bool)


class DerivedCheck(Method):
    reads = "everyone"

    kind: Literal["derived-check"] = "derived-check"
    name: str = "derived-check"
    rounds: int = 20

    @property
    def _shown(self) -> list[str]:
        task = self.task
        return [c.name for c in (*task.features, *task.outcome.columns, *task.subgroup_columns)]

    @property
    def derived(self) -> list[str]:
        return [name for name in self._shown if name in self.task.formulas]

    @cached_property
    def _model(self) -> Model:
        """It is never fitted."""
        read = {name for formula in self.task.formulas.values() for name in columns_in(formula)}
        stored = [name for name in self._shown if name in read and name not in self.derived]
        design = Design(self.task, {})
        places = design.add((Variable(Read(name)),) for name in [*stored, *self.derived])
        unused = Generalised("linear", design.factors[0], 0)
        return Model("check", design, [0, *places], unused, needed=[], checked=[])

    @cached_property
    def _procedure(self) -> Procedure:
        model, rules = self._model, self.setup.rules
        census = Census(model, None, rules, _everyone)
        return Procedure([census, Scale(model.design), Basis(model, rules)])

    def describe(self) -> str:
        return "whether any derived column singles out a few patients, which would stop the study"

    def working_bytes(self) -> int:
        return 192 + 16 * len(self.task.columns)

    def release(self) -> RowSums:
        return self._procedure.release()

    def groups(self) -> dict[str, Groups]:
        return self._model.design.groups()

    def start(self) -> Tensors:
        return self._procedure.start() | {"stops": np.zeros(1, bool)}

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Integers:
        design = self._model.design
        sample = Sample(design, rows, state, _everyone, imputed=design.factors)
        return self._procedure.measure(sample, len(rows), state)

    def absorb(self, total: Total, state: State) -> Tensors:
        return self._procedure.absorb(total, state)

    def finished(self, state: State) -> bool:
        return status(state) != Status.RUNNING

    def disclose(self, state: State) -> Tensors:
        passes = status(state) == Status.DONE and not any(self._failures(state))
        return {"stops": np.array([not passes])}

    def _failures(self, state: State) -> Iterator[bool]:
        """A sum of columns may repeat them, since it treats every patient alike."""
        formulas, terms = self.task.formulas, self._model.terms
        few = state.get("check/few", np.zeros(len(terms), bool))
        for place in np.flatnonzero(state["check/roles"] == Role.REPEATS):
            for factor, _ in terms[place]:
                if factor.name in formulas:
                    parts = formulas.keys() & self.task.made_of(factor.name)
                    yield few[place] or not all(is_linear(formulas[name]) for name in parts)

    def obstacle(self, state: State) -> str | None:
        if not state["stops"][0]:
            return None
        return (
            "a derived column differs from the others for only a few patients or none, or gives "
            "one of them most of its spread, or there are under "
            f"{PATIENTS_A_TERM} patients for each; leave it out, or the column that it repeats"
        )
