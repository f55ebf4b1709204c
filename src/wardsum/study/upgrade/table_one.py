"""Table 1 as Wardsum 0.1 showed it. Each site withheld its own small cells, and it counted rows."""

import math
from collections.abc import Iterator

from wardsum.data.schema import listed
from wardsum.learning.methods.statistics.columns import Grouping
from wardsum.learning.methods.statistics.description import Count, Description, Summary, Variable
from wardsum.learning.methods.statistics.table_variables import (
    NOISE_MARGIN,
    Levels,
    Quantity,
    variables_of,
)
from wardsum.learning.task import Task
from wardsum.learning.tensors import Flags, Floats

_VARIANCE_STEP = 4 / 2**30  # the most that truncating each row added to a variance


def first_table_one(task: Task, by: str | None, released: Floats, noise: float) -> Description:
    """`released` has two exclusion counts and each group's cells, and then a flag for each."""
    grouping = Grouping.of(task, by, task.definitions)
    sums, flagging_sites = released.reshape(2, -1)
    withheld = (flagging_sites > 0.5) & (noise == 0)
    cells, flags = (part[2:].reshape(len(grouping.labels), -1) for part in (sums, withheld))
    groups = [("Overall", cells.sum(axis=0), flags.max(axis=0), noise * math.sqrt(len(cells)))]
    groups += [
        (label, cells[n], flags[n], noise)
        for n, label in enumerate(grouping.labels if grouping.column else ())
        if n < len(grouping.levels) or flags[n, 0] or cells[n, 0] > NOISE_MARGIN * noise
    ]
    sizes = [_count(values[0], marks[0]) for _, values, marks, _ in groups]
    variables, coarse, start = [], [], 1
    # Values were always clipped to their bounds, as they now are only with noise.
    for variable in (v for v in variables_of(task, noised=True) if v.column != grouping.column):
        span = slice(start, start := start + (len(variable.levels) + 1 if variable.levels else 4))
        summaries = tuple(
            _levels(variable, values[span], marks[span], size, deviation)
            if isinstance(variable, Levels)
            else _quantity(variable, values[span], marks[span], deviation)
            for (_, values, marks, deviation), size in zip(groups, sizes, strict=True)
        )
        name, unit, spread = variable.column.name, variable.column.unit, summaries[0].sd
        variables.append(Variable(name=name, unit=unit, levels=variable.levels, groups=summaries))
        if isinstance(variable, Quantity) and spread is not None:
            coarse += [name] if spread < variable.scale * math.sqrt(500 * _VARIANCE_STEP) else []
    return Description(
        filtered_out=_count(sums[0], withheld[0]),
        outcome_unknown=_count(sums[1], withheld[1]),
        groups=tuple(label for label, *_ in groups),
        sizes=tuple(sizes),
        variables=tuple(variables),
        noise=noise,
        counted="Rows",
        notes=tuple(_notes(bool(withheld.any()), noise, groups[0][3], coarse)),
    )


def _levels(variable: Levels, cells: Floats, flags: Flags, size: Count, noise: float) -> Summary:
    *levels, missing = map(_count, cells, flags)
    known = _count(cells[:-1].sum(), bool(flags[:-1].any()))
    if variable.is_outcome:
        return Summary(known=size, missing=Count(value=0), levels=tuple(levels))
    if not noise and not size.at_least and not missing.at_least:
        known = Count(value=size.value - missing.value)
    return Summary(known=known, missing=missing, levels=tuple(levels))


def _quantity(variable: Quantity, cells: Floats, flags: Flags, noise: float) -> Summary:
    known, missing = map(_count, cells[:2], flags[:2])
    figures = variable.mean_and_sd(cells[[0, 2, 3]], noise)
    mean, sd = (None if math.isnan(value) else value for value in figures)
    return Summary(known=known, missing=missing, mean=mean, sd=sd, partial=flags[2])


def _count(value: float, flagged: bool) -> Count:
    return Count(value=max(0, round(value)), at_least=bool(flagged))


def _notes(withheld: bool, noise: float, overall_noise: float, coarse: list[str]) -> Iterator[str]:
    yield "Percentages are of the rows not missing. A value beyond its bounds counts as the bound."
    if withheld:
        yield (
            "≥ marks a lower bound: a site withheld a count below its owner's minimum, or lowered "
            "another so that subtraction cannot give it back. ≈ marks a figure that lacks the rows "
            "withheld, or in which a site levelled a few values that stood out from equal ones."
        )
    if noise:
        overall = f" ({overall_noise:,.1f} overall)" if overall_noise > noise else ""
        yield (
            f"Every figure carries privacy noise, with a standard deviation of {noise:,.1f} on "
            f"each count{overall}, and a patient's rows together count once. A mean or SD that "
            "the noise would swamp is left out."
        )
    if coarse:
        yield (
            f"The SD of {listed(coarse)} is imprecise, because the values hardly vary within "
            "their bounds. Narrower bounds in the schema would sharpen it."
        )
