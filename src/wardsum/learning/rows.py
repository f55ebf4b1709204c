"""A study's rows at one site. Where a patient falls depends on that patient alone."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np
from numpy.typing import NDArray

from wardsum.data.rows.pseudonyms import patient_pseudonyms
from wardsum.data.table import Table
from wardsum.learning.encoding import (
    encode_features,
    encode_labels,
    frame_to_bytes,
    passes_filter,
    select_rows,
)
from wardsum.learning.task import Task

Integers = NDArray[np.int64]

HELD_OUT = 0.2


def _losses(
    units: Integers, passing: NDArray[np.bool_], chosen: NDArray[np.bool_]
) -> tuple[int, int]:
    before, filtered, left = (
        len(np.unique(kept)) for kept in (units, units[passing], units[chosen])
    )
    return before - filtered, filtered - left


@dataclass(frozen=True)
class Rows:
    """A lot in [0, 1) decides in which fits a patient is held out; a draw, in which shard."""

    table: Table
    columns: tuple[str, ...]
    x: NDArray[np.float32]
    y: Integers
    patients: Integers
    lots: NDArray[np.float64]
    draws: Integers
    # How many the filter left out, and how many more had no known outcome.
    excluded_rows: tuple[int, int]
    excluded_patients: tuple[int, int]

    @classmethod
    def of(
        cls, task: Task, table: Table, key: bytes, lots: NDArray[np.float64] | None = None
    ) -> Self:
        passing, chosen = passes_filter(task, table), select_rows(task, table)
        everyone = patient_pseudonyms(table, key)
        table, hashes = table.take(chosen), everyone[chosen]
        patients = np.arange(len(table)) if table.patient_ids is None else hashes
        drawn = (hashes & 0xFFFF_FFFF) / 2**32
        if table.held_out is not None and table.patient_ids is None:
            drawn = np.where(table.held_out, drawn * HELD_OUT, HELD_OUT + drawn * (1 - HELD_OUT))
        x, y = encode_features(task, table), encode_labels(task, table)
        lots = drawn if lots is None else lots[chosen]
        owners = np.arange(len(everyone)) if table.patient_ids is None else everyone
        excluded = [_losses(units, passing, chosen) for units in (np.arange(len(owners)), owners)]
        return cls(table, task.columns, x, y, patients, lots, hashes >> 32, *excluded)

    def __len__(self) -> int:
        return len(self.y)

    def take(self, chosen: NDArray[np.bool_]) -> Self:
        arrays = {n: getattr(self, n)[chosen] for n in ("x", "y", "patients", "lots", "draws")}
        return replace(self, table=self.table.take(chosen), **arrays)

    def split(self, held_out: tuple[float, float]) -> tuple[Self, Self]:
        """The training rows and the held-out rows."""
        held = (held_out[0] <= self.lots) & (self.lots < held_out[1])
        return self.take(~held), self.take(held)

    def labelled(self, share: float) -> Self:
        """The patients whose labels a study may use."""
        return self if share == 1 else self.take((self.draws >> 8 & 0xFFFF) < share * 2**16)

    @cached_property
    def by_patient(self) -> tuple[Integers, Integers]:
        """Each row's patient, numbered from 0, and how many rows each patient has."""
        _, numbers, counts = np.unique(self.patients, return_inverse=True, return_counts=True)
        return numbers, counts

    @cached_property
    def frame(self) -> bytes:
        return frame_to_bytes(self.table.frame[list(self.columns)])
