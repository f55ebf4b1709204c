"""A study's rows at one site. Where a patient falls depends on that patient alone."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from wardsum.data.rows.frames import frame_to_bytes
from wardsum.data.rows.pseudonyms import patient_pseudonyms
from wardsum.data.table import Table
from wardsum.learning.encoding import encode_features, passes_filter, select_rows, with_derived
from wardsum.learning.methods.releases import EXACT_UNIT
from wardsum.learning.task import Task
from wardsum.learning.tensors import Flags, Floats, Integers

# A set's own test split takes the points below this.
OWN_TEST_SHARE = 0.2


@dataclass(frozen=True)
class Rows:
    """The rows that pass the study's filter and have a known outcome."""

    x: NDArray[np.float32]  # as `encode_features` gives them, then as earlier methods left them
    y: NDArray[Any]
    frame: pd.DataFrame  # the study's columns in their own units
    patients: Integers
    has_ids: bool
    # A patient's point in [0, 1) decides in which fit that patient is held out.
    split_points: Floats
    # A patient's own random bits, which decide shards and other random choices.
    random_bits: Integers
    # How many the filter left out, and how many more had no known outcome.
    excluded_rows: tuple[int, int] = (0, 0)
    excluded_patients: tuple[int, int] = (0, 0)
    included_patients: int = 0  # in the whole study, whatever part of them these rows are

    # A row weighs `unit` steps of the integer grid. With noise, a patient's rows together do.
    unit: int = EXACT_UNIT
    noised: bool = False
    # Above 0 where this site must protect its small cells alone, whatever the cohort holds.
    site_min_cell: int = 0

    @classmethod
    def of(cls, task: Task, table: Table, key: bytes, split_points: Floats | None = None) -> Self:
        table = with_derived(task, table.with_levels(task.stored))
        passing, chosen = passes_filter(task, table), select_rows(task, table)
        pseudonyms, row_numbers = patient_pseudonyms(table, key), np.arange(len(table))
        patients = row_numbers if table.patient_ids is None else pseudonyms
        if split_points is None:
            split_points = _split_points(table, pseudonyms)
        table = table.take(chosen)
        return cls(
            x=encode_features(task, table),
            y=task.outcome.encode(table.frame),
            frame=table.frame[list(task.columns)],
            patients=patients[chosen],
            has_ids=table.patient_ids is not None,
            split_points=split_points[chosen],
            random_bits=pseudonyms[chosen] >> 32,
            excluded_rows=_losses(row_numbers, passing, chosen),
            excluded_patients=_losses(patients, passing, chosen),
            included_patients=len(np.unique(patients[chosen])),
        )

    def __len__(self) -> int:
        return len(self.y)

    def take(self, chosen: Flags) -> Self:
        if chosen.all():
            return self
        return replace(
            self,
            x=self.x[chosen],
            y=self.y[chosen],
            frame=self.frame[chosen].reset_index(drop=True),
            patients=self.patients[chosen],
            split_points=self.split_points[chosen],
            random_bits=self.random_bits[chosen],
        )

    def capped(self, most: int) -> Self:
        """With at most so many rows of each patient, evenly spaced among that patient's own."""
        if not self.has_ids:
            return self
        numbers, counts = self.by_patient
        places = pd.Series(numbers).groupby(numbers).cumcount().to_numpy()
        return self.take(places * most % counts[numbers] < most)

    def labelled(self, share: float) -> Flags:
        """The rows of the patients whose labels a study may use."""
        return (self.random_bits >> 8 & 0xFFFF) < share * 2**16

    @cached_property
    def by_patient(self) -> tuple[Integers, Integers]:
        """Each row's patient, numbered from 0, and how many rows each patient has."""
        _, numbers, counts = np.unique(self.patients, return_inverse=True, return_counts=True)
        return numbers, counts

    @cached_property
    def weights(self) -> Integers:
        return self.patient_weights if self.noised else np.full(len(self), self.unit)

    @cached_property
    def patient_weights(self) -> Integers:
        """A patient's rows together weigh at most one `unit`."""
        numbers, counts = self.by_patient
        return self.unit // counts[numbers]

    @property
    def excluded(self) -> tuple[int, int]:
        """The weight of the rows left out: by the filter, and for an unknown outcome."""
        filtered, unknown = self.excluded_patients if self.noised else self.excluded_rows
        return filtered * self.unit, unknown * self.unit

    @cached_property
    def notes(self) -> dict[str, object]:
        """By method: what saves it work in later rounds on the same rows. It may be lost."""
        return {}

    @cached_property
    def frame_bytes(self) -> bytes:
        return frame_to_bytes(self.frame)


def _split_points(table: Table, pseudonyms: Integers) -> Floats:
    points = (pseudonyms & 0xFFFF_FFFF) / 2**32
    if table.held_out is None:
        return points
    held_out = table.held_out
    if table.patient_ids is not None:  # One test row holds out all of a patient's rows.
        held_out = np.isin(pseudonyms, pseudonyms[held_out])
    training = OWN_TEST_SHARE + points * (1 - OWN_TEST_SHARE)
    return np.where(held_out, points * OWN_TEST_SHARE, training)


def _losses(units: Integers, passing: Flags, chosen: Flags) -> tuple[int, int]:
    before, filtered, left = (
        len(np.unique(kept)) for kept in (units, units[passing], units[chosen])
    )
    return before - filtered, filtered - left
