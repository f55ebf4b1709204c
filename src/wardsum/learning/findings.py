"""What a method found, as tables and plots: the same in the terminal, report and dashboard."""

import math
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

from wardsum.record import Record
from wardsum.text import visible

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
    axes: Mapping[str, Any] = field(default_factory=dict)


class Metrics(Record):
    """How well a model did on some rows. Each kind of outcome adds its own figures."""

    # The headline figures: each one's field, and its title.
    titles: ClassVar[dict[str, str]]

    kind: str
    rows: float
    sums: tuple[float, ...] = ()  # what they derive from, so that several can be pooled

    def headline(self) -> dict[str, float | None]:
        values = dict(self)
        return {name: values[name] for name in self.titles}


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


def text_table(title: str, headings: Iterable[str], rows: Iterable[Iterable[str]]) -> TextTable:
    return visible(title), [*map(visible, headings)], [[*map(visible, row)] for row in rows]


def with_unit(name: str, unit: str) -> str:
    return f"{name} ({unit})" if unit else name


def figure(value: float, beside: float | None = None) -> str:
    """With as many decimals as show three digits of `beside`, or else of the value itself."""
    size = abs(beside or value) or 1
    if not 1e-6 <= size < 1e9:
        return f"{value:.3g}"
    return f"{value:z,.{max(0, 2 - math.floor(math.log10(size)))}f}"
