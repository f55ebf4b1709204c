"""What the owner's pages say of requests, in a browser, at a site without an agent."""

import json
import socket
import ssl
from datetime import UTC, datetime, timedelta

import pandas as pd
import pytest
import trustme
from playwright.sync_api import expect

import wardsum as ws
from tests.console.browsing import accessible, download, follow, log_in, press
from tests.console.endpoints import https_proxy
from tests.console.visitor import PASSWORD, add_login
from wardsum.datasite.console import console
from wardsum.study.messages import ReleaseId, Unanswered
from wardsum.study.policy import Policy
from wardsum.web.server import Listening, served

pytestmark = pytest.mark.slow

TOMORROW = (datetime.now(UTC) + timedelta(1)).date().isoformat()


def test_every_change_is_in_plain_words_and_the_earlier_request_links_on(ward, page, address):
    wide = pd.DataFrame({f"x{n}": [0.5, 1.5, 2.5] * 20 for n in range(30)} | {"ill": [0, 1] * 30})
    for site in ward.sites:
        wide.to_csv(source := site.home.with_suffix(".csv"), index=False)
        site.add_dataset("wide", source, keep=list(wide))
        site.publish("wide")
    first = ward.submit(dataset="wide", days=7, encryption=ws.Paillier(bits=3072))
    plan = ward.plan(
        dataset="wide", days=360, encryption=ws.Paillier(bits=2048), features=["x0", "x1", "x2"]
    )
    second = ward.file(plan.manifest.changed(replaces=first.id, name="narrow"))
    page.goto(f"{address}/requests/{first.id}")
    follow(page, "narrow")
    changes = page.get_by_role("region", name="Changes")
    for words in ("Was: 7 days", "Now: 360 days", "3072-bit", "2048-bit", "removed x3, x4,"):
        expect(changes).to_contain_text(words)
        assert words in ward.site.review(second.id).text()
    assert changes.locator("dd p").count() < 20 and "{" not in changes.inner_text()
    accessible(page)


def test_a_refused_approval_changes_nothing(ward, page, address):
    asked = ward.submit(privacy=ws.DPSGD(epsilon=2))
    before = ward.site.inbox.entry(asked.id)
    page.goto(f"{address}/requests/{asked.id}")
    page.get_by_label("Last day").fill(TOMORROW)
    page.get_by_label("Note for").fill("Board decision 3")
    ward.site.set_policy(Policy(version=1, epsilon_budget=1))
    press(page, "Approve")
    expect(page.get_by_role("alert")).to_contain_text("cannot be approved")
    expect(page.get_by_label("Last day")).to_have_value(TOMORROW)
    expect(page.get_by_role("region", name="In plain words")).not_to_contain_text(TOMORROW)
    assert ward.site.inbox.entry(asked.id) == before
    accessible(page)


def test_a_reason_reads_as_typed_and_says_who_decided(ward, page, address):
    asked, reason = ward.submit(), "Ask Dr\xa0Ek first.\nThen try again.\u200b"
    page.goto(f"{address}/requests/{asked.id}")
    page.get_by_label("Reason for denying").fill(reason)
    press(page, "Deny")
    expect(page.locator("#standing")).to_contain_text("Denied by Privacy Officer, on 2")
    shown = "Ask Dr\xa0Ek first.\nThen try again.\\u200b"
    assert shown in page.locator("#standing").inner_text()
    assert ward.site.inbox.entry(asked.id).reason == reason
    assert "Dr\xa0Ek first.\n    | Then" in ward.site.review(asked.id).text()
    accessible(page)
    follow(page, "Its audit trail")
    assert shown in page.locator("summary").first.inner_text()


