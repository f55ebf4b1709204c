"""An outcome that is one of several classes."""

from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, model_validator

from wardsum.data.rows.values import holds, level_places, numbers
from wardsum.data.schema import Column, listed
from wardsum.data.schema.condition import Comparison
from wardsum.learning.findings import Plot, TextTable, text_table
from wardsum.learning.methods.groups import Groups, Partition
from wardsum.learning.outcomes.diagnostics import Diagnosis, accuracy
from wardsum.learning.outcomes.histograms import probabilities
from wardsum.learning.outcomes.outcome import Outcome
from wardsum.learning.outcomes.sketch import Sketch
from wardsum.learning.outcomes.tally import ClassMetrics, Tally
from wardsum.learning.tensors import Flags, Integers
from wardsum.text import visible

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor

MAX_CLASSES = 100
_MAX_INTEGER_CLASSES = 21
_SQUARE = {"xlim": (-0.02, 1.02), "ylim": (-0.02, 1.02)}


class Classes(Outcome):
    """A column whose values are the classes, or a comparison that is false (0) or true (1)."""

    metrics_type = ClassMetrics

    kind: Literal["classes"] = "classes"
    comparison: Comparison | None = None
    # Of two classes, the second is predicted where its probability is above this, or else a half.
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None

    @classmethod
    def of(cls, column: Column, comparison: Comparison | None) -> Self | None:
        is_measured = column.bounds and column.unit
        if (is_measured or _is_quantity(column)) and not comparison:
            return None
        return cls(column=column, comparison=comparison)

    @model_validator(mode="after")
    def _has_classes(self) -> Self:
        name = self.column.name
        if self.comparison:
            if self.comparison.column != name:
                raise ValueError("the outcome compares another column than it declares")
            if problem := self.comparison.problem_with(self.column):
                raise ValueError(problem)
        elif _is_quantity(self.column):
            raise ValueError(f"{name!r} is a quantity")
        if not 2 <= len(self.classes) <= MAX_CLASSES:
            raise ValueError(f"{name!r} must have from 2 to {MAX_CLASSES} classes")
        if self.threshold and len(self.classes) > 2:
            raise ValueError("only two classes have a threshold")
        return self

    def describe(self) -> str:
        if self.comparison:
            return f"whether {self.comparison}"
        return f"{visible(self.column.name)}, one of {listed(self.classes, MAX_CLASSES)}"

    @property
    def classes(self) -> tuple[str, ...]:
        if self.comparison:
            return str(self.comparison.negated()), str(self.comparison)
        if self.column.bounds:
            return tuple(map(str, self.column.whole_numbers))
        return self.column.levels

    @property
    def outputs(self) -> int:
        return len(self.classes)

    def encode(self, frame: "pd.DataFrame") -> Integers:
        """Each row's place in `classes`, or -1."""
        if self.comparison:
            true, false = holds(self.comparison, frame), holds(self.comparison.negated(), frame)
            return np.where(true, 1, np.where(false, 0, -1)).astype(np.int64)
        if self.column.levels:
            return level_places(self.column, frame)
        codes, values = np.array(self.column.whole_numbers), numbers(self.column, frame)
        return np.where(np.isin(values, codes), np.searchsorted(codes, values), -1)

    def known(self, frame: "pd.DataFrame") -> Flags:
        return self.encode(frame) >= 0

    def groups(self) -> Groups:
        return Partition(len(self.classes), lambda rows: rows.y)

    def shaped(self, outputs: "Tensor") -> "Tensor":
        """Of two classes, a single logit is the second's."""
        from torch.nn.functional import pad

        outputs = super().shaped(outputs)
        return pad(outputs, (1, 0)) if (outputs.shape[1:], self.outputs) == ((1,), 2) else outputs

    def loss(self, outputs: "Tensor", y: "Tensor", class_weights: "Tensor") -> "Tensor":
        from torch.nn.functional import cross_entropy

        return cross_entropy(outputs, y, weight=class_weights)

    def row_loss(self, outputs: "Tensor", y: "Tensor") -> "Tensor":
        from torch.nn.functional import cross_entropy

        return cross_entropy(outputs, y)

    def scorer(self, bins: int) -> Tally:
        return Tally(len(self.classes), bins, self.threshold or 0.5)

    def noised_scorer(self, bins: int) -> Sketch:
        return Sketch(len(self.classes), bins, self.threshold or 0.5)

    def with_threshold(self, threshold: float) -> Self:
        if len(self.classes) > 2:
            return super().with_threshold(threshold)
        return self.changed(threshold=threshold)

    def tables(self, metrics: dict[str, ClassMetrics], noise: float) -> list[TextTable]:
        everyone, *_ = metrics.values()
        further = {
            name: title
            for name, title in ClassMetrics.further_titles.items()
            if len(self.classes) == 2 or name == "brier"
        }
        overall = (
            [
                name,
                f"{own.rows:,.0f}",
                str(accuracy(own, (everyone.noises or [noise])[0])),
                *(own.text(figure) for figure in ("balanced_accuracy", "auc")),
            ]
            for name, own in metrics.items()
        )
        headings = ["Patients" if noise else "Rows", "Accuracy (95% interval)", "Balanced accuracy"]
        tables = [
            text_table("Held-out patients", ["", *headings, "AUC"], overall),
            text_table(
                "Calibration of the predicted risks",
                ["", *further.values()],
                ([name, *map(own.text, further)] for name, own in metrics.items()),
            ),
        ]
        return tables + (self._class_tables(everyone, noise) if everyone.confusion else [])

    def _class_tables(self, metrics: ClassMetrics, noise: float) -> list[TextTable]:
        estimates = {name: one.estimates() for name, one in self._each(metrics, noise).items()}
        lines = zip(self.classes, metrics.confusion, metrics.class_rows, strict=True)
        at = f", at a threshold of {self.threshold:g}" if self.threshold else ""
        return [
            text_table(
                f"Each outcome against the rest, with 95% intervals{at}",
                ["Outcome", *next(iter(estimates.values()))],
                ([name, *map(str, own.values())] for name, own in estimates.items()),
            ),
            text_table(
                f"Confusion matrix{at}",
                ["True outcome", *(f"Predicted {name}" for name in self.classes), "All"],
                (
                    [name, *("withheld" if n is None else f"{n:,.0f}" for n in [*line, size])]
                    for name, line, size in lines
                ),
            ),
        ]

    def plots(self, metrics: ClassMetrics, noise: float) -> dict[str, Plot]:
        each = {name: one for name, one in self._each(metrics, noise).items() if one.has_curves}
        if not each:
            return {}
        roc = {name: one.roc() for name, one in each.items()}
        precision = {name: one.precision_recall() for name, one in each.items()}
        calibration = {name: one.smooth_calibration() for name, one in each.items()}
        decisions, points = {}, tuple[str, ...]()
        if len(self.classes) == 2:
            (only,) = each.values()
            calibration = {"Smoothed": only.smooth_calibration(), "Groups": only.calibration()}
            points = ("Groups",)
            curves = only.decision_curves()
            top = max(*curves["Treat all"][1], 0.01)
            axes = {"xlim": (0, 1), "ylim": (-0.15 * top, 1.1 * top)}
            decisions["Decision curve"] = Plot(curves, "Risk threshold", "Net benefit", axes=axes)
        return {
            "ROC curve": Plot(roc, "1 - specificity", "Sensitivity", diagonal=True, axes=_SQUARE),
            "Precision-recall curve": Plot(precision, "Recall", "Precision", axes=_SQUARE),
            "Calibration": Plot(
                calibration,
                "Predicted probability",
                "Observed share",
                diagonal=True,
                points=points,
                axes=_SQUARE,
            ),
            **decisions,
        }

    def predictions(self, outputs: NDArray[Any]) -> dict[str, NDArray[Any]]:
        scores, predicted = probabilities(outputs), self.scorer(2).predicted(outputs)
        return {
            "class": np.array(self.classes, object)[predicted],
            "probability": scores[np.arange(len(scores)), predicted],
            **{f"P({name})": own for name, own in zip(self.classes, scores.T, strict=True)},
        }

    def exported_predictions(self, outputs: Any) -> dict[str, Any]:
        scores: Any = probabilities(outputs)
        if len(self.classes) > 2:
            predicted = scores.argmax(1)
        else:
            predicted = (scores[:, 1] > self.scorer(2).threshold).astype(np.int64)
        return {
            "class": predicted.pick(np.array(self.classes, object)),
            "probability": scores.take_along_axis(predicted[:, None], 1)[:, 0],
            **{f"P({name})": scores[:, place] for place, name in enumerate(self.classes)},
        }

    def _each(self, metrics: ClassMetrics, noise: float) -> dict[str, Diagnosis]:
        """Of two classes, the second says it all."""
        scored = range(len(self.classes)) if len(self.classes) > 2 else [1]
        return {self.classes[place]: Diagnosis(metrics, place, noise) for place in scored}


def _is_quantity(column: Column) -> bool:
    if column.values or not column.bounds:
        return False
    return column.kind == "number" or column.bounds[1] - column.bounds[0] >= _MAX_INTEGER_CLASSES
