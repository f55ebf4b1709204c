"""A request's life at a site: intake, the owner's decision, and the permit for each run."""

import logging
import math
import time
from datetime import UTC, datetime

from wardsum.datasite.approval import objections
from wardsum.datasite.approval.overlaps import Overlaps
from wardsum.datasite.approval.syft_jobs import IN_SYFT, SyftJobs
from wardsum.datasite.datasets.registry import Datasets
from wardsum.datasite.release.releases import Releases
from wardsum.datasite.store.alerts import breach
from wardsum.datasite.store.checkpoints import Checkpoints
from wardsum.datasite.store.keys import StudyKeys
from wardsum.datasite.store.ledger import Charge
from wardsum.datasite.store.records import Records
from wardsum.datasite.store.requests import Entry, Held
from wardsum.datasite.store.reserve import make_room
from wardsum.errors import WardsumError, refuse_all
from wardsum.protocol.identity import Card, Signed
from wardsum.study.acceptance import accept
from wardsum.study.messages import OPEN, RequestState, Status, Unanswered
from wardsum.study.request import REQUEST, Request
from wardsum.study.upgrade.first import OUTDATED

MAX_OPEN_REQUESTS = 1000
# Nothing runs past its date, but it is closed only if the clock keeps saying so for this long.
EXPIRY_GRACE_SECONDS = 300
PAUSED = "The site is paused."

log = logging.getLogger("wardsum.site")


