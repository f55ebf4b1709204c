"""The guided command, and then the owner's client on that site with no agent serving."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import wardsum as ws
from tests.ward import patients
from wardsum.protocol.roster import RosterFile

pytestmark = pytest.mark.slow

SCRIPT = """
import syft as sy
open("outputs/lines", "w").write(str(len(open(sy.resolve_dataset_file_path("ward")).readlines())))
"""


def test_one_command_goes_from_an_invitation_to_a_serving_site(lab, ds, here):
    invitation = lab.aggregator.invite("data@new.example", "site")
    command = [sys.executable, "-m", "wardsum", "site", "setup", "--home", "new", "--json"]
    first = subprocess.run([*command, invitation], input=b"St Olav\n\n", capture_output=True)
    assert "no researcher is pinned yet" in json.loads(first.stdout)["error"]
    site, researcher = ws.Site("new"), lab.researcher.party
    assert site.party.card.fingerprint in first.stderr.decode()

    Path("roster.json").write_bytes(RosterFile(cards=(researcher.card,)).to_bytes())
    researcher.roster.pin([site.party.card])
    patients(40, 1).to_csv("Ward.csv", index=False)
    answers = ["roster.json", "y", "", "Ward.csv", "", "mrn", "", "y", ""]
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    with subprocess.Popen([*command, "--bind", "127.0.0.1:0"], text=True, **pipes) as second:
        try:
            second.stdin.write("\n".join(answers))
            second.stdin.flush()
            serving = json.loads(second.stdout.readline())
            offered = lab.researcher.datasets()
        finally:
            second.terminate()
            said = second.communicate()[1]
    assert serving.get("email") == "data@new.example", said
    assert offered["ward"]["data@new.example"].unit == "patient"
    assert researcher.card.fingerprint in said and "ok     sandbox" in said

    Path("lines.py").write_text(SCRIPT)
    ds.submit_python_job("data@new.example", "lines.py")
    do = ws.login_do("new")
    do.jobs["lines"].approve()
    assert do.jobs["lines"].status == "approved" and site.outputs(do.jobs[0].id) is None
    do.process_approved_jobs(share_outputs_with_submitter=True)
    assert ds.jobs["lines"].output_paths[0].read_text() == "41"
