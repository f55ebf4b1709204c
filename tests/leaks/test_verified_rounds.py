"""After approval, the researcher cannot choose what a site computes on."""

from dataclasses import replace

import numpy as np
import pytest
from safetensors.numpy import save_file

import wardsum as ws
from wardsum.datasite.agent.opening import final_model
from wardsum.datasite.release.refusals import Refused
from wardsum.learning.tensors import digest_of, frame, unframe, unpack
from wardsum.study.carriers import InShares
from wardsum.study.messages import SUM, Relay

CARRIERS = {
    "masks": {"encryption": ws.Masks()},
    "paillier": {"encryption": ws.Paillier()},
    "ckks": {"encryption": ws.CKKS(bits=12)},
    "shares": {"encryption": ws.Shares()},
    "noise alone": {"encryption": None, "privacy": ws.DPSGD(epsilon=1)},
}


def altered(words, place):
    words = words.copy()
    words[place] ^= words.dtype.type(1)
    return words


def refused_everywhere(study, body, why):
    before = [site.progress(study.id) for site in study.sites]
    for site in study.sites:
        with pytest.raises(Refused, match=why):
            study.gate(site).release(body)
    assert [site.progress(study.id) for site in study.sites] == before


def closed_with(study, site, change=lambda words: words):
    header, tensors = unframe(study.loop.checkpoint.closing())
    body = frame(Relay.model_validate_json(header), {SUM: change(unpack(tensors)[SUM])})
    return final_model(site, study.request, body)


@pytest.mark.slow
@pytest.mark.parametrize("carrier", CARRIERS)
def test_every_site_refuses_any_change_under_every_carrier(ward, monkeypatch, carrier):
    # These sites have no network, so they have joined no auxiliary aggregator.
    monkeypatch.setattr("wardsum.study.request.StudyRequest.auxiliaries", ())
    study = ward.approved(scale=True, evaluations=1, **CARRIERS[carrier])
    assert isinstance(study.manifest.carriage, InShares) == (carrier == "shares")
    bias = {"bias": study.relayed()["bias"] + np.float32([1e-6, 0])}
    refused_everywhere(study, study.call(tensors=bias), "approved weights")
    while True:  # screening's counts and flags, scaling's sums and result, updates, evaluation
        stage = study.stage
        study.loop.attempt()
        if not study.loop.checkpoint.course.next:
            break
        words = study.relayed()[SUM]
        for place in (0, stage.size - 1, stage.headcount, -1):
            body = study.call(tensors={SUM: altered(words, place)})
            refused_everywhere(study, body, "did not release")
    result = study.run()
    for site in ward.sites:
        with pytest.raises(Refused, match="did not release"):
            closed_with(study, site, lambda words: altered(words, 0))
        kept = closed_with(study, site)
        np.testing.assert_equal(kept.state, result.model.state)


def test_no_round_is_skipped_replayed_or_widened(ward):
    study = ward.approved(rounds=3, holdout=0).ready()
    study.loop.attempt()
    first = study.loop.checkpoint
    refused_everywhere(study, study.call(round=3), "follows from")
    refused_everywhere(study, study.call(limits={"bias": 1e6}), "follows from")
    refused_everywhere(study, study.call(tensors={"bias": np.zeros(2, "f4")}), "another shape")
    refused_everywhere(study, study.call(answers=None), "latest release")
    study.loop.attempt()
    study.loop.attempt()
    study.loop.checkpoint = first
    refused_everywhere(study, study.call(round=3, attempt=1), "follows from|latest release")


def test_a_forged_overflow_is_refused(ward):
    study = ward.approved(holdout=0).ready()
    stage = study.stage
    study.loop.attempt()
    forged = {SUM: altered(study.relayed()[SUM], stage.flags.start)}
    body = study.call(round=1, attempt=1, limits={"weight": 4096}, tensors=forged)
    refused_everywhere(study, body, "did not release")


def test_an_unfinished_model_is_not_kept(ward):
    study = ward.approved().ready()
    study.loop.attempt()
    with pytest.raises(Refused, match="not finished"):
        closed_with(study, ward.site)


def test_the_researcher_cannot_read_the_sums_of_wardsums_own_methods(ward):
    study = ward.approved(model=None, rounds=None, analysis=ws.LogisticRegression())
    study.run()
    hidden = [
        sums[: stage.size] / 2 ** (stage.shape.bits - 1)
        for stage, sums in study.seen
        if stage.hidden
    ]
    assert len(hidden) > 4
    assert np.concatenate(hidden).std() == pytest.approx(3**-0.5, rel=0.15)


def test_a_site_forgets_those_sums_when_the_study_ends(ward):
    study = ward.approved(scale=True).ready()
    stored = "SELECT count(*) FROM checkpoints"
    assert ward.site.records.database.value(stored)
    ward.site.revoke(study.id)
    assert not ward.site.records.database.value(stored)


def crafted(ward, **claims):
    """A study whose manifest pins weights that its code does not give."""
    plan = ward.plan(model=ws.models.MLP)
    weights = plan.weights | {"1.bias": plan.weights["1.bias"] - 5}
    model = plan.manifest.model.changed(starting_digest=digest_of(weights), **claims)
    return ward.adopt(replace(plan, weights=weights), plan.manifest.changed(model=model))


def test_starting_weights_must_follow_from_the_code_and_seed(ward):
    study = crafted(ward)
    assert not any("starting weights" in line for line in ward.site.review(study.id).warnings)
    refused_everywhere(study, study.call(), "do not follow from the approved code")


def test_a_public_checkpoint_cannot_be_claimed_for_other_weights(ward):
    study = crafted(ward, supplied=("1.bias",), checkpoint="microsoft/resnet-50")
    refused_everywhere(study, study.call(), "not those of microsoft/resnet-50")


def test_the_review_says_when_starting_weights_cannot_be_checked(ward, tmp_path):
    save_file({"bias": np.float32([1, 2])}, tmp_path / "start.safetensors")
    study = ward.submit(starting_weights=tmp_path / "start.safetensors")
    assert any("cannot check" in line for line in ward.site.review(study.id).warnings)
