"""A study with noise that breaks its plan is ended, charged as unbounded, and made known."""

import wardsum as ws
from wardsum.datasite.agent.anchor import Spending, treat_as_restored

WHY = "its graph failed on a record"


def automatic(ward):
    trusting = {"approve_dp_sgd_from": (ward.researcher.card.email,)}
    ward.site.set_policy(ward.site.policy().model_copy(update=trusting))
    return ward.site.inbox.entry(ward.submit(privacy=ws.DPSGD(epsilon=1)).id)


def test_a_breach_stops_automatic_approval_until_the_owner_clears_it(ward, caplog):
    site, first = ward.site, automatic(ward)
    assert first.state == "accepted"
    ended = site.inbox.end_as_breach(first.id, WHY)
    assert ended.state == "ended" and b"graph" not in site.inbox.status(ended).to_bytes()
    assert WHY in caplog.text and WHY in site.alerts()[0].text
    assert automatic(ward).state == "pending"
    site.clear_alerts()
    assert automatic(ward).state == "accepted"
    # It released nothing, and is still not refunded.
    assert [charge.study for charge in site.budget()["clinic"].breached] == [first.id]


def test_a_restore_does_not_forget_a_breach(ward):
    site, study = ward.site, automatic(ward)
    charge = site.records.ledger.find(study.id).model_copy(update={"breached": True})
    treat_as_restored(site.records, site.inbox, Spending(charges=(charge,)), "site", "a restore")
    assert site.budget()["clinic"].breached == [charge]
    assert site.records.alerts.suspend_automatic_approval
