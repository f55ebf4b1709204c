"""A site's datasets: adding, publishing, updating and withdrawing them. Owns `datasets`."""

import re
from collections.abc import Collection, Iterable
from typing import TYPE_CHECKING

import numpy as np

from wardsum.datasite.datasets.dataset import Dataset, Reading
from wardsum.datasite.datasets.files import MOCK_ROWS, DatasetFiles
from wardsum.datasite.store.records import Records
from wardsum.errors import WardsumError
from wardsum.files import locked
from wardsum.study.messages import Catalog, Offer

if TYPE_CHECKING:
    from wardsum.data.table import Table

# A declared size stays as it is until the true one differs from it by this factor.
_DRIFT = 1.5


class Datasets:
    def __init__(self, records: Records) -> None:
        self._records, self._database = records, records.database
        self._files = DatasetFiles(records)

    def all(self) -> list[Dataset]:
        rows = self._database.execute("SELECT entry FROM datasets ORDER BY name")
        return [Dataset.model_validate_json(row[0]) for row in rows]

    def find(self, name: str) -> Dataset | None:
        entry = self._database.value("SELECT entry FROM datasets WHERE name = ?", name)
        return Dataset.model_validate_json(entry) if entry else None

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
    ) -> Dataset:
        self.require_free(name)
        if same_patients_as and not self._records.populations.account(same_patients_as):
            raise WardsumError(
                f"There never was a dataset {same_patients_as!r}.", "Check its name."
            )
        with locked(self._records.home / "datasets.lock"):
            self.require_free(name)
            return self._store(name, table, reading, summary[:2000], None, actor, same_patients_as)

    def require_free(self, name: str) -> None:
        if not re.fullmatch(r"[a-z0-9][a-z0-9_-]{0,63}", name):
            raise WardsumError(
                f"{name!r} cannot name a dataset.", "Use lower-case letters, digits, - and _."
            )
        if self.find(name):
            raise WardsumError(
                f"There is a dataset {name!r}.", "Use `update-dataset` to change it."
            )

    def update(self, name: str, table: "Table", reading: Reading, actor: str) -> Dataset:
        with locked(self._records.home / "datasets.lock"):
            earlier = self.get(name)
            return self._store(name, table, reading, earlier.summary, earlier, actor, None)

    def remove(self, name: str, actor: str) -> None:
        """The rows go. What studies have cost their patients stays in the ledger."""
        with locked(self._records.home / "datasets.lock"):
            self.get(name)
            with self._database.transaction():
                self._database.execute("DELETE FROM datasets WHERE name = ?", name)
                self._records.audit.add(actor, "dataset removed", dataset=name)
            self._files.delete(name)

    def publish(self, name: str, readers: Collection[str], actor: str) -> Dataset:
        """ "*" is every pinned researcher."""
        with self._database.transaction():
            dataset = self.get(name)
            self._records.syft_datasets.share(name, readers)
            everyone = tuple(sorted({*dataset.published_to, *readers}))
            self._save(dataset := dataset.model_copy(update={"published_to": everyone}))
            self._records.audit.add(actor, "dataset published", dataset=name, to=list(readers))
        return dataset

    def is_offered(self, name: str, researcher: str) -> bool:
        return bool(self.find(name) and self._records.syft_datasets.readers(name, [researcher]))

    def revision(self) -> tuple[object, ...]:
        """Changes whenever a dataset or a policy does."""
        entries = (row[0] for row in self._database.execute("SELECT entry FROM datasets"))
        return *entries, *self._records.policies()

    def catalogs(self, researchers: Collection[str]) -> dict[str, Catalog]:
        offers: dict[str, list[Offer]] = {researcher: [] for researcher in researchers}
        for dataset in self.all():
            shown = dataset.model_dump(include={"name", "summary", "version", "patients", "rows"})
            offer = Offer(
                **shown, columns=dataset.columns, policy=self._records.policy(dataset.name)
            )
            for reader in self._records.syft_datasets.readers(dataset.name, researchers):
                offers[reader].append(offer)
        return {reader: Catalog(offers=tuple(own)) for reader, own in offers.items()}

    def mock(self, name: str, rows: int = MOCK_ROWS) -> "Table":
        from wardsum.data.schema.mock import mock_table

        return mock_table(self.get(name).columns, rows)

    def opt_out(self, name: str, patients: Iterable[str], actor: str) -> tuple[int, int]:
        """Leave these patients out from the next round on, here and in every later version.

        Returns how many were named, and how many of them the dataset holds.
        """
        from wardsum.data.rows.pseudonyms import id_pseudonyms, patient_pseudonyms
        from wardsum.data.schema.identifiers import normalise_patient_ids

        dataset, key = self.get(name), self._records.key("patients")
        if not dataset.has_ids:
            raise WardsumError(
                f"{name} has no patient ids.",
                "Delete their rows from the file and run `update-dataset`.",
            )
        named = np.unique(id_pseudonyms(normalise_patient_ids(list(patients)), key))
        held = int(np.isin(named, patient_pseudonyms(self._files.read(dataset), key)).sum())
        with self._database.transaction():
            self._records.populations.opt_out(name, named.tolist())
            self._records.audit.add(actor, "patients opted out", dataset=name, patients=len(named))
        return len(named), held

    def opt_outs(self, name: str) -> int:
        """A count that changes whenever the rows that studies may see do."""
        return self._records.populations.count_opt_outs(name)

    def table(self, name: str) -> "Table":
        """The private rows, without the patients who opted out."""
        from wardsum.data.rows.pseudonyms import patient_pseudonyms

        table = self._files.read(self.get(name))
        out = list(self._records.populations.opted_out(name))
        if not out:
            return table
        return table.take(~np.isin(patient_pseudonyms(table, self._records.key("patients")), out))

    def _store(
        self,
        name: str,
        table: "Table",
        reading: Reading,
        summary: str,
        earlier: Dataset | None,
        actor: str,
        same_as: str | None,
    ) -> Dataset:
        from wardsum.data.rows.pseudonyms import patient_pseudonyms, row_pseudonyms

        records, key = self._records, self._records.key("patients")
        patients = patient_pseudonyms(table, key)
        count = len(table) if table.patient_ids is None else len(np.unique(patients))
        with (
            self._files.writing(name, table, summary, replacing=bool(earlier)) as (file, sha256),
            self._database.transaction(),
        ):
            last = int(self._database.setting(f"version/{name}") or 0)
            dataset = Dataset(
                name=name,
                summary=summary,
                version=last + 1,
                patients=_declared(count, earlier.patients if earlier else 0),
                rows=_declared(len(table), earlier.rows if earlier else 0),
                columns=table.schema,
                reading=reading,
                has_ids=table.patient_ids is not None,
                file=file,
                sha256=sha256,
                published_to=earlier.published_to if earlier else (),
                notes=table.notes,
            )
            self._database.set(f"version/{name}", str(dataset.version))
            self._save(dataset)
            records.ledger.link(name, np.append(patients, row_pseudonyms(table, key)), same_as)
            action = "dataset updated" if earlier else "dataset added"
            records.audit.add(actor, action, dataset=name, version=dataset.version)
        return dataset

    def _save(self, dataset: Dataset) -> None:
        self._database.execute(
            "REPLACE INTO datasets VALUES (?, ?)", dataset.name, dataset.to_bytes()
        )


def _declared(count: int, earlier: int) -> int:
    from wardsum.data.table import coarse_size

    return earlier if earlier / _DRIFT <= count <= earlier * _DRIFT else coarse_size(count)
