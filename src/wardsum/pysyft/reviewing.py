"""A job as its owner sees it, and what `process_approved_jobs` does with it."""

import tempfile
import time
from pathlib import Path

from syft_job import JobInfo, JobStatus

from wardsum.datasite.agent.turns import visiting
from wardsum.datasite.approval.review import Review
from wardsum.datasite.approval.syft_jobs import IN_SYFT
from wardsum.datasite.site import Site
from wardsum.datasite.store.requests import Entry
from wardsum.displayed import html
from wardsum.errors import WardsumError
from wardsum.files import write_folder
from wardsum.pysyft.jobs import Job, Printed
from wardsum.text import counted, visible

_POLL_SECONDS, _START_SECONDS = 0.1, 120
_CLOSED = {"done": JobStatus.DONE, "denied": JobStatus.REJECTED, "revoked": JobStatus.REJECTED}


class Desk:
    """Where an owner reads a script's files. They go when the client does."""

    def __init__(self, site: Site) -> None:
        self.site = site
        self._folder: tempfile.TemporaryDirectory[str] | None = None

    def job(self, filed: JobInfo) -> "ReceivedJob | None":
        entry = self.site.inbox.find(filed.name)
        is_filed = entry and (entry.id, entry.researcher) == (filed.name, filed.submitted_by)
        return ReceivedJob(filed, entry, self) if entry and is_filed else None

    def lay_out(self, request: str, files: dict[str, bytes]) -> list[Path]:
        if not self._folder:
            self._folder = tempfile.TemporaryDirectory(dir=self.site.home, prefix=".partial-")
        write_folder(folder := Path(self._folder.name, request), files)
        return [folder / name for name in files]

    def clear(self) -> None:
        if self._folder:
            self._folder.cleanup()
        self._folder = None


class ReceivedJob(Job):
    def __init__(self, filed: JobInfo, entry: Entry, desk: Desk) -> None:
        super().__init__(filed, entry.name, entry.kind == "study")
        self._desk, self._site = desk, desk.site
        self._follow()

    def review(self) -> Review:
        """Who asks, what will leave and what it costs, with the code as it was signed."""
        return self._site.review(self.id)

    def approve(
        self,
        reason: str | None = None,
        approval_method: str = "manual",
        *,
        override: str = "",
        share_figures: bool = False,
    ) -> None:
        """`reason` goes to the audit log. `override` and `share_figures` are as in `ws.Site`."""
        note = reason or ("" if approval_method == "manual" else "Approved by the owner's rule.")
        self._site.approve(self.id, note=note, override=override, share_figures=share_figures)
        self._follow()
        then = (
            "The site's agent takes part when the researcher runs it."
            if self.is_study
            else "Next: process_approved_jobs(), with share_outputs_with_submitter=True to "
            "release its files unread."
        )
        print(f"Approved {self.name!r} ({self.id}). {then}")

    def reject(self, reason: str | None = None) -> None:
        """The researcher reads the reason. An approved job is revoked, and its files stay here."""
        is_pending = self._site.inbox.entry(self.id).state == "pending"
        refuse = self._site.deny if is_pending else self._site.revoke
        refuse(self.id, reason or "The owner gave no reason.")
        self._follow()
        print(f"Rejected {self.name!r} ({self.id}).")

    @property
    def output_paths(self) -> list[Path]:
        """What a script wrote, whether or not you have released it."""
        if self.is_study:
            return sorted((self._site.home / "models" / self.id).glob("*"))
        if (files := self._site.outputs(self.id)) is None:
            print(f"{self.name!r} is {self.status}, and has not run.")
        return self._desk.lay_out(self.id, files or {})

    @property
    def stdout(self) -> Printed:
        return Printed(visible(self._site.journal(self.id).read(), lines=True))

    def share_outputs(self, users: list[str]) -> None:
        """Release a script's files, which can go only to the researcher who asked."""
        if {user.lower() for user in ([users] if isinstance(users, str) else users)} != {
            self.submitted_by
        }:
            raise WardsumError(
                "A job's files go only to the researcher who signed it.",
                f"Give [{self.submitted_by!r}].",
            )
        names = self._site.release(self.id)
        self._follow()
        print(f"Released {', '.join(names)} to {self.submitted_by}.")

    def process(self, shares: bool, shows_log: bool, seconds: float | None) -> None:
        """Once only, so that a later call cannot release files that were held back."""
        site, entry = self._site, self._site.inbox.entry(self.id)
        files = self._run(seconds or site.policy(entry.dataset).run_seconds + _START_SECONDS)
        with site.records.database.transaction():
            site.inbox.permit(self.id)
            site.records.syft_jobs.move(entry.researcher, self.id, "running")
        if shows_log:
            print(self.stdout)
        if not files:
            print(
                f"{self.name!r} failed or wrote nothing; see `job.stdout`. The researcher is told "
                "nothing until you call `job.reject(reason)`."
            )
            return
        sizes = (f"{name} ({counted(len(content), 'byte')})" for name, content in files.items())
        print(f"{self.name!r} wrote {', '.join(sizes)}.")
        # Whoever approved it in the console or the terminal expects to read its files first.
        if shares and (entry.approved_by or "").endswith(IN_SYFT):
            self.share_outputs([entry.researcher])
        else:
            print(
                "Nothing has left. Read `job.output_paths`, then call "
                f"`job.share_outputs([{entry.researcher!r}])` or `job.reject(reason)`."
            )

    def _run(self, seconds: float) -> dict[str, bytes]:
        site, deadline = self._site, time.monotonic() + seconds
        while (files := site.outputs(self.id)) is None:
            site.inbox.permit(self.id)
            with visiting(site.home) as is_alone:
                if is_alone:
                    with site.sandbox() as sandbox:
                        site.scripts.run(self.id, sandbox)
                    continue
            if time.monotonic() > deadline:
                raise WardsumError(
                    f"{self.id} is still running after {seconds:g} seconds.",
                    "Call `process_approved_jobs` again. The policy's `run_seconds` ends a run.",
                )
            time.sleep(_POLL_SECONDS)
        return files

    def _follow(self) -> None:
        """The site's database says where it stands. Syft's file adds only whether it has begun."""
        entry, state = self._site.inbox.entry(self.id), self._state
        stage = self._site.records.syft_jobs.decision(entry.researcher, entry.id).stage
        state.approved_by, state.review_reason = entry.approved_by, entry.reason or entry.note
        state.approval_method = None  # The audit log says who approved it, and how.
        if entry.state == "pending":
            state.status = JobStatus.PENDING
        elif entry.state != "accepted":
            state.status = _CLOSED.get(entry.state, JobStatus.FAILED)
        elif stage != "running":
            state.status = JobStatus.APPROVED
        elif self.is_study:
            state.status = JobStatus.RUNNING
        else:
            state.status = JobStatus.DONE if self._site.outputs(self.id) else JobStatus.FAILED

    def _repr_html_(self) -> str:
        return html("review", self.review())
