"""A request's life at a site: intake, the owner's decision, and the permit for each run."""

import math
import re
from datetime import UTC, datetime
from functools import lru_cache
from pathlib import Path
from typing import Literal

from pydantic import AwareDatetime

from wardsum.crypto.masks import StudyKey
from wardsum.datasite.approval import objections
from wardsum.datasite.datasets.registry import Datasets
from wardsum.datasite.store.records import Records
from wardsum.errors import WardsumError, refuse_all
from wardsum.files import write_durably
from wardsum.protocol.identity import Card, Signed
from wardsum.record import Record
from wardsum.study import cost
from wardsum.study.manifest import Manifest, Request
from wardsum.study.messages import (
    ACCEPTANCE,
    OPEN,
    REQUEST,
    Acceptance,
    Refusal,
    RequestState,
    Status,
)

MAX_OPEN_REQUESTS = 1000


class Held(WardsumError):  # noqa: N818
    """The study may not run now. The researcher may read why."""

    def __init__(self, cause: str) -> None:
        super().__init__(cause, "`wardsum site show ID` says where it stands.")


class Entry(Record):
    """A row of the inbox."""

    id: str
    kind: Literal["study", "one-off"]
    name: str
    researcher: str
    dataset: str
    received: AwareDatetime
    expires: AwareDatetime
    epsilon: float | None
    state: RequestState
    reason: str
    approved_by: str | None
    note: str
    shares_figures: bool
    held: str
    failed: bytes | None
    changes: int
    told: int


