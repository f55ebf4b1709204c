"""The parties of 0.1.0 start again, with requests in every state."""

from contextlib import ExitStack
from itertools import product

import pytest

import wardsum as ws
from tests.aggregator.hub import eventually
from tests.console.visitor import Visitor
from tests.upgrade import observe
from tests.upgrade.test_stored import assert_kept
from wardsum.datasite.console import console
from wardsum.researcher.dashboard import dashboard
from wardsum.web.server import Listening, served

pytestmark = pytest.mark.slow

WORDS = "submitted with Wardsum 0.1"


@pytest.fixture(scope="module", autouse=True)
def serving(old, site_sandbox):
    old.serve(site_sandbox)


def states(old, study):
    return {e.state for site in old.sites for e in site.requests() if e.id == study}


def test_closed_requests_are_listed_as_they_were(old):
    now = {each.name: each.model_dump() for each in old.researcher.studies()}
    then = old.said["overviews"]
    assert now.keys() == then.keys()
    closed = [name for name in then if then[name]["state"] in ("done", "cancelled", "stopped")]
    assert {"survival", "denied", "cancelled", "released-script"} <= {*closed}
    assert_kept({name: then[name] for name in closed}, now)
    assert "Please add noise" in now["denied"]["sites"][old.site.email]["words"]


@pytest.mark.parametrize("name", ["unheard", "unannounced"])
def test_sites_receive_a_model_that_was_finished_while_they_were_down(old, name):
    study = old.ids[name]
    eventually(lambda: not states(old, study) & {"accepted"}, 60)
    assert states(old, study) == {"done"}
    now = observe.predictions(old.site.model(study), old.folder / "new.csv")
    assert_kept(old.said["predictions"][name], now, 1e-5)


@pytest.mark.parametrize(
    ("name", "state", "charged"),
    [
        ("unreceived", "denied", False),
        ("pending", "ended", False),
        ("approved", "ended", False),
        ("midway", "ended", True),
        ("midway-regression", "ended", True),
    ],
)
def test_an_open_study_ends_and_is_charged_only_if_it_released(old, name, state, charged):
    study = old.ids[name]

    def sites_say():
        return old.researcher.status(study).sites.values()

    eventually(lambda: {each.state for each in sites_say()} == {state}, 60)
    assert all(WORDS in each.words for each in sites_say())
    for site in old.sites:
        decision = observe.decisions(site)[study]
        assert decision["state"] == state
        assert WORDS in decision["reason"]
        charge = old.said["charges"][site.home.name]["clinic"].get(study)
        assert observe.charges(site)["clinic"].get(study) == (charge if charged else None)
        assert site.audit.verify()
    assert old.researcher.status(study).state == "stopped"
    assert len(old.researcher.result(study).history) == old.said["overviews"][name]["releases"]


@pytest.mark.parametrize("name", ["released-script", "unreleased-script", "pending-script"])
def test_scripts_go_on(old, name, tmp_path):
    script = old.ids[name]
    if name == "pending-script":
        old.site.approve(script)
        eventually(lambda: old.site.outputs(script), 120)
    if name != "released-script":
        assert old.researcher.outputs(script, tmp_path) == {}
        old.site.release(script)
    eventually(lambda: old.researcher.outputs(script, tmp_path), 60)
    assert (tmp_path / old.site.email / "rows.txt").read_text() == "113"


def test_a_study_is_resubmitted_and_runs_on_the_old_datasets(old):
    study = ws.Study(
        name="again",
        dataset="clinic",
        label="ill",
        model=ws.models.Logistic,
        rounds=2,
        encryption=ws.Masks(),
    )
    again = old.researcher.resubmit(old.ids["midway"], study)
    for site in old.sites:
        eventually(lambda: again in observe.decisions(site), 60)  # noqa: B023
        assert "now “again”" in site.review(again).changes["Settings"][0]
        site.approve(again)
    # The same patients are held out as before.
    before = old.researcher.result(old.ids["fedadam"]).metrics
    assert old.researcher.run(again).metrics.rows == before.rows


@pytest.mark.parametrize("role", ["site", "researcher"])
def test_an_old_login_opens_every_old_request_in_a_browser(old, role):
    with ExitStack() as stack:
        if role == "site":
            pages, party, paths = console(old.site), old.site.party, ["/requests/", "/studies/"]
        else:
            pages = stack.enter_context(dashboard(old.researcher))
            party, paths = old.researcher.party, ["/studies/"]
        address = stack.enter_context(served(pages, party, Listening("127.0.0.1:0")))
        visitor = stack.enter_context(Visitor(address, follow_redirects=True))
        visitor.log_in("Privacy Officer", observe.PASSWORD)
        for (name, request), path in product(old.ids.items(), paths):
            page = visitor.get(path + request)
            assert (page.status_code, name in page.text) == (200, True), (name, path)
