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


def write_arrays(file: IO[bytes], arrays: Mapping[str, NDArray[Any]]) -> None:
    """The widest types come first, so that every array is aligned."""
    ordered = sorted(arrays.items(), key=lambda named: -named[1].dtype.itemsize)
    header, start = {}, 0
    for name, array in ordered:
        span = [start, start := start + len(array) * row_bytes(array)]
        header[name] = {"dtype": _NAMES[array.dtype], "shape": array.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % _WORD)
    file.write(len(text).to_bytes(_WORD, "little") + text)
    for _, array in ordered:
        for rows in batches(len(array), row_bytes(array)):
            file.write(bytes_of(array[rows]))


def mapped_arrays(path: Path) -> dict[str, NDArray[Any]]:
    """Read-only, and still readable once the file is deleted."""
    with path.open("rb") as file, safetensors.safe_open(path, "numpy"):  # which checks the header
        content = mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ)
    start = _WORD + int.from_bytes(content[:_WORD], "little")
    data, arrays = np.frombuffer(content, np.uint8, offset=start), {}
    for name, about in json.loads(content[_WORD:start]).items():
        stored = data[slice(*about["data_offsets"])]
        arrays[name] = stored.view(_TYPES[about["dtype"]]).reshape(about["shape"])
    return arrays
