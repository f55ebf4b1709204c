"""Nothing runs but what an owner approved, and only for as long as that stands."""

from datetime import UTC, datetime, timedelta

import pytest
from syft_datasets.dataset_manager import SyftDatasetManager
from syft_job import JobClient, SyftJobConfig, SyftJobRunner

import wardsum as ws
from tests.ward import add_patients, patients
from wardsum.datasite.release.refusals import Refused
from wardsum.datasite.store.requests import Held
from wardsum.errors import WardsumError
from wardsum.learning.methods.method import Rules
from wardsum.protocol.identity import Forged, Identity
from wardsum.study.acceptance import Acceptance
from wardsum.study.carriers import InShares, Unmasked
from wardsum.study.manifest import Attendance
from wardsum.study.policy import Policy
from wardsum.study.request import REQUEST
from wardsum.study.splits import KeptOut


def syft_job(site, study):
    config = SyftJobConfig(
        syftbox_folder=site.home / "syftbox", current_user_email=site.email, has_do_role=True
    )
    return JobClient.from_config(config).jobs[study]


def actions(site, study):
    return [(entry.actor, entry.action) for entry in site.audit.entries(study=study)[::-1]]


def test_an_approved_study_learns(ward):
    result = ward.approved(rounds=5, scale=True, encryption=ws.Paillier()).run()
    assert result.metrics.auc > 0.8
    assert ward.site.audit.verify() > 10


def test_the_default_policy_approves_nothing_and_nothing_runs_before_approval(ward):
    study = ward.submit(privacy=ws.DPSGD(epsilon=1))
    ward.site.inbox.reconcile()
    assert ward.site.inbox.entry(study.id).state == "pending"
    assert study.acceptances() == {}
    with pytest.raises(Held, match="pending"):
        study.gate()


def test_reviewing_runs_none_of_the_code(ward, tmp_path):
    manifest = ward.plan().manifest
    source = f"open({str(tmp_path / 'ran')!r}, 'w')\n{manifest.model.code.source}"
    code = manifest.model.code.model_copy(update={"source": source})
    request = ward.file(manifest.model_copy(update={"model": manifest.model.changed(code=code)}))
    assert "open(" in ward.site.review(request.id).code
    assert not ward.site.try_request(request.id).passed
    assert not (tmp_path / "ran").exists()


def test_revoking_stops_even_a_repeat_and_erases_the_key(ward):
    study = ward.approved()
    gate, call = study.gate(), study.call()
    gate.release(call)
    ward.site.revoke(study.id, "consent withdrawn")
    with pytest.raises(Held, match="revoked"):
        gate.release(call)
    assert not list((ward.site.home / "keys").iterdir())
    assert syft_job(ward.site, study.id).status == "rejected"


def test_revoking_during_a_run_lets_nothing_out(ward):
    study = ward.approved().ready()
    gate, call, before = study.gate(), study.call(), ward.site.progress(study.id)
    begin = gate.measurer.begin
    gate.measurer.begin = lambda *given: (ward.site.revoke(study.id), begin(*given))[1]
    with pytest.raises(Held):
        gate.release(call)
    assert ward.site.progress(study.id) == before


@pytest.mark.parametrize("beyond", [{"round": 3}, {"attempt": 5}, {"stage": 5}, {"fit": 1}])
def test_no_call_goes_past_the_approved_plan(ward, beyond):
    study = ward.approved()
    with pytest.raises(Refused, match="approved"):
        study.gate().release(study.call(**beyond))


def test_retries_count_against_the_plan(ward):
    study = ward.approved().ready()
    for attempt in range(3):
        for site in ward.sites:
            study.gate(site).release(study.call(attempt=attempt))
    study.loop.checkpoint = study.loop.checkpoint.changed(attempt=2)
    study.loop.attempt()
    gate = study.ready().gate()
    for attempt in range(3):
        gate.release(study.call(attempt=attempt))
    with pytest.raises(Refused, match="past the approved"):
        gate.release(study.call(attempt=3))


def test_a_round_repeats_its_bytes_and_refuses_other_weights(ward):
    study = ward.approved(privacy=ws.DPSGD(epsilon=1))
    first = study.gate().release(study.call())
    assert study.gate().release(study.call()) == first
    other = {"bias": study.relayed()["bias"] + 1}
    with pytest.raises(Refused, match="different input"):
        study.gate().release(study.call(tensors=other))


def test_other_settings_are_another_request(ward):
    study = ward.approved()
    changed = ward.file(study.manifest.model_copy(update={"seed": 1}))
    assert ward.site.inbox.entry(changed.id).state == "pending"
    with pytest.raises(Refused, match="other code or settings"):
        study.gate().release(study.call(digest=changed.digest))


