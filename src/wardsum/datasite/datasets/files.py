"""A dataset's files in Syft: the private rows, and the public mock."""

import hashlib
import secrets
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from wardsum.data.bundles import table_of_files, unbundled
from wardsum.datasite.datasets.dataset import Dataset
from wardsum.datasite.store.records import Records
from wardsum.errors import WardsumError
from wardsum.files import flush, private_folder, write_durably

if TYPE_CHECKING:
    from wardsum.data.table import Table

_ROWS = "rows-*.safetensors"
_STAGING = ".partial-datasets"
_CLOCK_STEP_SECONDS = 2  # A second change within one step would leave a file's times as they are.


class DatasetFiles:
    def __init__(self, records: Records) -> None:
        self._records = records
        self._verified: dict[str, tuple[object, ...]] = {}  # by dataset

    def read(self, dataset: Dataset) -> "Table":
        from wardsum.data.table import read_clean

        if dataset.scripts_only:
            return table_of_files(self.read_bundle(dataset))
        return read_clean(self.checked_path(dataset))

    def read_bundle(self, dataset: Dataset) -> dict[str, bytes]:
        return unbundled(self.checked_path(dataset).read_bytes())

    def checked_path(self, dataset: Dataset, *, afresh: bool = False) -> Path:
        path = self._records.syft_datasets.folders(dataset.name)[1] / dataset.file
        if afresh:
            self._verified.pop(dataset.name, None)
        if not (path.is_file() and self._is_intact(dataset, path)):
            raise WardsumError(
                f"The private file of {dataset.name} is missing or was changed outside Wardsum.",
                "Run `update-dataset` with the source file.",
            )
        return path

    def _is_intact(self, dataset: Dataset, path: Path) -> bool:
        """A large file takes seconds to hash, so that is done again only if it may have changed."""
        started, about = time.time(), path.stat()
        state = dataset.sha256, about.st_ino, about.st_size, about.st_mtime_ns, about.st_ctime_ns
        if self._verified.get(dataset.name) == state:
            return True
        if _sha256(path) != dataset.sha256:
            return False
        if about.st_ctime < started - _CLOCK_STEP_SECONDS:
            self._verified[dataset.name] = state
        return True

    @contextmanager
    def writing(
        self,
        name: str,
        table: "Table",
        summary: str,
        *,
        replacing: bool,
        bundle: bytes | None = None,
    ) -> Iterator[tuple[str, str]]:
        """Yields the new private file's name and SHA-256. Earlier files go with the next `sweep`.

        A `bundle` of files is stored in place of the table that lists them.
        """
        from wardsum.data.schema.mock import mock_files
        from wardsum.data.table import write_clean

        store = self._records.syft_datasets
        # Landlock does not stop `stat`, so the file's name must not be guessable.
        file = _ROWS.replace("*", secrets.token_hex(16))
        staging = self.staging(name)
        empty, private = private_folder(staging / "empty"), staging / file
        mock = {} if bundle else mock_files(table.schema)
        if bundle:
            write_durably(private, bundle)
        else:
            write_clean(table, private)
        sha256 = _sha256(private)
        if replacing:
            stored = store.folders(name)[1]
            private.replace(stored / file)
            flush(stored)
        else:
            self._clear_leftover(name)
            store.create(name, empty, private, summary)
            store.replace_mock(name, mock)
        yield file, sha256
        if replacing:
            store.replace_mock(name, mock)

    def staging(self, name: str) -> Path:
        """For the files of a change. It stays until a `sweep`, so even a crash leaves this sign."""
        return private_folder(self._records.folder(_STAGING) / name)

    def unswept(self) -> list[Path]:
        return list(self._records.home.glob(f"{_STAGING}/*"))

    def sweep(self, find: Callable[[str], Dataset | None]) -> None:
        """Delete the rows that changes have replaced, or have not come to use."""
        for staging in self.unswept():
            name, dataset = staging.name, find(staging.name)
            rows = [p for p in self._records.syft_datasets.private_files(name) if p.match(_ROWS)]
            if rows and not dataset:
                self.delete(name)
            for path in rows:
                if not dataset or path.name != dataset.file:
                    path.unlink(missing_ok=True)
            shutil.rmtree(staging)

    def delete(self, name: str) -> None:
        if name in self._records.syft_datasets.names():
            self._records.syft_datasets.delete(name)

    def _clear_leftover(self, name: str) -> None:
        """An `add` or `remove` cut short leaves a Syft dataset. The owner's own must stay."""
        store = self._records.syft_datasets
        held = store.private_files(name) if name in store.names() else None
        if held is not None and not any(path.match(_ROWS) for path in held):
            raise WardsumError(f"Syft already holds a dataset {name!r}.", "Choose another name.")
        self.delete(name)


def _sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
