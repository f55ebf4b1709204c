"""Telling an owner of what awaits them. A message holds an id, a researcher and a link."""

import logging
import queue
import smtplib
import sqlite3
import ssl
import threading
from collections.abc import Callable, Sequence
from email.message import EmailMessage
from email.utils import formatdate, make_msgid
from typing import Literal, NamedTuple, Self
from urllib.parse import SplitResult, unquote, urlsplit

from urllib3.exceptions import HTTPError

from wardsum.datasite.approval.attention import Need
from wardsum.datasite.approval.inbox import MAX_OPEN_REQUESTS
from wardsum.datasite.store.alerts import Alert
from wardsum.datasite.store.requests import Entry
from wardsum.errors import WardsumError
from wardsum.network import connections
from wardsum.protocol.identity import checked_email
from wardsum.protocol.party import Party

_TIMEOUT_SECONDS, _PAUSES = 10, (0, 2, 30)
_WATCH_SECONDS = 2
_SMTP_PORTS = {"smtp": 587, "smtps": 465, "smtp+plain": 25}
_SLACK_HOSTS = ("hooks.slack.com", "hooks.slack-gov.com")

log = logging.getLogger("wardsum.notifications")


class Message(NamedTuple):
    id: str
    researcher: str
    link: str | None
    kind: Literal["request", "alert", "files", "failure"] = "request"

    @property
    def text(self) -> str:
        if self.kind == "alert":
            where = self.link or "wardsum site budget"
            return f"There is an alert about {self.id}, from {self.researcher}. To read it: {where}"
        request = f"request {self.id}, from {self.researcher}"
        if self.kind == "files":
            where = self.link or f"wardsum site release {self.id}"
            return f"The files of {request}, await release. To read them: {where}"
        if self.kind == "failure":
            where = self.link or f"wardsum site logs {self.id}"
            return f"A run of {request}, has failed. To read its log: {where}"
        where = self.link or f"wardsum site show {self.id}"
        return f"{self.researcher} has sent request {self.id}. To review it: {where}"


Channel = Callable[[Message], None]


class Webhook:
    def __init__(self, url: str, party: Party) -> None:
        """It is called through the proxy, and with the CA bundle, that `party` joined with."""
        _checked(url, ("https", "http"), "webhook")
        self._url, self._party = url, party

    def __call__(self, message: Message) -> None:
        route = self._party.route if self._party.joined else None
        trust = ssl.create_default_context()
        if route and route.ca_bundle:
            trust.load_verify_locations(route.ca_bundle)
        with (
            connections(trust, route.proxy if route else None) as pool,
            pool.request(
                "POST",
                self._url,
                json=_body(message, self._url),
                timeout=_TIMEOUT_SECONDS,
                retries=False,
                preload_content=False,  # The reply's body stays unread, however long or slow.
            ) as reply,
        ):
            if not 200 <= reply.status < 300:
                raise OSError(f"it answered with status {reply.status}")


def _body(message: Message, url: str) -> dict[str, object]:
    """Teams shows only a card. Its hosts keep changing, so all but Slack's are sent one."""
    body: dict[str, object] = {**message._asdict(), "text": message.text}
    if urlsplit(url).hostname in _SLACK_HOSTS:  # It has its own meaning for "attachments".
        return body
    # Unlike a TextBlock, a TextRun is never read as Markdown.
    text = {"type": "RichTextBlock", "inlines": [{"type": "TextRun", "text": message.text}]}
    button = {"type": "Action.OpenUrl", "title": "Open the console", "url": message.link}
    card = {
        "type": "AdaptiveCard",
        "version": "1.2",
        "body": [text],
        "actions": [button] if message.link else [],
    }
    attachment = {"contentType": "application/vnd.microsoft.card.adaptive", "content": card}
    return body | {"type": "message", "attachments": [attachment]}


