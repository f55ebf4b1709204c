"""A site's code requests as Syft jobs. The job's state is the owner's decision."""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Literal

from syft_job import JobClient, SyftJobConfig
from syft_job.job_ref import JobRef
from syft_job.models import JobState, JobStatus, JobSubmissionMetadata
from syft_perms import SyftPermContext

from wardsum.files import replacing, write_durably

JobStage = Literal["received", "pending", "approved", "rejected", "running", "done", "failed"]

_PROTOCOL = "1"
_STUB = b"""#!/bin/sh
echo "Only 'wardsum site serve' runs this study, in its sandbox and behind its gate." >&2
exit 1
"""


@dataclass(frozen=True)
class Decision:
    stage: str
    by: str
    reason: str
    was_approved: bool = False


class JobStore:
    def __init__(self, box: Path, owner: str) -> None:
        self._owner, self._datasite = owner, box / owner
        self._datasite.mkdir(parents=True, exist_ok=True)
        config = SyftJobConfig(syftbox_folder=box, current_user_email=owner, has_do_role=True)
        self._storage = JobClient.from_config(config).manager
        self._seen: dict[Path, tuple[bytes, Decision]] = {}

    def receive(
        self,
        researcher: str,
        job: str,
        files: Mapping[str, bytes],
        title: str,
        dataset: str,
        submitted: datetime | None = None,
    ) -> None:
        """Write a pending job, over anything already there. Its researcher may only read."""
        ref = self._ref(researcher, job)
        review = self._storage.review_dir(ref)
        review.mkdir(parents=True, exist_ok=True)
        now = datetime.now(UTC)
        self._write(ref, JobState(status=JobStatus.PENDING, received_at=now))
        for path, content in self._contents(ref, files).items():
            path.parent.mkdir(parents=True, exist_ok=True)
            write_durably(path, content)
        metadata = JobSubmissionMetadata(
            name=job,
            submitted_by=researcher,
            datasite_email=self._owner,
            submitted_at=submitted or now,
            entrypoint=next((path for path in files if path.endswith(".py")), None),
            files=sorted(files),
            is_folder_submission=True,
            datasets={self._owner: [dataset]},
            headers={"study": title},
        )
        self._storage.write_submission(ref, metadata)
        reviews = review.parents[1].resolve().relative_to(self._datasite.resolve())
        folder = SyftPermContext(datasite=self._datasite).open(f"{reviews.as_posix()}/")
        folder.grant_read_access(researcher)

    def outputs_folder(self, researcher: str, job: str) -> Path:
        return Path(self._storage.review_dir(self._ref(researcher, job)), "outputs")

    def is_intact(self, researcher: str, job: str, files: Mapping[str, bytes]) -> bool:
        """Whether the folder that an owner reads in Syft still holds exactly these files."""
        ref = self._ref(researcher, job)
        folder = self._storage.submission_dir(ref)
        paths = [*(folder / "code").rglob("*"), folder / "run.sh"]
        return {p: p.read_bytes() for p in paths if p.is_file()} == self._contents(ref, files)

    def decision(self, researcher: str, job: str) -> Decision:
        """A state that cannot be read, as while Syft is writing it, approves nothing."""
        ref = self._ref(researcher, job)
        path = self._state_path(ref)
        try:
            content = path.read_bytes()
            if path not in self._seen or self._seen[path][0] != content:
                state = self._storage.read_state(ref)
                by = state.rejected_by or state.approved_by or self._owner
                decision = Decision(
                    state.status.value, by, state.review_reason or "", bool(state.approved_by)
                )
                self._seen[path] = content, decision
        except Exception:  # Syft lets through whatever YAML, pydantic or the file system raise.
            return Decision("unreadable", "", "")
        return self._seen[path][1]

    def move(
        self, researcher: str, job: str, stage: JobStage, by: str = "", reason: str = ""
    ) -> None:
        ref, now = self._ref(researcher, job), datetime.now(UTC)
        readable = self.decision(researcher, job).stage != "unreadable"
        state = self._storage.read_state(ref) if readable else JobState(received_at=now)
        state.status, state.review_reason = JobStatus(stage), reason or state.review_reason
        state.completed_at = state.return_code = None
        if stage == "pending":
            state.approved_by = state.approved_at = state.approval_method = None
        elif stage == "approved":
            state.approved_by, state.approved_at = by, now
            state.approval_method = "auto" if by == "policy" else "manual"
        elif stage == "rejected":
            state.rejected_by, state.rejected_at = by, now
        elif stage in ("done", "failed"):
            state.completed_at, state.return_code = now, int(stage == "failed")
        self._write(ref, state)

    def _ref(self, researcher: str, job: str) -> JobRef:
        return JobRef(self._owner, researcher, job, _PROTOCOL)

    def _contents(self, ref: JobRef, files: Mapping[str, bytes]) -> dict[Path, bytes]:
        folder = self._storage.submission_dir(ref)
        return {folder / "run.sh": _STUB} | {folder / "code" / n: c for n, c in files.items()}

    def _state_path(self, ref: JobRef) -> Path:
        return Path(self._storage.review_dir(ref), "state.yaml")

    def _write(self, ref: JobRef, state: JobState) -> None:
        # Syft's own writer truncates the file first, so a crash there would lose the decision.
        self._state_path(ref).parent.mkdir(parents=True, exist_ok=True)
        with replacing(self._state_path(ref)) as file:
            state.save(Path(file.name))
