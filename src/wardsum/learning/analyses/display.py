"""Results as rows of text, the same in the terminal and the report."""

import math
from collections.abc import Iterable

from wardsum.text import visible

TextTable = tuple[str, list[str], list[list[str]]]  # title, headings, rows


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
