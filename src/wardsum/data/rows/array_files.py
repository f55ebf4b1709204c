"""A safetensors file, written in batches and read by mapping it.

The library needs every array in memory to write it, and copies each that it reads.
"""

import json
import mmap
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any

import numpy as np
import safetensors
from numpy.typing import NDArray

from wardsum.data.scratch import batches, bytes_of, row_bytes

_TYPES = {"BOOL": np.dtype(bool)} | {
    f"{kind.upper()}{8 * size}": np.dtype(f"<{kind}{size}")
    for kind, sizes in {"u": (1, 2, 4, 8), "i": (1, 2, 4, 8), "f": (2, 4, 8)}.items()
    for size in sizes
}
_NAMES = {dtype: name for name, dtype in _TYPES.items()}
_WORD = 8  # The header's length takes one, and the header is padded to whole ones.


def header_of(arrays: Mapping[str, NDArray[Any]]) -> tuple[bytes, dict[str, int]]:
    """And where in the file each array starts. The widest types come first, to align them all."""
    header, starts, end = {}, {}, 0
    for name, array in sorted(arrays.items(), key=lambda named: -named[1].dtype.itemsize):
        starts[name], end = end, end + array.nbytes
        span = [starts[name], end]
        header[name] = {"dtype": _NAMES[array.dtype], "shape": array.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _WORD)
    whole = len(text).to_bytes(_WORD, "little") + text
    return whole, {name: len(whole) + start for name, start in starts.items()}


def write_arrays(file: IO[bytes], arrays: Mapping[str, NDArray[Any]]) -> None:
    header, starts = header_of(arrays)
    file.write(header)
    for array in map(arrays.__getitem__, starts):
        for rows in batches(len(array), row_bytes(array)):
            file.write(bytes_of(array[rows]))


def mapped_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """Read-only, and still readable once the file is deleted."""
    with path.open("rb") as file, safetensors.safe_open(path, "numpy"):  # which checks the header
        return viewed_arrays(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))


def viewed_arrays(content: mmap.mmap | memoryview) -> dict[str, NDArray[Any]]:
    """Without a copy, and without a check: the content must be trusted."""
    start = _WORD + int.from_bytes(content[:_WORD], "little")
    data, arrays = np.frombuffer(content, np.uint8, offset=start), {}
    for name, about in json.loads(bytes(content[_WORD:start])).items():
        stored = data[slice(*about["data_offsets"])]
        arrays[name] = stored.view(_TYPES[about["dtype"]]).reshape(about["shape"])
    return arrays
