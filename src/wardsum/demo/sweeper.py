"""Deletes a launched consortium's folder when its notebook ends, even if that was killed."""

import shutil
import sys
import time
from pathlib import Path

_SECONDS = 15


def main(folder: Path) -> None:
    sys.stdin.buffer.read()
    # The parties stop at the same signal, and may write a last file meanwhile.
    for _ in range(_SECONDS):
        if not folder.exists():
            return
        shutil.rmtree(folder, ignore_errors=True)
        time.sleep(1)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
