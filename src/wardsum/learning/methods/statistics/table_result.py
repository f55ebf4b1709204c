"""Table 1 from its disclosed state."""

import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from wardsum.learning.findings import listed_figures
from wardsum.learning.methods.method import Setup, State
from wardsum.learning.methods.statistics import comparisons
from wardsum.learning.methods.statistics.description import Count, Description, Summary, Variable
from wardsum.learning.methods.statistics.table_sums import TableSums
from wardsum.learning.methods.statistics.table_variables import Levels, Quantity
from wardsum.learning.tensors import Floats
from wardsum.text import visible


def described(sums: TableSums, setup: Setup, state: State) -> Description:
    grouping, shown = sums.grouping, state["shown"].copy()
    overall = state["counts"][:, shown[1:]].sum(axis=1, keepdims=True)
    counts = np.concatenate([overall, state["counts"]], axis=1)
    shown[1:] &= grouping.column is not None
    columns = np.flatnonzero(shown).tolist()
    sizes = [Count.between(*counts[:, column, 0]) for column in columns]
    compared = [n for n, column in enumerate(columns) if 0 < column <= len(grouping.levels)]
    variables = []
    for variable, span in sums.spans:
        each = [_summary(variable, counts[:, c, 0], counts[:, c, span]) for c in columns]
        tests: dict[str, Any]
        if isinstance(variable, Quantity):
            place = sums.quantities.index(variable)
            each = [
                _with_figures(own, state, c, place) for own, c in zip(each, columns, strict=True)
            ]
            tests = comparisons.of_means([each[n] for n in compared])
            tests["rank_p"] = listed_figures(state["rank_p"])[place]
        else:
            tests = comparisons.of_levels([each[n] for n in compared], [sizes[n] for n in compared])
        if setup.noised:  # The test would take the noise for a difference.
            tests["p"] = None
        name, unit = variable.column.name, variable.column.unit
        variables.append(
            Variable(name=name, unit=unit, levels=variable.levels, groups=tuple(each), **tests)
        )
    filtered, unknown = (Count.between(*own) for own in state["excluded"].T)
    table = Description(
        filtered_out=filtered if setup.task.where else Count(value=0),
        outcome_unknown=unknown,
        groups=tuple(["Overall", *grouping.labels][column] for column in columns),
        sizes=tuple(sizes),
        variables=tuple(variables),
        noise=state["noise"][0],
    )
    return table.changed(notes=tuple(_notes(table, sums, setup)))


def _summary(variable: Levels | Quantity, size: Floats, cells: Floats) -> Summary:
    counts = [Count.between(*own) for own in cells.T]
    if isinstance(variable, Quantity):
        return Summary(known=counts[0], missing=counts[1])
    if variable.is_outcome:
        return Summary(known=Count.between(*size), missing=Count(value=0), levels=tuple(counts))
    known = size - cells[::-1, -1]
    return Summary(known=Count.between(*known), missing=counts[-1], levels=tuple(counts[:-1]))


def _with_figures(summary: Summary, state: State, column: int, place: int) -> Summary:
    mean, sd, low, median, high = listed_figures(state["figures"][column, place])
    partial = bool(state["partial"][column, place])
    quartiles = None if low is None else (low, high)
    return summary.changed(mean=mean, sd=sd, median=median, quartiles=quartiles, partial=partial)


def _notes(table: Description, sums: TableSums, setup: Setup) -> Iterator[str]:
    least = setup.rules.min_cell
    yield (
        "Each patient counts once, and a patient's rows share that count. Percentages are of "
        "those not missing."
    )
    short = [v for v in sums.variables if isinstance(v, Levels) and v.column.bounds]
    if names := [visible(v.column.name) for v in short if not v.is_outcome]:
        yield f"A value of {', '.join(names)} beyond the levels listed counts as missing."
    if setup.noised:
        yield from _noise_notes(table, sums)
        return
    if least > 1:
        yield (
            f"A count under {least}, even 0, is only said to be so, and a larger count beside it "
            "is given as a range so that subtraction cannot give it back. A mean or median is "
            f"withheld where fewer than {least} patients have a value, or differ from the usual "
            f"one, or where one patient makes up most of the spread. Quartiles need {least} on "
            "each side. ≈ marks a figure that lacks what is withheld."
        )
    if least > 1 and (names := [visible(q.column.name) for q in sums.quantities if q.crafted]):
        yield (
            f"The figures of a derived number ({', '.join(names)}) are rounded to about its mean's "
            "standard error. A median or quartile that few patients are near is withheld."
        )
    labels = sums.grouping.labels if sums.grouping.column else ()
    if left_out := [visible(label) for label in labels if label not in table.groups]:
        few = f"fewer than {least} patients, or none" if least > 1 else "no patients"
        yield f"Left out, also of the overall column, for holding {few}: {', '.join(left_out)}."
    if any(variable.smd is not None for variable in table.variables):
        yield (
            "SMD is the standardised difference, averaged over pairs of groups. p is from Welch's "
            "test for a mean, Kruskal and Wallis's for a median, and the chi-squared test for "
            "levels. † counts the levels that are not exact as one."
        )


def _noise_notes(table: Description, sums: TableSums) -> Iterator[str]:
    groups = len(table.groups) - 1
    overall = f" ({table.noise * math.sqrt(groups):,.1f} overall)" if groups > 1 else ""
    yield (
        f"Every figure carries privacy noise, with a standard deviation of {table.noise:,.1f} on "
        f"each count{overall}. A mean or SD that the noise would swamp is left out, as are "
        "quartiles and tests."
    )
    bounds = [
        f"{visible(column.name)} from {column.bounds[0]:g} to {column.bounds[1]:g}"
        for column in (quantity.column for quantity in sums.quantities)
        if column.bounds
    ]
    if bounds:
        yield (
            "Noise needs limits, so a value beyond its bounds is clipped to them, which can narrow "
            f"an SD: {'; '.join(bounds)}."
        )
