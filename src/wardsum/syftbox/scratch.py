"""A one-dataset Syft folder inside the sandbox, for `sy.resolve_dataset_file_path`."""

import os
from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from wardsum.files import write_folder
from wardsum.syftbox.datasets import DatasetStore


def offer_rows(scratch: Path, owner: str, dataset: str, rows: pd.DataFrame) -> None:
    mock = {"mock.csv": rows.head(0).to_csv(index=False).encode()}
    offer_files(
        scratch, owner, dataset, {f"{dataset}.csv": rows.to_csv(index=False).encode()}, mock
    )


def offer_files(
    scratch: Path,
    owner: str,
    dataset: str,
    files: Mapping[str, bytes],
    mock: Mapping[str, bytes] | None = None,
) -> None:
    box, empty = scratch / ".syftbox", scratch / ".empty"
    write_folder(empty, {})
    store = DatasetStore(box, owner)
    store.create(dataset, empty, empty)
    store.replace_mock(dataset, mock or {})
    write_folder(store.folders(dataset)[1], files)
    os.environ.update(SYFT_IS_IN_JOB="true", SYFTBOX_FOLDER=str(box), SYFTBOX_EMAIL=owner)