@pytest.mark.parametrize("file", ["code/main.py", "code/manifest.json", "code/extra.py", "run.sh"])
def test_a_job_changed_after_approval_does_not_run(ward, file):
    study = ward.approved()
    gate = study.gate()
    (folder,) = (ward.site.home / "syftbox").glob(f"**/{study.id}/code")
    (folder.parent / file).write_text("print('changed')")
    with pytest.raises(Held, match="differ"):
        gate.release(study.call())


def test_a_request_needs_its_pinned_researchers_signature(ward):
    manifest, card = ward.plan().manifest, ward.researcher.card
    impostor = Identity.generate(card.email, card.name, "researcher")
    signed = impostor.sign(REQUEST, manifest.to_bytes())
    with pytest.raises(Forged):
        ward.site.inbox.receive(signed, card)
    with pytest.raises(WardsumError, match="not from its signer"):
        ward.site.inbox.receive(signed, impostor.card)
    assert ward.site.requests() == []


def test_another_sites_approval_cannot_be_forged(ward):
    study = ward.approved()
    *honest, victim = study.acceptances().values()
    forger = Identity.generate(victim.signer, "Site", "site")
    body = Acceptance(digest=study.request.digest, key=bytes(range(32))).to_bytes()
    with pytest.raises(Refused, match="does not match the key"):
        study.gate().release(study.call(cohort=(*honest, forger.sign("study acceptance", body))))


def test_the_cohort_cannot_shrink_repeat_or_borrow(ward):
    study, other = ward.approved(), ward.approved()
    own, second, _ = study.acceptances().values()
    borrowed = list(other.acceptances().values())[2]
    for cohort, why in [
        ((own, second), "2 sites"),
        ((own, second, second), "twice"),
        ((own, second, borrowed), "different study"),
    ]:
        with pytest.raises(Refused, match=why):
            study.gate().release(study.call(cohort=cohort))


def test_an_unpinned_member_is_refused_at_intake_and_in_every_round(ward):
    running = ward.approved()
    gate = running.gate()
    ward.site.party.roster.unpin(ward.sites[2].email)
    entry = ward.site.inbox.entry(ward.submit().id)
    assert entry.state == "denied"
    assert "not pinned" in entry.reason
    with pytest.raises(Held, match="not pinned"):
        gate.release(running.call())


@pytest.mark.parametrize(
    ("change", "why"),
    [
        ({"carriage": Unmasked()}, "neither masked nor noised"),
        (
            {"attendance": Attendance(min_sites=2, sites_per_round=3, patience=1)},
            "3 sites in every sum",
        ),
        ({"split": KeptOut(site="data@site1.example")}, "3 sites in every sum"),
        ({"rules": Rules(min_cell=4, min_patients=10)}, "5 patients in every figure"),
        ({"rules": Rules(min_cell=5, min_patients=9)}, "10 in every step"),
        ({"expires": datetime(2200, 1, 1, tzinfo=UTC)}, "365 days"),
        ({"dataset": "other"}, "no dataset"),
    ],
)
def test_the_site_enforces_its_policy_whatever_the_researcher_sends(ward, change, why):
    entry = ward.site.inbox.entry(ward.file(ward.plan().manifest.model_copy(update=change)).id)
    assert entry.state == "denied"
    assert why in entry.reason


def test_a_new_policy_or_a_pause_binds_a_running_study(ward):
    study = ward.approved()
    gate = study.gate()
    ward.site.pause()
    with pytest.raises(Held, match="paused"):
        gate.release(study.call())
    ward.site.pause(False)
    ward.site.set_policy("dp-only", "clinic")
    with pytest.raises(Held, match="requires noise"):
        gate.release(study.call())
    ward.site.set_policy("default", "clinic")
    assert gate.release(study.call())


def test_an_approval_ends_on_its_date(ward, monkeypatch):
    study = ward.submit()
    ward.site.approve(study.id, until=datetime.now(UTC) + timedelta(days=1))

    class Later(datetime):
        @classmethod
        def now(cls, zone):
            return datetime.now(zone) + timedelta(days=2)

    monkeypatch.setattr("wardsum.datasite.approval.inbox.datetime", Later)
    with pytest.raises(Held, match="expired"):
        study.gate()
    ward.site.inbox.reconcile()
    with monkeypatch.context() as corrected:  # A clock that was briefly wrong ends nothing.
        corrected.setattr("wardsum.datasite.approval.inbox.datetime", datetime)
        ward.site.inbox.reconcile()
        assert study.gate()
    monkeypatch.setattr("wardsum.datasite.approval.inbox.EXPIRY_GRACE_SECONDS", 0)
    ward.site.inbox.reconcile()
    assert ward.site.inbox.entry(study.id).state == "expired"


def test_syfts_own_tools_show_the_site_and_approve(ward):
    site, study = ward.site, ward.submit()
    (dataset,) = SyftDatasetManager(site.home / "syftbox", site.email).get_all()
    assert dataset.name == "clinic"
    assert "P0-" not in "".join(path.read_text() for path in dataset.mock_files)
    assert syft_job(site, study.id).status == "pending"
    syft_job(site, study.id).approve()
    site.inbox.reconcile()
    assert (f"{site.email} (in Syft)", "approved") in actions(site, study.id)
    for other in ward.sites[1:]:
        other.approve(study.id)
    assert study.run().metrics.rows > 0


