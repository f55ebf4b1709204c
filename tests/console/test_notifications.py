import queue
import sqlite3
import ssl
import threading
from types import SimpleNamespace

import pytest
import trustme
from aiosmtpd.smtp import AuthResult
from urllib3.exceptions import SSLError

from tests.console.endpoints import mail_server, webhook
from wardsum.datasite.agent import notifications
from wardsum.datasite.agent.notifications import Mail, Message, Notifier, Webhook
from wardsum.datasite.approval.attention import Need
from wardsum.errors import WardsumError
from wardsum.protocol.invitation import Route

ENTRY = SimpleNamespace(id="ab" * 8, researcher="group@university.example", name="Rare disease")
CONSOLE = "https://console.example"
LINK = f"{CONSOLE}/requests/{ENTRY.id}"
UNJOINED = SimpleNamespace(joined=False)
MESSAGE = Message(ENTRY.id, ENTRY.researcher, LINK)


def mail(url):
    return Mail(url, "data@site.example", ["officer@site.example"])


def test_a_webhook_gets_id_researcher_and_link_and_is_tried_again(monkeypatch, caplog):
    monkeypatch.setattr(notifications, "_PAUSES", (0, 0, 0))
    statuses = iter([503, 204])
    with (
        webhook(statuses.__next__) as (url, received),
        Notifier([Webhook(url, UNJOINED)], CONSOLE) as notify,
    ):
        notify(ENTRY)
        first, second = received.get(timeout=60), received.get(timeout=60)
    text = f"{ENTRY.researcher} has sent request {ENTRY.id}. To review it: {LINK}"
    assert first == second
    (attachment,) = first.pop("attachments")
    assert attachment["contentType"] == "application/vnd.microsoft.card.adaptive"
    assert attachment["content"] == {
        "type": "AdaptiveCard",
        "version": "1.2",
        "body": [{"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": text}]}],
        "actions": [{"type": "Action.OpenUrl", "title": "Open the console", "url": LINK}],
    }
    assert first == {
        "type": "message",
        "id": ENTRY.id,
        "researcher": ENTRY.researcher,
        "link": LINK,
        "kind": "request",
        "text": text,
    }
    assert "503" in caplog.text and "secret-hook" not in caplog.text


def test_slack_is_sent_no_card():
    body = notifications._body(MESSAGE, "https://hooks.slack.com/services/T/B/X")
    assert body == {**MESSAGE._asdict(), "text": MESSAGE.text}


def test_a_stuck_endpoint_holds_up_neither_the_agent_nor_the_mail():
    unstuck = threading.Event()
    with (
        webhook(lambda: unstuck.wait() and 204) as (url, hooked),
        mail_server() as (server, mails),
        Notifier([Webhook(url, UNJOINED), mail(f"smtp+plain://{server}")], CONSOLE) as notify,
    ):
        for _ in range(3):
            notify(ENTRY)
        sent = [mails.get(timeout=60) for _ in range(3)]
        assert hooked.get(timeout=60) and hooked.empty()
        unstuck.set()
    assert LINK in sent[0].get_content() and ENTRY.name not in sent[0].as_string()


def joined(**route):
    return SimpleNamespace(joined=True, route=Route(url="https://127.0.0.1:1", **route))


def test_a_webhook_goes_through_the_sites_proxy():
    with webhook() as (url, direct), webhook() as (proxy, proxied):
        Webhook(url, joined(proxy=proxy))(MESSAGE)
    assert proxied.get_nowait()["id"] == ENTRY.id and direct.empty()


def test_a_webhook_trusts_the_sites_bundle(tmp_path):
    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with webhook(tls=tls) as (url, received):
        with pytest.raises(SSLError):
            Webhook(url, joined())(MESSAGE)
        Webhook(url, joined(ca_bundle=str(tmp_path / "ca.pem")))(MESSAGE)
    assert received.qsize() == 1


def test_a_full_queue_drops_messages(caplog):
    notify = Notifier([print], None)
    for _ in range(notifications.MAX_OPEN_REQUESTS + 1):
        notify(ENTRY)
    assert caplog.text.count("goes unannounced") == 1


@pytest.mark.filterwarnings("ignore:Session.login_data")
def test_mail_needs_tls_from_a_known_authority(monkeypatch, tmp_path):
    def authenticate(server, session, envelope, mechanism, given):
        return AuthResult(success=(given.login, given.password) == (b"user", b"p@ss"))

    authority, tls = trustme.CA(), ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    authority.issue_cert("127.0.0.1").configure_cert(tls)
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    with (
        mail_server(tls_context=tls, authenticator=authenticate, auth_required=True) as starttls,
        mail_server(ssl_context=tls) as implicit,
        mail_server() as (plain, in_the_clear),
    ):
        secured = {
            f"smtp://user:p%40ss@{starttls[0]}": starttls,
            f"smtps://{implicit[0]}": implicit,
        }
        for url in (*secured, f"smtp://{plain}"):
            with pytest.raises(OSError, match=r"CERTIFICATE_VERIFY_FAILED|STARTTLS"):
                mail(url)(MESSAGE)
        monkeypatch.setenv("SSL_CERT_FILE", str(tmp_path / "ca.pem"))
        for url, (_, received) in secured.items():
            mail(url)(MESSAGE)
            assert received.get(timeout=60)["To"] == "officer@site.example"
    assert in_the_clear.empty()


@pytest.mark.parametrize(
    "url",
    [None, "mail.example", "smtp://u:secret@mail.example:x", "smtp+plain://u:secret@m.example"],
)
def test_a_bad_address_is_refused_without_repeating_it(url):
    with pytest.raises(WardsumError) as refused:
        mail(url)
    assert "secret" not in str(refused.value)


def test_each_new_failure_is_announced_once_and_a_fault_is_logged_once(monkeypatch, caplog):
    monkeypatch.setattr(notifications, "_WATCH_SECONDS", 0.001)
    failure, files = ([Need(ENTRY, kind, "")] for kind in ("failure", "files"))
    fault = sqlite3.OperationalError("disk I/O error")
    looks, sent = iter([failure, fault, fault, failure, [], failure]), queue.Queue()

    def needs():
        if (found := next(looks, files)) is fault:
            raise fault
        return found

    with Notifier([sent.put], CONSOLE) as notifier:
        notifier.watch(needs)
        assert [sent.get(timeout=60).kind for _ in range(3)] == ["failure", "failure", "files"]
    assert caplog.text.count("disk I/O error") == 1
