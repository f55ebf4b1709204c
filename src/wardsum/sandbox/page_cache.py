"""Keeps sealed runs from signalling through the page cache.

A sealed child cannot open files, but it can touch a page of a mapped library that nobody has read
yet, and a later child can time that page. With every page read beforehand, a touch changes nothing.
"""

import contextlib
import os
import re
import threading
from pathlib import Path

_MAPPED_FILE = re.compile(rb" (/.*)")


class PageCache:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._loaded: set[bytes] = set()

    def load_files_of(self, pid: int) -> None:
        """Read each file that the process maps, once. It must not have run submitted code."""
        with self._lock, contextlib.suppress(FileNotFoundError, ProcessLookupError):
            mapped = set(_MAPPED_FILE.findall(Path(f"/proc/{pid}/maps").read_bytes()))
            for name in mapped - self._loaded:
                _read_through(Path(os.fsdecode(name)))
            self._loaded |= mapped


def _read_through(path: Path) -> None:
    if path.is_file():
        with path.open("rb") as file, Path(os.devnull).open("wb") as sink:
            while os.sendfile(sink.fileno(), file.fileno(), None, 2**30):
                pass
