"""A study's rows at one site. Where a patient falls depends on that patient alone."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from functools import cached_property, partial
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from wardsum.data.distinct import count_distinct, numbered
from wardsum.data.rows.frames import frame_to_bytes
from wardsum.data.rows.pseudonyms import patient_pseudonyms
from wardsum.data.table import Table
from wardsum.learning.encoding import encode_features, passes_filter, select_rows, with_derived
from wardsum.learning.methods.releases import EXACT_UNIT
from wardsum.learning.task import Task
from wardsum.learning.tensors import Flags, Floats, Integers
from wardsum.learning.workspace import Deferred, Places, Workspace, row_batches, rows_at

# A set's own test split takes the points below this.
OWN_TEST_SHARE = 0.2
_BY_ROW = ("x", "y", "frame", "patients", "split_points", "random_bits")


@dataclass(frozen=True)
class Rows:
    """The rows that pass the study's filter and have a known outcome.

    With a `space`, a field is worked out when it is first read, and is then a read-only view of a
    file. `changed`, `take`, `mapped` and `by_batch` read none, unlike `dataclasses.replace`.
    """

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
    space: Workspace | None = None

    if not TYPE_CHECKING:

        def __getattribute__(self, name):
            value = object.__getattribute__(self, name)
            return value.whole if type(value) is Deferred else value

    @classmethod
    def of(
        cls,
        task: Task,
        table: Table,
        key: bytes,
        split_points: Floats | None = None,
        space: Workspace | None = None,
    ) -> Self:
        pseudonyms = patient_pseudonyms(table, key)
        patients = np.arange(len(table)) if table.patient_ids is None else pseudonyms
        if split_points is None:
            split_points = _split_points(table, pseudonyms)
        passing, chosen, read = _deferred(task, table, space) if space else _encoded(task, table)
        keep = space.keep if space else np.asarray
        return cls(
            **read,
            patients=keep(patients[chosen]),
            has_ids=table.patient_ids is not None,
            split_points=keep(split_points[chosen]),
            random_bits=keep(pseudonyms[chosen] >> 32),
            excluded_rows=(int((~passing).sum()), int((passing & ~chosen).sum())),
            excluded_patients=_losses(patients, passing, chosen),
            included_patients=count_distinct(patients[chosen]),
            space=space,
        )

    def __len__(self) -> int:
        return len(self.by_batch("y"))

    def changed(self, **changes: Any) -> Self:
        own = vars(self)
        return type(self)(**{field.name: own[field.name] for field in fields(self)} | changes)

    def by_batch(self, name: str) -> Any:
        """A field to take some rows of, by a slice or by their places, without making the rest."""
        return vars(self)[name]

    def mapped(self, name: str, function: Callable[[Any], Any]) -> Any:
        """For `changed`: a function of a field, which treats each row alone."""
        values = self.by_batch(name)
        return self.deferred(lambda places: function(rows_at(values, places)))

    def deferred(self, read: Callable[[Places], Any]) -> Any:
        """For `changed`: a field, from a function that gives it for any of the rows."""
        return Deferred(self.space, len(self), read) if self.space else read(slice(None))

    def computed(self, read: Callable[[slice], NDArray[Any]], work: int = 0) -> NDArray[Any]:
        """A value for each row, from a function that gives them for any batch."""
        return self.space.array(len(self), read, work) if self.space else read(slice(0, len(self)))

    def take(self, chosen: Flags) -> Self:
        if chosen.all():
            return self
        places = self._kept(np.flatnonzero(chosen))

        def taken(values: Any) -> Any:
            if not self.space:
                return rows_at(values, places)
            return Deferred(self.space, len(places), lambda some: rows_at(values, places[some]))

        return self.changed(**{name: taken(self.by_batch(name)) for name in _BY_ROW})

    def capped(self, most: int) -> Self:
        """With at most so many rows of each patient, evenly spaced among that patient's own."""
        if not self.has_ids:
            return self
        numbers, counts = self.by_patient
        order, starts = np.argsort(numbers, kind="stable"), np.cumsum(counts) - counts
        kept = np.empty(len(self), bool)
        for batch in row_batches(len(self), 8):
            own = numbers[order[batch]]
            places = np.arange(batch.start, batch.stop) - starts[own]
            kept[order[batch]] = places * most % counts[own] < most
        return self.take(kept)

    def labelled(self, share: float) -> Flags:
        """The rows of the patients whose labels a study may use."""
        return (self.random_bits >> 8 & 0xFFFF) < share * 2**16

    @cached_property
    def by_patient(self) -> tuple[Integers, Integers]:
        """Each row's patient, numbered from 0, and how many rows each patient has."""
        numbers = numbered(self.patients)
        return self._kept(numbers), self._kept(np.bincount(numbers))

    @cached_property
    def weights(self) -> Integers:
        return self.patient_weights if self.noised else self._kept(np.full(len(self), self.unit))

    @cached_property
    def patient_weights(self) -> Integers:
        """A patient's rows together weigh at most one `unit`."""
        numbers, counts = self.by_patient
        return self._kept((self.unit // counts)[numbers])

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

    def _kept(self, values: Integers) -> Integers:
        return self.space.keep(values) if self.space else values


def selection(task: Task, table: Table) -> tuple[Flags, Flags]:
    """Which rows pass the filter, and which of those have a known outcome."""
    bare, (passing, chosen) = _bare(task, table), np.empty((2, len(table)), bool)
    for batch in row_batches(len(table), 8 * len(task.stored)):
        part = _as_studied(task, bare.take(np.arange(batch.start, batch.stop)))
        passing[batch], chosen[batch] = passes_filter(task, part), select_rows(task, part)
    return passing, chosen


def _bare(task: Task, table: Table) -> Table:
    """Only the study's columns, of which a batch is quick to take."""
    frame = table.frame[[column.name for column in task.stored]]
    return Table(frame, table.schema, table.row_digests, unlisted=table.unlisted)


def _encoded(task: Task, table: Table) -> tuple[Flags, Flags, dict[str, Any]]:
    """The `selection`, and the chosen rows' fields."""
    table = _as_studied(task, table)
    passing, chosen = passes_filter(task, table), select_rows(task, table)
    table = table.take(chosen)
    return passing, chosen, {name: read(task, table) for name, read in _READERS.items()}


def _deferred(task: Task, table: Table, space: Workspace) -> tuple[Flags, Flags, dict[str, Any]]:
    """Likewise, but the table is read only in batches."""
    (passing, chosen), bare = selection(task, table), _bare(task, table)
    places = space.keep(np.flatnonzero(chosen))
    sources = {"x": replace(bare, images=table.images)}
    if task.outcome.kind == "mask":
        sources["y"] = replace(bare, masks=table.masks, depths=table.depths)

    def read(name: str, some: Places) -> Any:
        return _READERS[name](task, _as_studied(task, sources.get(name, bare).take(places[some])))

    # Images are quick to encode and large once encoded, so they are not kept in that form.
    once = {"x": not task.image, "y": True, "frame": False}
    length = len(places)
    return (
        passing,
        chosen,
        {
            name: Deferred(
                space, length, partial(read, name), once=once[name], work=8 * len(task.stored)
            )
            for name in _READERS
        },
    )


_READERS: dict[str, Callable[[Task, Table], Any]] = {
    "x": encode_features,
    "y": lambda task, table: task.outcome.targets(table),
    "frame": lambda task, table: table.frame[list(task.columns)],
}


def _as_studied(task: Task, table: Table) -> Table:
    return with_derived(task, table.with_levels(task.stored))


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
    before, filtered, left = (count_distinct(units[kept]) for kept in (..., passing, chosen))
    return before - filtered, filtered - left
