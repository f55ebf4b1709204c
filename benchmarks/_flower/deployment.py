"""Flower's deployment runtime on loopback, without TLS: a SuperLink, and a SuperNode a site."""

import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import ExitStack, suppress
from pathlib import Path

import tomli_w

HERE = Path(__file__).parent
_PATIENCE_SECONDS = 600  # For starting, and for each round.
_SETTINGS = {
    "FLWR_TELEMETRY_ENABLED": "0",
    "FLWR_DISABLE_UPDATE_CHECK": "1",
    "FLWR_DISABLE_RUNTIME_DEPENDENCY_INSTALLATION": "1",
    "FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.25",  # The default is 1.
    # As in Wardsum's sandbox.
    **dict.fromkeys(["OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS"], "1"),
}


class Deployment(ExitStack):
    """On leaving the block, every process that it started is gone, with those that they started."""

    def __init__(self, folder: Path, flower: Path) -> None:
        super().__init__()
        self._folder = folder
        self._processes: dict[Path, subprocess.Popen[bytes]] = {}
        commands = f"{flower / 'bin'}{os.pathsep}{os.environ['PATH']}"
        self._environment = os.environ | _SETTINGS | {"PATH": commands, "PYTHONPATH": str(flower)}

    def run(self, settings: dict[str, int | str], forking: bool) -> list[float]:
        """Run the app, and return the time at which each round ended."""
        link, *ports = _free_ports(1 + int(settings["sites"]))
        address, loopback = f"127.0.0.1:{link}", ["--insecure", "--host", "127.0.0.1", "--port"]
        api = ["--insecure", "--runtime-api-address"]
        # Left to itself, the SuperLink would start its SuperExec outside its process group.
        self._start("link", "flower-superlink", *loopback, link, "--isolation", "process")
        self._wait_for(lambda: _listens(link))  # A SuperNode that is early backs off.
        self._start("executor", "flower-superexec", *api, address)
        for number, port in enumerate(ports):
            node = [*loopback, port, "--superlink", address, "--node-config", f"number={number}"]
            isolation = "process" if forking else "subprocess"
            self._start(f"node-{number}", "flower-supernode", *node, "--isolation", isolation)
            if forking:
                executor = sys.executable, "-P", HERE / "forking.py"
                self._start(f"executor-{number}", *executor, *api, f"127.0.0.1:{port}")
        (home := self._folder / "researcher").mkdir()
        connection = {"superlink": {"peer": {"address": address, "insecure": True}}}
        (home / "config.toml").write_text(tomli_w.dumps(connection))
        (chosen := home / "run.toml").write_text(tomli_w.dumps(settings))
        self._start(home.name, "flwr", "run", HERE / "app", "peer", "-c", chosen, "--stream")
        report = self._folder / "rounds.json"
        self._wait_for(report.exists, _PATIENCE_SECONDS * (1 + int(settings["rounds"])))
        rounds = json.loads(report.read_text())
        if [each["sites"] for each in rounds] != [len(ports)] * int(settings["rounds"]):
            sys.exit(f"Flower left out a site or a round: {rounds}\n{_last_words(home)}")
        return [each["end"] for each in rounds]

    def _start(self, name: str, *command: object) -> None:
        (home := self._folder / name).mkdir(exist_ok=True)
        with (home / "log").open("wb") as log:
            process = self._processes[home] = subprocess.Popen(
                list(map(str, command)),
                env=self._environment | {"FLWR_HOME": str(home)},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                start_new_session=True,  # Like Wardsum's parties: Linux shares CPU by session.
            )
        self.callback(_end, process)

    def _wait_for(self, condition: Callable[[], bool], seconds: float = _PATIENCE_SECONDS) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            for home, process in self._processes.items():
                if process.poll() is not None and not condition():
                    sys.exit(f"Flower's {home.name} stopped:\n{_last_words(home)}")
            if time.monotonic() > deadline:
                sys.exit("Flower stopped answering.")
            time.sleep(0.05)


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()


def _last_words(home: Path) -> str:
    return (home / "log").read_text(errors="replace")[-3000:]


def _free_ports(count: int) -> list[int]:
    with ExitStack() as stack:
        held = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in held]


def _listens(port: int) -> bool:
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", port))
