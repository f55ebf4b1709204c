"""Compile the kernel once for a machine, and load it from numba's cache after that."""

import hashlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numba

# numba notices an edit to a function's own file only, so the sources' digest names the cache.
_SOURCES = sorted(Path(__file__).parent.glob("*.py"))
_DIGEST = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()[:12]


def compiled(signature: str) -> Callable[[Callable[..., None]], Any]:
    """Compile a function that allocates nothing and runs without the GIL."""

    def compile_now(function: Callable[..., None]) -> Any:
        function.__qualname__ += f"_{_DIGEST}"
        jit: Any = {"nogil": True, "_nrt": False, "no_cfunc_wrapper": True, "error_model": "numpy"}
        # numba raises these when it finds no folder to write to, or the disk is full.
        with suppress(RuntimeError, OSError), _one_process_at_a_time():
            return numba.njit(signature, cache=True, **jit)(function)
        return numba.njit(signature, **jit)(function)

    return compile_now


@contextmanager
def _one_process_at_a_time() -> Iterator[None]:
    """Of ten sites that start together, one compiles. A read-only file can be locked too."""
    try:
        import fcntl
    except ImportError:  # Windows runs no site.
        yield
        return
    with Path(__file__).open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.flock(file, fcntl.LOCK_UN)
