"""Table 1 as figures and as text."""

from collections.abc import Iterator

from wardsum.learning.findings import Findings, TextTable, figure, text_table, with_unit
from wardsum.record import Record


class Count(Record):
    value: int
    at_least: bool = False  # a site withheld some or all of its part

    def __str__(self) -> str:
        if not self.at_least:
            return f"{self.value:,}"
        return f"≥ {self.value:,}" if self.value else "withheld"


class Summary(Record):
    """One variable in one group."""

    known: Count
    missing: Count
    levels: tuple[Count, ...] = ()
    mean: float | None = None
    sd: float | None = None
    partial: bool = False  # the mean and SD lack what a site withheld

    def mean_and_sd(self) -> str:
        if self.mean is None:
            return "withheld" if self.partial else "-"
        spread = "-" if self.sd is None else figure(self.sd)
        return f"{'≈ ' if self.partial else ''}{figure(self.mean, self.sd)} ({spread})"

    def count_and_share(self, level: int) -> str:
        count = self.levels[level]
        rows = sum(other.value for other in self.levels)
        if not rows or (count.at_least and not count.value):
            return str(count)
        rough = any(other.at_least for other in self.levels)
        return f"{count} ({'≈ ' if rough else ''}{count.value / rows:.1%})"


class Variable(Record):
    name: str
    unit: str
    levels: tuple[str, ...]
    groups: tuple[Summary, ...]


class Description(Findings):
    filtered_out: Count
    outcome_unknown: Count
    groups: tuple[str, ...]  # the first is the whole cohort
    sizes: tuple[Count, ...]
    variables: tuple[Variable, ...]
    noise: float

    def tables(self) -> list[TextTable]:
        flow = {
            "Excluded by the row filter": self.filtered_out,
            "Excluded for an unknown outcome": self.outcome_unknown,
            "Included": self.sizes[0],
        }
        suffix = ", with privacy noise" if self.noise else ""
        return [
            text_table(f"Cohort{suffix}", ["", "Rows"], ([k, str(n)] for k, n in flow.items())),
            text_table(f"Table 1{suffix}", ["", *self.groups], self._rows()),
        ]

    def _rows(self) -> Iterator[list[str]]:
        yield ["Rows", *map(str, self.sizes)]
        for variable in self.variables:
            groups = variable.groups
            yield [f"{with_unit(variable.name, variable.unit)}, n", *(str(g.known) for g in groups)]
            if not variable.levels:
                yield ["  mean (SD)", *(group.mean_and_sd() for group in groups)]
            for place, level in enumerate(variable.levels):
                yield [f"  {level}", *(group.count_and_share(place) for group in groups)]
            if any(group.missing.value or group.missing.at_least for group in groups):
                yield ["  missing", *(str(group.missing) for group in groups)]
