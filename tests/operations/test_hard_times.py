"""Power cuts, a full disk, a new route, and opt-out lists as people save them."""

import os
import subprocess
import sys
import threading
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path
from types import SimpleNamespace

import pytest

import wardsum as ws
from tests.ward import Ward
from wardsum.datasite.agent.serving import StudyServing
from wardsum.datasite.site import Site
from wardsum.errors import WardsumError
from wardsum.protocol import wire
from wardsum.researcher.planning.plan import terms_of
from wardsum.study.request import REQUEST
from wardsum.study.terms import Script

READER = "group@university.example"


@pytest.fixture
def numbered(site, tmp_path):
    rows = [f"{9990000000 + n * 11},{30 + n * 7 % 11 * 5}" for n in range(24)]
    (tmp_path / "cohort.csv").write_text("\n".join(["mrn,age", *rows]))
    site.add_dataset("cohort", tmp_path / "cohort.csv", patient_id="mrn")

    def opt_out(text, **options):
        (tmp_path / "list.txt").write_text(text)
        return site.opt_out("cohort", tmp_path / "list.txt", **options)

    return opt_out


@pytest.mark.parametrize(
    "text",
    [
        "9990000011,\n9990000022,\n",
        "999 000 0011\n999-000-0022\n",
        '"9,990,000,011"\n"9,990,000,022"\n',
        'Name;MRN\nAda;"9990000011"\n\nBo;9990000022.0\n',
    ],
)
def test_an_opt_out_list_withdraws_its_patients(site, numbered, text):
    assert numbered(text) == (2, 2)
    assert not {"9990000011", "9990000022"} & set(site.datasets.table("cohort").patient_ids)


@pytest.mark.parametrize(
    ("text", "allow_absent"),
    [
        ("9.99E+09\n9.99E+09\n", True),
        ("9990000011,Ada\n", True),
        ("9.990.000.011\n", True),
        ("4.000\n", True),
        ("\n", True),
        ("9990000011\n9990000023\n", False),
    ],
)
def test_or_else_it_fails_and_is_not_audited(site, numbered, text, allow_absent):
    head = site.audit.head()
    with pytest.raises(WardsumError):
        numbered(text, allow_absent=allow_absent)
    assert site.audit.head() == head and len(site.datasets.table("cohort")) == 24


def test_a_power_cut_after_adding_and_publishing_loses_nothing(site, patients, monkeypatch):
    before, flushed, fsync = set(site.home.glob("syftbox/**/*")), set(), os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: flushed.add(os.fstat(file).st_ino) or fsync(file))
    site.add_dataset("second", patients, patient_id="id")
    site.publish("second")
    written = set(site.home.glob("syftbox/**/*")) - before
    assert len(written) > 5 and {path.stat().st_ino for path in written} <= flushed


@pytest.mark.parametrize("content", [b"", b"\0" * 64])
def test_a_damaged_dataset_stops_no_other_and_can_be_added_again(site, patients, content):
    site.add_dataset("second", patients, patient_id="id")
    for name in ("ward", "second"):
        site.publish(name)
    for path in site.home.glob("syftbox/**/second/*"):
        path.write_bytes(content)
    assert [offer.name for offer in site.datasets.catalogs([READER])[READER].offers] == ["ward"]
    site.datasets.check(site.datasets.get("ward"))
    with pytest.raises(WardsumError, match="second"):
        site.datasets.check(site.datasets.get("second"))
    site.remove_dataset("second")
    assert not list(site.home.glob("syftbox/**/second"))
    site.add_dataset("second", patients, patient_id="id")
    assert len(site.datasets.table("second")) == 120


def test_doctor_names_a_damaged_dataset(command, member, monkeypatch):
    monkeypatch.setattr("wardsum.datasite.operations.doctor._Doctor.sandbox", lambda _: "")
    next(member.home.glob("syftbox/**/rows-*")).write_bytes(b"")
    (failed,) = [check for check in command(member.home, "doctor")[1]["checks"] if not check["ok"]]
    assert failed["check"] == "datasets" and "ward" in failed["detail"]


def test_a_repeating_id_needs_the_owners_word(command, site, tmp_path):
    rows = [f"A{n // 4},{30 + n * 7 % 53}" for n in range(120)]
    (path := tmp_path / "visits.csv").write_text("\n".join(["patient_id,age", *rows]))
    assert "--independent-rows" in str(command(site.home, "add-dataset", "visits", path)[1])
    assert command(site.home, "add-dataset", "visits", path, "--independent-rows")[0] == 0
    units = {name: a["unit"] for name, a in command(site.home, "budget")[1]["datasets"].items()}
    assert units == {"visits": "row", "ward": "patient"}
    assert site.update_dataset("visits", path, patient_id="patient_id").unit == "patient"


ON_A_FULL_DISK = """
import contextlib, pathlib, sys
from tests.ward import Ward
from wardsum.datasite.site import Site
from wardsum.datasite.store.reserve import hold_back

disk = pathlib.Path(sys.argv[1])
ward = Ward(disk, None)
study, home = ward.approved().id, ward.site.home
hold_back(home)
ward.site.records.database.close()

def fill():
    with contextlib.suppress(OSError), open(disk / "filler", "ab", 0) as file:
        while True:
            file.write(bytes(4096))

fill()
site = Site(home)
fill()
site.pause()
fill()
print(site.revoke(study).state, site.records.paused, site.audit.verify() > 0)
"""


