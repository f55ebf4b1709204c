"""Flower's deployment runtime without TLS, stock|forking: a SuperLink, and a SuperNode a site."""

import os
import socket
import subprocess
import sys
import time
from pathlib import Path

import tomli_w
import trial

HERE = Path(__file__).parent
# The network namespace is this script's own, so every port is free.
LINK_PORT, FIRST_NODE_PORT = 9000, 9100
_PATIENCE_SECONDS = 600  # For starting, and for each round.

_processes = {}


def start(name, *command):
    (home := trial.FOLDER / name).mkdir(exist_ok=True)
    # Like Wardsum's parties, each has a session, by which Linux shares out the processors.
    _processes[name] = subprocess.Popen(
        list(map(str, command)), env=os.environ | {"FLWR_HOME": str(home)}, start_new_session=True
    )


def wait_for(condition, seconds=_PATIENCE_SECONDS):
    deadline = time.monotonic() + seconds
    while not condition():
        for name, process in _processes.items():
            if process.poll() is not None and not condition():
                sys.exit(f"Flower's {name} stopped.")
        if time.monotonic() > deadline:
            sys.exit("Flower stopped answering.")
        time.sleep(0.1)


def link_listens():
    with socket.socket() as probe:
        return not probe.connect_ex(("127.0.0.1", LINK_PORT))


def main(forking):
    if forking:  # It also waits less between looks for work. The default is one second.
        os.environ |= {"FLWR_SUPEREXEC_TASK_POLL_INTERVAL": "0.25", "TRIAL_PROMPTLY": "1"}
    link, loopback = f"127.0.0.1:{LINK_PORT}", ["--insecure", "--host", "127.0.0.1", "--port"]
    start("link", "flower-superlink", *loopback, LINK_PORT)
    wait_for(link_listens)  # A SuperNode that is early backs off.
    for number, port in enumerate(range(FIRST_NODE_PORT, FIRST_NODE_PORT + trial.SITES)):
        node = [*loopback, port, "--superlink", link, "--node-config", f"partition-id={number}"]
        isolation = "process" if forking else "subprocess"
        start(f"node-{number}", "flower-supernode", *node, "--isolation", isolation)
        if forking:
            api = "--insecure", "--runtime-api-address", f"127.0.0.1:{port}"
            start(f"executor-{number}", sys.executable, HERE / "flower_forking.py", *api)
    (home := trial.FOLDER / "researcher").mkdir()
    connection = {"superlink": {"peer": {"address": link, "insecure": True}}}
    (home / "config.toml").write_text(tomli_w.dumps(connection))
    start(home.name, "flwr", "run", HERE / "app", "peer", "--stream")
    wait_for((trial.FOLDER / "finished").exists, _PATIENCE_SECONDS * (1 + trial.ROUNDS))


if __name__ == "__main__":
    main(sys.argv[1] == "forking")
