"""Data that the user holds, dealt out to sites and to folds by patient."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal, Self

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from wardsum.data.public import PUBLIC_SETS, PublicSet, public_set
from wardsum.data.readers.sources import Source
from wardsum.data.schema import Column, Mapping, Schema, find_name
from wardsum.data.scratch import chosen_rows
from wardsum.data.table import Table, concatenated, read_assemblies, tables_of
from wardsum.errors import WardsumError
from wardsum.learning.encoding import with_derived
from wardsum.learning.task import Task
from wardsum.simulator.extracts import Extracts

Integers = NDArray[np.int64]
Split = Literal["even", "skewed"]

_SKEW = 0.5  # The concentration of the Dirichlet draw that is usual in the literature.


def named_set(sources: Sequence[Source]) -> PublicSet | None:
    name = str(sources[0])
    return (
        public_set(name)
        if len(sources) == 1 and name in PUBLIC_SETS and not Path(name).is_file()
        else None
    )


def load(
    sources: Sequence[Source],
    *,
    schema: Path | str | None = None,
    mapping: Path | str | None = None,
    patient_id: str | None = None,
    independent_rows: bool = False,
    drop: Collection[str] = (),
    keep: Collection[str] = (),
    named: Collection[str] = (),
    **reading: Any,
) -> tuple[list[Table], Extracts | None]:
    """A table for each source under one schema; and, if that is a draft, what sites draft from.

    The `named` columns are kept whole in these tables, though not in the sites' own drafts.
    """
    if public := named_set(sources):
        sources, patient_id = public.files(), patient_id or public.patient_id
        schema, mapping = schema or public.schema_file, mapping or public.mapping_file
        if public.follow_up and public.follow_up not in named:  # It would give the outcome away.
            drop = [*drop, public.follow_up]
    if keep and schema:
        raise WardsumError("--keep would be ignored: it is for a drafted schema.", "Leave it out.")
    assemblies = read_assemblies(
        sources,
        schema=Schema.load(schema) if schema else None,
        mapping=Mapping.load(mapping) if mapping else Mapping(),
        patient_id=patient_id,
        independent_rows=independent_rows,
        drop=drop,
        keep=[*keep, *named],
        **reading,
    )
    extracts = None if schema else Extracts(assemblies, patient_id, drop, keep)
    return tables_of(assemblies, [*keep, *named]), extracts


@dataclass(frozen=True)
class Population:
    """Every row, with its site and its split point, which decides its fold."""

    table: Table
    sites: Integers
    split_points: NDArray[np.float64]
    # Each site's rows under its own draft. Without them, all sites declare the schema of `table`.
    own_tables: tuple[Table, ...] = ()

    @classmethod
    def of(cls, tables: Sequence[Table]) -> Self:
        """One site for each table."""
        sites = np.repeat(np.arange(len(tables)), [len(table) for table in tables])
        return cls(concatenated(tables), sites, np.zeros(len(sites)))

    def by_column(self, name: str) -> Self:
        """The column names each row's site, and is then no feature."""
        schema = self.table.schema
        if not (column := find_name(name, schema.names)):
            raise WardsumError(f"There is no column {name!r}.", "Correct --site-column.")
        sites = pd.factorize(self.table.frame[column], sort=True)[0].astype(np.int64)
        if (sites < 0).any():
            raise WardsumError(f"Some rows have no {column!r}.", "Give every row its site.")
        rest = schema.changed(columns=tuple(c for c in schema.columns if c.name != column))
        table = replace(self.table, frame=self.table.frame.drop(columns=column), schema=rest)
        return replace(self, table=table, sites=sites)

    def drawn(self, task: Task, seed: int, own_split: float | None = None) -> Self:
        """Stratified by outcome. The data's own test split takes the points below `own_split`."""
        patients, classes = self._patients(task)
        random, split_points = np.random.default_rng([seed, 0]), np.zeros(len(classes))
        for outcome in np.unique(classes):
            own = np.flatnonzero(classes == outcome)
            split_points[own] = (random.permutation(len(own)) + random.random()) / len(own)
        split_points = split_points[patients]
        if own_split is not None and self.table.held_out is not None:
            split_points = np.where(
                self.table.held_out,
                split_points * own_split,
                own_split + split_points * (1 - own_split),
            )
        return replace(self, split_points=split_points)

    def dealt(self, task: Task, count: int, split: Split, seed: int) -> Self:
        patients, classes = self._patients(task)
        if not 1 <= count <= len(classes) // 2:
            raise WardsumError(
                f"{len(classes):,} patients cannot fill {count} sites.", "Choose another --sites."
            )
        split_points = np.zeros(len(classes))
        split_points[patients] = self.split_points
        sites = np.argsort(np.lexsort([split_points, classes])) % count
        if split == "skewed":
            random = np.random.default_rng([seed, 1])
            # A tenth of the patients stay where they were dealt, so that no site is left empty.
            moving = random.random(len(classes)) > max(0.1, 10 * count / len(classes))
            for outcome in np.unique(classes):
                own = np.flatnonzero(moving & (classes == outcome))
                sites[own] = random.choice(count, len(own), p=random.dirichlet([_SKEW] * count))
        return replace(self, sites=sites[patients])

    def take(self, chosen: NDArray[np.bool_]) -> Self:
        sites, split_points = (
            chosen_rows(self.sites, chosen),
            chosen_rows(self.split_points, chosen),
        )
        return type(self)(self.table.subset(chosen), sites, split_points)

    def joined(self, other: Self) -> Self:
        sites, split_points = (
            np.append(self.sites, other.sites),
            np.append(self.split_points, other.split_points),
        )
        return type(self)(self.of([self.table, other.table]).table, sites, split_points)

    def pooled(self) -> Self:
        return replace(self, sites=np.zeros_like(self.sites), own_tables=())

    def by_site(self) -> list[Self]:
        return [self.take(self.sites == site) for site in np.unique(self.sites)]

    def registered(
        self, extracts: Extracts, agreed: Collection[Column], without: str | None
    ) -> Self:
        own = (extracts.registered(self.sites == n, agreed, without) for n in np.unique(self.sites))
        return replace(self, own_tables=tuple(own))

    def as_registered(self) -> list[Self]:
        """What each site holds."""
        parts = self.by_site()
        tables = self.own_tables or [part.table for part in parts]
        return [replace(part, table=table) for part, table in zip(parts, tables, strict=True)]

    @property
    def patients(self) -> Integers:
        """Each row's, numbered from 0."""
        ids = self.table.patient_ids
        return np.arange(len(self.table)) if ids is None else pd.factorize(pd.Series(ids))[0]

    def _patients(self, task: Task) -> tuple[Integers, Integers]:
        """Each row's patient, and each patient's highest outcome."""
        patients = self.patients
        classes = np.full(patients.max(initial=-1) + 1, -1)
        np.maximum.at(classes, patients, _strata(task, self.table))
        return patients, classes


def _strata(task: Task, table: Table) -> Integers:
    """Each row's class, or 0 for an outcome without classes; -1 where it is unknown."""
    table = with_derived(task, table)
    classes = task.outcome.encode(table.frame) if task.classes else 0
    return np.where(task.outcome.known(table.frame), classes, -1)
