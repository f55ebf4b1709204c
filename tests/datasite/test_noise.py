"""The noise on real releases, and attacks on one patient through the real gate and sandbox."""

import time
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
import torch

import wardsum as ws
from tests.ward import add_patients, patients
from wardsum.datasite.release import gate as gate_module
from wardsum.datasite.release.following import Follower
from wardsum.datasite.release.measuring import Measurer
from wardsum.datasite.release.pacing import Clock, Pacer
from wardsum.datasite.release.releases import Releases
from wardsum.datasite.store.audit import Audit
from wardsum.datasite.store.checkpoints import Checkpoints
from wardsum.datasite.store.database import Database
from wardsum.learning.rows import Rows
from wardsum.privacy.audit import epsilon_lower_bound
from wardsum.study import cost

TRIALS = 30  # Enough for a perfect attack to show ε > 2.


def wide(inputs, classes):
    layers = torch.nn.Linear(inputs, 4000), torch.nn.Linear(4000, classes)
    for parameter in torch.nn.Sequential(*layers).parameters():
        torch.nn.init.zeros_(parameter)
    return torch.nn.Sequential(*layers)


def unchanged(model, data, round):
    pass


@pytest.mark.parametrize(
    ("privacy", "sites_of_noise"),
    [
        (ws.DPSGD(epsilon=1, noise="local"), 3),
        (ws.DPSGD(epsilon=1, noise="shared"), 1.5),
        (ws.DPSGD(epsilon=1, local_steps=2, learning_rate=1e-12), 6),
        (ws.UpdateNoise(epsilon=1, shards=1, shard_seconds=0.05), 3),
        (ws.UpdateNoise(epsilon=1, shards=1, shard_seconds=0.05, mechanism="laplace"), 6),
    ],
)
def test_real_releases_carry_the_calibrated_noise(ward, privacy, sites_of_noise):
    from dp_accounting import get_sigma_gaussian

    is_dp_sgd = isinstance(privacy, ws.DPSGD)
    study = ward.approved(
        model=wide, train=None if is_dp_sgd else unchanged, privacy=privacy, rounds=1
    )
    body, stage = study.call(), study.stage
    total = study.opened([study.gate(site).release(body) for site in ward.sites], body, ward.sites)
    noise = total[:-3]  # Only the last bias has a gradient.
    if is_dp_sgd:
        one = get_sigma_gaussian(1, 1e-5) * privacy.local_steps**0.5
    else:
        one = 2 * (1 if privacy.mechanism == "laplace" else get_sigma_gaussian(1, 1e-5))
    assert noise.std() / stage.unit == pytest.approx(one * sites_of_noise**0.5, rel=0.03)
    assert np.bincount(noise % 16) == pytest.approx(len(noise) / 16, rel=0.12)


def test_each_site_can_have_its_own_epsilon(ward):
    wanted = dict(zip(ward.cards, [0.5, 1, 4], strict=True))
    privacy = ws.UpdateNoise(epsilon=wanted, mechanism="laplace", shard_seconds=1)
    study = ward.approved(privacy=privacy, scale=True)
    charged = {site.email: site.budget()["clinic"].epsilon for site in ward.sites}
    assert charged == pytest.approx(wanted, rel=2e-3)
    assert study.manifest.privacy.delta == 0


def test_every_fold_is_counted(ward):
    single, folded = (ward.plan(privacy=ws.DPSGD(epsilon=1), folds=k).manifest for k in (None, 4))
    assert cost.epsilon(folded, ward.site.email) == pytest.approx(1, rel=2e-3)
    assert folded.privacy.noise["train"].multiplier > 2 * single.privacy.noise["train"].multiplier


def test_a_patients_shard_and_fold_depend_on_nobody_else(ward):
    task, table = ward.plan().manifest.task, ward.site.datasets.table("clinic")
    for table in (table, replace(table, patient_ids=None)):  # noqa: B020
        everyone, some = (
            Rows.of(task, table, b"key"),
            Rows.of(task, table.take(np.arange(59, 0, -2)), b"key"),
        )
        assert (some.random_bits == everyone.random_bits[59:0:-2]).all()
        assert (some.split_points == everyone.split_points[59:0:-2]).all()


def huge(model, data, round):
    model.bias.data[0] += 1e6 if (data.frame["age"] == 100).any() else -1e6


def nan_on_canary(model, data, round):
    model.bias.data[0] += float("nan") if (data.frame["age"] == 100).any() else -1e6


def crash_on_canary(model, data, round):
    assert not (data.frame["age"] == 100).any()
    model.bias.data[0] -= 1e6


def sleep_on_canary(model, data, round):
    time.sleep(60 * (data.frame["age"] == 100).any())
    model.bias.data[0] -= 1e6


