"""No way of asking spends more than the budget."""

import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import wardsum as ws
from tests.ward import add_patients, patients
from wardsum.datasite.release.refusals import Refused
from wardsum.datasite.site import Site
from wardsum.errors import WardsumError
from wardsum.study import cost


def spent(site, dataset="clinic"):
    return site.budget()[dataset].epsilon


def costing(epsilon):
    return {"privacy": ws.DPSGD(epsilon=epsilon)}


def test_studies_build_up_and_the_budget_refuses_the_rest(ward):
    ward.approved(**costing(6))
    ward.approved(**costing(6))
    assert 9 < spent(ward.site) < 9.5
    entry = ward.site.inbox.entry(ward.submit(**costing(3)).id)
    assert entry.state == "denied"
    assert "of 10 is left" in entry.reason


@pytest.mark.slow
def test_ten_studies_cost_what_they_compose_to_and_old_charges_add(ward):
    from opacus.accountants import PRVAccountant

    for _ in range(10):
        last = ward.submit(**costing(1))
        promised = ward.site.review(last.id).answers["What it costs"][1]
        ward.site.approve(last.id)
    event, exact = cost.event(last.request.main_stage), PRVAccountant()
    exact.history = [(event.multiplier, event.rate, 10 * event.count)]
    with warnings.catch_warnings(action="ignore"):
        assert 3 < exact.get_epsilon(1e-5) < spent(ward.site) < 4.5
    assert f"ε = {spent(ward.site):.3g} of 10" in promised
    assert f"{spent(ward.site):.2g}" == "3.8"  # As the manual says.
    before = spent(ward.site)
    ward.site.reconcile({"clinic": (2, 0)})
    assert spent(ward.site) == pytest.approx(before + 2)


@pytest.mark.parametrize(("unit", "ids"), [("patient", "mrn"), ("row", None)])
def test_the_unit_is_stated_in_offer_review_and_ledger(ward, unit, ids):
    add_patients(ward.site, patients(60, 7), "visits", patient_id=ids)
    study = ward.approved(dataset="visits", sites=[ward.site.email], **costing(1))
    assert ward.offers("visits")[ward.site.email].unit == unit
    assert f"for each {unit}," in ward.site.review(study.id).text()
    assert ward.site.budget()["visits"].charges[0].unit == unit


def test_the_site_works_out_epsilon_itself(ward):
    manifest = ward.plan(**costing(1)).manifest
    noise = manifest.privacy.noise
    cheap = noise | {"train": noise["train"].changed(multiplier=noise["train"].multiplier / 4)}
    request = ward.file(manifest.changed(privacy=manifest.privacy.changed(noise=cheap)))
    assert ward.site.inbox.entry(request.id).epsilon > 4
    assert "ε = 4." in ward.site.review(request.id).text()


def test_only_a_study_that_released_nothing_is_refunded(ward):
    unused, used = ward.approved(**costing(2)), ward.approved(**costing(3))
    used.gate().release(used.call())
    ward.site.revoke(unused.id)
    ward.site.revoke(used.id)
    assert spent(ward.site) == pytest.approx(3, rel=1e-3)


def test_two_approvals_at_once_cannot_both_fit(ward):
    studies = [ward.submit(**costing(8)).id for _ in range(4)]

    def approve(study):
        with suppress(WardsumError):
            return Site(ward.site.home).approve(study)

    with ThreadPoolExecutor(4) as pool:
        assert sum(map(bool, pool.map(approve, studies))) == 1
    assert spent(ward.site) <= 10


def test_a_retry_is_either_paid_for_or_refused(tmp_path, site_sandbox):
    from tests.ward import Ward

    ward = Ward(tmp_path, site_sandbox, sites=4)
    fixed = ward.approved(**costing(1))
    with pytest.raises(Refused):
        fixed.gate().release(fixed.call(attempt=1))
    changing = ward.plan(min_sites=3, **costing(1)).request
    assert changing.main_stage.retries
    assert cost.event(changing.main_stage).count == 2 + changing.main_stage.retries
    assert changing.epsilon(ward.site.email) == pytest.approx(1, rel=1e-3)


@pytest.mark.parametrize("ids", [{}, {"patient_id": None, "drop": ["mrn"]}])
def test_the_ledger_follows_patients_to_another_name(ward, ids):
    study = ward.approved(**costing(6))
    study.gate().release(study.call())
    ward.site.remove_dataset("clinic")
    add_patients(ward.site, patients(60, 0).iloc[::-2], "renamed", **ids)
    add_patients(ward.site, patients(60, 99), "strangers")
    assert spent(ward.site, "renamed") == pytest.approx(6, rel=1e-3)
    assert spent(ward.site, "strangers") == 0


KILLED_IN_APPROVAL = """
import os, sys
from wardsum.datasite.store.ledger import Ledger
from wardsum.datasite.site import Site
Ledger.charge = lambda *_: os.kill(os.getpid(), 9)
Site(sys.argv[1]).approve(sys.argv[2])
"""


def test_a_kill_between_approval_and_charge_leaves_no_free_study(ward):
    study = ward.submit(**costing(6))
    killed = subprocess.run([sys.executable, "-c", KILLED_IN_APPROVAL, ward.site.home, study.id])
    assert killed.returncode == -9
    assert study.acceptances() == {}
    ward.site.inbox.reconcile()
    assert ward.site.inbox.entry(study.id).state == "accepted"
    assert spent(ward.site) == pytest.approx(6, rel=1e-3)


def test_review_warns_first_of_an_earlier_study_without_noise(ward):
    ward.approved()
    review = ward.site.review(ward.submit(**costing(1)).id)
    assert "no finite bound" in review.warnings[0]
    assert review.text().index("no finite bound") < review.text().index("Who asks")


def test_noise_that_bounds_nothing_is_denied(ward):
    manifest = ward.plan(**costing(1)).manifest
    privacy = manifest.privacy.model_copy(update={"delta": 0})
    ward.file(manifest.model_copy(update={"privacy": privacy}))
    assert [entry.reason for entry in ward.site.requests()] == ["its noise gives no finite ε"]
