"""What a kind of outcome must say about itself."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Self

import numpy as np
from numpy.typing import NDArray

from wardsum.data.schema import Column, Schema
from wardsum.data.schema.condition import Comparison
from wardsum.errors import WardsumError
from wardsum.learning.findings import Metrics, Plot, TextTable, text_table
from wardsum.learning.outcomes.scorer import Scorer as Scorer
from wardsum.learning.tensors import Flags, Integers
from wardsum.record import Record

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor

    from wardsum.data.table import Table
    from wardsum.learning.methods.groups import Groups

# For figures that stay with whoever holds the rows.
FINE_BINS = 256


class Outcome(Record, ABC):
    """It owns its encoding, the model's outputs, the default loss, evaluation and prediction."""

    metrics_type: ClassVar[type[Metrics]]
    # The memory that scoring takes for each row, beside the model's outputs.
    scoring_bytes: ClassVar[int] = 64

    kind: str
    column: Column

    @classmethod
    @abstractmethod
    def of(cls, column: Column, comparison: Comparison | None) -> Self | None:
        """The outcome that a study's label names, if it is of this kind."""

    @abstractmethod
    def describe(self) -> str:
        """What an owner reads after "Outcome:"."""

    @property
    def columns(self) -> tuple[Column, ...]:
        """All that it reads, `column` first."""
        return (self.column,)

    @property
    def classes(self) -> tuple[str, ...]:
        """The names of its classes, if it has any."""
        return ()

    @property
    @abstractmethod
    def outputs(self) -> int:
        """How many numbers the model gives for a row."""

    @property
    def gives_logits(self) -> bool:
        """Whether its loss takes a softmax of the outputs."""
        return bool(self.classes)

    @property
    def answer_size(self) -> int:
        """How many numbers `answers` makes of a row's outputs."""
        return self.outputs

    def fits(self, image: tuple[int, ...] | None) -> bool:
        """Whether it can be the outcome of such images, or of a table."""
        return True

    def mismatches(self, schema: Schema) -> list[str]:
        """What a site lacks, other than its columns."""
        return []

    @abstractmethod
    def encode(self, frame: "pd.DataFrame") -> NDArray[Any]:
        """Each row's `y`. Where the outcome is not known it may be anything."""

    def targets(self, table: "Table") -> NDArray[Any]:
        """`encode`, unless the outcome lies outside the frame."""
        return self.encode(table.frame)

    @abstractmethod
    def known(self, frame: "pd.DataFrame") -> Flags: ...

    def within_bounds(self, y: NDArray[Any]) -> NDArray[Any]:
        """As a study with noise takes it."""
        return y

    def groups(self) -> "Groups | None":
        """The sets of patients that its figures rest on, such as its classes."""
        return None

    def scarcity(self, small: Flags) -> str:
        """What too few patients do, when these of its `groups` are small."""
        return "have another outcome than the usual one"

    def example(self, rows: int) -> NDArray[Any]:
        """Made-up values of `y`, as a model is given them."""
        return np.arange(rows) % self.outputs

    def shaped(self, outputs: "Tensor") -> "Tensor":
        """A model's own outputs as `loss` takes them."""
        return outputs.float().reshape(-1, 1) if outputs.ndim < 2 else outputs.float()

    def answers(self, outputs: "Tensor") -> "Tensor":
        """A model's own outputs as they leave the sandbox, to be judged or to predict."""
        return self.shaped(outputs)

    @abstractmethod
    def loss(self, outputs: "Tensor", y: "Tensor", class_weights: "Tensor") -> "Tensor":
        """The mean over a batch, which `ws.fit` minimises."""

    def row_loss(self, outputs: "Tensor", y: "Tensor") -> "Tensor":
        """Of one row alone, which DP-SGD minimises."""
        return self.loss(outputs, y, y.new_empty(0))

    def judged(
        self, outputs: NDArray[Any], y: NDArray[Any], patients: Integers
    ) -> tuple[NDArray[Any], Flags]:
        """What its scorers count as outputs, and for which rows. No patient sways another's."""
        return outputs, np.ones(len(y), bool)

    @abstractmethod
    def scorer(self, bins: int) -> Scorer: ...

    def noised_scorer(self, bins: int) -> Scorer:
        """For sums that get noise, where fewer or smoother ones may tell more."""
        return self.scorer(bins)

    def describe_figures(self, least: int, noised: bool) -> str:
        """What its evaluation releases, as an owner reads it."""
        if noised:
            return "counts of held-out patients by outcome and by predicted score"
        return (
            "figures such as accuracy, which tells how many it gets wrong in all, and counts by "
            f"outcome and by predicted score in groups of at least {least} patients"
        )

    def describe_estimates(self, noised: bool) -> str:
        """For a report's paragraph on methods."""
        if noised:
            return (
                "Performance was estimated jointly from noised sums over the held-out patients, "
                "with 95% intervals that allow for sampling and for the noise."
            )
        return (
            "Performance was computed from the held-out patients' scores in narrow bins, with 95% "
            "intervals that treat rows as independent (Jeffreys intervals for proportions)."
        )

    def summary(self, metrics: Any) -> dict[str, object]:
        """What a study's JSON has beside the figures."""
        return {}

    def with_threshold(self, threshold: float) -> Self:
        raise WardsumError("Only an outcome of two classes has a threshold.", "Remove threshold=.")

    def pooled(self, parts: Sequence[Metrics]) -> Metrics | None:
        """Of several sites' own exact figures."""
        sums = [part.sums for part in parts]
        return self.scorer(FINE_BINS).metrics(np.sum(sums, axis=0)) if sums else None

    def tables(self, metrics: dict[str, Any], noise: float) -> list[TextTable]:
        """For a report. `metrics` has everyone's first, and then any site's or subgroup's."""
        titles = self.metrics_type.all_titles()
        rows = ([name, f"{own.rows:,.0f}", *map(own.text, titles)] for name, own in metrics.items())
        headings = ["", "Patients" if noise else "Rows", *titles.values()]
        return [text_table("Held-out patients", headings, rows)]

    def plots(self, metrics: Any, noise: float) -> dict[str, Plot]:
        return {}

    @abstractmethod
    def predictions(self, outputs: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """The columns that `predict` gives. The first is the answer."""

    def exported_predictions(self, outputs: Any) -> dict[str, Any]:
        """`predictions`, of a `Traced` array. Override it if that counts or indexes by rows."""
        return self.predictions(outputs)