class Mail:
    def __init__(self, smtp: str | None, sender: str, recipients: Sequence[str]) -> None:
        if not (smtp and recipients):
            raise WardsumError("Mail needs a server and a recipient.", "Give --smtp and --mail-to.")
        self._server = _checked(smtp, tuple(_SMTP_PORTS), "mail server")
        self._sender, self._recipients = sender, [checked_email(to) for to in recipients]
        if self._server.scheme == "smtp+plain" and self._server.username:
            raise WardsumError("The mail password would travel in the clear.", "Use smtp://.")

    def __call__(self, message: Message) -> None:
        mail = EmailMessage()
        mail["Subject"] = f"Wardsum {message.kind} {message.id} from {message.researcher}"
        mail["From"], mail["To"] = self._sender, ", ".join(self._recipients)
        mail["Date"] = formatdate(usegmt=True)
        mail["Message-ID"] = make_msgid(domain=self._sender.partition("@")[2])
        mail.set_content(message.text)
        server, tls = self._server, ssl.create_default_context()
        address = server.hostname or "", server.port or _SMTP_PORTS[server.scheme]
        with (
            smtplib.SMTP_SSL(*address, timeout=_TIMEOUT_SECONDS, context=tls)
            if server.scheme == "smtps"
            else smtplib.SMTP(*address, timeout=_TIMEOUT_SECONDS)
        ) as connection:
            if server.scheme == "smtp":
                connection.starttls(context=tls)
            if server.username:
                connection.login(unquote(server.username), unquote(server.password or ""))
            connection.send_message(mail)


class Notifier:
    """Call it with each new request. It never waits: every channel has a queue and a thread."""

    def __init__(self, channels: Sequence[Channel], console: str | None) -> None:
        self._console, self._closed = console, threading.Event()
        self._queues = {each: queue.Queue[Message](MAX_OPEN_REQUESTS) for each in channels}

    def __enter__(self) -> Self:
        for channel in self._queues:
            threading.Thread(target=self._deliver, args=[channel], daemon=True).start()
        return self

    def __exit__(self, *_: object) -> None:
        self._closed.set()

    def __call__(self, entry: Entry) -> None:
        link = self._console and f"{self._console}/requests/{entry.id}"
        self._announce(Message(entry.id, entry.researcher, link))

    def alert(self, alert: Alert) -> None:
        link = self._console and f"{self._console}/budget"
        self._announce(Message(alert.study, alert.researcher, link, "alert"))

    def watch(self, needs: Callable[[], list[Need]]) -> None:
        """Announce each request that comes to wait for its owner again, until this is closed."""

        def look() -> None:
            announced: set[Message] = set()
            fault = None
            while not self._closed.wait(_WATCH_SECONDS):
                try:
                    waiting = set(map(self._message_of, needs()))
                except (OSError, sqlite3.Error) as error:
                    if str(error) != fault:
                        log.warning("Files and failures go unannounced for now: %s", error)
                    fault = str(error)
                    continue
                for message in waiting - announced:
                    self._announce(message)
                announced, fault = waiting, None

        if self._queues:
            threading.Thread(target=look, daemon=True).start()

    def _message_of(self, need: Need) -> Message:
        link = self._console and f"{self._console}/studies/{need.entry.id}"
        return Message(need.entry.id, need.entry.researcher, link, need.kind)

    def _announce(self, message: Message) -> None:
        for waiting in self._queues.values():
            try:
                waiting.put_nowait(message)
            except queue.Full:
                log.warning("Request %s goes unannounced: too many messages wait.", message.id)

    def _deliver(self, channel: Channel) -> None:
        while not self._closed.is_set():
            try:
                message = self._queues[channel].get(timeout=1)
            except queue.Empty:
                continue
            for pause in _PAUSES:
                if self._closed.wait(pause) or _sent(channel, message):
                    break


def _sent(channel: Channel, message: Message) -> bool:
    try:
        channel(message)
    except (OSError, ValueError, HTTPError, WardsumError) as error:
        log.warning("%s could not announce %s: %r", type(channel).__name__, message.id, error)
        return False
    return True


def _checked(url: str, schemes: Sequence[str], what: str) -> SplitResult:
    """The error does not repeat the address, which may hold a secret."""
    try:
        parts = urlsplit(url)
        if parts.scheme in schemes and parts.hostname and parts.port != 0:
            return parts
    except ValueError:
        pass
    forms = " or ".join(f"{scheme}://HOST" for scheme in schemes)
    raise WardsumError(f"The {what}'s address is not valid.", f"Start it with {forms}.")
