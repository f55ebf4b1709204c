"""How much a method may release, and how much of a site's rows it holds at once."""

from collections.abc import Iterator

MAX_VALUES = 5_000_000
_CELLS_AT_ONCE = 1 << 18


def too_large(method: str, size: int, remedy: str) -> list[str]:
    if size <= MAX_VALUES:
        return []
    return [
        f"{method} would release {size:,} values a round; the limit is {MAX_VALUES:,}. {remedy}"
    ]


def blocks(rows: int, width: int) -> Iterator[slice]:
    step = max(1, _CELLS_AT_ONCE // width)
    return (slice(start, min(start + step, rows)) for start in range(0, rows, step))
