"""The site's agent. It only dials out, and all its state is on the board or in the database."""

import math
import sqlite3
import threading
import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress

from wardsum.datasite.agent import peers
from wardsum.datasite.agent.anchor import Anchor
from wardsum.datasite.agent.serving import SERVING, Serving, log
from wardsum.datasite.agent.turns import Syncs
from wardsum.datasite.core import Datasite
from wardsum.datasite.release.refusals import Refused
from wardsum.datasite.store.alerts import Alert
from wardsum.datasite.store.requests import Entry
from wardsum.datasite.store.reserve import hold_back
from wardsum.errors import WardsumError
from wardsum.protocol.board import Board, Listing, Notice, Unreachable
from wardsum.protocol.identity import Card, Signed
from wardsum.protocol.wire import NotAdmitted
from wardsum.record import explained
from wardsum.sandbox import Sandbox
from wardsum.study.messages import OPEN, Catalog, Closing, RequestState, Status
from wardsum.study.request import MAX_REQUEST_BYTES
from wardsum.text import visible

_TICK_SECONDS, _ANCHOR_SECONDS, _LONG_POLL_SECONDS = 0.2, 5, 25
# Only a permission changed with Syft's own tools has to wait this long.
_OFFER_SECONDS = 30
# The aggregator clears slots that nobody has touched for long.
_REFRESH_SECONDS = 3600