@pytest.mark.slow
def test_pause_and_revoke_work_on_a_full_disk(tmp_path):
    mounting = ["unshare", "--map-root-user", "--mount", "sh", "-c"]
    mount = 'mount -t tmpfs -o size=32m none "$0"'
    if subprocess.call([*mounting, mount, tmp_path]):
        pytest.skip("this machine does not let a test mount a small disk of its own")
    words = [*mounting, f'{mount} && "$1" -c "$2" "$0"', tmp_path, sys.executable, ON_A_FULL_DISK]
    ran = subprocess.run(words, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert ran.stdout == "revoked True True\n", ran.stderr


@contextmanager
def serving(site, sandbox):
    stop, ready = threading.Event(), threading.Event()
    options = {"ready": ready.set, "sandbox": sandbox}
    thread = threading.Thread(target=Site(site.home).serve, args=[stop], kwargs=options)
    thread.start()
    try:
        yield ready
    finally:
        stop.set()
        thread.join()


def test_a_running_agent_notices_a_new_join(consortium, member, site_sandbox):
    def offered():
        return [name for name, at in consortium.researcher.datasets().items() if member.email in at]

    with serving(member, site_sandbox) as ready:
        assert ready.wait(60)
        consortium.aggregator.remove(member.email)
        member.party.replace_key()
        member.party.join(consortium.aggregator.invite(member.email, "site"))
        roster = consortium.researcher.party.roster
        roster.pin([member.party.card], replacing=[roster.cards()[member.email]])
        consortium.wait_for(offered, 60)


def test_a_scripts_released_files_wait_while_the_site_is_paused(consortium, member, site_sandbox):
    researcher = consortium.researcher
    source = "import os\nos.makedirs('outputs', exist_ok=True)\nopen('outputs/a', 'w').write('1')"
    said = {"name": "count", "purpose": "", "ethics_ref": "", "dataset": "ward"}
    email = researcher.party.card.email
    offers = {member.email: member.datasets.catalogs([email])[email].offers[0]}
    cards = {member.email: member.party.card}
    terms = Script(**dict(terms_of(researcher.party.card, cards, offers, 1, **said)), source=source)
    signed = researcher.party.identity.sign(REQUEST, terms.to_bytes())
    request = member.approve(member.inbox.receive(signed, researcher.party.card).id).id
    member.scripts.run(request, site_sandbox)
    member.release(request)
    member.pause()
    with serving(member, site_sandbox) as ready, researcher.party.board() as board:
        assert ready.wait(60)  # It has been through all its work once.
        assert board.read(member.party.card, f"outputs/{request}", 1000) is None
        member.pause(False)
        consortium.wait_for(lambda: board.read(member.party.card, f"outputs/{request}", 1000), 60)


def test_a_call_that_meets_a_wrong_clock_is_fetched_again(consortium, ward, monkeypatch):
    site, study, reads = ward.site, ward.approved().id, []
    site.party.join(consortium.aggregator.invite(site.email, "site"))
    monkeypatch.setattr(wire, "time", SimpleNamespace(time=lambda: time.time() + 86_400))
    monkeypatch.setattr("wardsum.datasite.agent.serving._FAULT_SECONDS", 0.01)
    with site.party.board() as board:
        read = board.read
        board.read = lambda *arguments: reads.append(arguments) or read(*arguments)
        thread = StudyServing(site, study, board, ward.sandbox, None, lambda: None)
        thread.call("first")
        thread.start()
        try:
            consortium.wait_for(lambda: len(reads) > 1, 20)
        finally:
            thread.end()
            thread.join()
    consortium.aggregator.remove(site.email)


@pytest.mark.slow
def test_agents_tell_a_site_that_it_is_set_apart(consortium, tmp_path, site_sandbox, command):
    ward, table = Ward(tmp_path, site_sandbox, sites=4), {"model": None, "analysis": ws.TableOne()}
    *others, joining = ward.sites
    ward.approved(sites=[site.email for site in others], **table)
    study = ward.submit(**table).id
    with ExitStack() as stack:
        for site in (ward.site, joining):
            site.party.join(consortium.aggregator.invite(site.email, "site"))
            stack.callback(consortium.aggregator.remove, site.email)
            stack.enter_context(serving(site, site_sandbox))
        consortium.wait_for(lambda: joining.review(study).overlaps, 60)
        for site in (ward.site, joining):
            assert command(site.home, "approve", study)[0] == 1
            assert command(site.home, "approve", study, "--override", "Decision 15")[0] == 0
        request = ward.site.inbox.request(study)
        consortium.wait_for(lambda: not ward.site.inbox.overlaps.awaited(request), 60)


def test_update_dataset_asks_before_it_publishes_a_new_size(
    command, site, patients, tmp_path, monkeypatch
):
    site.publish("ward")
    (fewer := tmp_path / "fewer.csv").write_text("\n".join(patients.read_text().split("\n")[:41]))
    monkeypatch.setattr("typer.confirm", lambda *_, **__: False)
    assert "Not confirmed" in command(site.home, "update-dataset", "ward", fewer)[1]["error"]
    assert site.datasets.get("ward").patients == 120
    assert command(site.home, "update-dataset", "ward", fewer, "--yes")[1]["patients"] == 40
    assert command(site.home, "clear-alerts")[1] == {"cleared": []}
