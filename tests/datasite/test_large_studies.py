"""A study whose rows lie on disk gives the same answers, and one that cannot fit is refused."""

import errno
import os
import re
import shutil
from types import SimpleNamespace
from unittest.mock import Mock

import numpy as np
import pytest
import torch

import wardsum as ws
from tests.ward import SCHEMA, add_patients, patients
from wardsum.data.rows.frames import frame_from_bytes
from wardsum.data.scratch import NoRoom
from wardsum.datasite.agent.serving import StudyServing
from wardsum.datasite.release import room
from wardsum.learning import workspace
from wardsum.learning.tensors import unpack
from wardsum.study import needs
from wardsum.study.code.job import MAPPED_ROWS

DP_SGD = {"privacy": ws.DPSGD(epsilon=1, sampling_rate=0.3), "holdout": 0}


def on_disk(monkeypatch):
    monkeypatch.setattr(needs, "HELD_BYTES", 0)
    monkeypatch.setattr(workspace, "_HELD_BYTES", 1)
    monkeypatch.setattr(workspace, "_BATCH_ROWS", 17)


def handed_over(monkeypatch, ward):
    """Gets each run's rows and frame, from the whole of the files that it could map."""
    real, seen = ward.sandbox.run, []

    def whole(part):
        return part if isinstance(part, bytes) else os.pread(part.fileno(), 1 << 20, 0)

    def run(parts, limits, **options):
        rows = unpack(whole(parts.get(MAPPED_ROWS, parts["rows"])))
        frame = frame_from_bytes(whole(parts["frame"])) if "frame" in parts else None
        seen.append(SimpleNamespace(rows=rows, frame=frame, mapped=MAPPED_ROWS in parts))
        return real(parts, limits, **options)

    monkeypatch.setattr(ward.sandbox, "run", run)
    return seen


def train(model, data, round):
    data.x[:, 0] += torch.tensor(data.frame["age"].to_numpy(float) / 100)
    pairs = torch.utils.data.TensorDataset(data.x, data.y)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for x, y in torch.utils.data.DataLoader(pairs, 16, shuffle=True, num_workers=2):
        optimizer.zero_grad()
        torch.nn.functional.cross_entropy(model(x), y).backward()
        optimizer.step()


@pytest.mark.slow
def test_the_model_and_its_figures_are_the_same(ward, monkeypatch):
    options = {"train": train, "scale": True, "where": "age > 25", "importance": True}
    options |= {"features": ["age", "marker"], "evaluations": 1, "holdout": 0.4}

    def run():
        study = ward.approved(**options)
        gates = {site.email: study.gate(site) for site in study.sites}
        study.gate = lambda site: gates[site.email]  # The second round maps the first one's file.
        return study.run()

    held = run()
    on_disk(monkeypatch)
    seen, stored = handed_over(monkeypatch, ward), run()
    assert all(run.mapped for run in seen if run.rows)
    np.testing.assert_equal(stored.model.state, held.model.state)
    assert stored.history[-1].figures == held.history[-1].figures
    assert not any(ward.site.records.scratch.iterdir())


@pytest.mark.slow
def test_a_shards_files_hold_its_own_rows_alone(ward, monkeypatch):
    on_disk(monkeypatch)
    privacy = ws.UpdateNoise(epsilon=1, shards=3)
    study = ward.approved(sites=[ward.site.email], privacy=privacy, holdout=0).ready()
    seen = handed_over(monkeypatch, ward)
    study.gate().release(study.call())
    assert len(seen) == 3 and all(run.mapped for run in seen)
    markers = np.concatenate([run.frame.marker for run in seen])
    assert sorted(markers) == sorted(patients(60, 0).marker)
    np.testing.assert_allclose(np.vstack([run.rows["x"] for run in seen])[:, 1], markers / 5, 1e-6)


def test_a_sample_is_padded_to_the_same_public_size(ward, monkeypatch):
    study = ward.approved(sites=[ward.site.email], **DP_SGD).ready()
    seen = handed_over(monkeypatch, ward)

    def summed():
        measurement = study.gate().measurer.begin(
            SimpleNamespace(fit=0, stage=0, round=1), study.stage, state, {}
        )
        rows = measurement.rows()
        return measurement.of(rows.take(np.arange(len(rows)) % 3 == 0))

    state = study.manifest.chain.start(study.plan.weights)
    held = summed()
    on_disk(monkeypatch)
    np.testing.assert_allclose(summed(), held, atol=1)  # The sum is rounded in a shuffled order.
    assert [run.mapped for run in seen] == [False, True]
    assert (seen[1].rows["patients"] >= 0).sum() == 20 < len(seen[1].rows["x"])
    assert np.abs(held).max() > 100
    for name, values in seen[1].rows.items():
        np.testing.assert_array_equal(values, seen[0].rows[name])


