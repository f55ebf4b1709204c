"""What a method found, as tables and plots: the same in the terminal, report and dashboard."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar

from wardsum.displayed import html
from wardsum.record import Record
from wardsum.text import aligned, visible

if TYPE_CHECKING:
    from wardsum.learning.tensors import Floats

TextTable = tuple[str, list[str], list[list[str]]]  # title, headings, rows
Line = tuple[Sequence[float], Sequence[float | None]]


@dataclass(frozen=True)
class Plot:
    """Named lines. `axes` are matplotlib's own settings, such as `ylim` and `xscale`."""

    lines: Mapping[str, Line]
    x: str
    y: str
    diagonal: bool = False
    steps: bool = False
    points: tuple[str, ...] = ()  # the lines of which only the points are drawn
    # For a forest plot, in place of lines: each name's lower end, estimate and upper end.
    intervals: Mapping[str, tuple[float, float, float]] = field(default_factory=dict)
    # Printed beneath each line's name: the numbers at risk, by time.
    at_risk: Mapping[str, Mapping[float, int | None]] = field(default_factory=dict)
    axes: Mapping[str, Any] = field(default_factory=dict)


class Metrics(Record):
    """How well a model did on some rows. Each kind of outcome adds its own figures."""

    # The headline figures: each one's field, and its title.
    titles: ClassVar[dict[str, str]]
    # The same for the figures that only a finished evaluation gives.
    further_titles: ClassVar[dict[str, str]] = {}

    kind: str
    rows: float
    sums: tuple[float, ...] = ()  # what they derive from, so that several can be pooled
    rough: tuple[str, ...] = ()  # the figures that were blurred to protect a few patients

    @classmethod
    def all_titles(cls) -> dict[str, str]:
        return cls.titles | cls.further_titles

    @classmethod
    def main_figure(cls) -> str:
        """The headline figure by which models are ranked. Higher is better."""
        return next(iter(cls.titles))

    def loss(self) -> float | None:
        """What early stopping waits to see fall."""
        figure = self.figures()[self.main_figure()]
        return None if figure is None else -figure

    def figures(self) -> dict[str, float | None]:
        """Each is None where it is undefined or withheld."""
        return {name: getattr(self, name) for name in self.all_titles()}

    def text(self, name: str) -> str:
        value = getattr(self, name)
        return "-" if value is None else f"{'≈ ' if name in self.rough else ''}{value:z.3f}"

    def headline(self) -> dict[str, float | None]:
        return {name: getattr(self, name) for name in self.titles}

    def _repr_html_(self) -> str:
        return html("metrics", self)


class Findings(Record):
    notes: tuple[str, ...] = ()

    def tables(self) -> list[TextTable]:
        return []

    def plots(self) -> dict[str, Plot]:
        return {}

    def metrics(self) -> Metrics | None:
        """On all held-out patients, if these findings judge a model."""
        return None

    def site_metrics(self) -> dict[str, Metrics]:
        return {}

    def flow(self) -> dict[str, str]:
        """How many patients there were at each step, for a report's patient flow."""
        return {}

    def summary(self) -> dict[str, object]:
        """What it adds to a study's JSON."""
        return {}

    def text_tables(self) -> list[str]:
        return [f"{title}\n{aligned(headings, rows)}" for title, headings, rows in self.tables()]

    def _repr_html_(self) -> str:
        return html("findings", self)


def text_table(title: str, headings: Iterable[str], rows: Iterable[Iterable[str]]) -> TextTable:
    return visible(title), [*map(visible, headings)], [[*map(visible, row)] for row in rows]


def listed_figures(values: "Floats") -> list[Any]:
    """As nested lists, with None for NaN."""
    if values.ndim > 1:
        return [listed_figures(line) for line in values]
    return [None if math.isnan(value) else value for value in values.tolist()]


def with_unit(name: str, unit: str) -> str:
    return f"{name} ({unit})" if unit else name


def figure(value: float, beside: float | None = None) -> str:
    """With as many decimals as show three digits of `beside`, or else of the value itself."""
    size = abs(beside or value) or 1
    if not 1e-6 <= size < 1e9:
        return f"{value:.3g}"
    return f"{value:z,.{max(0, 2 - math.floor(math.log10(size)))}f}"
