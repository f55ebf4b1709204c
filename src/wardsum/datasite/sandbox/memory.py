"""The warmed server's memory on Linux, which every child inherits."""

import ctypes
import resource
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

_MADV_COLLAPSE = 25
_HUGE_PAGE = 2 * 2**20

_libc = ctypes.CDLL(None)
_libc.madvise.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)
_libc.mincore.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_char_p)


@dataclass(frozen=True)
class _Region:
    start: int
    end: int
    permissions: str
    name: str


def _regions() -> Iterator[_Region]:
    for line in Path("/proc/self/maps").read_text().splitlines():
        span, permissions, _, _, _, *name = line.split(maxsplit=5)
        start, end = (int(address, 16) for address in span.split("-"))
        yield _Region(start, end, permissions, "".join(name))


def mapped_bytes() -> int:
    return int(Path("/proc/self/statm").read_text().split()[0]) * resource.getpagesize()


def refuse_shared() -> None:
    for region in _regions():
        if "w" in region.permissions and "s" in region.permissions:
            raise RuntimeError(
                f"Every run would share memory that the warm-up mapped: {region.name}"
            )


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
