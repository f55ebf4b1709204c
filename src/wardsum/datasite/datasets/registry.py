"""A site's datasets: adding, publishing, updating and withdrawing them. Owns `datasets`."""

import logging
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from wardsum.data.bundles import bundled_files, table_of_files
from wardsum.data.distinct import distinct, is_among
from wardsum.data.scratch import chosen_rows, scratch_in
from wardsum.data.sizes import DRIFT
from wardsum.datasite.datasets.dataset import Dataset, Reading
from wardsum.datasite.datasets.files import DatasetFiles
from wardsum.datasite.store.records import Records
from wardsum.datasite.store.reserve import make_room
from wardsum.displayed import DisplayedList
from wardsum.errors import WardsumError
from wardsum.files import locked
from wardsum.study.messages import MAX_CATALOG_BYTES, Catalog, Offer, OwnMock

if TYPE_CHECKING:
    from wardsum.data.table import Table

_MOCK_WITHDRAWN = "Your own mock file is withdrawn. Mock rows now derive from the schema."


log = logging.getLogger("wardsum.site")


class Change(NamedTuple):
    """A dataset's rows were `replaced` or removed as a whole, or else it lost some patients."""

    dataset: str
    reason: str
    actor: str
    replaced: bool


class Datasets:
    def __init__(self, records: Records, changed: Callable[[Change], None]) -> None:
        """`changed` is called inside the transaction, so no release can slip in between."""
        self._records, self._database, self._changed = records, records.database, changed
        self._files, self._populations = DatasetFiles(records), records.populations
        self._damaged: set[str] = set()

    def all(self) -> list[Dataset]:
        rows = self._database.execute("SELECT entry FROM datasets ORDER BY name")
        return DisplayedList("datasets", (Dataset.model_validate_json(row[0]) for row in rows))

    def find(self, name: str) -> Dataset | None:
        entry = self._database.value("SELECT entry FROM datasets WHERE name = ?", name)
        return _parsed(entry) if entry else None

    def get(self, name: str) -> Dataset:
        if dataset := self.find(name):
            return dataset
        raise WardsumError(f"There is no dataset {name!r}.", "`wardsum site datasets` lists them.")

    def add(
        self,
        name: str,
        table: "Table",
        reading: Reading,
        actor: str,
        summary: str = "",
        same_patients_as: str | None = None,
        bundle: bytes | None = None,
    ) -> Dataset:
        self.require_free(name)
        if same_patients_as and not self._populations.account(same_patients_as):
            raise WardsumError(
                f"There never was a dataset {same_patients_as!r}.", "Check its name."
            )
        with self._changing():
            self.require_free(name)
            dataset = self._describe(name, table, reading, summary[:2000], None)
            dataset = dataset.model_copy(update={"scripts_only": bool(bundle)})
            return self._store(dataset, table, actor, same_as=same_patients_as, bundle=bundle)

    def add_files(
        self,
        name: str,
        files: dict[str, bytes],
        actor: str,
        summary: str = "",
        same_patients_as: str | None = None,
    ) -> Dataset:
        """A dataset that is not a table. Scripts get its files as they are."""
        table, bundle = table_of_files(files), bundled_files(files)
        return self.add(name, table, Reading(), actor, summary, same_patients_as, bundle)

    def own_mock(self, name: str) -> OwnMock | None:
        stored = self._database.setting(f"mock/{name}")
        return OwnMock.model_validate_json(stored) if stored else None

    def set_own_mock(self, name: str, mock: OwnMock, actor: str) -> None:
        """Only before it is published, so that the preview shows all that researchers get."""
        with self._database.transaction():
            if self.get(name).published_to:
                raise WardsumError(f"{name} is already published.", "Add the dataset anew.")
            self._database.set(f"mock/{name}", mock.model_dump_json())
            if sum(map(len, self._database.settings("mock/"))) > MAX_CATALOG_BYTES // 2:
                raise WardsumError(
                    "This site's mock files would be too large for its catalog.",
                    "Give smaller ones, or remove a dataset.",
                )
            self._records.audit.add(actor, "mock set", dataset=name, files=[*mock.files])
            self._records.syft_datasets.replace_mock(
                name, mock.files, mock.readme, mock.tags, mock.location
            )

    def require_table(self, name: str) -> None:
        if self.get(name).scripts_only:
            raise WardsumError(
                f"{name} is files, not a table.", "Remove it, and create it from the changed files."
            )

    def require_free(self, name: str) -> None:
        if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", name):
            raise WardsumError(
                f"{name!r} cannot name a dataset.", "Use lower-case letters, digits, - and _."
            )
        if self.find(name):
            raise WardsumError(
                f"There is a dataset {name!r}.", "Use `update-dataset` to change it."
            )

    def update(
        self,
        name: str,
        table: "Table",
        reading: Reading,
        actor: str,
        confirm: Callable[[Dataset], bool],
    ) -> Dataset:
        """`confirm` is asked if researchers would see another schema, size or unit."""

        earlier = self.get(name)
        dataset = self._describe(name, table, reading, earlier.summary, earlier)
        # Syft's own tools can publish it too.
        pinned = self._records.party.roster.cards().keys() - {self._records.email}
        is_public = earlier.published_to or self._readers(name, pinned)
        if is_public and not dataset.looks_like(earlier.offered) and not confirm(dataset):
            raise WardsumError(
                f"The update would publish another schema or size of {name}, and is not confirmed.",
                "Nothing was changed. Check the new ones, and confirm them.",
            )
        with self._changing():
            if self.get(name) != earlier:
                raise WardsumError(f"{name} was changed meanwhile.", "Update it again.")
            if earlier.has_ids and not dataset.has_ids and self.opt_outs(name):
                raise WardsumError(
                    f"Patients have opted out of {name}, and the new rows have no ids to show "
                    "which they are.",
                    "Name their column with --patient-id. Images need it in a labels file.",
                )
            return self._store(dataset, table, actor, replacing=True)

    def remove(self, name: str, actor: str) -> None:
        """The rows go. What studies have cost their patients stays in the ledger."""
        with self._changing():
            self._files.staging(self.get(name).name)
            with self._database.transaction():
                self._database.execute("DELETE FROM datasets WHERE name = ?", name)
                self._database.set(f"mock/{name}", "")
                self._records.audit.add(actor, "dataset removed", dataset=name)
                self._changed(Change(name, "the dataset was removed", actor, replaced=True))
            self._files.delete(name)

    def sweep(self) -> None:
        """Delete the rows that a crash in the middle of a change has left behind."""
        if self._files.unswept():
            with locked(self._records.home / "datasets.lock"):
                self._files.sweep(self.find)

    @contextmanager
    def _changing(self) -> Iterator[None]:
        with locked(self._records.home / "datasets.lock"):
            try:
                yield
            finally:
                self._files.sweep(self.find)

    def publish(
        self, name: str, readers: Collection[str], actor: str, *, mock_only: bool = False
    ) -> Dataset:
        """ "*" is every pinned researcher."""
        with self._database.transaction():
            dataset = self.get(name)
            self._records.syft_datasets.share(name, readers)
            everyone = tuple(sorted({*dataset.published_to, *readers}))
            dataset = dataset.model_copy(update={"published_to": everyone, "mock_only": mock_only})
            self._save(dataset)
            action = "mock published" if mock_only else "dataset published"
            self._records.audit.add(actor, action, dataset=name, to=list(readers))
        return dataset

    def is_offered(self, name: str, researcher: str) -> bool:
        return bool(self.find(name) and self._readers(name, [researcher]))

    def check(self, dataset: Dataset) -> None:
        """Raise if its files are damaged."""
        self._files.checked_path(dataset, afresh=True)
        readers = ["anyone@example.org" if to == "*" else to for to in dataset.published_to]
        if readers and not self._records.syft_datasets.readers(dataset.name, readers):
            raise WardsumError(
                f"{dataset.name} was published, but Syft's permissions let no researcher see it.",
                f"Run `wardsum site publish {dataset.name}` again.",
            )

    def revision(self) -> tuple[object, ...]:
        """Changes whenever a dataset or a policy does."""
        entries = (row[0] for row in self._database.execute("SELECT entry FROM datasets"))
        return *entries, *self._records.policies()

    def catalogs(self, researchers: Collection[str]) -> dict[str, Catalog]:
        offers: dict[str, list[Offer]] = {researcher: [] for researcher in researchers}
        for dataset in (held.offered for held in self.all()):
            shown = dataset.model_dump(include={"name", "summary", "version", "patients", "rows"})
            offer = Offer(
                **shown,
                unit=dataset.unit,
                own_split=dataset.own_split,
                columns=dataset.columns,
                policy=self._records.policy(dataset.name),
                scripts_only=dataset.scripts_only,
                own_mock=self.own_mock(dataset.name),
            )
            for reader in self._readers(dataset.name, researchers):
                offers[reader].append(offer)
        return {reader: Catalog(offers=tuple(own)) for reader, own in offers.items()}

    def mock(self, name: str) -> "Table":
        from wardsum.data.schema.mock import MOCK_ROWS, mock_table

        return mock_table(self.get(name).columns, MOCK_ROWS)

    def opt_out(
        self, name: str, patients: Iterable[str], actor: str, allow_absent: bool
    ) -> tuple[int, int]:
        """Returns how many were named, and how many of them the dataset holds."""
        from wardsum.data.rows.pseudonyms import id_pseudonyms
        from wardsum.datasite.datasets.opt_outs import match

        self.require_table(name)
        ids = self._files.read(self.get(name)).patient_ids
        if ids is None:
            raise WardsumError(
                f"{name} has no patient ids.",
                "Delete their rows from the file and run `update-dataset`.",
            )
        with scratch_in(self._records.scratch):
            found = match(patients, ids, allow_absent)
        pseudonyms = id_pseudonyms(found.spellings, self._records.key("patients"))
        make_room(self._records.home)
        with scratch_in(self._records.scratch), self._noticing_opt_outs(actor):
            self._populations.opt_out(name, pseudonyms.tolist())
            self._records.audit.add(
                actor, "patients opted out", dataset=name, patients=found.named, found=found.held
            )
        return found.named, found.held

    def opt_outs(self, name: str) -> int:
        """A count that changes whenever the rows that studies may see do."""
        return self._populations.count_opt_outs(name)

    def table(self, name: str) -> "Table":
        """The private rows, without the patients who opted out."""
        from wardsum.data.rows.pseudonyms import patient_pseudonyms

        table = self._files.read(self.get(name))
        if not (out := np.array(sorted(self._populations.opted_out(name)), np.int64)).size:
            return table
        with scratch_in(self._records.scratch):
            gone = is_among(patient_pseudonyms(table, self._records.key("patients")), out)
            return table.subset(~gone) if gone.any() else table

    def for_script(self, name: str) -> "Table | dict[str, bytes]":
        dataset = self.get(name)
        return self._files.read_bundle(dataset) if dataset.scripts_only else self.table(name)

    def _readers(self, name: str, researchers: Collection[str]) -> list[str]:
        """A damaged dataset is offered to nobody, and stops no other."""
        try:
            return self._records.syft_datasets.readers(name, researchers)
        except WardsumError as error:
            if name not in self._damaged:
                log.warning("%s", error)
            self._damaged.add(name)
            return []

    def _describe(
        self, name: str, table: "Table", reading: Reading, summary: str, earlier: Dataset | None
    ) -> Dataset:
        """All but its file."""
        with scratch_in(self._records.scratch):
            patients = len(table.rows_of_each_patient())
        return Dataset(
            name=name,
            summary=summary,
            version=int(self._database.setting(f"version/{name}") or 0) + 1,
            patients=_declared(patients, earlier.patients if earlier else 0),
            rows=_declared(len(table), earlier.rows if earlier else 0),
            columns=table.schema,
            reading=reading,
            has_ids=table.patient_ids is not None,
            own_split=table.held_out is not None,
            file="",
            sha256="",
            published_to=earlier.published_to if earlier else (),
            notes=(*table.notes, *([_MOCK_WITHDRAWN] if self.own_mock(name) else [])),
        )

    def _store(
        self,
        dataset: Dataset,
        table: "Table",
        actor: str,
        *,
        replacing: bool = False,
        same_as: str | None = None,
        bundle: bytes | None = None,
    ) -> Dataset:
        from wardsum.data.rows.pseudonyms import patient_pseudonyms, row_pseudonyms

        records, name, key = self._records, dataset.name, self._records.key("patients")
        with scratch_in(records.scratch):
            by_id = [] if table.patient_ids is None else [patient_pseudonyms(table, key)]
            pseudonyms = distinct(row_pseudonyms(table, key), *by_id)
        summary = dataset.summary
        writing = self._files.writing(name, table, summary, replacing=replacing, bundle=bundle)
        with (
            scratch_in(records.scratch),
            writing as (file, digest),
            self._noticing_opt_outs(actor),  # Joining two accounts joins their opt-outs.
        ):
            dataset = dataset.model_copy(update={"file": file, "sha256": digest})
            self._database.set(f"version/{name}", str(dataset.version))
            self._save(dataset)
            records.ledger.link(name, pseudonyms, same_as)
            action = "dataset updated" if replacing else "dataset added"
            records.audit.add(actor, action, dataset=name, version=dataset.version)
            if replacing:
                self._database.set(f"mock/{name}", "")  # It was checked against the earlier rows.
                self._changed(Change(name, "the dataset was updated", actor, replaced=True))
                ever_held = self._populations.all()
                dropped = chosen_rows(own := ever_held.pop(name), ~is_among(own, pseudonyms))
                for other, held in ever_held.items():
                    if is_among(dropped, held).any():
                        reason = "a dataset with the same patients was updated"
                        self._changed(Change(other, reason, actor, replaced=False))
        return dataset

    @contextmanager
    def _noticing_opt_outs(self, actor: str) -> Iterator[None]:
        """A transaction, at whose end each dataset that has lost a patient is reported."""
        with self._database.transaction():
            before = {each.name: self._populations.opted_out(each.name) for each in self.all()}
            yield
            ever_held = cache(self._populations.all)
            for name, earlier in before.items():
                fresh = np.array(sorted(self._populations.opted_out(name) - earlier), np.int64)
                if fresh.size and is_among(fresh, ever_held()[name]).any():
                    self._changed(Change(name, "its patients have changed", actor, replaced=False))

    def _save(self, dataset: Dataset) -> None:
        self._database.execute(
            "REPLACE INTO datasets VALUES (?, ?)", dataset.name, dataset.to_bytes()
        )


def _declared(count: int, earlier: int) -> int:
    from wardsum.data.table import coarse_size

    return earlier if earlier / DRIFT <= count <= earlier * DRIFT else coarse_size(count)


@lru_cache(16)  # Every release asks several times, and a wide schema is slow to check.
def _parsed(entry: bytes) -> Dataset:
    return Dataset.model_validate_json(entry)
