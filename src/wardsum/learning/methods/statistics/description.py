"""Table 1 as figures and as text."""

from collections.abc import Iterator
from typing import Literal

from wardsum.learning.findings import Findings, TextTable, figure, text_table, with_unit
from wardsum.record import Record


class Count(Record):
    value: int
    at_least: bool = False  # it is withheld, and `value` is the least that it may be
    at_most: int | None = None

    @classmethod
    def between(cls, least: float, most: float) -> "Count":
        low, high = max(round(least), 0), max(round(most), 0)
        return cls(value=low) if low == high else cls(value=low, at_least=True, at_most=high)

    def __str__(self) -> str:
        if not self.at_least:
            return f"{self.value:,}"
        if self.at_most is None:
            return f"≥ {self.value:,}" if self.value else "withheld"
        return f"{self.value:,} to {self.at_most:,}" if self.value else f"< {self.at_most + 1:,}"


class Summary(Record):
    """One variable in one group."""

    known: Count
    missing: Count
    levels: tuple[Count, ...] = ()
    mean: float | None = None
    sd: float | None = None
    partial: bool = False  # the mean and SD lack values that are withheld
    median: float | None = None
    quartiles: tuple[float, float] | None = None

    def mean_and_sd(self) -> str:
        if self.mean is None:
            return "withheld" if self.partial else "-"
        spread = "-" if self.sd is None else figure(self.sd)
        return f"{'≈ ' if self.partial else ''}{figure(self.mean, self.sd)} ({spread})"

    def median_and_quartiles(self) -> str:
        if self.median is None:
            return "withheld"
        if not self.quartiles:
            return figure(self.median, self.sd)
        low, high = self.quartiles
        median, first, third = (figure(v, high - low or self.sd) for v in (self.median, low, high))
        return f"{median} ({first} to {third})"

    def count_and_share(self, level: int) -> str:
        count = self.levels[level]
        shown = [own.value and (own.at_most or own.value) for own in self.levels]
        if not sum(shown) or (count.at_least and not count.value):
            return str(count)
        rough = any(other.at_least for other in self.levels)
        return f"{count} ({'≈ ' if rough else ''}{shown[level] / sum(shown):.1%})"


class Variable(Record):
    name: str
    unit: str
    levels: tuple[str, ...]
    groups: tuple[Summary, ...]
    # Between the groups: the standardised difference, the test of means or levels, and of ranks.
    smd: float | None = None
    p: float | None = None
    rank_p: float | None = None
    pooled: bool = False  # the first two count some levels as one


class Description(Findings):
    filtered_out: Count
    outcome_unknown: Count
    groups: tuple[str, ...]  # the first is the whole cohort
    sizes: tuple[Count, ...]
    variables: tuple[Variable, ...]
    noise: float
    counted: Literal["Patients", "Rows"] = "Patients"

    def flow(self) -> dict[str, str]:
        counts = {
            "Excluded by the row filter": self.filtered_out,
            "Excluded for an unknown outcome": self.outcome_unknown,
            "Included": self.sizes[0],
        }
        return {step: str(count) for step, count in counts.items()}

    def tables(self) -> list[TextTable]:
        suffix = ", with privacy noise" if self.noise else ""
        compared = ["SMD"] if any(v.smd is not None for v in self.variables) else []
        compared += ["p"] if any(v.p is not None for v in self.variables) else []
        headings = ["", *self.groups, *compared]
        rows = ([*row, "", ""][: len(headings)] for row in self._rows())
        return [
            text_table(f"Cohort{suffix}", ["", self.counted], self.flow().items()),
            text_table(f"Table 1{suffix}", headings, rows),
        ]

    def _rows(self) -> Iterator[list[str]]:
        yield [self.counted, *map(str, self.sizes)]
        for variable in self.variables:
            groups, compared = variable.groups, _compared(variable)
            title = f"{with_unit(variable.name, variable.unit)}, n"
            yield [title, *(str(g.known) for g in groups), *(compared if variable.levels else [])]
            if not variable.levels:
                yield ["  mean (SD)", *(group.mean_and_sd() for group in groups), *compared]
            if any(group.median is not None for group in groups):
                medians = (group.median_and_quartiles() for group in groups)
                yield ["  median (quartiles)", *medians, "", _p_value(variable.rank_p)]
            for place, level in enumerate(variable.levels):
                yield [f"  {level}", *(group.count_and_share(place) for group in groups)]
            if any(group.missing.value or group.missing.at_least for group in groups):
                yield ["  missing", *(str(group.missing) for group in groups)]


def _compared(variable: Variable) -> list[str]:
    mark = "† " if variable.pooled else ""
    smd, p = "" if variable.smd is None else f"{variable.smd:.3f}", _p_value(variable.p)
    return [smd and mark + smd, p and mark + p]


def _p_value(p: float | None) -> str:
    return "" if p is None else "< 0.001" if p < 0.001 else f"{p:.3f}"
