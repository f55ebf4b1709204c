"""What a console refuses."""

import re
import socket
import ssl
from contextlib import ExitStack

import pytest
import trustme

from tests.console.visitor import PASSWORD, Visitor, add_login
from wardsum.datasite.console import console
from wardsum.errors import WardsumError
from wardsum.researcher.client import Researcher
from wardsum.researcher.dashboard import dashboard
from wardsum.web import server
from wardsum.web.logins import Logins
from wardsum.web.server import Listening, served


def every_action(pages, study):
    own = [("GET", "/password"), ("POST", "/password"), ("GET", "/unknown"), ("POST", "/logout")]
    return [(a.method, re.sub(r"{\w+}", study, a.path)) for a in pages.actions] + own


def assert_closed(visitor, actions, **form):
    for method, path in actions:
        reply = visitor.request(method, path, data=form)
        assert (reply.status_code, reply.text) == (303, ""), path
        assert reply.headers["location"].startswith("/login")


def test_no_page_or_action_works_without_a_login(ward, stranger, officer):
    asked, head = ward.submit(), ward.site.audit.head()
    form = {
        "csrf": officer.field("/", "csrf"),
        "digest": asked.request.digest.hex(),
        "reason": "no",
    }
    assert_closed(stranger, every_action(console(ward.site), asked.id), **form)
    assert ward.site.audit.head() == head


def test_nor_does_the_dashboard(tmp_path):
    researcher = Researcher.create(tmp_path, name="Group", email="group@university.example")
    with (
        dashboard(researcher) as pages,
        served(pages, researcher.party, Listening("127.0.0.1:0")) as address,
        Visitor(address) as visitor,
    ):
        assert_closed(visitor, every_action(pages, "abcd"))


def test_every_action_needs_the_session_s_own_token(ward, stranger, officer):
    asked, head = ward.submit(), ward.site.audit.head()
    stranger.log_in("Privacy Officer")
    form = {"digest": asked.request.digest.hex(), "reason": "no"}
    for method, path in every_action(console(ward.site), asked.id):
        for token in ("", "é", stranger.field("/", "csrf")) if method == "POST" else ():
            assert officer.post(path, data=form | {"csrf": token}).status_code == 403, path
    assert ward.site.audit.head() == head


def test_forms_from_other_origins_are_refused(ward, address, officer):
    form = {"csrf": officer.field("/", "csrf"), "name": "Privacy Officer", "password": PASSWORD}
    foreign = [
        {"origin": "http://127.0.0.1:1"},
        {"origin": "null"},
        {"sec-fetch-site": "same-site"},
    ]
    for headers in foreign:
        for path in ("/pause", "/login"):
            assert officer.post(path, data=form, headers=headers).status_code == 403
    assert not ward.site.records.paused
    assert officer.post("/pause", data=form, headers={"origin": address}).status_code == 303
    assert ward.site.records.paused


def test_only_known_host_names_are_answered(ward):
    listening = Listening("127.0.0.1:0", hosts=["Console.example"])
    with served(console(ward.site), ward.site.party, listening) as url, Visitor(url) as visitor:
        for host in ("localhost:9", "[::1]:8480", "console.example"):
            assert visitor.get("/login", headers={"host": host}).status_code == 200
        for host in ("other.example", "localhost.other.example", "[", ""):
            assert visitor.get("/login", headers={"host": host}).status_code in (400, 421)
        assert visitor.get("/static/console.js", headers={"host": "x.example"}).status_code == 421


def test_every_response_has_a_strict_policy(officer):
    for path in ("/", "/login", "/unknown", "/static/console.css"):
        headers = officer.get(path).headers
        policy = headers["content-security-policy"]
        assert "default-src 'none'" in policy and "frame-ancestors 'none'" in policy
        assert "unsafe" not in policy
        assert (headers["cache-control"] == "no-store") != path.startswith("/static")


def test_wrong_passwords_are_throttled(stranger):
    assert [stranger.log_in("privacy officer", "wrong").status_code for _ in range(5)] == [403] * 5
    assert stranger.log_in("Privacy Officer").status_code == 429
    assert stranger.get("/").status_code == 303


def test_a_login_leads_only_to_the_console_s_own_pages(stranger):
    assert stranger.log_in("Privacy Officer", then="/audit").headers["location"] == "/audit"
    for elsewhere in ("//other.example", "https://other.example", "/\\other", "/a\n"):
        assert stranger.log_in("Privacy Officer", then=elsewhere).headers["location"] == "/"


def test_logging_out_ends_the_session_at_the_server(officer, stranger):
    stranger.cookies.update(officer.cookies)
    assert stranger.get("/").status_code == 200
    officer.send_form("/logout")
    assert stranger.get("/").status_code == 303


def test_changing_a_password_ends_the_other_sessions(ward, officer, stranger):
    stranger.log_in("Privacy Officer")
    new = "a long and different one"
    for old, first, second in [
        ("wrong", new, new),
        (PASSWORD, new, "x"),
        (PASSWORD, "a", "a"),
        (PASSWORD,) * 3,
    ]:
        assert officer.send_form("/password", password=old, new=first, again=second).is_error
    officer.send_form("/password", password=PASSWORD, new=new, again=new)
    assert (officer.get("/").status_code, stranger.get("/").status_code) == (200, 303)
    assert Logins(ward.site.home).check("Privacy Officer", new)


def test_large_or_broken_forms_are_refused(stranger):
    assert stranger.log_in("x" * 70_000).status_code == 413
    assert stranger.post("/login", content=iter([b"name=x"])).status_code == 411
    broken = {"content-type": "multipart/form-data; boundary=x"}
    assert stranger.post("/login", content=b"nonsense", headers=broken).status_code == 400


def test_https_with_a_secure_cookie(ward, tmp_path):
    authority, trusting = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(trusting)
    pem = tmp_path / "console.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    add_login(ward.site.home, "owner")
    with (
        served(console(ward.site), ward.site.party, Listening("127.0.0.1:0", cert=pem)) as address,
        Visitor(address, verify=trusting) as visitor,
    ):
        cookie = visitor.log_in("owner").headers["set-cookie"].lower()
        assert address.startswith("https://") and visitor.get("/").status_code == 200
    assert {"secure", "httponly", "samesite=lax"} <= set(cookie.split("; "))


def test_sites_share_a_machine_but_a_named_port_is_not_swapped(ward, monkeypatch):
    with ExitStack() as stack:
        busy = stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1]
        monkeypatch.setitem(server.FIRST_PORTS, "site", busy)
        urls = {stack.enter_context(served(console(s), s.party, Listening())) for s in ward.sites}
        assert len(urls - {f"http://127.0.0.1:{busy}"}) == 3
        for wrong, words in [
            (Listening(f"127.0.0.1:{busy}"), "cannot listen"),
            (Listening("127.0.0.1:port"), "cannot listen"),
            (Listening(url="https://console.example/path"), "not a console's address"),
            (Listening(key=ward.site.home / "absent"), "certificate"),
        ]:
            with pytest.raises(WardsumError, match=words):
                stack.enter_context(served(console(ward.site), ward.site.party, wrong))
