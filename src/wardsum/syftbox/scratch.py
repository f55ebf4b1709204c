"""A one-dataset Syft folder inside the sandbox, for `sy.resolve_dataset_file_path`."""

import os
from pathlib import Path

import pandas as pd

from wardsum.syftbox.datasets import DatasetStore


def offer_rows(scratch: Path, owner: str, dataset: str, rows: pd.DataFrame) -> None:
    box, private, mock = scratch / ".syftbox", scratch / f"{dataset}.csv", scratch / "mock.csv"
    rows.head(0).to_csv(mock, index=False)
    rows.to_csv(private, index=False)
    DatasetStore(box, owner).create(dataset, mock, private)
    os.environ.update(SYFT_IS_IN_JOB="true", SYFTBOX_FOLDER=str(box), SYFTBOX_EMAIL=owner)
