"""Real processes: cut-short submissions, older folders, dead sites and ended studies."""

import shutil
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch

import wardsum as ws
from tests.ward import add_patients, patients, study
from wardsum.cli.main import main
from wardsum.demo.consortium import Consortium
from wardsum.errors import WardsumError
from wardsum.learning.tensors import digest_of
from wardsum.protocol.board import Board
from wardsum.researcher.running.store import Stored
from wardsum.researcher.running.watching import Watcher

pytestmark = pytest.mark.slow


class Halt(Exception):  # noqa: N818
    pass


class Until(Watcher):
    """Ends `run` after so many releases, or when it has waited long."""

    def __init__(self, releases=None):
        self.releases = releases

    def progress(self, progress, total):
        if self.releases and len(progress.history) >= self.releases:
            raise Halt

    def waiting(self, why):
        if why.startswith("waiting for") and not self.releases:
            raise Halt(why)


@pytest.fixture(scope="module")
def world(tmp_path_factory):
    with Consortium(tmp_path_factory.mktemp("world"), 3) as world:
        for seed, site in enumerate(world.sites):
            site.set_policy(site.policy().changed(min_sites=2))
            add_patients(site, patients(200, seed))
        world.start("site", *(site.home for site in world.sites[:2]))
        world.start("site", world.sites[2].home)
        world.wait_for_offers("clinic")
        yield world


def begun(world, releases):
    name = world.researcher.submit(study(rounds=12))
    world.approve(name)
    with pytest.raises(Halt):
        world.researcher.run(name, watcher=Until(releases))
    return name


def words(researcher, name):
    return " ".join(site.words for site in researcher.status(name).sites.values())


def test_a_submission_cut_short_blames_no_site_and_can_be_sent(world, monkeypatch):
    def killed(*arguments):
        raise KeyboardInterrupt

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Board, "post", killed)
        world.researcher.submit(study())
    name = world.researcher.studies()[0].id
    assert f"run {name}` sends it" in words(world.researcher, name)
    assert "agent running" not in words(world.researcher, name)
    with pytest.raises(WardsumError, match="no usable model"):
        world.researcher.so_far(name)
    with ThreadPoolExecutor(1) as pool:
        approving = pool.submit(world.approve, name)
        assert world.researcher.run(name, watcher=Watcher()).metrics
        approving.result()


def test_an_older_folder_is_told_so_and_spoils_nothing(world, tmp_path):
    home = world.researcher.party.home
    before = shutil.copytree(home, tmp_path / "before")
    name = begun(world, 3)
    early = shutil.copytree(home, tmp_path / "early")
    with pytest.raises(Halt):
        world.researcher.run(name, watcher=Until(8))
    with ws.connect(before) as old, pytest.raises(WardsumError, match="before it was submitted"):
        old.status(name)
    with ws.connect(early) as old:
        for _ in range(2):
            with pytest.raises(WardsumError, match=r"already past.*older copy"):
                old.run(name, watcher=Watcher())
        assert world.researcher.run(name, watcher=Watcher()).metrics
        world.wait_for(lambda: "older copy" in words(old, name))
        assert old.status(name).state == "stopped"
        with pytest.raises(WardsumError, match=r"is over.*older copy"):
            old.run(name, watcher=Watcher())


@ws.training_function
def stuck_where_granted_threads(model, data, round):
    if torch.get_num_threads() == 37:
        Path("stuck").write_text("")
        time.sleep(600)
    ws.fit(model, data, round)


def test_code_has_the_policys_threads_and_dies_with_its_study(world):
    site, usual = world.sites[2], world.sites[2].policy()
    site.set_policy(usual.changed(threads=37))
    name = world.researcher.submit(study(train=stuck_where_granted_threads))
    world.approve(name)

    def stuck():
        family = psutil.Process(world.processes[site.home].pid).children(recursive=True)
        return [one for one in family if Path(f"/proc/{one.pid}/cwd/stuck").exists()]

    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(world.researcher.run, name, watcher=Watcher())
        try:
            world.wait_for(stuck, 60)
        finally:
            world.researcher.cancel(name)
            site.set_policy(usual)
        world.wait_for(lambda: not stuck(), 20)
        assert "cancelled" in str(run.exception())
    assert "crashed" not in site.journal(name).read()


def test_a_study_goes_on_from_where_a_site_died(world, tmp_path, monkeypatch, capsys):
    def command(*arguments):
        home = world.researcher.party.home
        monkeypatch.setattr(
            sys, "argv", ["wardsum", "researcher", *map(str, arguments), "--home", str(home)]
        )
        monkeypatch.setattr("signal.signal", lambda *_: None)
        with pytest.raises(SystemExit) as ended:
            main()
        assert not ended.value.code
        return capsys.readouterr().out

    name, dead = begun(world, 7), world.sites[2]
    world.stop([world.processes.pop(dead.home)])
    monkeypatch.setattr("wardsum.researcher.running.link._WORTH_MENTIONING", 1)
    with pytest.raises(Halt, match=r"last seen 20\d\d-"):
        world.researcher.run(name, watcher=Until())
    world.wait_for(lambda: words(world.researcher, name).count("last seen") == 1)
    assert f"--keep-weights --without {dead.email}\n" in command("status", name)

    assert "has not finished" in command("save", name, tmp_path / "model")
    assert "has not finished" in (tmp_path / "model" / "model-card.txt").read_text()
    assert "has not finished" in world.researcher.report(name, tmp_path / "report").read_text()
    weights = ws.TrainedModel.load(tmp_path / "model").weights
    assert any(np.any(tensor) for tensor in weights.values())

    with pytest.raises(WardsumError, match="Its sites are"):
        world.researcher.resubmit(name, study(), without=["nobody@site.example"])
    with pytest.raises(WardsumError, match="a fold"):
        world.researcher.resubmit(name, study(folds=2), keep_weights=True)
    successor = world.researcher.resubmit(name, study(), without=[dead.email], keep_weights=True)
    manifest = Stored.find(world.researcher.party.home, successor).request.manifest
    assert manifest.model.starting_digest == digest_of(weights)
    assert list(manifest.members) == sorted(site.email for site in world.sites[:2])
    for site in world.sites[:2]:
        world.wait_for(lambda: site.inbox.find(successor))  # noqa: B023
        site.approve(successor, override="A site has left for good.")
    assert world.researcher.run(successor, watcher=Watcher()).metrics