def test_a_trial_and_a_new_login_keep_what_was_typed(ward, page, address):
    asked = ward.submit()
    typed = {"Note for": "Board\ndecision", "Last day": TOMORROW, "Reason for denying": "Or not"}
    page.goto(review := f"{address}/requests/{asked.id}")
    for label, text in typed.items():
        page.get_by_label(label).fill(text)
    press(page, "Run a trial")
    expect(page.locator("#trial")).to_contain_text("It ran to the end.")
    expect(page).to_have_url(f"{review}#trial")
    assert page.request.get(f"{review}/try").url == review

    page.context.clear_cookies()
    expect(page.locator("#ended")).to_be_visible()
    press(page, "Approve")
    expect(page.get_by_role("status")).to_contain_text("was not done")
    accessible(page)
    page.get_by_label("Name").fill("Privacy Officer")
    page.get_by_label("Password").fill(PASSWORD)
    press(page, "Log in")
    expect(page.get_by_role("alert")).to_contain_text("was not done")
    for label, text in typed.items():
        expect(page.get_by_label(label)).to_have_value(text)
    assert ward.site.inbox.entry(asked.id).state == "pending"
    press(page, "Approve")
    assert ward.site.inbox.entry(asked.id).note == "Board\ndecision"


def test_an_open_page_follows_what_happens_elsewhere(ward, page, address):
    asked, site = ward.submit(name="watched"), ward.site
    site.pause()
    page.goto(f"{address}/requests/{asked.id}")
    expect(page.locator("#banner")).to_contain_text("Nothing leaves")
    site.approve(asked.id)
    site.inbox.report(asked.id, "The site is paused.")
    expect(page.locator("#heading .badge")).to_have_text("on hold")
    expect(page.get_by_role("button", name="Deny")).to_be_hidden()
    site.pause(False)
    expect(page.locator("#heading .badge")).to_have_text("approved")
    expect(page.locator("#banner")).to_be_empty()

    follow(page, "Privacy budget")
    expect(page.get_by_role("cell", name="watched")).to_be_visible()
    release = ReleaseId(fit=0, stage=1, round=2, attempt=0)
    site.inbox.report(asked.id, failed=Unanswered(release=release, reason="crashed"))
    expect(page.locator("#banner")).to_contain_text("watched: Round 2 failed here: crashed.")
    accessible(page)


def test_the_trail_has_names_and_a_search_that_the_export_follows(ward, page):
    kept, other = ward.submit(name="Åland stroke"), ward.submit(name="other")
    for asked in (kept, other):
        ward.site.deny(asked.id, "No board decision")
    follow(page, "Audit trail")
    page.get_by_role("searchbox").fill("åland BOARD")
    press(page, "Search")
    expect(page.locator("tbody tr")).to_have_count(1)
    expect(page.locator("tbody tr")).to_contain_text("Åland stroke")
    accessible(page)
    heading, line = map(json.loads, download(page, "link", "Export these").splitlines())
    assert heading["filtered"] and json.loads(line["entry"])["study"] == kept.id
    page.goto(f"{page.url.partition('?')[0]}?study={other.id}")
    _, *lines = map(json.loads, download(page, "link", "Export these").splitlines())
    assert [json.loads(line["entry"])["study"] for line in lines] == [other.id] * 2


def test_the_present_password_is_no_new_one(page):
    follow(page, "Privacy Officer")
    for label in ("Present password", "New password", "The same again"):
        page.get_by_label(label).fill(PASSWORD)
    press(page, "Change it")
    expect(page.get_by_role("alert")).to_contain_text("That is your present password")


def test_a_decision_over_https_behind_a_proxy(ward, tabs):
    tls, asked = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH), ward.submit()
    trustme.CA().issue_cert("127.0.0.1").configure_cert(tls)
    add_login(ward.site.home, "owner")
    with socket.create_server(("127.0.0.1", 0)) as free:
        bind = f"127.0.0.1:{free.getsockname()[1]}"
    with (
        https_proxy(tls) as (public, behind),
        served(console(ward.site), ward.site.party, Listening(bind, public)) as address,
    ):
        behind.append(bind)
        page = log_in(tabs(), f"{address}/requests/{asked.id}", "owner", PASSWORD)
        press(page, "Approve")
        assert page.url == f"{public}/studies/{asked.id}" and public.startswith("https:")
        assert [cookie["secure"] for cookie in page.context.cookies()] == [True]
    assert ward.site.inbox.entry(asked.id).approved_by == "owner"
