"""What a power cut leaves of a disk: each file's content as of its last sync."""

import os
import subprocess
from contextlib import suppress
from pathlib import Path

_COPIES = "SYNCED_COPIES"


def watching_syncs(folder: Path) -> dict[str, str]:
    """The environment in which processes keep, in this new folder, a copy of all that they sync."""
    folder.mkdir()
    library, source = folder / "synced.so", Path(__file__).with_name("synced.c")
    subprocess.run(["cc", "-shared", "-fPIC", "-o", library, source], check=True)
    return os.environ | {"LD_PRELOAD": str(library), _COPIES: str(folder)}


def lose_unsynced(disk: Path, keep_names: bool) -> int:
    """A file that was never synced is left empty, or else gone. Returns how many files changed."""
    changed = 0
    for folder, _, names in os.walk(disk):
        for path in (Path(folder, name) for name in names):
            with suppress(FileNotFoundError):  # A sandbox that outlived its party is tidying up.
                if path.is_file() and not path.is_symlink():
                    changed += _revert(path, keep_names)
    return changed


def _revert(path: Path, keep_name: bool) -> bool:
    about = path.stat()
    copy = Path(os.environ[_COPIES], f"{about.st_dev}-{about.st_ino}")
    if not (copy.exists() or keep_name):
        path.unlink()
        return True
    synced = copy.read_bytes() if copy.exists() else b""
    if changed := path.read_bytes() != synced:
        path.write_bytes(synced)
    return changed
