"""A machine for each party: a network namespace, a small disk, and a process that is restarted.

Only for a process that has namespaces of its own, which take all of this with them when it ends.
"""

import os
import subprocess
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from .power import lose_unsynced

HUB = "10.77.0.1"


def _do(command: str, *more: object) -> None:
    subprocess.run([*command.split(), *map(str, more)], check=True)


def make_hub() -> None:
    _do("mount -t tmpfs none /run")  # where `ip netns` keeps its names
    _do("ip link set lo up")
    _do(f"ip address add {HUB}/32 dev lo")


class Machine:
    def __init__(self, folder: Path, name: str, number: int) -> None:
        self.name, self.address, self._link = name, f"10.77.{number}.2", f"to{number}"
        self._disk, self.log = folder / name, folder / f"{name}.log"
        self.home = self._disk / "home"
        self._disk.mkdir()
        _do("mount -t tmpfs -o size=64m none", self._disk)
        (self._disk / "tmp").mkdir()
        _do(f"ip netns add {name}")
        _do(f"ip link add {self._link} type veth peer name out netns {name}")
        _do(f"ip address add 10.77.{number}.1/24 dev {self._link}")
        _do(f"ip link set {self._link} up")
        _do(f"ip -n {name} address add {self.address}/24 dev out")
        _do(f"ip -n {name} link set out up")
        _do(f"ip -n {name} route add default via 10.77.{number}.1")
        self.process: subprocess.Popen[bytes] | None = None
        self.command: list[str] = []
        self._cut, self._full = threading.Lock(), threading.Lock()
        # Held by whatever uses its disk from outside, and by a power cut.
        self.powered, self.files_reverted = threading.Lock(), 0

    def start(self, *arguments: str) -> None:
        """Run `wardsum` with these arguments, or with the same as last time."""
        self.command = list(arguments) or self.command
        wardsum = [sys.executable, "-m", "wardsum", *self.command, "--home", str(self.home)]
        with self.powered, self.log.open("ab") as log:
            self.process = subprocess.Popen(
                ["nsenter", f"--net=/run/netns/{self.name}", *wardsum],
                stdout=log,
                stderr=log,
                env=os.environ | {"TMPDIR": str(self._disk / "tmp")},
            )

    @property
    def running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    def kill(self) -> None:
        if process := self.process:
            process.kill()
            process.wait()

    def cut_power(self, keep_names: bool) -> None:
        with self.powered:
            if self.running:
                self.kill()
                with self._full:
                    self.files_reverted += lose_unsynced(self._disk, keep_names)

    @contextmanager
    def cut_off(self) -> Iterator[None]:
        """Its packets vanish, both ways."""
        with self._cut:
            _do(f"ip link set {self._link} down")
            yield
            _do(f"ip link set {self._link} up")

    @contextmanager
    def disk_full(self) -> Iterator[None]:
        """Its home and its temporary files alike."""
        with self._full:
            with (self._disk / "ballast").open("wb", buffering=0) as ballast, suppress(OSError):
                while ballast.write(bytes(2**20)):
                    pass
            yield
            (self._disk / "ballast").unlink()
