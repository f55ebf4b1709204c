"""An outcome that is a mask: a level for each pixel of an image, or each voxel of a scan."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from wardsum.data.rows.values import numbers
from wardsum.data.schema import Column, Mask, Schema, listed
from wardsum.data.schema.condition import Comparison
from wardsum.data.schema.imaging import MAX_SIDE
from wardsum.errors import refuse_all
from wardsum.learning.findings import TextTable, text_table
from wardsum.learning.methods.groups import Groups
from wardsum.learning.outcomes.dice import Dice, GuardedDice, MaskMetrics, levels_in, overlaps
from wardsum.learning.outcomes.outcome import Outcome
from wardsum.learning.tensors import Flags, Integers
from wardsum.text import visible

if TYPE_CHECKING:
    import pandas as pd
    from torch import Tensor

    from wardsum.data.table import Table
    from wardsum.learning.rows import Rows

# What `y` holds in the slices that pad a short scan. torch's cross-entropy ignores it.
PADDING = -100


class Masked(Outcome):
    """`y` has each voxel's place in the mask's levels. `column` says which rows have a mask."""

    metrics_type = MaskMetrics

    kind: Literal["mask"] = "mask"
    mask: Mask
    sides: tuple[Annotated[int, Field(ge=1, le=MAX_SIDE)], ...] = Field(min_length=2, max_length=3)

    @classmethod
    def of(cls, column: Column, comparison: Comparison | None) -> Self | None:
        return None

    @property
    def marked_levels(self) -> tuple[str, ...]:
        return self.mask.levels[1:]

    def describe(self) -> str:
        point = "voxel of a scan" if len(self.sides) == 3 else "pixel of an image"
        levels = listed(self.marked_levels, len(self.marked_levels))
        return f"the masks, which mark each {point} as {levels}, or as background"

    def fits(self, image: tuple[int, ...] | None) -> bool:
        return image is not None and image[1:] == self.sides

    def mismatches(self, schema: Schema) -> list[str]:
        if not schema.mask:
            return ["it has no masks"]
        extra = [level for level in schema.mask.levels[1:] if level not in self.marked_levels]
        return [f"its masks have {listed(extra)}; the study's do not"] if extra else []

    @property
    def outputs(self) -> int:
        return len(self.mask.levels)

    @property
    def gives_logits(self) -> bool:
        return True

    @property
    def answer_size(self) -> int:
        return math.prod(self.sides)

    def encode(self, frame: "pd.DataFrame") -> NDArray[Any]:
        raise TypeError("A mask is not in the frame")

    def targets(self, table: "Table") -> NDArray[np.int8]:
        assert table.masks is not None, "`mismatches` refuses a table without masks"
        assert table.schema.mask
        own = table.schema.mask.levels[1:]
        places = np.array([0, *(1 + self.marked_levels.index(level) for level in own)], np.int8)
        y = np.full((len(table), *self.sides), PADDING, np.int8)
        for row, mask in enumerate(table.masks):
            depth = len(mask) if table.depths is None else table.depths[row]
            y[row, :depth] = places[mask[:depth]]
        return y

    def known(self, frame: "pd.DataFrame") -> Flags:
        return np.isfinite(numbers(self.column, frame))

    def groups(self) -> Groups:
        return _Having(len(self.marked_levels))

    def scarcity(self, small: Flags) -> str:
        rare = [self.marked_levels[place] for place in np.flatnonzero(small)]
        return f"have {listed(rare, 40)} in their masks"

    def example(self, rows: int) -> NDArray[np.int8]:
        line = (np.arange(self.sides[-1]) % self.outputs).astype(np.int8)
        return np.tile(line, (rows, *self.sides[:-1], 1))

    def of_a_slice(self) -> Self:
        return self.changed(sides=self.sides[-2:])

    def answers(self, outputs: "Tensor") -> "Tensor":
        """Each voxel's likeliest level. A traced graph has no argmax."""
        import torch

        if tuple(outputs.shape[1:]) != (wanted := (self.outputs, *self.sides)):
            raise ValueError(
                f"The model's output for a row has shape {tuple(outputs.shape[1:])}, where "
                f"{wanted} is needed: a logit for the background and each level, at every point"
            )
        best, levels = outputs[:, 0], outputs.new_zeros(())
        for level in range(1, self.outputs):
            better = outputs[:, level] > best
            best, levels = (
                torch.where(better, outputs[:, level], best),
                levels.where(~better, level),
            )
        return levels.float().flatten(1)

    def loss(self, outputs: "Tensor", y: "Tensor", class_weights: "Tensor") -> "Tensor":
        """Cross-entropy, plus the shortfall of a soft Dice in each level that the batch has."""
        import torch

        levels = torch.arange(self.outputs, device=y.device).reshape(1, -1, 1)
        y, logarithms = y.flatten(1)[:, None], outputs.flatten(2).log_softmax(1)
        true, real = (y == levels).float(), (y >= 0).float()
        entropy = -(logarithms * true).sum() / real.sum().clamp(min=1)
        predicted, true = logarithms[:, 1:].exp() * real, true[:, 1:]
        both, sizes = (predicted * true).sum((0, 2)), true.sum((0, 2))
        shortfall, present = 1 - 2 * both / (predicted.sum((0, 2)) + sizes + 1), (sizes > 0).float()
        mean: Tensor = entropy + (shortfall * present).sum() / present.sum().clamp(min=1)
        return mean

    def judged(
        self, outputs: NDArray[Any], y: NDArray[Any], patients: Integers
    ) -> tuple[NDArray[Any], Flags]:
        """A patient's images or scans are pooled, and stand at that patient's first row."""
        _, firsts, numbered = np.unique(patients, return_index=True, return_inverse=True)
        counts = np.zeros((len(y), len(self.marked_levels), 3), np.int64)
        for row, first in enumerate(firsts[numbered]):
            counts[first] += overlaps(outputs[row], y[row], self.outputs)
        chosen = np.isin(np.arange(len(y)), firsts)
        return counts[chosen], chosen

    def scorer(self, bins: int) -> GuardedDice:
        return GuardedDice(len(self.marked_levels))

    def noised_scorer(self, bins: int) -> Dice:
        return Dice(len(self.marked_levels))

    def describe_figures(self, least: int, noised: bool) -> str:
        if noised:
            return "held-out patients' Dice, the overlap of the true and the predicted mask"
        return (
            "the mean Dice of held-out patients, which is the overlap of the true and the "
            f"predicted mask, for each level that at least {least} of them have"
        )

    def describe_estimates(self, noised: bool) -> str:
        return (
            "Performance was the Dice coefficient of each held-out patient's masks, averaged over "
            "the patients with a level in either mask and then over the levels"
            f"{', from noised sums' if noised else ''}."
        )

    def tables(self, metrics: dict[str, Any], noise: float) -> list[TextTable]:
        rows = ([name, f"{own.rows:,.0f}", own.text("dice")] for name, own in metrics.items())
        tables = [text_table("Held-out patients", ["", "Patients", "Dice"], rows)]
        everyone = next(iter(metrics.values()))
        if len(everyone.by_level) < 2:
            return tables
        pairs = zip(self.marked_levels, everyone.by_level, strict=True)
        each = ([level, everyone.changed(dice=dice).text("dice")] for level, dice in pairs)
        return [*tables, text_table("Each level of the mask", ["Level", "Dice"], each)]

    def summary(self, metrics: MaskMetrics) -> dict[str, object]:
        return {"dice_by_level": dict(zip_longest(self.marked_levels, metrics.by_level))}

    def masks_in(self, outputs: NDArray[Any]) -> NDArray[np.uint8]:
        return levels_in(outputs, self.outputs).reshape(-1, *self.sides)

    def predictions(self, outputs: NDArray[Any]) -> dict[str, NDArray[Any]]:
        """The number that a mask's file has for each voxel's level."""
        return {"mask": np.array(self.mask.values, np.int32)[self.masks_in(outputs)]}

    def exported_predictions(self, outputs: Any) -> dict[str, Any]:
        values = outputs.astype(np.int64).pick(np.array(self.mask.values, np.int32))
        return {"mask": values.reshape(-1, *self.sides)}


