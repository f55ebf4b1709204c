"""Writes that survive a crash and that other users of the machine cannot read."""

import os
import sys
import tempfile
from collections.abc import Collection, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import IO

from wardsum.errors import WardsumError


def default_home(role: str) -> Path:
    return Path.home() / ".wardsum" / role


def chosen_home(home: Path | str | None, role: str) -> Path:
    return Path(home or os.environ.get("WARDSUM_HOME") or default_home(role)).expanduser()


def private_folder(path: Path) -> Path:
    path.mkdir(mode=0o700, parents=True, exist_ok=True)
    return path


@contextmanager
def replacing(path: Path) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` only once it is whole and on disk."""
    with tempfile.NamedTemporaryFile(dir=path.parent, prefix=".partial-", delete=False) as file:
        try:
            yield file
            file.flush()
            os.fsync(file.fileno())
            file.close()  # Windows neither renames nor deletes an open file.
            Path(file.name).replace(path)
        finally:
            with suppress(OSError):
                file.close()
            Path(file.name).unlink(missing_ok=True)
    flush(path.parent)


def flush(path: Path) -> None:
    """Put a file's content, or a folder's list of names, on disk."""
    if sys.platform == "win32" and path.is_dir():
        return  # Windows cannot open a folder, and journals its names itself.
    descriptor = os.open(path, os.O_RDWR if sys.platform == "win32" else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def write_durably(path: Path, content: bytes) -> None:
    with replacing(path) as file:
        file.write(content)


def write_folder(folder: Path, files: Mapping[str, bytes]) -> None:
    """The paths are relative, and the caller has checked them. Nothing is flushed."""
    folder.mkdir(parents=True, exist_ok=True)
    for path, content in files.items():
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(content)


def read_folder(source: Path, limit: int, skipped: Collection[str] = ()) -> dict[str, bytes]:
    """A file, or a folder's files by their relative paths, without hidden and `skipped` ones."""
    if not source.exists():
        raise WardsumError(f"There is no {source}.", "Check the path.")
    paths, pending = [], [source]
    while pending:
        if not (path := pending.pop()).is_dir():
            paths.append(path)
            continue
        if path != source and path.is_symlink():
            raise WardsumError(f"{path} is a link to a folder.", "Copy its files in instead.")
        shown = (each for each in path.iterdir() if not each.name.startswith("."))
        pending += [each for each in shown if each.name not in skipped]
    try:
        if sum(path.stat().st_size for path in paths) > limit:
            raise WardsumError(f"{source} holds over {limit >> 20} MB.", "Make it smaller.")
        root = source if source.is_dir() else source.parent
        return {path.relative_to(root).as_posix(): path.read_bytes() for path in sorted(paths)}
    except OSError as error:
        raise WardsumError(
            f"Cannot read {error.filename}: {error.strerror}.", "Check its permissions."
        ) from None


def locked(path: Path, busy: WardsumError | None = None) -> AbstractContextManager[None]:
    """Hold a lock that a crash releases. Wait for it, or raise `busy` if that is given."""
    try:
        import fcntl  # noqa: F401
    except ImportError:
        return _locked_on_windows(path, busy)
    return _locked_on_unix(path, busy)


@contextmanager
def _locked_on_unix(path: Path, busy: WardsumError | None) -> Iterator[None]:
    import fcntl

    with path.open("a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | (fcntl.LOCK_NB if busy else 0))
        except BlockingIOError:
            assert busy
            raise busy from None
        yield


@contextmanager
def _locked_on_windows(path: Path, busy: WardsumError | None) -> Iterator[None]:
    """filelock would do on Unix too, but it polls, and takes a tenth of a second to import."""
    import filelock

    lock = filelock.FileLock(path)
    try:
        held = lock.acquire(blocking=not busy)
    except filelock.Timeout:
        assert busy
        raise busy from None
    with held:
        yield
