import shutil
import socket
import time
from types import SimpleNamespace
from unittest.mock import MagicMock

import pytest

from tests.hosts import without_landlock
from wardsum.datasite.agent.anchor import Anchor
from wardsum.datasite.operations import doctor
from wardsum.protocol import board

CHECKS = ["network", "clock", "sandbox", "disk", "datasets", "roster", "audit", "ledger"]


@pytest.fixture
def failures(command, member, monkeypatch):
    """The sandbox takes seconds to start, so here it fails at once and is left out."""
    monkeypatch.setattr("wardsum.sandbox.choosing.confinement_problem", lambda: "No Landlock.")

    def failed():
        status, answer = command(member.home, "doctor")
        found = {check["check"]: check for check in answer["checks"] if not check["ok"]}
        assert (status, answer["ok"]) == (1, False)
        assert all(check["remedy"] for check in found.values())
        assert "No Landlock" in found.pop("sandbox")["detail"]
        return {name: check["detail"] for name, check in found.items()}

    return failed


def test_a_healthy_site_passes(command, member):
    status, answer = command(member.home, "doctor")
    assert [(c["check"], c["ok"]) for c in answer["checks"]] == [(name, True) for name in CHECKS]
    assert status == 0


def test_every_problem_is_named_in_one_run(member, failures):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        url = f"https://127.0.0.1:{deaf.getsockname()[1]}"
        route = member.party.route.model_copy(update={"url": url})
        (member.home / "aggregator.json").write_bytes(route.to_bytes())
        member.home.chmod(0o755)
        (member.home / "roster.json").unlink()
        member.records.ledger.freeze(True, "site", "of a restore")
        member.records.database.execute("DELETE FROM audit WHERE number = 1")
        found = failures()
    assert "Cannot reach" in found["network"]
    assert "cannot be compared" in found["clock"]
    assert "Other users" in found["disk"]
    assert "No researcher" in found["roster"]
    assert "entry 1 was removed" in found["audit"]
    assert "because of a restore" in found["ledger"]


def test_a_removed_member_and_a_full_disk(consortium, member, failures, monkeypatch):
    consortium.aggregator.remove(member.email)
    monkeypatch.setattr(doctor, "NEEDED_MIB", 2**40)
    assert failures().keys() == {"network", "disk"}


def test_a_wrong_clock(failures, monkeypatch):
    class Ahead:
        time = staticmethod(lambda: time.time() + 1000)

    monkeypatch.setattr(board, "time", Ahead)
    found = failures()
    assert found.keys() == {"clock"}
    assert "ahead of" in found["clock"]


def test_a_damaged_database(member, failures):
    member.records.database.close()
    (member.home / "site.db").write_bytes(b"junk" * 1000)
    found = failures()
    assert found.keys() == {"disk", "datasets", "audit", "ledger"}
    assert "database is damaged" in found["disk"]


def test_a_tail_cut_together_with_its_head_file(member, failures, tmp_path):
    earlier = shutil.copy(member.home / "audit-head.json", tmp_path)
    member.pause()
    with member.party.board() as aggregator:
        Anchor(member.records, member.inbox, aggregator).update()
    member.records.database.execute(
        "DELETE FROM audit WHERE number = ?", member.audit.head().number
    )
    shutil.copy(earlier, member.home)
    assert "rolled back" in failures()["audit"]


@pytest.mark.parametrize(
    ("mounts", "named"),
    [
        ([("above", "nfs4")], "nfs4"),
        ([("home", "autofs"), ("home", "fuse.sshfs")], "sshfs"),
        ([("home", "ext4"), ("above", "cifs")], None),
        ([("beside", "nfs")], None),
    ],
)
def test_a_home_on_a_network_file_system(member, failures, monkeypatch, mounts, named):
    places = {"home": member.home, "above": member.home.parent, "beside": str(member.home)[:-1]}
    table = [SimpleNamespace(mountpoint=str(places[place]), fstype=kind) for place, kind in mounts]
    monkeypatch.setattr("psutil.disk_partitions", lambda all: table)
    found = failures()
    assert f"network file system ({named})" in found["disk"] if named else not found


@pytest.mark.slow
def test_a_machine_without_landlock_passes_and_is_told_what_it_lacks(member):
    findings = {
        found.check: found for found in without_landlock(lambda: doctor.examine(member.home))
    }
    assert all(found.ok for found in findings.values())
    assert "scripts are refused" in findings["sandbox"].detail


def test_a_gpu_is_tried_only_where_a_policy_uses_one(member, monkeypatch):
    def sandbox():
        return next(found for found in doctor.examine(member.home) if found.check == "sandbox")

    monkeypatch.setattr(doctor, "site_sandbox", MagicMock())
    monkeypatch.setattr(doctor, "working_gpu", lambda: "Model 9")
    assert "Model 9" not in sandbox().detail
    member.set_policy(member.policy().changed(use_gpu=True))
    assert "trained on the GPU, Model 9" in sandbox().detail