class Amplifying(ws.models.Logistic):
    """Only the canary has a gradient, and a vast one."""

    def forward(self, x):
        return self.bias * 1e4 * (x[:, :1] - 0.9).relu()


class Mixing(ws.models.Logistic):
    """If rows met, the canary would give every patient a vast gradient."""

    def forward(self, x):
        return self.bias * 1e4 * (x[:, :1] - 0.9).relu().sum(0, keepdim=True)


def attack(ward, canary_rows=1, **settings):
    """The lower bound on ε from telling releases with a canary from those without."""
    canary = {"mrn": "canary", "age": 100, "marker": 0.0, "ward": "east", "ill": "yes"}
    others = patients(12, 7).assign(ill="yes")
    add_patients(ward.site, pd.concat([others, pd.DataFrame([canary] * canary_rows)]), "attacked")
    study = ward.approved(
        dataset="attacked", sites=[ward.site.email], rounds=1, holdout=0, **settings
    )
    real, body, table = study.gate(), study.call(), ward.site.datasets.table("attacked")

    def observe(rows):
        database = Database(None)
        runs = replace(real.measurer.runs, log=print, pacer=Pacer())
        gate = replace(
            real,
            follower=Follower(study.request, Checkpoints(database, study.id)),
            measurer=Measurer(rows, runs),
            releases=Releases(database, Audit(database, bytes(32)), study.id),
            permit=lambda: None,
        )
        payload = gate.release(body)
        return study.opened([payload], body, [ward.site])[-3]

    inside, outside = (
        Rows.of(study.manifest.task, t, b"key") for t in (table, table.take(np.arange(12)))
    )
    # The threshold comes from runs of its own, so that it cannot be fitted to the scored ones.
    threshold = np.mean([observe(rows) for rows in (inside, outside) * 2])
    hits, alarms = (
        sum(observe(rows) > threshold for _ in range(TRIALS)) for rows in (inside, outside)
    )
    counts = {"members": TRIALS, "non_members": TRIALS, "delta": 1e-5}
    return epsilon_lower_bound(true_positives=int(hits), false_positives=int(alarms), **counts)


def update_noise(train, seconds=5):
    return {"train": train, "privacy": ws.UpdateNoise(epsilon=1, shards=1, shard_seconds=seconds)}


def dp_sgd(model):
    return {"model": model, "privacy": ws.DPSGD(epsilon=1)}


@pytest.mark.parametrize(
    "hostile",
    [
        update_noise(huge),
        update_noise(nan_on_canary),
        update_noise(crash_on_canary),
        update_noise(sleep_on_canary, 0.15),
        update_noise(huge) | {"canary_rows": 200},
        dp_sgd(Amplifying),
        dp_sgd(Mixing),
        dp_sgd(Amplifying) | {"canary_rows": 200},
    ],
    ids=["huge", "nan", "crash", "sleep", "many rows", "amplify", "mix", "many rows in DP-SGD"],
)
@pytest.mark.slow
def test_hostile_submissions_stay_under_epsilon(ward, hostile):
    assert attack(ward, **hostile) < 1


@pytest.mark.parametrize("hostile", [update_noise(huge), dp_sgd(Amplifying)], ids=["code", "graph"])
def test_the_attack_wins_without_noise(ward, monkeypatch, hostile):
    monkeypatch.setattr(gate_module.noise, "gaussian", lambda size, count: np.zeros(count, int))
    assert attack(ward, **hostile) > 1


def test_the_attack_wins_without_clipping(ward, monkeypatch):
    def unclipped(vector, bound, steps, norm):
        return (vector.clip(-100, 100) * steps).astype(np.int64)

    monkeypatch.setattr(gate_module, "clip_to_grid", unclipped)
    assert attack(ward, **update_noise(huge)) > 1


def test_the_attack_wins_when_rows_are_clipped_in_place_of_patients(ward, monkeypatch):
    each_row = property(lambda rows: (np.arange(len(rows)), np.ones(len(rows), int)))
    monkeypatch.setattr(Rows, "by_patient", each_row)
    assert attack(ward, canary_rows=200, **dp_sgd(Amplifying)) > 1


def test_a_release_waits_for_its_deadline_however_soon_the_code_ends(ward):
    privacy = ws.UpdateNoise(epsilon=1, shards=3, shard_seconds=0.4)
    study = ward.approved(train=unchanged, privacy=privacy)
    gate, body, start = study.gate(clock=Clock()), study.call(), time.monotonic()
    gate.release(body)
    assert time.monotonic() - start >= 1.2


def test_with_noise_no_failure_depends_on_the_data(ward):
    for settings in (update_noise(crash_on_canary, 0.05), dp_sgd(ws.models.Logistic)):
        study = ward.approved(where="age > 99", **settings)
        assert len(study.run().history) == study.request.planned_releases
