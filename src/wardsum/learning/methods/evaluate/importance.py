"""How much worse the model does on held-out patients when one feature is shuffled."""

from functools import cached_property, partial
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.findings import Findings, TextTable, listed_figures, text_table
from wardsum.learning.methods.evaluate.counting import Counting
from wardsum.learning.methods.limits import too_large
from wardsum.learning.methods.method import Method, Runner, State
from wardsum.learning.methods.releases import RowSums, Total
from wardsum.learning.task import input_width
from wardsum.learning.tensors import Integers, Tensors

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows
    from wardsum.learning.workspace import Places

_SHUFFLES = 3


class Importances(Findings):
    figure: str
    falls: dict[str, float | None]  # by feature

    def summary(self) -> dict[str, object]:
        return {"importance": self.falls}

    def tables(self) -> list[TextTable]:
        ranked = sorted(self.falls.items(), key=lambda item: -(item[1] or 0))
        rows = ([name, "-" if fall is None else f"{fall:z.3f}"] for name, fall in ranked)
        return [text_table("Permutation importance", ["Feature", f"Fall in {self.figure}"], rows)]


class Importance(Method):
    """Each fall is the difference of two figures that an evaluation could show."""

    reads = "held-out"
    protects_one_site = True

    kind: Literal["importance"] = "importance"
    name: str = "importance"
    rounds: Literal[1] = 1

    @cached_property
    def _counting(self) -> Counting:
        return Counting.of(self.setup)

    def problems(self) -> list[str]:
        if self.task.image:
            return ["importance is for a table's features, and this study reads images"]
        if self.setup.noised:
            return ["importance mixes patients' values, so it cannot be run with noise"]
        return too_large("Importance", self.release().size, "List fewer features.")

    def describe(self) -> str:
        return "how much worse the model does on held-out patients when each feature is shuffled"

    def warnings(self) -> list[str]:
        return [
            "Importance gives one figure for each feature. Code that changes one patient's score "
            "between shuffles could learn that patient's outcome from two of them."
        ]

    def working_bytes(self) -> int:
        return _SHUFFLES * (self.task.outcome.scoring_bytes + 16 + 16 * self.task.outcome.outputs)

    def release(self) -> RowSums:
        return RowSums((1 + len(self.task.features)) * self._counting.size, reach=_SHUFFLES)

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Integers:
        random = np.random.default_rng(self.setup.seed)
        orders = [random.permutation(len(rows)) for _ in range(_SHUFFLES)]
        # However often a patient is scored, the rules count that patient once.
        repeated = rows.changed(
            y=np.concatenate([rows.y] * _SHUFFLES), patients=np.tile(rows.patients, _SHUFFLES)
        )
        sums = [self._counting.count(runner.outputs(rows), rows)]
        widths = (1 if self.setup.built_in else input_width(c) for c in self.task.features)
        for start, end in pairwise(accumulate(widths, initial=0)):
            outputs = []
            for order in orders:
                x = rows.deferred(partial(_shuffled, rows.x, slice(start, end), order))
                outputs.append(runner.outputs(rows.changed(x=x)))
            sums.append(self._counting.count(np.concatenate(outputs), repeated))
        return np.concatenate(sums)

    def start(self) -> Tensors:
        return {"falls": np.full(len(self.task.features), np.nan), "done": np.zeros(1, bool)}

    def absorb(self, total: Total, state: State) -> Tensors:
        sums = total.values + (state["sums"] if total.fit else 0)
        return {"sums": sums, "done": np.array([total.fit + 1 == self.setup.evaluated_fits])}

    def disclose(self, state: State) -> Tensors:
        if not state["done"][0]:
            return {}
        each = map(self._counting.everyone, state["sums"].reshape(-1, self._counting.size))
        figures = np.array([own and own.figures()[own.main_figure()] for own in each], float)
        return {"falls": (figures[0] - figures[1:]).round(9), "done": state["done"]}

    def result(self, state: State) -> Importances | None:
        if not state["done"][0]:
            return None
        kind, names = self.task.outcome.metrics_type, [c.name for c in self.task.features]
        falls = dict(zip(names, listed_figures(state["falls"]), strict=True))
        return Importances(figure=kind.titles[kind.main_figure()], falls=falls)

    def sentence(self) -> str:
        return (
            "A feature's importance is the fall in performance when its values were shuffled among "
            f"each site's held-out patients, pooled over {_SHUFFLES} shuffles."
        )


def _shuffled(x: NDArray[Any], inputs: slice, order: Integers, places: "Places") -> NDArray[Any]:
    shuffled = np.array(x[places])
    shuffled[:, inputs] = x[order[places], inputs]
    return shuffled
