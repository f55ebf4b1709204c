"""The owner's forms, given bad input."""

import re
from datetime import UTC, datetime, timedelta

import pytest
from hypothesis import given
from hypothesis import strategies as st
from markupsafe import Markup

import wardsum as ws
from wardsum.datasite.console import diagnosis
from wardsum.datasite.console.code import highlighted
from wardsum.sandbox.limits import Outcome
from wardsum.text import exact, visible


def test_an_approval_is_bound_to_the_digest_that_was_shown(ward, officer):
    shown, other = ward.submit(name="shown"), ward.submit(name="other")
    digest = officer.field(f"/requests/{shown.id}", "digest")
    for wrong in (digest, ""):
        assert officer.send_form(f"/requests/{other.id}/approve", digest=wrong).status_code == 409
    day = datetime.now(UTC).date() + timedelta(2)
    officer.send_form(f"/requests/{shown.id}/approve", digest=digest, until=day.isoformat())
    entry = ward.site.inbox.entry(shown.id)
    assert (entry.approved_by, entry.expires.astimezone(UTC).date()) == ("Privacy Officer", day)
    assert not entry.shares_figures and ward.site.inbox.entry(other.id).state == "pending"


def test_a_refused_decision_keeps_what_was_typed(ward, officer):
    asked = ward.submit()
    form = {"digest": asked.request.digest.hex(), "note": "Two\nlines </textarea>"}
    for day, words in [("soon", "not a date"), ("2001-01-01", "passed"), ("0001-01-01", "passed")]:
        reply = officer.send_form(f"/requests/{asked.id}/approve", until=day, **form)
        assert words in reply.text and "Two\nlines &lt;/textarea&gt;" in reply.text
    assert "needs a reason" in officer.send_form(f"/requests/{asked.id}/deny", reason=" ").text
    assert officer.send_form(f"/studies/{asked.id}/revoke").status_code == 400
    assert officer.send_form(f"/studies/{asked.id}/release", digest="other").status_code == 409
    assert ward.site.inbox.entry(asked.id).state == "pending"


def test_odd_addresses_get_a_page(officer):
    for path in (
        "/requests/abcd",
        "/studies/%00",
        "/datasets/none",
        "/audit?study=*",
        "/diagnose/a",
    ):
        assert officer.get(path).status_code == 404, path
    for query in ("-1", "9" * 30, "999999999999", "²"):
        for path in ("/", "/studies", "/audit", "/datasets/clinic"):
            assert officer.get(path, params={"page": query, "before": query}).status_code == 200


def test_the_audit_trail_pages_without_gaps(ward, officer):
    with ward.site.records.database.transaction():
        for _ in range(120):
            ward.site.audit.add("site", "tested")
    numbers, query = [], [""]
    while query:
        page = officer.get(f"/audit{query[0].replace('&amp;', '&')}").text
        numbers += map(int, re.findall(r'<td class="number">(\d+)<', page))
        query = re.findall(r'href="([^"]*)">Older', page)
    assert numbers == list(range(ward.site.audit.head().number, 0, -1))


@pytest.fixture
def model(ward):
    asked = ward.approved(where="age >= 18")
    asked.run().model.save(ward.site.home / "models" / asked.id)
    ward.site.inbox.close(asked.id, "done", "test")
    return f"/diagnose/{asked.id}"


def test_uploads_are_limited_and_nothing_of_them_stays(ward, officer, model):
    def send(name, content, **fields):
        return officer.send_form(model, files={"files": (name, content)}, **fields)

    table = b"age,marker,ward\n77,1.234567,east\n3,1,east\n"
    assert "No answer: the study covers" in send("../../new.csv", table).text
    saved = send("new.csv", table, **{"as": "csv"})
    assert saved.text.startswith("row,class,probability") and len(saved.text.splitlines()) == 3
    for name, content in [("a.csv", b"x,y\n1,2\n"), ("a.xlsx", b"\0"), ("a.npz", b""), ("..", b"")]:
        assert send(name, content).status_code == 400, name
    assert "form is empty" in officer.send_form(model, source="form").text
    assert "Choose a file" in officer.send_form(model).text
    assert "more than 64 MB" in send("big.csv", bytes(diagnosis.UPLOAD_BYTES)).text
    kept = [path for path in ward.site.home.parent.rglob("*") if path.is_file()]
    assert not [path for path in kept if b"1.234567" in path.read_bytes()]
    assert ward.site.audit.entries(limit=1)[0].details == {"rows": 2}


def test_a_model_s_failure_is_logged_without_the_patient(ward, officer, model, monkeypatch, caplog):
    failed = Outcome(output=None, failure="over-limit", log="marker 1.234567")
    monkeypatch.setattr(ward.sandbox, "run", lambda *_: failed)
    reply = officer.send_form(
        model, files={"files": ("a.csv", b"age,marker,ward\n77,1.234567,east\n")}
    )
    assert "could not be run" in reply.text and "could not be run: over-limit" in caplog.text
    assert "1.234567" not in caplog.text


def text_of(line):
    return Markup(re.sub("<[^>]*>", "", line)).unescape()


@given(st.text(st.sampled_from("ab #'\"\\\n\t<>&f{}\x0c\x1b\u202e\u2028\ufeffא") | st.characters()))
def test_the_code_that_is_shown_is_the_whole_source(source):
    source = source.replace("\r", "")
    assert "\n".join(map(text_of, highlighted(source))) == exact(
        source.removesuffix("\n"), lines=True
    )


def test_a_carriage_return_cannot_hide_code_in_a_comment():
    comment, code = highlighted("# harmless\rimport os\r\n")
    assert text_of(comment) == "# harmless\\r" and '"keyword">import' in code


def test_code_that_is_slow_to_colour_is_still_shown_whole():
    source = " \n" * 30_000 + "import os"
    shown = highlighted(source)
    assert (len(shown), text_of(shown[-1])) == (30_001, "import os")


def test_an_overlap_is_approved_only_with_a_reason(ward, officer):
    ward.approved()
    oldest = ward.site.datasets.table("clinic").frame["age"].max()
    asked = ward.submit(where=f"age < {oldest}")
    page, digest = f"/requests/{asked.id}", asked.request.digest.hex()
    assert 'name="override"' in officer.get(page).text
    assert "needs an override" in officer.send_form(f"{page}/approve", digest=digest).text
    officer.send_form(f"{page}/approve", digest=digest, override="Decision 15")
    actions = {(entry.actor, entry.action) for entry in ward.site.audit.entries(study=asked.id)}
    assert {("Privacy Officer", "overridden"), ("Privacy Officer", "approved")} <= actions


def test_an_alert_is_on_every_page_until_it_is_cleared(ward, officer):
    study = ward.approved(privacy=ws.DPSGD(epsilon=1)).id
    ward.site.inbox.end_as_breach(study, "it <overran>")
    assert "it &lt;overran&gt;" in officer.get("/datasets").text
    officer.send_form(f"/alerts/{study}/clear")
    budget = officer.get("/budget").text
    assert "overran" not in budget and "unbounded" in budget


def test_ordinary_writing_reads_as_typed_but_not_in_code():
    for text in ("5\xa0mg", "oui\u202f!", "\u0645\u06cc\u200c\u0631\u0648\u0645", "\u2764\ufe0f"):
        assert visible(text) == text != exact(text)
    assert visible("a\u200cb\r\nc\rd\u200b", lines=True) == "a\\u200cb\nc\\rd\\u200b"
    assert text_of(highlighted("a = '\xa0'")[0]) == "a = '\\xa0'"
