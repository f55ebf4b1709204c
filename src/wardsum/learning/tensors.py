"""Tensors as safetensors, alone or after one line of JSON."""

import hashlib
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

import numpy as np
import safetensors.numpy
from numpy.typing import NDArray
from pydantic import Field

from wardsum.errors import WardsumError
from wardsum.record import Record

Tensors = dict[str, NDArray[Any]]
Floats = NDArray[np.float64]
Integers = NDArray[np.int64]
Flags = NDArray[np.bool_]

_REMEDY = "They must have the approved names, shapes and types."


class TensorSpec(Record):
    shape: tuple[Annotated[int, Field(ge=0, le=2**31)], ...] = Field(max_length=8)
    dtype: Literal["float32", "float64", "int64", "bool"] = "float32"
    buffer: bool = False
    # Another name of the same tensor, under which it is uploaded.
    tied_to: str | None = Field(default=None, max_length=300)

    @classmethod
    def of(cls, tensor: NDArray[Any], buffer: bool = False) -> Self:
        fields = {"shape": tensor.shape, "dtype": tensor.dtype.name, "buffer": buffer}
        return cls.model_validate(fields)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def is_counter(self) -> bool:
        return self.buffer and self.dtype == "int64" and self.size == 1


def pack(tensors: Mapping[str, NDArray[Any]]) -> bytes:
    return safetensors.numpy.save({k: np.asarray(v, order="C") for k, v in tensors.items()})


def unpack(content: bytes, expected: Mapping[str, TensorSpec] | None = None) -> Tensors:
    """Read untrusted bytes, which must hold exactly the `expected` tensors."""
    try:
        tensors: Tensors = safetensors.numpy.load(content)
    except Exception as error:  # The library's errors for odd types and shapes share no base.
        raise WardsumError(f"The tensors cannot be read: {error!r}.", _REMEDY) from None
    if expected is not None:
        require_specs(tensors, expected)
    return tensors


def require_specs(tensors: Tensors, expected: Mapping[str, TensorSpec]) -> None:
    found = {name: (tensor.shape, tensor.dtype.name) for name, tensor in tensors.items()}
    wanted = {name: (spec.shape, spec.dtype) for name, spec in expected.items()}
    if differing := sorted(set(found.items()) ^ set(wanted.items())):
        name = differing[0][0]
        raise WardsumError(f"{name!r} is {found.get(name)}, not {wanted.get(name)}.", _REMEDY)


def byte_limit(expected: Mapping[str, TensorSpec]) -> int:
    values = sum(spec.size * np.dtype(spec.dtype).itemsize for spec in expected.values())
    return _header_limit(expected) + values


def require_short_header(content: bytes, expected: Mapping[str, TensorSpec]) -> None:
    """A list of very many empty tensors would take far longer to read than the expected ones."""
    if int.from_bytes(content[:8], "little") > _header_limit(expected):
        raise WardsumError("The list of tensors is too long.", _REMEDY)


def _header_limit(expected: Mapping[str, TensorSpec]) -> int:
    return 1024 + sum(6 * len(name) + 400 for name in expected)


def digest_of(tensors: Mapping[str, NDArray[Any]]) -> bytes:
    return hashlib.sha256(pack(dict(sorted(tensors.items())))).digest()


class LatestDigest:
    """`digest_of`, for tensors that are never changed in place and are often the same again."""

    def __init__(self) -> None:
        self._tensors: Tensors = {}
        self._digest = digest_of({})

    def of(self, tensors: Tensors) -> bytes:
        latest = self._tensors
        if len(tensors) != len(latest) or any(latest.get(k) is not v for k, v in tensors.items()):
            self._tensors, self._digest = tensors, digest_of(tensors)
        return self._digest


def prefixed(prefix: str, tensors: Mapping[str, Any]) -> dict[str, Any]:
    return {f"{prefix}/{name}": tensor for name, tensor in tensors.items()}


def under(prefix: str, tensors: Mapping[str, Any]) -> dict[str, Any]:
    start = f"{prefix}/"
    return {k.removeprefix(start): v for k, v in tensors.items() if k.startswith(start)}


def frame(header: Record, tensors: Mapping[str, NDArray[Any]]) -> bytes:
    return b"\n".join([header.to_bytes(), pack(tensors)])


def unframe(content: bytes) -> tuple[bytes, bytes]:
    header, _, tensors = content.partition(b"\n")
    return header, tensors
