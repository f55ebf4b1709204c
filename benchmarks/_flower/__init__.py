"""Flower needs an older uvicorn than Wardsum does, so it lives in a folder of its own."""

import argparse
import subprocess
import sys
import tempfile
import zlib
from pathlib import Path

REQUIREMENT = "flwr==1.42.0"


def add_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--flower",
        type=Path,
        metavar="FOLDER",
        # Flower's commands name the interpreter that installed them, so each has its own copy.
        default=Path(__file__).parents[2] / f"build/flower-{zlib.crc32(sys.executable.encode()):x}",
        help=f"where {REQUIREMENT} is; if there is no such folder, pip installs it there",
    )


def installed(folder: Path) -> Path:
    if not folder.exists():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent) as unfinished:
            target = Path(unfinished, "flower")
            pip = [sys.executable, "-m", "pip", "install", "--no-warn-conflicts", "--target"]
            if subprocess.run([*pip, target, REQUIREMENT], stdout=sys.stderr).returncode:
                sys.exit(f"Could not install {REQUIREMENT}. Give its folder with --flower.")
            target.rename(folder)
    if not (folder / "flwr").is_dir():
        sys.exit(f"Flower is not in {folder}. Give --flower a new folder to install it there.")
    return folder.absolute()
