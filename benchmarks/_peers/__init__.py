"""Other systems: where they are installed, and how a script runs beside them in isolation."""

import argparse
import os
import secrets
import subprocess
import sys
import tempfile
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

SCRIPTS = Path(__file__).with_name("scripts")
# A peer finds nothing to talk to but itself, and every process that it starts ends with it.
_ISOLATED = [
    *("unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"),
    *("sh", "-c", 'ip link set lo up && "$@"; exit $?', "-"),
]
_QUIET = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
}


@dataclass(frozen=True)
class Peer:
    """It pins other versions of Wardsum's dependencies, so it lives in a folder of its own."""

    name: str
    requirement: str
    package: str

    def add_option(self, parser: argparse.ArgumentParser) -> None:
        # A peer's commands name the interpreter that installed them, so each has its own copy.
        own = f"{self.name}-{zlib.crc32(sys.executable.encode()):x}"
        parser.add_argument(
            f"--{self.name}",
            type=Path,
            metavar="FOLDER",
            default=Path(__file__).parents[2] / "build" / own,
            help=f"where {self.requirement} is; if there is no such folder, pip installs it there",
        )

    def installed(self, arguments: argparse.Namespace) -> Path:
        folder: Path = getattr(arguments, self.name)
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=folder.parent) as unfinished:
                target = Path(unfinished, self.name)
                pip = [sys.executable, "-m", "pip", "install", "--no-warn-conflicts", "--target"]
                if subprocess.run([*pip, target, self.requirement], stdout=sys.stderr).returncode:
                    sys.exit(f"Could not install {self.requirement}. Give --{self.name} FOLDER.")
                target.rename(folder)
        if not (folder / self.package).is_dir():
            sys.exit(f"{self.package} is not in {folder}. Give --{self.name} a new folder.")
        return folder.absolute()


FLOWER = Peer("flower", "flwr[simulation]==1.42.0", "flwr")
NVFLARE = Peer("nvflare", "nvflare==2.9.0", "nvflare")


def run_isolated(
    script: str,
    arguments: list[object],
    folder: Path,
    installation: Path | None,
    variables: Mapping[str, str],
) -> None:
    """Run one of `SCRIPTS` in a network namespace that has only loopback, at home in `folder`."""
    peer = [installation] if installation else []
    commands = [*(each / "bin" for each in peer), Path(sys.executable).parent, os.environ["PATH"]]
    environment = {
        **os.environ,
        **_QUIET,
        **dict.fromkeys(["HOME", "FLWR_HOME", "RAY_TMPDIR"], str(folder)),
        "RAY_AUTH_TOKEN": secrets.token_hex(),
        "PATH": os.pathsep.join(map(str, commands)),
        "PYTHONPATH": os.pathsep.join(map(str, [*peer, SCRIPTS])),
        **variables,
    }
    command = [*_ISOLATED, sys.executable, SCRIPTS / script, *arguments]
    with (log := folder / "log").open("wb") as output:
        streams = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        done = subprocess.run([*map(str, command)], env=environment, cwd=folder, **streams)
    if done.returncode:
        sys.exit(f"{script} failed:\n{log.read_text(errors='replace')[-3000:]}")