class Requests:
    def __init__(self, records: Records, datasets: Datasets) -> None:
        self._records, self._datasets, self._database = records, datasets, records.database
        self.request = lru_cache(16)(self._load)

    def entries(self, *states: RequestState, limit: int = -1, offset: int = 0) -> list[Entry]:
        """The latest first."""
        only = f"WHERE state IN ({', '.join('?' * len(states))})" if states else ""
        query = f"SELECT * FROM studies {only} ORDER BY rowid DESC LIMIT ? OFFSET ?"
        rows = self._database.execute(query, *states, limit, offset)
        return [Entry.model_validate(dict(row)) for row in rows]

    def untold(self) -> list[Entry]:
        rows = self._database.execute("SELECT * FROM studies WHERE told < changes")
        return [Entry.model_validate(dict(row)) for row in rows]

    def find(self, study: str) -> Entry | None:
        """By its id, or enough of its start."""
        valid = re.fullmatch(r"[0-9a-f]{4,16}", study)
        query = "SELECT * FROM studies WHERE id GLOB ?"
        rows = self._database.execute(query, f"{study}*") if valid else []
        return Entry.model_validate(dict(rows[0])) if len(rows) == 1 else None

    def entry(self, study: str) -> Entry:
        if entry := self.find(study):
            return entry
        raise WardsumError(
            f"There is no single request {study!r}.", "`wardsum site requests` lists them."
        )

    def receive(self, signed: Signed, sender: Card) -> Entry:
        """File a pinned researcher's request. None of its code runs."""
        signed.verified(sender, REQUEST)
        request, email = Request.read(signed), self._records.email
        terms = request.terms
        if not (
            sender.role == "researcher" and terms.researcher.is_(sender) and email in terms.members
        ):
            raise WardsumError(
                "The request is not from its signer, or not for this site.", "Submit it again."
            )
        if known := self.find(request.id):
            return known
        query = "SELECT count(*) FROM studies WHERE researcher = ? AND state = 'pending'"
        if self._database.value(query, sender.email) >= MAX_OPEN_REQUESTS:
            raise WardsumError(
                f"{MAX_OPEN_REQUESTS} requests await review.", "Cancel some of them."
            )
        problems, epsilon = objections.on_arrival(self._records, self._datasets, request), None
        if not problems and isinstance(terms, Manifest):
            epsilon = cost.epsilon(terms, email)
        if epsilon == math.inf:
            problems, epsilon = ["its noise gives no finite ε"], None
        problems = problems or objections.at_present(
            self._records, self._datasets, request, epsilon
        )
        self._records.syft_jobs.receive(
            sender.email, request.id, _files(request), terms.name, terms.dataset
        )
        with self._database.transaction():
            self._database.execute(
                "INSERT INTO requests VALUES (?, ?, ?)",
                request.id,
                signed.to_bytes(),
                sender.to_bytes(),
            )
            self._database.execute(
                "INSERT INTO studies "
                "(id, kind, name, researcher, dataset, received, expires, epsilon) "
                "VALUES (?, ?, ?, ?, ?, ?, ?, ?)",
                *(request.id, terms.kind, terms.name, sender.email, terms.dataset),
                *(datetime.now(UTC).isoformat(), terms.expires.isoformat(), epsilon),
            )
            self._records.audit.add(
                sender.email, "requested", request.id, digest=request.digest.hex()
            )
            if problems:
                self.close(request.id, "denied", "policy", "; ".join(problems))
        trusted = sender.email in self._records.policy(terms.dataset).approve_dp_sgd_from
        if not problems and trusted and isinstance(terms, Manifest) and terms.uses_dp_sgd:
            self.approve(request.id, "policy")
        return self.entry(request.id)

    def approve(
        self,
        study: str,
        actor: str,
        note: str = "",
        until: datetime | None = None,
        shares_figures: bool = False,
    ) -> Entry:
        entry = self._in_state(study, "pending")
        if until and until <= datetime.now(UTC):
            raise WardsumError("That date has passed.", "Give a later one.")
        # These come first, so that no crash can leave an approval without its conditions.
        expires = min(
            self.request(entry.id).terms.expires, until or datetime.max.replace(tzinfo=UTC)
        )
        self._database.execute(
            "UPDATE studies SET note = ?, expires = ?, shares_figures = ? "
            "WHERE id = ? AND state = 'pending'",
            *(note, expires.isoformat(), shares_figures, entry.id),
        )
        with self._database.transaction():
            self._in_state(entry.id, "pending")
            refuse_all(
                "It cannot be approved:", self.problems(entry.id), "Deny it, or remove the cause."
            )
            self._records.syft_jobs.move(entry.researcher, entry.id, "approved", actor)
            self._accept(entry.id, actor)
        return self.entry(entry.id)

    def deny(self, study: str, actor: str, reason: str) -> Entry:
        if not reason.strip():
            raise WardsumError("A denial needs a reason.", "The researcher will read it.")
        with self._database.transaction():
            return self.close(self._in_state(study, "pending").id, "denied", actor, reason)

    def revoke(self, study: str, actor: str, reason: str = "") -> Entry:
        with self._database.transaction():
            return self.close(self._in_state(study, "accepted").id, "revoked", actor, reason)

    def close(self, study: str, state: RequestState, actor: str, reason: str = "") -> Entry:
        """For good. The study's key goes, and its charge too if nothing was ever released."""
        with self._database.transaction():
            entry = self.entry(study)
            if entry.state in OPEN:
                self._change(entry.id, state=state, reason=reason[:4000], held="")
                self._database.execute("DELETE FROM outbox WHERE study = ?", entry.id)
                self._records.audit.add(actor, state, entry.id, reason=reason)
                if entry.state == "accepted":  # Any other charge under this id predates a restore.
                    self._records.ledger.refund_if_unused(entry.id)
                self._database.after_commit(lambda: self.settle(self.entry(entry.id)))
        return self.entry(entry.id)

    def settle(self, entry: Entry) -> None:
        """Bring a closed request's files into line with the database."""
        self._key_file(entry.id).unlink(missing_ok=True)
        refused = entry.state in ("denied", "revoked")
        stage: Literal["done", "rejected", "failed"]
        stage = "done" if entry.state == "done" else "rejected" if refused else "failed"
        if self._records.syft_jobs.decision(entry.researcher, entry.id).stage != stage:
            reason = entry.reason or entry.state
            self._records.syft_jobs.move(
                entry.researcher, entry.id, stage, self._records.email, reason
            )

    def reconcile(self) -> None:
        """Act on decisions made with Syft's own tools, and on the passing of time."""
        query = "SELECT id, researcher, state, expires FROM studies WHERE state IN (?, ?)"
        for study, researcher, state, expires in self._database.execute(query, *OPEN):
            decision = self._records.syft_jobs.decision(researcher, study)
            actor = f"{decision.by} (in Syft)"
            if datetime.fromisoformat(expires) < datetime.now(UTC):
                self.close(study, "expired", "site")
            elif decision.stage in ("rejected", "done", "failed"):
                self.close(
                    study, "denied" if state == "pending" else "revoked", actor, decision.reason
                )
            elif decision.stage == "approved" and state == "pending":
                with self._database.transaction():
                    if self.entry(study).state != "pending":
                        continue
                    if problems := self.problems(study):
                        self.close(study, "denied", "policy", "; ".join(problems))
                    else:
                        self._accept(study, actor)

    def end_all(self, reason: str, actor: str, dataset: str | None = None) -> None:
        for entry in self.entries(*OPEN):
            if dataset in (None, entry.dataset):
                self.close(entry.id, "ended", actor, reason)

    def permit(self, study: str) -> None:
        """Raise unless the study may run at this moment."""
        entry, records = self.entry(study), self._records
        if entry.state != "accepted":
            raise Held(f"The study is {entry.state}.")
        if records.paused:
            raise Held("The site is paused.")
        if records.syft_jobs.decision(entry.researcher, study).stage not in ("approved", "running"):
            raise Held("The study is not approved in Syft.")
        if not records.ledger.is_charged(study):
            raise Held("The study has no charge in the ledger.")
        if problems := self.problems(study):
            raise Held(f"{'; '.join(problems)}.")

    def problems(self, study: str) -> list[str]:
        """Why the request may not be approved, or run, as things stand now."""
        entry, request = self.entry(study), self.request(study)
        problems = objections.at_present(self._records, self._datasets, request, entry.epsilon)
        if entry.expires < datetime.now(UTC):
            problems.append("it has expired")
        if not self._records.syft_jobs.is_intact(entry.researcher, study, _files(request)):
            problems.append("its files in Syft differ from those that the researcher signed")
        return problems

    def has_key(self, study: str) -> bool:
        return self._key_file(study).exists()

    def key(self, study: str) -> StudyKey:
        try:
            return StudyKey(self._key_file(study).read_bytes())
        except FileNotFoundError:
            raise Held("The study's key is gone.") from None

    def status(self, entry: Entry) -> Status:
        """All that the researcher is told."""
        if entry.state != "accepted":
            return Status(state=entry.state, reason=entry.reason)
        acceptance = Acceptance(
            digest=self.request(entry.id).digest,
            key=self.key(entry.id).public,
            shares_figures=entry.shares_figures,
        )
        return Status(
            state=entry.state,
            reason=entry.held,
            acceptance=self._records.party.identity.sign(ACCEPTANCE, acceptance.to_bytes()),
            failed=Refusal.model_validate_json(entry.failed) if entry.failed else None,
        )

    def report(self, study: str, held: str = "", failed: Refusal | None = None) -> bool:
        """Say why a study waits, or why its latest call went unanswered. True if that is news."""
        entry, refusal = self.entry(study), failed.to_bytes() if failed else None
        if news := entry.state == "accepted" and (entry.held, entry.failed) != (held, refusal):
            self._change(study, held=held, failed=refusal)
        return news

    def _load(self, study: str) -> Request:
        row = self._database.execute("SELECT signed, card FROM requests WHERE id = ?", study)[0]
        signed = Signed.model_validate_json(row["signed"])
        signed.verified(Card.model_validate_json(row["card"]), REQUEST)
        request = Request.read(signed)
        if request.id != study:
            raise Held("The stored request was changed.")
        return request

    def _accept(self, study: str, actor: str) -> None:
        entry = self.entry(study)
        write_durably(self._key_file(study), StudyKey().secret)
        self._change(study, state="accepted", approved_by=actor)
        conditions = entry.model_dump(mode="json", include={"note", "expires", "shares_figures"})
        digest = self.request(study).digest.hex()
        self._records.audit.add(actor, "approved", study, digest=digest, **conditions)
        self._records.ledger.charge(objections.charge_for(self.request(study), entry.epsilon))

    def _in_state(self, study: str, state: RequestState) -> Entry:
        if (entry := self.entry(study)).state != state:
            wanted = "approved or denied" if state == "pending" else "revoked"
            raise WardsumError(
                f"{entry.id} is {entry.state}.",
                f"A request can be {wanted} only while it is {state}.",
            )
        return entry

    def _change(self, study: str, **columns: object) -> None:
        assignments = "".join(f"{column} = ?, " for column in columns)
        statement = f"UPDATE studies SET {assignments}changes = changes + 1 WHERE id = ?"
        self._database.execute(statement, *columns.values(), study)

    def _key_file(self, study: str) -> Path:
        return self._records.folder("keys") / study


def _files(request: Request) -> dict[str, bytes]:
    files = {"manifest.json": request.signed.body}
    if source := request.terms.source:
        files["main.py"] = source.encode()
    return files
