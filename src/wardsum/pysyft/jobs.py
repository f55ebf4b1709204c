"""Syft's jobs, as both roles see them. Syft's own HTML would run a name or a reason as script."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from syft_job import JobClient, JobInfo, JobsList, SyftJobConfig

from wardsum.errors import WardsumError
from wardsum.notebook.markup import code, page, paragraph, table
from wardsum.pysyft.engine import Engine
from wardsum.text import aligned, exact, visible

_NO_JOBS = "There are no jobs."


class Job(JobInfo):
    """A request at one site: a script, or a study."""

    def __init__(self, filed: JobInfo, title: str, is_study: bool) -> None:
        super().__init__(
            filed.job_metadata, filed._state, filed.current_user_email, filed._client, filed._ref
        )
        self._title, self.is_study = title, is_study

    @property
    def id(self) -> str:
        """The request's, for `wardsum` commands and methods."""
        return str(self._ref.job_name)

    @property
    def name(self) -> str:
        return visible(self._title)

    @property
    def review_reason(self) -> str | None:
        return visible(reason) if (reason := self._state.review_reason) else None

    @property
    def code(self) -> str:
        """The entry point, with any invisible character spelled out."""
        path = self.code_dir / (self.job_metadata.entrypoint or "main.py")
        return exact(path.read_text("utf-8"), lines=True) if path.is_file() else ""

    @property
    def stderr(self) -> "Printed":
        """A run has one log."""
        log: Printed = self.stdout
        return log

    def rerun(self) -> NoReturn:
        raise WardsumError("An approval covers one run.", "Submit the job again.")

    def accept_by_depositing_result(self, path: str) -> NoReturn:
        raise WardsumError(
            "Only files that the approved code wrote in the sandbox can be released.",
            "Approve the job, or reject it with a reason.",
        )

    def share_logs(self, users: list[str]) -> NoReturn:
        refuse_logs()


class Printed(str):
    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return page(code("", self))


class Jobs(JobsList):
    """The latest first, by place, name or id."""

    def __getitem__(self, index: int | str) -> Any:
        if not isinstance(index, str):
            return self._jobs[index]
        found = [job for job in self if job.id == index] or [j for j in self if j.name == index]
        if not found:
            raise WardsumError(f"There is no job {index!r}.", "`jobs` lists them.")
        # A researcher chooses the name, and could give a new job that of one just reviewed.
        if len(found) > 1 and self._has_do_role:
            raise WardsumError(
                f"{len(found)} jobs are named {index!r}.",
                f"Give an id: {', '.join(job.id for job in found)}.",
            )
        return found[0]

    def __repr__(self) -> str:
        return aligned(*self._table()) if len(self) else _NO_JOBS

    # Syft's own text advises a call that is refused here.
    __str__ = __repr__

    def _repr_html_(self) -> str:
        return page(table("", *self._table()) if len(self) else paragraph(_NO_JOBS))

    def _table(self) -> tuple[list[str], list[tuple[object, ...]]]:
        rows: list[tuple[object, ...]] = [
            (
                place,
                job.id,
                "study" if job.is_study else "script",
                job.status,
                job.submitted_by if self._has_do_role else job.datasite_owner_email,
                job.name,
                job.review_reason or "",
            )
            for place, job in enumerate(self)
        ]
        party = "From" if self._has_do_role else "To"
        return ["", "Id", "Kind", "Status", party, "Name", "Reason"], rows


class JobReader(JobClient):
    """It lists the jobs in a party's Syft folder, of which only signed requests count."""

    def __init__(self, engine: Engine, known: Callable[[JobInfo], Job | None]) -> None:
        super().__init__(
            SyftJobConfig(
                syftbox_folder=engine.syftbox_folder,
                current_user_email=engine.email,
                has_do_role=engine.has_do_role,
            )
        )
        self._known = known

    @property
    def jobs(self) -> Jobs:
        known = filter(None, map(self._known, super().jobs))
        return Jobs(list(known), self.current_user_email, self.has_do_role)

    def scan_inbox(self) -> None:
        """A folder that was put in the inbox by hand is no request."""

    def submit_python_job(self, *_: Any, **__: Any) -> Path:
        raise WardsumError(
            "A job that is only written to a folder is not signed, and reaches no site.",
            "Call `submit_python_job` on the client that `ws.login_ds` returns.",
        )

    def submit_bash_job(self, *_: Any, **__: Any) -> NoReturn:
        raise WardsumError(
            "A site runs no bash job: its sandbox starts no process.",
            "Write it in Python, and use `submit_python_job`.",
        )


def refuse_logs() -> NoReturn:
    raise WardsumError(
        "A job's log stays at the site, since a traceback can hold records.",
        "The owner reads it as `job.stdout`. A script can write what it needs to outputs/.",
    )