class Agent:
    def __init__(
        self,
        site: Datasite,
        board: Board,
        sandbox: Sandbox,
        received: Callable[[Entry], None],
        alerted: Callable[[Alert], None],
    ) -> None:
        self._site, self._inbox, self._records = site, site.inbox, site.records
        self._board, self._sandbox, self._received = board, sandbox, received
        self._anchor = Anchor(site.records, site.inbox, board)
        self._alerted, self._announced = alerted, set[Alert]()
        self._peers = peers.Peers(site.records, board)
        self._joining = site.party.joining
        self._syncs, self._serves = Syncs(site.records.database), True
        self._wake = threading.Event()
        self._listing: Listing | None = None
        self._handled: set[Notice] = set()
        self._serving: dict[str, Serving] = {}
        self._catalogs: dict[str, Catalog] = {}
        self._cards: dict[str, Card] = {}
        self._due = defaultdict[str, float](float)
        self._offered: object = None
        self._complaints: dict[Callable[[], None], str] = {}

    def run(self, stop: threading.Event, ready: Callable[[], None]) -> None:
        while not self._try(self._begin):
            if stop.wait(5 * _TICK_SECONDS):
                return
        threading.Thread(target=self._listen, args=[stop], daemon=True).start()
        ready()
        try:
            while not stop.is_set():
                self._wake.clear()
                self._wake.wait(_TICK_SECONDS * (1 if self._try(self._tick) else 3))
        finally:
            for serving in self._serving.values():
                serving.end()

    def visit(self) -> None:
        """Exchange messages once, and run nothing."""
        self._serves = False
        self._begin()

    def _begin(self) -> None:
        self._follow_joining()
        self._anchor.update()
        self._inbox.settle_all()
        self._tick()

    def _listen(self, stop: threading.Event) -> None:
        def poll() -> None:
            wait = 0 if poll in self._complaints else _LONG_POLL_SECONDS
            self._listing = listing = self._board.listing(self._listing, wait)
            self._pass_on_calls(listing)
            self._wake.set()

        while not stop.is_set():
            if not self._try(poll):
                stop.wait(2 * _TICK_SECONDS)

    def _pass_on_calls(self, listing: Listing) -> None:
        for notice in listing.notices:
            kind, _, study = notice.slot.partition("/")
            serving = self._serving.get(study)
            if kind == "round" and serving and notice.sender == serving.researcher:
                serving.call(notice.version)

    def _tick(self) -> None:
        for alert in set(self._records.alerts.open()) - self._announced:
            self._announced.add(alert)
            self._alerted(alert)
        self._follow_joining()
        if ticket := self._syncs.waiting():
            self._due["reconcile"] = self._due["offer"] = 0
        if self._is_due("refresh", _REFRESH_SECONDS):
            hold_back(self._records.home)
            self._records.requests.post_open_again()
            for entry in self._inbox.entries(*OPEN):
                self._records.set_apart.post_again(entry.id)
            self._catalogs.clear()
        if self._is_due("reconcile", _TICK_SECONDS):
            start = time.monotonic()
            self._follow_roster()
            self._inbox.reconcile()
            self._due["reconcile"] += 20 * (time.monotonic() - start)
        listing = self._board.listing() if ticket else self._listing
        if listing:
            self._handle(listing)
            # Only now, since the board may say that such a study finished before the upgrade.
            if self._is_due("outdated", math.inf):
                self._inbox.end_outdated()
        if self._serves:
            self._start_and_end_threads()
        if listing:
            self._pass_on_calls(self._listing or listing)
        for entry in self._records.requests.unposted():
            self._post_status(entry)
        self._peers.post(self._cards)
        revision = self._site.datasets.revision()
        if self._is_due("offer", _OFFER_SECONDS) or revision != self._offered:
            self._offered = None
            self._offer()
            self._offered = revision
        if self._is_due("anchor", _ANCHOR_SECONDS):
            self._anchor.update()
        if ticket:
            self._syncs.answer(ticket)

    def _is_due(self, task: str, seconds: float) -> bool:
        if due := time.monotonic() >= self._due[task]:
            self._due[task] = time.monotonic() + seconds
        return due

    def _follow_joining(self) -> None:
        """After a new `join`, dial by its route and post everything again."""
        party = self._site.party
        if (joining := party.joining) not in (None, self._joining):
            party.reload()
            self._board.redial(party.identity, party.route)
            self._joining, self._listing = joining, None
            self._anchor.forget()
            self._due.clear()
            log.info("Joined %s anew", party.route.url)

    def _follow_roster(self) -> None:
        cards = self._site.party.roster.cards()
        if cards != self._cards:
            self._site.audit_roster()
            self._cards, self._offered = cards, None
            self._handled.clear()
            self._catalogs.clear()

    def _handle(self, listing: Listing) -> None:
        takers: dict[str, Callable[[Card, str], None]] = {
            "request": self._take_request,
            "closing": self._take_closing,
            peers.SLOT: self._peers.take,
        }
        self._handled &= set(listing.notices)
        for notice in listing.notices:
            kind, _, study = notice.slot.partition("/")
            sender = self._cards.get(notice.sender)
            if notice in self._handled or not sender or kind not in takers:
                continue
            try:
                takers[kind](sender, study)
            except (Unreachable, NotAdmitted, OSError, sqlite3.Error):
                raise
            except Exception as error:  # No one message may keep the site from all the others.
                cause = error.cause if isinstance(error, WardsumError) else "It cannot be read."
                log.warning(
                    "Refused %s from %s: %s", notice.slot, sender.email, visible(str(error))
                )
                if kind == "request" and not self._inbox.find(study):
                    denial = Status(state="denied", reason=cause[:4000])
                    self._board.post(f"status/{study}", [sender], denial.to_bytes())
            self._handled.add(notice)

    def _take_request(self, sender: Card, study: str) -> None:
        if self._inbox.find(study):
            # Posting it again is how a researcher asks for a status that went missing.
            self._records.requests.post_again(study)
        elif body := self._board.read(sender, f"request/{study}", MAX_REQUEST_BYTES):
            with explained("The request", "Both sides need the same version of Wardsum."):
                entry = self._inbox.receive(Signed.model_validate_json(body), sender)
            log.info("Request %s from %s is %s", entry.id, entry.researcher, entry.state)
            self._received(entry)

    def _take_closing(self, sender: Card, study: str) -> None:
        entry = self._inbox.find(study)
        if not (entry and entry.researcher == sender.email and entry.state in OPEN):
            return
        if body := self._board.read(sender, f"closing/{study}", 1024):
            with explained("The closing", "Both sides need the same version of Wardsum."):
                done = Closing.model_validate_json(body).outcome == "done"
            state, reason = self._ending(sender, entry) if done else ("cancelled", "")
            self._inbox.close(entry.id, state, sender.email, reason)
            log.info("Study %s is %s", entry.id, state)

    def _ending(self, researcher: Card, entry: Entry) -> tuple[RequestState, str]:
        """Of a request that its researcher calls done."""
        if entry.state != "accepted":
            return "cancelled", ""
        try:
            self._serving_for(entry.id).finish(researcher)
        except Refused as refusal:
            return "cancelled", refusal.cause
        return "done", ""

    def _serving_for(self, study: str) -> Serving:
        kind = SERVING[self._inbox.entry(study).kind]
        return kind(self._site, study, self._board, self._sandbox, self._anchor, self._wake.set)

    def _start_and_end_threads(self) -> None:
        accepted = self._records.requests.ids("accepted")
        for study in self._serving.keys() - accepted:
            self._serving.pop(study).end()
        for study in accepted - self._serving.keys():
            self._serving[study] = serving = self._serving_for(study)
            serving.start()

    def _post_status(self, entry: Entry) -> None:
        if researcher := self._cards.get(entry.researcher):
            if entry.state == "accepted" and not self._inbox.has_key(entry.id):
                entry = self._inbox.close(entry.id, "ended", "site", "the study's key is gone")
            if entry.kind == "one-off" and (outputs := self._site.scripts.released(entry.id)):
                if self._records.paused:
                    return
                self._board.post(f"outputs/{entry.id}", [researcher], outputs.to_bytes())
            self._board.post(
                f"status/{entry.id}", [researcher], self._inbox.status(entry).to_bytes()
            )
        self._records.requests.mark_posted(entry)

    def _offer(self) -> None:
        researchers = [card.email for card in self._cards.values() if card.role == "researcher"]
        for email, catalog in self._site.datasets.catalogs(researchers).items():
            if catalog != self._catalogs.get(email):
                self._board.post(f"catalog/{email}", [self._cards[email]], catalog.to_bytes())
                self._catalogs[email] = catalog

    def _try(self, action: Callable[[], None]) -> bool:
        """Outages and full disks pass, so each is reported once and the action is tried again."""
        try:
            action()
        except Exception as error:
            if str(error) != self._complaints.get(action):
                expected = isinstance(error, WardsumError | OSError | sqlite3.Error)
                log.warning("%s", error, exc_info=not expected)
            self._complaints[action] = str(error)
        else:
            if complaint := self._complaints.pop(action, ""):
                log.info("That has passed: %s", complaint.splitlines()[0])
        with suppress(OSError, sqlite3.Error):
            self._records.note_trouble(min([*self._complaints.values()], default=""))
        return action not in self._complaints
