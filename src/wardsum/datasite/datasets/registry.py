"""A site's datasets: adding, publishing, updating and withdrawing them."""

import hashlib
import re
import secrets
import tempfile
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Literal

import numpy as np

from wardsum.data.schema import Mapping, Schema
from wardsum.datasite.store.records import Records
from wardsum.errors import WardsumError
from wardsum.files import locked, write_durably
from wardsum.record import Record
from wardsum.study.messages import Catalog, Offer

if TYPE_CHECKING:
    from wardsum.data.table import Table

_MOCK_ROWS = 100
# A declared size stays as it is until the true one differs from it by this factor.
_DRIFT = 1.5


class Reading(Record):
    """How the owner's file is read. An update is read the same way."""

    mapping: Mapping | None = None
    patient_id: str | None = None
    drop: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    query: str | None = None
    recipe: str | None = None

    def load(self, source: Path | str, schema: Schema | None, labels: Path | None) -> "Table":
        from wardsum.data.table import load_table

        return load_table(source, schema=schema, labels=labels, **dict(self))


class Dataset(Record):
    format: Literal[1] = 1
    name: str
    summary: str
    version: int
    patients: int
    rows: int
    columns: Schema
    reading: Reading
    has_ids: bool
    file: str
    sha256: str
    published_to: tuple[str, ...] = ()
    # What reading the file came across. These count private values, so they are never offered.
    notes: tuple[str, ...] = ()


class Datasets:
    def __init__(self, records: Records) -> None:
        self._records, self._database = records, records.database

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
        if same_patients_as and not self._records.ledger.account(same_patients_as):
            raise WardsumError(
                f"There never was a dataset {same_patients_as!r}.", "Check its name."
            )
        with locked(self._records.home / "datasets.lock"):
            self.require_free(name)
            if name in self._records.syft_datasets.names():
                self._clear_leftover(name)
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
            if name in self._records.syft_datasets.names():
                self._records.syft_datasets.delete(name)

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
        query = "SELECT entry FROM datasets UNION ALL SELECT value FROM settings WHERE name GLOB ?"
        return tuple(row[0] for row in self._database.execute(query, "policy/*"))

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

    def mock(self, name: str, rows: int = _MOCK_ROWS) -> "Table":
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
        held = int(np.isin(named, patient_pseudonyms(self._read(dataset), key)).sum())
        with self._database.transaction():
            account = self._records.ledger.account(name)
            for mark in named.tolist():
                self._database.execute("INSERT INTO opt_outs VALUES (?, ?)", account, mark)
            self._records.audit.add(actor, "patients opted out", dataset=name, patients=len(named))
        return len(named), held

    def opt_outs(self, name: str) -> int:
        """A count that changes whenever the rows that studies may see do."""
        query = "SELECT count(*) FROM opt_outs WHERE account = ?"
        return int(self._database.value(query, self._records.ledger.account(name)))

    def table(self, name: str) -> "Table":
        """The private rows, without the patients who opted out."""
        from wardsum.data.rows.pseudonyms import patient_pseudonyms

        table = self._read(self.get(name))
        query = "SELECT mark FROM opt_outs WHERE account = ?"
        out = [row[0] for row in self._database.execute(query, self._records.ledger.account(name))]
        if not out:
            return table
        return table.take(~np.isin(patient_pseudonyms(table, self._records.key("patients")), out))

    def _read(self, dataset: Dataset) -> "Table":
        from wardsum.data.table import read_clean

        path = self._records.syft_datasets.folders(dataset.name)[1] / dataset.file
        if not path.is_file() or _sha256(path) != dataset.sha256:
            raise WardsumError(
                f"The private file of {dataset.name} is missing or was changed outside Wardsum.",
                "Run `update-dataset` with the source file.",
            )
        return read_clean(path)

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
        from wardsum.data.public import table_to_csv
        from wardsum.data.rows.pseudonyms import patient_pseudonyms, row_pseudonyms
        from wardsum.data.schema.mock import mock_table
        from wardsum.data.table import write_clean

        records, key = self._records, self._records.key("patients")
        patients = patient_pseudonyms(table, key)
        count = len(table) if table.patient_ids is None else len(np.unique(patients))
        # Landlock does not stop `stat`, so the file's name must not be guessable.
        file = f"rows-{secrets.token_hex(16)}.safetensors"
        with tempfile.TemporaryDirectory(dir=records.home, prefix=".partial-") as scratch:
            mock, private = Path(scratch, "mock"), Path(scratch, file)
            mock.mkdir()
            table_to_csv(mock_table(table.schema, _MOCK_ROWS), mock / "mock.csv")
            write_durably(mock / "schema.toml", table.schema.to_toml().encode())
            write_clean(table, private)
            sha256 = _sha256(private)
            if earlier:
                folders = records.syft_datasets.folders(name)
                private.replace(folders[1] / file)
            else:
                records.syft_datasets.create(name, mock, private, summary)
            with self._database.transaction():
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
            if earlier:
                for path in mock.iterdir():
                    path.replace(folders[0] / path.name)
                for path in set(folders[1].glob("rows-*.safetensors")) - {folders[1] / file}:
                    path.unlink()
        return dataset

    def _clear_leftover(self, name: str) -> None:
        """An `add` or `remove` cut short leaves a Syft dataset. The owner's own must stay."""
        if not any(self._records.syft_datasets.folders(name)[1].glob("rows-*.safetensors")):
            raise WardsumError(f"Syft already holds a dataset {name!r}.", "Choose another name.")
        self._records.syft_datasets.delete(name)

    def _save(self, dataset: Dataset) -> None:
        self._database.execute(
            "REPLACE INTO datasets VALUES (?, ?)", dataset.name, dataset.to_bytes()
        )


def _declared(count: int, earlier: int) -> int:
    from wardsum.data.table import coarse_size

    return earlier if earlier / _DRIFT <= count <= earlier * _DRIFT else coarse_size(count)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
