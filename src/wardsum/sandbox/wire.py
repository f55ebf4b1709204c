"""What the agent, the fork server and a child say to one another.

The agent asks the server for a child and hands over one end of a new channel. From then on it
speaks with the child directly, so the server learns nothing that a later child could inherit:

    child: STARTED (its pid)    agent: the job
    child: CONFINED, READY      agent: descriptors of the input, the output and files to map
    child: DONE (the output's size), CRASHED or OVER_LIMIT

A child that may stay can answer STAYING in place of DONE. The agent then stops it, and may later
rewrite the input file, wake it and send one byte, to which it answers in the same way.
"""

import enum
import json
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import IO

# A file is mapped copy-on-write where bytes are copied.
Parts = Mapping[str, bytes | IO[bytes]]

MESSAGE = struct.Struct("<BQ")
_INDEX_SIZE = struct.Struct("<Q")
_ALIGNMENT = 64


class Kind(enum.IntEnum):
    WARM = enum.auto()
    FORK = enum.auto()
    REAP = enum.auto()
    STARTED = enum.auto()
    CONFINED = enum.auto()
    READY = enum.auto()
    DONE = enum.auto()
    CRASHED = enum.auto()
    OVER_LIMIT = enum.auto()
    STAYING = enum.auto()
    LEND = enum.auto()


def message(kind: Kind, number: int = 0) -> bytes:
    return MESSAGE.pack(kind, number)


@dataclass(frozen=True)
class Settings:
    """A fork server's command line. Every child can read it."""

    worker: str
    confined: bool
    files: bool
    gpu: bool
    control: int
    folder: str
    readable: list[str]


@dataclass(frozen=True)
class Job:
    """All that a child knows before it is confined. `deadline` is on the monotonic clock."""

    scratch: str
    deadline: float
    memory_bytes: int
    file_bytes: int
    output_bytes: int
    input_bytes: int
    gpu: bool
    threads: int
    sealed_after: list[str] | None
    mapped: dict[str, int] = field(default_factory=dict)  # the size of each part that is a file
    may_stay: bool = False


def pack(parts: Mapping[str, bytes]) -> list[bytes]:
    """The pieces of an input file: an index, then each part, aligned so arrays can view it."""
    index = json.dumps({name: len(part) for name, part in parts.items()}).encode()
    blocks = [_INDEX_SIZE.pack(len(index)) + index, *parts.values()]
    return [piece for block in blocks for piece in (block, bytes(-len(block) % _ALIGNMENT))]


def unpack(packed: memoryview) -> dict[str, memoryview]:
    end = _INDEX_SIZE.size + _INDEX_SIZE.unpack_from(packed)[0]
    parts = {}
    for name, size in json.loads(bytes(packed[_INDEX_SIZE.size : end])).items():
        start = end + -end % _ALIGNMENT
        end = start + size
        parts[name] = packed[start:end]
    return parts
