"""Two requests without noise that differ by a few patients, or one site, need owners' overrides."""

import numpy as np
import pytest

import wardsum as ws
from tests.ward import Ward, add_patients, patients
from wardsum.datasite.agent.peers import SLOT, Peers
from wardsum.datasite.store.footprints import Footprint
from wardsum.datasite.store.requests import Held
from wardsum.errors import WardsumError

TABLE = {"model": None, "analysis": ws.TableOne()}
ALL_BUT_ONE = {"where": f"marker < {patients(60, 0).marker.max()}", **TABLE}


def begun(ward, **changes):
    study = ward.approved(**changes)
    for site in study.sites:
        study.gate(site).release(study.call())
    return study


def status(site, study):
    return site.inbox.status(site.inbox.entry(study.id))


def test_one_patient_fewer_needs_an_audited_override(ward):
    site, earlier, study = ward.site, begun(ward, **TABLE), ward.submit(**ALL_BUT_ONE)
    assert f"{earlier.id} by 1 patient" in site.review(study.id).text()
    with pytest.raises(WardsumError, match="needs an override"):
        site.approve(study.id, override=" ")
    assert site.approve(study.id, override="Decision 15").state == "accepted"
    (entry,) = [e for e in site.audit.entries(study=study.id) if e.action == "overridden"]
    assert entry.details["reason"] == "Decision 15"
    assert b"overrid" not in status(site, study).to_bytes()
    assert not site.review(ward.submit(**ALL_BUT_ONE).id).overlaps  # A resubmission.


@pytest.mark.parametrize("nearly", [{"holdout": 0.205}, {"labelled": 0.995}])
def test_a_cut_that_moves_by_a_patient_needs_an_override(ward, nearly):
    site, earlier, study = ward.site, ward.approved(), ward.submit(**nearly)
    assert earlier.id in site.review(study.id).overlaps[0]
    assert ("outcomes of 99.5%" in site.review(study.id).text()) == ("labelled" in nearly)
    site.approve(study.id, override="Decision 16")
    for ordinary in nearly, {}, {"holdout": 0}, {"holdout": 0.3}, {"folds": 5}, {"labelled": 0.5}:
        assert not site.review(ward.submit(**ordinary).id).overlaps


def test_syft_cannot_override_and_the_researcher_sees_nothing(ward):
    site, _ = ward.site, begun(ward, **TABLE)
    study, plain = ward.submit(**ALL_BUT_ONE), ward.submit(**TABLE)
    before = site.inbox.entry(study.id)
    site.records.syft_jobs.move(before.researcher, study.id, "approved", site.email)
    site.inbox.reconcile()
    assert site.inbox.entry(study.id) == before and status(site, study) == status(site, plain)
    assert site.records.syft_jobs.decision(before.researcher, study.id).stage == "pending"


def test_ordinary_work_needs_none(ward):
    unused = ward.approved(**TABLE)
    for site in ward.sites:
        site.revoke(unused.id)
    begun(ward, **ALL_BUT_ONE)
    ward.approved(where=ALL_BUT_ONE["where"])
    ward.approved(where="age > 50", **TABLE)
    assert ward.approved(privacy=ws.DPSGD(epsilon=1)).acceptances().keys() == ward.cards.keys()


@pytest.mark.parametrize("change", ["opt-out", "one value", "another name"])
def test_a_change_between_two_studies_needs_one(ward, change):
    site, rows, name = ward.site, patients(60, 0), "clinic"
    begun(ward, **TABLE)
    if change == "opt-out":
        site.opt_out("clinic", ["P0-5"])
    elif change == "one value":
        rows.loc[5, "age"] += 1
        rows.to_csv(source := site.home.with_suffix(".csv"), index=False)
        site.update_dataset("clinic", source)
    else:
        for each in ward.sites:
            add_patients(each, rows.iloc[1:], name := "renamed")
    assert "by 1 patient" in site.review(ward.submit(dataset=name, **TABLE).id).overlaps[0]


def test_patients_whom_a_regression_drops_do_not_hide_the_difference(ward):
    rows = patients(60, 8)
    rows.loc[:9, "age"], rows.loc[:8, "marker"] = 95, np.nan
    for site in ward.sites:
        add_patients(site, rows, "gaps")
    regression = {"dataset": "gaps", "model": None, "analysis": ws.LogisticRegression()}
    ward.approved(**regression)
    study = ward.submit(where="age < 95", **regression)
    assert "by 1 patient" in ward.site.review(study.id).overlaps[0]


def test_one_more_of_two_equal_rows_is_a_difference():
    def footprint(*rows):
        return Footprint.of(np.array(rows), np.array(rows), np.ones(len(rows), bool))

    assert footprint(10, 20, 10).distance(footprint(10, 10, 20)) == 0
    assert footprint(10, 20, 10).distance(footprint(10, 20)) == 1


class Post:
    """Stands in for the aggregator's board."""

    def __init__(self, ward):
        self.ward, self.slots = ward, {}

    def post(self, slot, recipients, body):
        self.slots[slot] = recipients[0].email, body

    def read(self, sender, slot, limit):
        return self.slots[slot][1]

    def deliver(self):
        sites = {site.email: site for site in self.ward.sites}
        for sender in self.ward.sites:
            self.slots.clear()
            Peers(sender.records, self).post(self.ward.cards)
            for slot, (to, _) in self.slots.items():
                Peers(sites[to].records, self).take(
                    sender.party.card, slot.removeprefix(f"{SLOT}/")
                )


@pytest.fixture
def four(tmp_path, site_sandbox):
    return Ward(tmp_path, site_sandbox, sites=4)


def test_a_joining_site_is_warned_and_must_override_too(four):
    *others, joining = four.sites
    begun(four, sites=[site.email for site in others], **TABLE)
    study = four.submit(**TABLE)
    Post(four).deliver()
    for site in four.sites:
        with pytest.raises(WardsumError, match="same sites but for"):
            site.approve(study.id)
        site.approve(study.id, override="Decision 15")
    Post(four).deliver()
    for site in four.sites:
        assert study.gate(site).release(study.call())
    again = four.submit(**TABLE)
    assert not any(site.review(again.id).overlaps for site in (*others, joining))


def test_withholding_the_notice_only_holds_the_study(four):
    *others, joining = four.sites
    begun(four, sites=[site.email for site in others], **TABLE)
    study = four.submit(**TABLE)
    for site in four.sites:
        site.approve(study.id, override="Decision 15")  # The joining site knows of nothing yet.
    for _ in range(2):
        with pytest.raises(Held, match=joining.email):
            others[0].inbox.permit(study.id)
        Post(four).deliver()
    assert [alert.study for alert in joining.alerts()] == [study.id]
    assert others[0].review(four.submit(**TABLE).id).overlaps  # Asking again is no way round.
    joining.approve(study.id, override="Decision 3")
    Post(four).deliver()
    assert study.gate().release(study.call())


def test_a_site_that_is_left_out_is_told(four):
    *others, gone = four.sites
    begun(four, **TABLE)
    study = four.submit(sites=[site.email for site in others], **TABLE)
    with pytest.raises(WardsumError, match="will be told"):
        others[0].approve(study.id)
    for site in others:
        site.approve(study.id, override="It has closed")
    assert study.gate().release(study.call())
    Post(four).deliver()
    assert [alert.study for alert in gone.alerts()] == [study.id]