@dataclass(frozen=True)
class _Having:
    """For each level but the background, the patients whose masks have it."""

    size: int

    def count(self, rows: "Rows") -> Integers:
        numbered, sizes = rows.by_patient
        has = np.zeros((len(sizes), 1 + self.size), bool)
        for patient, mask in zip(numbered, rows.y, strict=True):
            has[patient, mask[mask > 0]] = True
        return np.asarray(has[:, 1:].sum(axis=0))

    def small(self, counts: Integers, least: int) -> Flags:
        return counts < least


def joint_mask(schemas: Mapping[str, Schema]) -> Mask:
    """Every site's levels, matched by name. Each keeps the number that the first site gives it."""
    masks = {visible(site): schema.mask for site, schema in sorted(schemas.items())}
    problems = [f"{site}: it has no masks" for site, mask in masks.items() if not mask]
    values: dict[str, int] = {}
    for site, mask in masks.items():
        if not mask:
            continue
        background, *known = values or [mask.levels[0]]
        if known and {*known}.isdisjoint(mask.levels):
            problems.append(
                f"{site}: its masks have {listed(mask.levels[1:])}, not {listed(known)}"
            )
            continue
        for level, value in zip([background, *mask.levels[1:]], mask.values, strict=True):
            if level not in values and value in values.values():
                problems.append(f"{site}: {value} in a mask is {listed([level])} only here")
            values.setdefault(level, value)
    refuse_all(
        "The study does not fit the data:",
        problems,
        "Every site needs masks, in masks/ beside images/, under one schema: see docs/images.md.",
    )
    return Mask(levels=tuple(values), values=tuple(values.values()))
