"""Each request is also a job in Syft, where an owner may decide on it too."""

from typing import TYPE_CHECKING, Literal

from wardsum.datasite.store.records import Records
from wardsum.datasite.store.requests import Entry
from wardsum.study.request import Request

if TYPE_CHECKING:
    from wardsum.syftbox.jobs import Decision

# It ends the name under which a decision made with Syft's own steps is audited.
IN_SYFT = " (in Syft)"


class SyftJobs:
    def __init__(self, records: Records) -> None:
        self._records = records

    def file(self, request: Request) -> None:
        terms = request.terms
        self._records.syft_jobs.receive(
            terms.researcher.email, request.id, request.job_files, terms.name, terms.dataset
        )

    def decision(self, entry: Entry) -> "Decision":
        return self._records.syft_jobs.decision(entry.researcher, entry.id)

    def is_intact(self, request: Request) -> bool:
        researcher = request.terms.researcher.email
        return self._records.syft_jobs.is_intact(researcher, request.id, request.job_files)

    def approve(self, entry: Entry, actor: str) -> None:
        self._records.syft_jobs.move(entry.researcher, entry.id, "approved", actor)

    def reopen(self, entry: Entry) -> None:
        self._records.syft_jobs.move(entry.researcher, entry.id, "pending")

    def undo_run(self, entry: Entry, decision: "Decision") -> None:
        """Syft's own runner fails every job, since `run.sh` refuses. That decides nothing."""
        if entry.state == "accepted" or decision.was_approved:
            self.approve(entry, decision.by)
        else:
            self.reopen(entry)

    def close(self, entry: Entry) -> None:
        refused = entry.state in ("denied", "revoked")
        stage: Literal["done", "rejected", "failed"]
        stage = "done" if entry.state == "done" else "rejected" if refused else "failed"
        if self.decision(entry).stage != stage:
            reason = entry.reason or entry.state
            self._records.syft_jobs.move(
                entry.researcher, entry.id, stage, self._records.email, reason
            )