def test_a_study_with_noise_stays_within_the_disk_that_it_took(ward, monkeypatch):
    """Beyond that, what it takes would follow the number of rows that pass its filter."""
    on_disk(monkeypatch)
    monkeypatch.setattr(workspace, "_BATCH_ROWS", 1000)
    levels = "".join(f', "annex {number}"' for number in range(100))
    monkeypatch.setattr("tests.ward.SCHEMA", SCHEMA.replace('"west"', f'"west"{levels}'))
    add_patients(ward.site, patients(500, 0), "wide")
    study = ward.approved(sites=[ward.site.email], dataset="wide", **DP_SGD).ready()
    set_aside, unused = workspace.Workspace._set_aside, []

    def noted(space, more):
        set_aside(space, more)
        unused.append(space._unused)

    monkeypatch.setattr(workspace.Workspace, "_set_aside", noted)
    study.gate().release(study.call())
    assert 0 <= min(unused) < max(unused) / 2


def test_the_demo_needs_no_reservation_where_there_is_none(ward, monkeypatch):
    on_disk(monkeypatch)
    monkeypatch.delattr(os, "posix_fallocate")  # as on macOS
    space = room.workspace(ward.site.records, ward.plan().manifest)
    assert space.keep(np.arange(3)).tolist() == [0, 1, 2]


def test_a_refusal_gives_the_figure_and_follows_from_the_declared_size(ward, monkeypatch):
    on_disk(monkeypatch)
    monkeypatch.setattr(needs, "_BOOKKEEPING_BYTES", 1 << 20)
    add_patients(ward.site, patients(64, 9), "larger")
    plans = [ward.plan(sites=[ward.site.email], dataset=n, **DP_SGD) for n in ("clinic", "larger")]
    ward.site.set_policy(ward.site.policy().changed(scratch_disk_mb=50, study_memory_mb=100))
    entries = [ward.site.inbox.entry(ward.file(plan.manifest).id) for plan in plans]
    assert {entry.state for entry in entries} == {"denied"}
    assert entries[0].reason == entries[1].reason
    assert "needs 141 MB of scratch disk; the policy allows 50 MB" in entries[0].reason
    assert "needs 513 MB of memory; the policy allows 100 MB" in entries[0].reason
    with pytest.raises(ws.WardsumError, match="71 MB of scratch disk"):
        ward.plan()


def test_a_machine_that_is_too_small_denies_it(ward, monkeypatch):
    monkeypatch.setattr(room, "machine_memory", lambda: 256 << 20)
    entry = ward.site.inbox.entry(ward.submit().id)
    assert entry.state == "denied"
    assert "needs 513 MB of memory; the site's machine has 256 MB" in entry.reason


def test_only_the_owner_hears_how_little_is_free(ward, monkeypatch):
    on_disk(monkeypatch)
    study, usage = ward.submit(), shutil.disk_usage(ward.site.home)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=30 << 20))
    with pytest.raises(NoRoom, match="needs 1 MB of scratch disk"):
        ward.site.approve(study.id)
    entry = ward.site.inbox.entry(study.id)
    assert (entry.state, entry.reason) == ("pending", "")


def test_a_disk_that_fills_holds_the_study_and_is_no_breach(ward, monkeypatch, caplog):
    on_disk(monkeypatch)
    study = ward.approved(sites=[ward.site.email], **DP_SGD).ready()
    board = Mock(**{"read.return_value": study.call()})
    serving = StudyServing(ward.site, study.id, board, ward.sandbox, Mock(), Mock())
    read = ward.site.datasets.table

    def then_full(name):
        """Once the blank rows have passed."""
        full = OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        monkeypatch.setattr(workspace, "bytes_of", Mock(side_effect=full))
        return read(name)

    monkeypatch.setattr(ward.site.datasets, "table", then_full)
    monkeypatch.setattr(serving, "_changed", serving.end)
    serving.call("first")
    serving.run()
    status = ward.site.inbox.status(ward.site.inbox.entry(study.id))
    assert status.state == "accepted"
    assert b"a fault of its own" in status.to_bytes() and b"disk" not in status.to_bytes()
    assert re.search(r"room on disk, in .*scratch: No space left", caplog.text)
    assert not ward.site.alerts() and not board.contribute.called
