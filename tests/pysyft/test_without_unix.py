"""A researcher's commands, in a Python from which what Windows lacks has been taken."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from wardsum.protocol.party import Party
from wardsum.protocol.roster import RosterFile

pytestmark = pytest.mark.slow

# All in one process, to load torch once. It and Syft's portalocker go by the system's name.
DRIVER = """
import json, os, socket, sys
import portalocker, torch
for name in ("fcntl", "resource", "uvloop"):
    sys.modules[name] = None
for name in ("fork", "forkpty", "register_at_fork", "killpg", "setpgid", "pread", "pwrite"):
    delattr(os, name)
del socket.send_fds, socket.recv_fds

from wardsum.cli.main import app
for line in sys.stdin:
    try:
        app([*json.loads(line), "--json"], standalone_mode=False)
    except Exception as error:
        print(json.dumps({"error": repr(error)}), flush=True)
"""
STUDY = """
import wardsum as ws

@ws.training_function
def train(model, data, round):
    print("training")
    ws.fit(model, data, round)

study = ws.Study(
    name="portable", dataset="breast-cancer", label="diagnosis", model=ws.models.Logistic,
    train=train, rounds=2,
)
"""
SCRIPT = """
import syft as sy
open("outputs/size", "w").write(open(sy.resolve_dataset_file_path("breast-cancer")).readline())
"""


def test_a_researcher_needs_no_fcntl_resource_fork_or_uvloop(lab, here):
    Path("study.py").write_text(STUDY)
    Path("script.py").write_text(SCRIPT)
    Path("roster.json").write_bytes(
        RosterFile(cards=tuple(site.party.card for site in lab.sites)).to_bytes()
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", DRIVER], **pipes) as driver:

        def researcher(*arguments):
            command = ["researcher", *arguments, "--home", "home"]
            print(json.dumps(command), file=driver.stdin, flush=True)
            answer = json.loads(driver.stdout.readline())
            assert "error" not in answer
            return answer

        invitation = lab.aggregator.invite("windows@org.com", "researcher")
        researcher("setup", invitation, "--name", "W", "--roster", "roster.json", "--yes")
        for number, site in enumerate(lab.sites):
            site.party.roster.pin([Party.open(Path("home"), "researcher").card])
            lab.login_do(number).sync()
        assert len(researcher("datasets", "--mock", "mock")["datasets"]) >= 3
        assert "training" in researcher("try", "study.py")["log"]
        assert researcher("try", "script.py")["files"]["size"] > 100
        study = researcher("submit", "study.py")["id"]
        lab.approve(study)
        assert researcher("run", study, "--save", "model")["auc"] > 0.9
        assert researcher("status", study)["state"] == "done"
        assert Path(researcher("report", study)["report"]).exists()
        script = researcher("submit-script", "script.py")["id"]
        assert researcher("cancel", script)["state"] == "cancelled"
        assert len(researcher("list")["studies"]) == 2
    for site in lab.sites:
        site.party.roster.unpin("windows@org.com")
