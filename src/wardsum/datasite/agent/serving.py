"""One approved request's thread. A study answers each call through the gate; a script runs once."""

import logging
import sqlite3
import threading
import time
import traceback
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress

from wardsum.data.scratch import scratch_in
from wardsum.datasite.agent.anchor import Anchor
from wardsum.datasite.agent.opening import final_model, open_gate
from wardsum.datasite.core import Datasite
from wardsum.datasite.datasets.layouts import Layout
from wardsum.datasite.release.gate import Gate, read_call
from wardsum.datasite.release.pacing import Part
from wardsum.datasite.release.refusals import AlreadyPast, Breach, Refused, RunFailed
from wardsum.datasite.store.requests import Held
from wardsum.errors import WardsumError
from wardsum.protocol.board import Board, Gone, Unreachable
from wardsum.protocol.identity import Card
from wardsum.protocol.wire import NotAdmitted
from wardsum.sandbox import Sandbox, Stopped
from wardsum.study.adding import Aggregators
from wardsum.study.messages import Call, Unanswered

log = logging.getLogger("wardsum.site")

_RETRY_SECONDS, _FAULT_SECONDS, _CLEARING_SECONDS = 0.25, 2, 1
_TELLING = Part("telling the owner", slack=0.25)


class Serving(threading.Thread, ABC):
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
        self._anchor, self._changed = anchor, changed
        self._request = site.inbox.request(study)
        self.researcher = self._request.terms.researcher.email
        self._wake, self._ended = threading.Event(), threading.Event()
        self._sandbox, self._cleared_up_by = sandbox.until(self._ended), 0.0
        self._version = self._answered = self._fault = ""
        self._gates: dict[int, Gate] = {}
        self._is_held = bool(site.inbox.entry(study).held)

    def call(self, version: str) -> None:
        if version != self._version:
            self._version = version
            self._wake.set()

    def end(self) -> None:
        """Any code that it is running is killed."""
        self._cleared_up_by = time.monotonic() + _CLEARING_SECONDS
        self._ended.set()
        self._wake.set()

    def run(self) -> None:
        while not self._ended.is_set():
            self._wake.clear()
            try:
                with scratch_in(self._site.records.scratch):
                    self._work()
                if self._is_held:
                    self._report()
            except Stopped:
                return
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

    @abstractmethod
    def _work(self) -> None: ...

    @abstractmethod
    def finish(self, researcher: Card) -> None:
        """Take what the researcher leaves on calling it done. Raises `Refused` if it is not."""

    def _hold(self, reason: str, seconds: float) -> None:
        with suppress(OSError, sqlite3.Error):
            self._report(reason)
        self._is_held = True
        self._ended.wait(seconds)

    def _report(self, held: str = "", failed: Unanswered | None = None) -> None:
        if self._site.inbox.report(self._study, held, failed):
            self._changed()
        self._is_held = False


class ScriptServing(Serving):
    def _work(self) -> None:
        self._site.scripts.run(self._study, self._sandbox)
        self._report()

    def finish(self, researcher: Card) -> None:
        raise Refused("This site released nothing.")


class StudyServing(Serving):
    _breach: Breach | None = None

    def _work(self) -> None:
        try:
            if not self._breach:
                return self._serve()
        except Breach as breach:
            self._breach = breach  # If recording it fails, the study must still not go on.
            details = "".join(traceback.format_exception(breach))
            self._site.journal(self._study).write(details)
        self._site.inbox.end_as_breach(self._study, str(self._breach))
        self.end()
        return self._changed()

    def _serve(self) -> None:
        if (version := self._version) != self._answered:
            self._answer()
            self._answered = version
        if not self._wake.is_set():
            self._gate().carrier.prepare(self._request.study.main_stage.shape)

    def finish(self, researcher: Card) -> None:
        request = self._request.study
        body = self._board.read(researcher, f"model/{self._study}", request.relay_byte_limit)
        model = final_model(self._site, request, body or b"")
        if request.manifest.model:
            model.save(folder := self._site.records.folder("models") / self._study)
            Layout.kept_in(folder, self._site.datasets.find(request.manifest.dataset))

    def _answer(self) -> None:
        request = self._request.study
        self._site.inbox.permit(self._study)  # A study that is held need not fetch its call.
        researcher = self._site.party.roster.cards()[self.researcher]
        try:
            body = self._board.read(researcher, f"round/{self._study}", request.relay_byte_limit)
            if body is None:
                return None
            call = read_call(body)
        except (Unreachable, NotAdmitted):  # A clock that is wrong may soon be right again.
            raise
        except WardsumError as error:
            return self._report(error.cause)
        try:
            payload = self._release(body)
        except Refused as refusal:
            self._site.audit.add("site", "call refused", self._study, reason=refusal.cause)
            past = isinstance(refusal, AlreadyPast)
            failed = Unanswered(release=call.release, reason=refusal.cause, already_past=past)
            return self._report(failed=failed)
        except RunFailed as failure:
            return self._report(failed=Unanswered(release=call.release, reason=failure.category))
        self._send(call, payload)
        self._tell_owner(call)
        return self._report()

    def _release(self, body: bytes) -> bytes:
        gate = self._gate()
        with self._site.turn:
            try:
                payload = gate.release(body)
            finally:
                # Or the next study's turn would show whether the code was still running at the end.
                time.sleep(max(self._cleared_up_by - time.monotonic(), 0))
        jobs = self._site.records.syft_jobs
        with self._site.records.database.transaction():
            if jobs.decision(self.researcher, self._study).stage == "approved":
                jobs.move(self.researcher, self._study, "running")
        return payload

    def _send(self, call: Call, payload: bytes) -> None:
        if self._request.manifest.privacy:
            self._anchor.keep()  # A folder rolled back to before this must not noise it afresh.
        auxiliaries = self._site.party.auxiliaries.boards(self._request.auxiliaries)
        try:
            name = call.release.sum_name(self._study)
            Aggregators(self._board, auxiliaries).contribute(self.researcher, name, payload)
        except Gone:
            log.info("%s: the round went on without this site", self._study)

    def _tell_owner(self, call: Call) -> None:
        """Only once the payload has gone, and in a slot: its time depends on the data."""
        stage = self._request.study.stages[call.release.stage]
        evaluated = stage.method.reads == "held-out"
        if not (evaluated or stage.by_shard):
            return
        for gate in self._gates.values():
            measurer = gate.measurer
            with measurer.runs.pacer.slot(_TELLING):
                if evaluated and (own := measurer.runs.own_metrics()):
                    self._site.journal(self._study).keep_figures(own)
                if failed := measurer.failed_shards:
                    measurer.failed_shards = 0
                    log.warning(
                        "%s: %d shards failed; see `wardsum site logs`", self._study, failed
                    )

    def _gate(self) -> Gate:
        """Made anew when a patient opts out."""
        site = self._site
        if (opt_outs := site.datasets.opt_outs(self._request.terms.dataset)) not in self._gates:
            self._gates = {}  # The old one's scratch disk is given back first.
            self._gates = {opt_outs: open_gate(site, self._study, self._sandbox)}
        return self._gates[opt_outs]


SERVING: dict[str, type[Serving]] = {"study": StudyServing, "one-off": ScriptServing}