def test_syft_cannot_approve_what_the_policy_refuses_or_reopen_a_study(ward):
    site, waiting, revoked = ward.site, ward.submit(), ward.approved()
    site.revoke(revoked.id)
    site.records.syft_jobs.move(ward.researcher.card.email, revoked.id, "approved")
    site.set_policy("dp-only")
    syft_job(site, waiting.id).approve()
    site.inbox.reconcile()
    assert [entry.state for entry in site.requests()] == ["revoked", "denied"]


@pytest.mark.parametrize("noticed", [True, False])
def test_syfts_own_runner_neither_runs_nor_ends_a_study(ward, noticed):
    site, study = ward.site, ward.submit()
    (job := syft_job(site, study.id)).approve()
    if noticed:
        site.inbox.reconcile()
    SyftJobRunner.from_config(job._client.config).process_approved_jobs(stream_output=False)
    assert syft_job(site, study.id).status == "failed"
    site.inbox.reconcile(), site.inbox.reconcile()
    site.inbox.permit(study.id)
    assert site.progress(study.id) == 0


def test_a_denial_in_syft_reaches_the_researcher(ward):
    study = ward.submit()
    syft_job(ward.site, study.id).reject("too broad")
    ward.site.inbox.reconcile()
    status = ward.site.inbox.status(ward.site.inbox.entry(study.id))
    assert (status.state, status.reason) == ("denied", "too broad")


def test_a_policy_can_approve_dp_sgd_and_nothing_else(ward):
    ward.site.set_policy(Policy(version=1, approve_dp_sgd_from=[ward.researcher.card.email]))
    ward.submit(privacy=ws.DPSGD(epsilon=1))
    ward.submit(privacy=ws.UpdateNoise(epsilon=1, shard_seconds=1))
    ward.submit()
    assert [entry.state for entry in ward.site.requests()] == ["pending", "pending", "accepted"]


def test_a_dataset_is_offered_only_to_its_readers(ward):
    site, source = ward.site, ward.site.home.with_suffix(".csv")
    site.add_dataset("private", source, patient_id="mrn")
    assert ward.offers("private") == {}
    site.publish("private", to=["other@university.example"])
    assert ward.offers("private") == {}
    site.publish("private", to=[ward.researcher.card.email])
    assert list(ward.offers("private")) == [site.email]


def test_an_update_ends_open_studies_and_keeps_the_declared_size(ward):
    study, source = ward.approved(), ward.site.home.with_suffix(".csv")
    patients(70, 0).to_csv(source, index=False)
    dataset = ward.site.update_dataset("clinic", source)
    assert (dataset.version, dataset.patients) == (2, 60)
    assert ward.site.inbox.entry(study.id).state == "ended"
    assert len(ward.site.datasets.table("clinic")) == 70
    assert len(list(ward.site.home.glob("syftbox/**/rows-*"))) == 1


def test_an_opt_out_takes_effect_at_once_and_follows_the_patient(ward):
    study = ward.approved()
    gate = study.gate()
    assert ward.site.opt_out("clinic", ["P0-1", "P0-2", "unknown"], allow_absent=True) == (3, 2)
    with pytest.raises(Held):
        gate.release(study.call())
    assert study.gate().release(study.call())
    ward.site.remove_dataset("clinic")
    add_patients(ward.site, patients(60, 0), "renamed")
    assert len(ward.site.datasets.table("renamed")) == 58


def test_an_opt_out_outlasts_an_export_that_drops_the_hyphens_from_its_ids(ward):
    rows, source = patients(60, 0), ward.site.home.with_suffix(".csv")
    assert ward.site.opt_out("clinic", ["P0-1"]) == (1, 1)
    rows.assign(mrn=rows["mrn"].str.replace("-", "")).to_csv(source, index=False)
    ward.site.update_dataset("clinic", source)
    assert len(ward.site.datasets.table("clinic")) == 59


def test_pinned_starting_weights_are_enforced(ward, tmp_path):
    import numpy as np
    from safetensors.numpy import save_file

    save_file({"bias": np.array([1, 2], np.float32)}, tmp_path / "start.safetensors")
    study = ward.approved(starting_weights=tmp_path / "start.safetensors")
    with pytest.raises(Refused, match="approved weights"):
        study.gate().release(study.call(tensors={"bias": np.zeros(2, np.float32)}))
    assert study.run().metrics


def test_a_study_cannot_make_a_site_dial_an_address_that_it_has_not_joined(ward):
    urls = tuple(f"https://auxiliary-{number}.example" for number in range(3))
    terms = ward.plan().manifest.model_copy(update={"carriage": InShares(auxiliaries=urls)})
    assert "has not joined" in ward.site.inbox.entry(ward.file(terms).id).reason
