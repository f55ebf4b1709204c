"""The warmed server's memory on Linux, which every child inherits."""

import ctypes
import mmap
import re
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_MADV_COLLAPSE = 25
_HUGE_PAGE = 2 * 2**20
_REGION = re.compile(
    r"^(\w+)-(\w+) (\S+) \S+ \S+ \S+ *([^\n]*)$.*?^Anonymous: *(\d+).*?^Swap: *(\d+)",
    re.MULTILINE | re.DOTALL,
)

_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)


@dataclass(frozen=True)
class _Region:
    start: int
    end: int
    permissions: str
    name: str
    from_file_alone: bool


def _regions() -> Iterator[_Region]:
    described = Path("/proc/self/smaps").read_text(errors="replace")
    for start, end, permissions, name, *own in _REGION.findall(described):
        from_file_alone = name.startswith("/") and not any(map(int, own))
        yield _Region(int(start, 16), int(end, 16), permissions, name, from_file_alone)


def mapped_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()


def refuse_shared() -> None:
    for region in _regions():
        if "w" in region.permissions and "s" in region.permissions:
            raise RuntimeError(
                f"Every run would share memory that the warm-up mapped: {region.name}"
            )


def let_go_of_files() -> None:
    """Leave libraries' pages to the page cache. A child maps afresh those that it uses anyway."""
    for region in _regions():
        if region.from_file_alone and "w" not in region.permissions:
            _libc.madvise(region.start, region.end - region.start, mmap.MADV_DONTNEED)


def use_huge_pages() -> None:
    """Most of a fork and an exit is spent on page tables, and huge pages need few entries.

    This is only advice: a kernel that cannot follow it (before 6.1, say) is merely slower.
    """
    pages = ctypes.create_string_buffer(_HUGE_PAGE // resource.getpagesize())
    for region in _regions():
        if region.permissions == "rw-p" and region.name in ("", "[heap]"):
            first = region.start + -region.start % _HUGE_PAGE
            for start in range(first, region.end - _HUGE_PAGE + 1, _HUGE_PAGE):
                _libc.mincore(start, _HUGE_PAGE, pages)
                if pages.raw.count(0) < len(pages) // 2:  # Reserved but unused memory stays free.
                    _libc.madvise(start, _HUGE_PAGE, _MADV_COLLAPSE)
