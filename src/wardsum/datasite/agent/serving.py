"""One approved request's thread: it answers each call through the gate."""

import logging
import sqlite3
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property, partial

from wardsum.datasite.agent.anchor import Anchor
from wardsum.datasite.core import Datasite
from wardsum.datasite.release.gate import Gate, read_call
from wardsum.datasite.release.releases import Refused, Releases, RunFailed
from wardsum.datasite.release.runs import Runs
from wardsum.datasite.store.journal import Journal
from wardsum.datasite.store.requests import Held
from wardsum.errors import WardsumError
from wardsum.learning.rows import Rows
from wardsum.protocol.board import Board, Gone, Unreachable
from wardsum.sandbox import Sandbox
from wardsum.study.layout import Layout, carrier_for
from wardsum.study.manifest import OneOff
from wardsum.study.messages import Call, Refusal, call_byte_limit
from wardsum.study.summing import Sums

log = logging.getLogger("wardsum.site")

_RETRY_SECONDS, _FAULT_SECONDS = 0.25, 2


def open_gate(site: Datasite, study: str, sandbox: Sandbox) -> Gate:
    """A gate over the study's rows as they are now. It shuts when a patient opts out."""
    request, records = site.inbox.request(study), site.records
    manifest = request.manifest
    opt_outs = site.datasets.opt_outs(manifest.dataset)

    def permit() -> None:
        site.inbox.permit(study)
        if site.datasets.opt_outs(manifest.dataset) != opt_outs:
            raise Held("")

    cards = site.party.roster.cards() | {site.email: site.party.card}
    permit()
    rows = Rows.of(manifest.task, site.datasets.table(manifest.dataset), records.key("patients"))
    policy, write = partial(records.policy, manifest.dataset), site.journal(study).write
    return Gate(
        request=request,
        site=site.email,
        key=site.inbox.key(study),
        cohort={m.email: cards[m.email] for m in manifest.cohort if m.is_(cards.get(m.email))},
        runs=Runs(manifest, site.email, rows, sandbox, policy, write),
        carrier=carrier_for(manifest),
        releases=Releases(records.database, records.audit, study),
        permit=permit,
    )


class Serving(threading.Thread):
    def __init__(
        self,
        site: Datasite,
        study: str,
        board: Board,
        sandbox: Sandbox,
        anchor: Anchor,
        changed: Callable[[], None],
    ) -> None:
        super().__init__(name=study, daemon=True)
        self._site, self._study, self._board = site, study, board
        self._sandbox, self._anchor, self._changed = sandbox, anchor, changed
        self._request = site.inbox.request(study)
        self.researcher = self._request.terms.researcher.email
        self._journal = Journal(site.records, study)
        self._wake, self._ended = threading.Event(), threading.Event()
        self._version = self._answered = self._fault = ""
        self._gates: dict[int, Gate] = {}

    def call(self, version: str) -> None:
        if version != self._version:
            self._version = version
            self._wake.set()

    def end(self) -> None:
        self._ended.set()
        self._wake.set()

    def run(self) -> None:
        while not self._ended.is_set():
            self._wake.clear()
            try:
                self._work()
            except Unreachable:
                self._ended.wait(_RETRY_SECONDS)
            except Held as held:
                self._hold(held.cause, _RETRY_SECONDS)
            except Exception as error:  # A full disk, say. Its text is for the owner alone.
                if repr(error) != self._fault and not self._ended.is_set():
                    expected = isinstance(error, WardsumError | OSError | sqlite3.Error)
                    log.error("%s: %s", self._study, error, exc_info=not expected)
                self._fault = repr(error)
                self._hold("The site has a fault of its own, and keeps trying.", _FAULT_SECONDS)
            else:
                self._wake.wait()

    def _work(self) -> None:
        if isinstance(self._request.terms, OneOff):
            self._site.scripts.run(self._study, self._sandbox)
            return self._report()
        manifest = self._request.manifest
        if (version := self._version) != self._answered:
            self._answer()
            self._answered = version
        if not self._wake.is_set():
            self._gate().carrier.prepare(Layout(manifest, manifest.training).shape)
        return None

    def _answer(self) -> None:
        manifest = self._request.manifest
        self._site.inbox.permit(self._study)  # A study that is held need not fetch its call.
        researcher = self._site.party.roster.cards()[self.researcher]
        try:
            body = self._board.read(researcher, f"round/{self._study}", self._call_bytes)
            if body is None:
                return None
            call = read_call(body)
        except Unreachable:
            raise
        except WardsumError as error:
            return self._report(error.cause)
        try:
            payload = self._release(call, body)
        except (Refused, RunFailed) as refusal:
            reason = refusal.category if isinstance(refusal, RunFailed) else refusal.cause
            if isinstance(refusal, Refused):
                self._site.records.audit.add("site", "call refused", self._study, reason=reason)
            return self._report(failed=Refusal(release=call.release, reason=reason))
        if manifest.privacy:  # A folder rolled back to before this must not noise it afresh.
            self._anchor.keep()
        sums = Sums(self._board, self._site.party.auxiliaries.boards(manifest.auxiliaries))
        try:
            sums.contribute(researcher.email, call.release.sum_name(self._study), payload)
        except Gone:
            log.info("%s: the round went on without this site", self._study)
        self._warn_of_failed_shards()
        return self._report()

    def _warn_of_failed_shards(self) -> None:
        """Only once the payload has gone: the time this takes depends on the data."""
        for gate in self._gates.values():
            if failed := gate.runs.failed_shards:
                gate.runs.failed_shards = 0
                log.warning("%s: %d shards failed; see `wardsum site logs`", self._study, failed)

    def _release(self, call: Call, body: bytes) -> bytes:
        gate, manifest = self._gate(), self._request.manifest
        with self._site.turn:
            payload = gate.release(body)
        stage = manifest.stages[call.release.stage]
        if stage.kind == "evaluate" and gate.runs.own_counts.size:
            self._journal.keep_figures(gate.runs.own_tally.metrics(gate.runs.own_counts))
        jobs, researcher = self._site.records.syft_jobs, manifest.researcher.email
        with self._site.records.database.transaction():
            if jobs.decision(researcher, self._study).stage == "approved":
                jobs.move(researcher, self._study, "running")
        return payload

    @cached_property
    def _call_bytes(self) -> int:
        return call_byte_limit(self._request.manifest)

    def _gate(self) -> Gate:
        """Made anew when a patient opts out."""
        site, manifest = self._site, self._request.manifest
        if (opt_outs := site.datasets.opt_outs(manifest.dataset)) not in self._gates:
            self._gates = {opt_outs: open_gate(site, self._study, self._sandbox)}
        return self._gates[opt_outs]

    def _hold(self, reason: str, seconds: float) -> None:
        with suppress(OSError, sqlite3.Error):
            self._report(reason)
        self._ended.wait(seconds)

    def _report(self, held: str = "", failed: Refusal | None = None) -> None:
        if self._site.inbox.report(self._study, held, failed):
            self._changed()
