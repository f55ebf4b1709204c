"""A SuperExec that forks a warm process for each message, as Wardsum's sandbox does.

Flower 1.42 starts a new interpreter for each, and has no setting for this. It shows what is left
of the difference without that cost.
"""

import os
import signal
import sys
from typing import Any

import torch
from flwr.supercore.cli import flower_superexec
from flwr.supercore.superexec.executor.subprocess_executor import SubprocessExecutor
from flwr.supercore.superexec.executor.types import LaunchResult
from flwr.supernode.runtime.run_clientapp import run_clientapp
from network import CLASSES, INPUTS, Network, five_steps


def launch(_: SubprocessExecutor, task: Any) -> LaunchResult:
    if not os.fork():
        try:
            run_clientapp(task.runtime_api_address, task.token, task.insecure)
        finally:
            os._exit(0)
    return LaunchResult.accepted()


if __name__ == "__main__":
    five_steps(Network(), torch.zeros(2, INPUTS), torch.zeros(2, CLASSES))  # Loads all of torch.
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    SubprocessExecutor.launch = launch
    sys.exit(flower_superexec())
