"""A dataset that is not a table: its files as one string of bytes."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np
import safetensors.numpy

from wardsum.data.schema import Column, Schema

if TYPE_CHECKING:
    from wardsum.data.table import Table

# A run's scratch folder holds them, beside whatever the script writes.
MAX_BUNDLE_BYTES = 64 << 20
FILES_SCHEMA = Schema(columns=(Column(name="bytes", kind="number", bounds=(0, MAX_BUNDLE_BYTES)),))


def bundled_files(files: Mapping[str, bytes]) -> bytes:
    return safetensors.numpy.save(
        {f"/{path}": np.frombuffer(content, np.uint8) for path, content in files.items()}
    )


def unbundled(bundle: bytes) -> dict[str, bytes]:
    arrays = safetensors.numpy.load(bundle)
    return {name.removeprefix("/"): arrays[name].tobytes() for name in sorted(arrays)}


def table_of_files(files: Mapping[str, bytes]) -> "Table":
    """One row for each file, by which the ledger knows the same files in another dataset."""
    import pandas as pd

    from wardsum.data.rows.digests import digest_of
    from wardsum.data.table import Table

    return Table(
        frame=pd.DataFrame({"bytes": [float(len(content)) for content in files.values()]}),
        schema=FILES_SCHEMA,
        row_digests=np.array([digest_of(content) for content in files.values()], np.uint64),
    )
