"""Whole studies on machines of different kinds."""

import threading

import numpy as np
import pytest

import wardsum as ws
from tests.hosts import without_landlock
from wardsum.datasite.agent.opening import open_gate
from wardsum.sandbox import Sandbox, Stopped


@pytest.fixture(scope="module")
def seccomp_alone():
    with without_landlock(Sandbox) as sandbox:
        without_landlock(sandbox.ready)
        yield sandbox


@pytest.mark.slow
def test_a_site_without_landlock_trains_the_same_model(ward, seccomp_alone):
    usual = ward.approved(model=ws.models.MLP).run().model.weights
    ward.sandbox = seccomp_alone
    for name, weights in ward.approved(model=ws.models.MLP).run().model.weights.items():
        np.testing.assert_array_equal(weights, usual[name])


@pytest.mark.slow
def test_a_site_without_landlock_trains_with_noise(ward, seccomp_alone):
    ward.sandbox = seccomp_alone
    for privacy in (ws.DPSGD(epsilon=1), ws.UpdateNoise(epsilon=1, shards=1)):
        study = ward.approved(privacy=privacy, rounds=1)
        assert study.run().epsilon <= 1
        assert "crashed" not in ward.site.journal(study.id).read()


def test_an_end_cuts_a_noised_release_short_and_nothing_is_recorded(ward):
    study = ward.approved(privacy=ws.UpdateNoise(epsilon=1, shards=1, shard_seconds=600)).ready()
    ended, released = threading.Event(), ward.site.audit.head()
    gate = open_gate(ward.site, study.id, ward.sandbox.until(ended))
    threading.Timer(1, ended.set).start()
    with pytest.raises(Stopped):
        gate.release(study.call())
    assert ward.site.audit.head() == released


@ws.training_function
def train_with_mail(model, data, round):
    import mailbox  # noqa: F401

    from scipy.stats import norm  # noqa: F401

    ws.fit(model, data, round)


@pytest.mark.slow
def test_a_site_without_landlock_denies_code_that_it_could_not_import(ward):
    plan = ward.plan(train=train_with_mail)
    denied = ward.site.inbox.entry(without_landlock(lambda: ward.file(plan.manifest)).id)
    assert denied.state == "denied"
    assert "imports 'mailbox', which a site without Landlock" in denied.reason
    assert ward.site.inbox.entry(ward.submit(train=train_with_mail).id).state == "pending"
