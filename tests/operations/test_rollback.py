"""However a site goes back in time, no round is noised twice and no ε is spent twice."""

import shutil
import threading
from collections import defaultdict
from contextlib import closing, contextmanager, suppress

import pytest

import wardsum as ws
from wardsum.datasite.agent.anchor import Anchor
from wardsum.datasite.operations.backup import back_up, restore
from wardsum.datasite.site import Site
from wardsum.datasite.store.requests import Held
from wardsum.errors import WardsumError
from wardsum.protocol.board import Board
from wardsum.researcher.running.watching import Watcher
from wardsum.sandbox.choosing import own_sandbox
from wardsum.study.policy import Policy


@pytest.fixture(scope="module")
def serving():
    @contextmanager
    def serve(home):
        site, stop, ready = Site(home), threading.Event(), threading.Event()
        options = {"ready": ready.set, "sandbox": sandbox}
        (agent := threading.Thread(target=site.serve, args=[stop], kwargs=options)).start()
        with closing(site.records.database):
            try:
                assert ready.wait(120)
                yield site
            finally:
                stop.set()
                agent.join()

    with own_sandbox() as sandbox:
        yield serve


@pytest.fixture
def sent(monkeypatch):
    """Every payload that left, by its sum."""
    payloads, contribute = defaultdict(set), Board.contribute

    def watched(board, owner, name, payload):
        payloads[name].add(payload)
        contribute(board, owner, name, payload)

    monkeypatch.setattr(Board, "contribute", watched)
    return payloads


class TwoReleases(Watcher):
    def progress(self, progress, total):
        if len(progress.history) == 2:
            raise InterruptedError


def requested(consortium, site, dataset):
    researcher = consortium.researcher
    consortium.wait_for(lambda: site.email in researcher.datasets().get(dataset, ()))
    study = researcher.submit(
        ws.Study(
            name="noised",
            dataset=dataset,
            label="ill",
            sites=[site.email],
            model=ws.models.Logistic,
            rounds=3,
            encryption=ws.Masks(),
            privacy=ws.DPSGD(epsilon=1, noise="local"),
        )
    )
    consortium.wait_for(lambda: site.inbox.find(study))
    return study


@pytest.mark.parametrize("way", ["restore", "restore on a new machine", "copy back"])
def test_going_back_neither_noises_twice_nor_overspends(
    consortium, member, serving, sent, patients, tmp_path, way
):
    researcher, home = consortium.researcher, member.home
    member.set_policy(Policy(version=1, epsilon_budget=1.75))
    member.records.database.close()
    with serving(home) as site:
        site.approve(first := requested(consortium, site, "ward"))
        back_up(site, tmp_path / "backup.zip")
    shutil.copytree(home, tmp_path / "copy")
    checkpoint = researcher.party.home / "studies" / first / "checkpoint"
    start = checkpoint.read_bytes()

    with serving(home) as site:
        site.add_dataset("renamed", patients, patient_id="id")
        site.publish("renamed")
        site.approve(second := requested(consortium, site, "renamed"))
        for study in (first, second):
            with pytest.raises(InterruptedError):
                researcher.run(study, watcher=TwoReleases())
    assert len(sent) == 4

    if way != "restore":
        shutil.rmtree(home)
    if way == "copy back":
        (tmp_path / "copy").rename(home)
    else:
        assert restore(tmp_path / "backup.zip", home).ended == (first,)
    checkpoint.write_bytes(start)  # The researcher asks for the same rounds again.

    with serving(home) as site:
        with suppress(WardsumError, InterruptedError):
            researcher.run(first, watcher=TwoReleases())
        assert [len(payloads) for payloads in sent.values()] == [1] * 4
        assert site.inbox.entry(first).state == "ended"
        assert site.records.ledger.frozen
        site.reconcile()
        assert site.budget()["ward"].epsilon == pytest.approx(1.53, abs=0.02)  # Both, composed.
        third = site.inbox.entry(requested(consortium, site, "ward"))
        assert third.state == "denied"
        assert "of 1.75 is left" in third.reason
        assert site.audit.verify()


def test_a_copy_that_never_restarted_is_caught_before_its_next_release(member, tmp_path):
    with member.party.board() as board:
        original = Anchor(member.records, member.inbox, board)
        original.keep()
        copy = Site(shutil.copytree(member.home, tmp_path / "snapshot"))
        resumed = Anchor(copy.records, copy.inbox, board)
        resumed.keep()
        member.audit.add("site", "released")
        original.keep()
        copy.audit.add("site", "released")
        for _ in range(2):
            with pytest.raises(Held):
                resumed.keep()


def test_a_reconciled_restore_is_not_frozen_again_unless_it_lacks_charges(member, tmp_path):
    def frozen_on_contact(site):
        with site.party.board() as board:
            Anchor(site.records, site.inbox, board).update()
        return site.records.ledger.frozen

    def restored(name):
        restore(tmp_path / "backup.zip", tmp_path / name)
        (site := Site(tmp_path / name)).reconcile()
        return site

    back_up(member, tmp_path / "backup.zip")
    assert not frozen_on_contact(member)
    first = restored("first")
    assert not frozen_on_contact(first)
    first.reconcile({"ward": (1.5, 0)})
    assert not frozen_on_contact(first)
    assert frozen_on_contact(second := restored("second"))
    assert second.budget()["ward"].epsilon == 1.5
