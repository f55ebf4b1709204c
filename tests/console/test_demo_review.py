"""`wardsum demo --review`, decided in its console."""

import json
import re
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import psutil
import pytest

from tests.console.visitor import Visitor

pytestmark = pytest.mark.slow


def read_until(process, words):
    said = ""
    while words not in said:
        said += (line := process.stderr.readline())
        assert line, said
    return said


@contextmanager
def approved_demo(*options):
    command = [sys.executable, "-m", "wardsum", "demo", "--review", "--rounds", "2", *options]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([*command, "--encryption", "masks"], **pipes) as process:
        try:
            said = read_until(process, "wardsum site deny")
            children = psutil.Process(process.pid).children(recursive=True)
            console, dashboard = re.findall(
                r"(http://[\d.:]+)(\S+)\s+Log in as (\w+) with (\S+)", said
            )
            with Visitor(dashboard[0]) as researcher, Visitor(console[0]) as owner:
                researcher.log_in(*dashboard[2:])
                assert "awaiting approval" in researcher.get(dashboard[1]).text
                owner.log_in(*console[2:])
                owner.send_form(f"{console[1]}/approve", digest=owner.field(console[1], "digest"))
                yield process, owner
            assert process.wait(120) == 0
            alive = psutil.wait_procs(children, 30)[1]
            assert not [child for child in alive if child.status() != psutil.STATUS_ZOMBIE]
        finally:
            process.terminate()


def test_it_stays_up_for_a_diagnosis():
    with approved_demo() as (process, owner):
        said = read_until(process, "Ctrl-C stops")
        samples = Path(re.search(r"try it on are in (.*)", said)[1])
        page = re.search(r"/diagnose/\w+", said)[0]
        answers = owner.send_form(page, files={"files": (samples.name, samples.read_bytes())})
        assert "<strong>malignant</strong>" in answers.text
        process.send_signal(signal.SIGTERM)  # The command treats it as Ctrl-C.
        assert "Federated" in process.stdout.read()
    assert not samples.exists()


def test_with_json_it_ends_by_itself():
    with approved_demo("--json") as (process, _):
        assert json.loads(process.stdout.read())["rounds"] == 2