class Inbox:
    def __init__(self, records: Records, datasets: Datasets) -> None:
        self._records, self._datasets, self._database = records, datasets, records.database
        self._filed = filed = records.requests
        self._keys, self._jobs = StudyKeys(records), SyftJobs(records)
        self.entries, self.find, self.entry = filed.entries, filed.find, filed.entry
        self.request, self.key = filed.request, self._keys.read
        self.overlaps = Overlaps(records, datasets)
        self._overdue: dict[str, float] = {}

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
        if self._filed.count_pending(sender.email) >= MAX_OPEN_REQUESTS:
            raise WardsumError(
                f"{MAX_OPEN_REQUESTS} requests await review.", "Cancel some of them."
            )
        problems, epsilon = objections.on_arrival(self._records, self._datasets, request), None
        if not problems:
            epsilon = request.epsilon(email)
        if epsilon == math.inf:
            problems, epsilon = ["its noise gives no finite ε"], None
        problems = problems or objections.at_present(
            self._records, self._datasets, request, epsilon
        )
        self._jobs.file(request)
        with self._database.transaction():
            self._filed.add(request, sender, epsilon)
            self._records.audit.add(
                sender.email, "requested", request.id, digest=request.digest.hex()
            )
            if problems:
                self.close(request.id, "denied", "policy", "; ".join(problems))
            else:
                self.overlaps.on_arrival(request)
        trusted = sender.email in self._records.policy(terms.dataset).approve_dp_sgd_from
        trusted = trusted and not self._records.alerts.suspend_automatic_approval
        if not problems and trusted and not request.needs_review:
            self.approve(request.id, "policy")
        return self.entry(request.id)

    def approve(
        self,
        study: str,
        actor: str,
        note: str = "",
        until: datetime | None = None,
        shares_figures: bool = False,
        override: str = "",
    ) -> Entry:
        """With an override, also a study that other sites have since said sets this one apart."""
        with self._database.transaction():
            entry = self.entry(study)
            if entry.state == "accepted" and (noticed := self.overlaps.noticed(entry.id)):
                if note or until or shares_figures:
                    raise WardsumError(
                        f"{entry.id} is already approved.", "Give only the override."
                    )
                self.overlaps.override(entry.id, noticed, actor, override)
                return entry
        entry = self._in_state(study, "pending")
        if until and until <= datetime.now(UTC):
            raise WardsumError("That date has passed.", "Give a later one.")
        _require_consent(self.request(entry.id), shares_figures)
        asked = self.request(entry.id).terms.expires
        # These come first, so that no crash can leave an approval in Syft without its conditions.
        self._filed.set_conditions(entry.id, note, min(asked, until or asked), shares_figures)
        try:
            with self._database.transaction():
                self._in_state(entry.id, "pending")
                refuse_all(
                    "It cannot be approved:",
                    self.problems(entry.id),
                    "Deny it, or remove the cause.",
                )
                self.overlaps.on_approval(self.request(entry.id), actor, override)
                self._jobs.approve(entry, actor)
                self._accept(entry.id, actor)
        except Exception:
            if self._jobs.decision(entry).stage == "pending":
                self._filed.set_conditions(entry.id, "", asked, shares_figures=False)
            raise
        return self.entry(entry.id)

    def deny(self, study: str, actor: str, reason: str) -> Entry:
        if not reason.strip():
            raise WardsumError("A denial needs a reason.", "The researcher will read it.")
        with self._database.transaction():
            return self.close(self._in_state(study, "pending").id, "denied", actor, reason)

    def revoke(self, study: str, actor: str, reason: str = "") -> Entry:
        make_room(self._records.home)
        with self._database.transaction():
            return self.close(self._in_state(study, "accepted").id, "revoked", actor, reason)

    def end_as_breach(self, study: str, why: str) -> Entry:
        """End a study with noise whose failure or lateness may have told the researcher something.

        Only the owner reads `why`. Automatic approval stops until the owner clears the alert.
        """
        make_room(self._records.home)
        with self._database.transaction():
            entry = self.entry(study)
            self._records.ledger.mark_breached(entry.id)
            self._records.alerts.add(breach(entry.id, entry.researcher, why))
            return self.close(entry.id, "ended", "site", "the site could not keep to the plan")

    def close(self, study: str, state: RequestState, actor: str, reason: str = "") -> Entry:
        """For good. The study's key goes, and its charge too if nothing was ever released."""
        with self._database.transaction():
            entry = self.entry(study)
            if entry.state in OPEN:
                self._filed.change(entry.id, state=state, reason=reason[:4000], held="")
                releases = Releases(self._database, self._records.audit, entry.id)
                releases.empty_outbox()
                Checkpoints(self._database, entry.id).delete()
                self._records.audit.add(actor, state, entry.id, reason=reason)
                # A charge under the id of a request that was not accepted predates a restore.
                if entry.state == "accepted" and not releases.any():
                    self._records.ledger.refund(entry.id)
                self._database.after_commit(lambda: self._settle(self.entry(entry.id)))
        return self.entry(entry.id)

    def settle_all(self) -> None:
        """Finish what a crash cut short."""
        for study in self._keys.studies():
            if (entry := self.find(study)) and entry.state not in OPEN:
                self._settle(entry)

    def reconcile(self) -> None:
        """Act on decisions made with Syft's own tools, and on the passing of time."""
        overdue = {}
        for entry in reversed(self.entries(*OPEN)):
            study, state, decision = entry.id, entry.state, self._jobs.decision(entry)
            actor = decision.by + IN_SYFT
            if entry.expires < datetime.now(UTC):
                overdue[study] = self._overdue.get(study, time.monotonic())
                if time.monotonic() - overdue[study] >= EXPIRY_GRACE_SECONDS:
                    self.close(study, "expired", "site")
            elif decision.stage == "failed":
                self._jobs.undo_run(entry, decision)
            elif decision.stage in ("rejected", "done"):
                self.close(
                    study, "denied" if state == "pending" else "revoked", actor, decision.reason
                )
            elif decision.stage == "approved" and state == "pending":
                self._approve_from_syft(study, actor)
        self._overdue = overdue

    def end_all(self, reason: str, actor: str, dataset: str | None = None) -> None:
        for entry in self.entries(*OPEN):
            if dataset in (None, entry.dataset):
                self.close(entry.id, "ended", actor, reason)

    def end_outdated(self) -> None:
        for entry in self.entries(*OPEN):
            if self.request(entry.id).is_outdated:
                self.close(entry.id, "ended", "site", OUTDATED)

    def pause(self, paused: bool, actor: str) -> None:
        self._records.pause(paused, actor)
        for entry in self.entries("accepted"):
            if entry.held == PAUSED and not paused:
                self.report(entry.id)

    def permit(self, study: str) -> None:
        """Raise unless the study may run at this moment."""
        entry, records = self.entry(study), self._records
        if entry.state != "accepted":
            raise Held(f"The study is {entry.state}.")
        if records.paused:
            raise Held(PAUSED)
        if self._jobs.decision(entry).stage not in ("approved", "running"):
            raise Held("The study is not approved in Syft.")
        if not records.ledger.is_charged(study):
            raise Held("The study has no charge in the ledger.")
        if awaited := self.overlaps.awaited(self.request(study)):
            raise Held(
                f"Beside an earlier study it sets {awaited[0]} apart, whose owner must agree."
            )
        if problems := self.problems(study):
            raise Held(f"{'; '.join(problems)}.")

    def problems(self, study: str) -> list[str]:
        """Why the request may not be approved, or run, as things stand now."""
        request = self.request(study)
        private = objections.for_the_owner_alone(self._records, self._datasets, request)
        return self._public_problems(study) + private

    def _public_problems(self, study: str) -> list[str]:
        entry, request = self.entry(study), self.request(study)
        problems = objections.at_present(self._records, self._datasets, request, entry.epsilon)
        if entry.expires < datetime.now(UTC):
            problems.append("it has expired")
        if not self._jobs.is_intact(request):
            problems.append("its files in Syft differ from those that the researcher signed")
        return problems

    def charge_for(self, entry: Entry) -> Charge:
        """What it was charged, or would be."""
        request = self.request(entry.id)
        return objections.charge_for(self._records, self._datasets, request, entry.epsilon)

    def has_key(self, study: str) -> bool:
        return study in self._keys

    def status(self, entry: Entry) -> Status:
        """All that the researcher is told."""
        if entry.state != "accepted":
            return Status(
                state=entry.state, reason=entry.reason, was_approved=bool(entry.approved_by)
            )
        party, request = self._records.party, self.request(entry.id)
        cards = party.roster.cards() | {party.card.email: party.card}
        return Status(
            state=entry.state,
            # What holds a script may be private, such as its dataset's size.
            reason=entry.held if request.is_study else "",
            acceptance=accept(
                request, party.identity, self.key(entry.id), cards, entry.shares_figures
            ),
            failed=Unanswered.model_validate_json(entry.failed) if entry.failed else None,
        )

    def report(self, study: str, held: str = "", failed: Unanswered | None = None) -> bool:
        """Say why a study waits, or why its latest call went unanswered. True if that is news."""
        entry, refusal = self.entry(study), failed.to_bytes() if failed else None
        if news := entry.state == "accepted" and (entry.held, entry.failed) != (held, refusal):
            self._filed.change(study, held=held, failed=refusal)
        return news

    def _approve_from_syft(self, study: str, actor: str) -> None:
        with self._database.transaction():
            if (entry := self.entry(study)).state != "pending":
                return
            if problems := self._public_problems(study):
                self.close(study, "denied", "policy", "; ".join(problems))
                return
            try:
                refuse_all("It cannot be approved:", self.problems(study), "Remove the cause.")
                _require_consent(self.request(study), entry.shares_figures)
                self.overlaps.on_approval(self.request(study), actor, override="")
            except WardsumError as error:
                # It stays pending: a denial would tell the researcher something of the patients.
                log.warning("%s cannot be approved in Syft. %s", study, error)
                self._records.audit.add(actor, "approval not taken", study, why=error.cause)
                self._jobs.reopen(entry)
            else:
                self._accept(study, actor)

    def _accept(self, study: str, actor: str) -> None:
        entry = self.entry(study)
        self._keys.create(study)
        self._filed.change(study, state="accepted", approved_by=actor)
        conditions = entry.model_dump(mode="json", include={"note", "expires", "shares_figures"})
        digest = self.request(study).digest.hex()
        self._records.audit.add(actor, "approved", study, digest=digest, **conditions)
        self._records.ledger.charge(self.charge_for(entry))

    def _settle(self, entry: Entry) -> None:
        """Bring a closed request's files into line with the database."""
        self._keys.delete(entry.id)
        self._jobs.close(entry)

    def _in_state(self, study: str, state: RequestState) -> Entry:
        if (entry := self.entry(study)).state != state:
            wanted = "approved or denied" if state == "pending" else "revoked"
            raise WardsumError(
                f"{entry.id} is {entry.state}.",
                f"A request can be {wanted} only while it is {state}.",
            )
        return entry


def _require_consent(request: Request, shares_figures: bool) -> None:
    if request.needs_figures and not shares_figures:
        raise WardsumError(
            "This study holds each site out in turn, which shows this site's own figures.",
            "Agree to that as you approve (--share-figures), or deny it.",
        )
