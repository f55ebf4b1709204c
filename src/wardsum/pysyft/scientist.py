"""`ws.login_ds`: PySyft's client for a data scientist."""

from functools import partial
from pathlib import Path
from typing import NoReturn

from syft.sync.utils.pre_submit_scan import run_pre_submit_check
from syft_job import JobInfo

from wardsum.connection import Connection, connect
from wardsum.errors import WardsumError
from wardsum.notebook.markup import code, page, paragraph, section, title
from wardsum.pysyft.client import Client
from wardsum.pysyft.engine import Engine
from wardsum.pysyft.jobs import Job, refuse_logs
from wardsum.pysyft.mirror import Mirror
from wardsum.researcher.running.store import Stored
from wardsum.researcher.scripts import NO_INSTALLING, USE_INSTALLED
from wardsum.study.request import Request


class SubmittedJob(Job):
    def __init__(self, filed: JobInfo, request: Request) -> None:
        super().__init__(filed, request.terms.name, request.is_study)
        self._request = request

    @property
    def output_paths(self) -> list[Path]:
        """A script's released files, or a finished study's model."""
        if self.status in ("rejected", "failed"):
            print(f"{self.name!r} has no outputs. It is {self.status}: {self.review_reason}")
            return []
        return sorted(super().output_paths)

    @property
    def stdout(self) -> NoReturn:
        refuse_logs()

    def share_outputs(self, users: list[str]) -> NoReturn:
        raise WardsumError("Only a site's owner releases outputs.", "Wait for the owner.")

    def _repr_html_(self) -> str:
        site = self.datasite_owner_email
        outputs = self.output_paths if self.status == "done" else []
        return page(
            title(self.name),
            paragraph(f"{self.id} is {self.status} at {site}. {self.review_reason or ''}"),
            section("Outputs", [path.name for path in outputs]),
            *(code(path, text) for path, text in self._request.terms.files.items()),
        )


class Scientist(Client):
    """A `SyftRDSClient`. `researcher` has the rest of Wardsum, such as `submit` and `run`."""

    researcher: Connection

    def submit_python_job(
        self,
        user: str,
        code_path: str | Path,
        job_name: str | None = "",
        dependencies: list[str] | None = None,
        entrypoint: str | None = None,
        force_submission: bool = False,
        ignore_peer_version: bool = False,
        *,
        dataset: str | None = None,
        purpose: str = "",
        ethics_ref: str = "",
    ) -> None:
        """Sign a file or a folder, and ask one site's owner to run it once.

        Args:
            user: The site's address.
            code_path: A Python file, or a folder of Python and other text files.
            job_name: By default, the file's or the folder's name.
            dependencies: Must be empty, since a site installs nothing.
            entrypoint: Where a folder starts. By default main.py, or its only Python file.
            force_submission: Skips Syft's check for common mistakes.
            ignore_peer_version: Has no effect: a site refuses a request that it cannot read.
            dataset: The one that the code reads, if the code does not name it.
            purpose: Why you ask. The owner reads it.
            ethics_ref: Your ethics approval.
        """
        site = self.sync_engine.pinned(user)
        if dependencies:
            raise WardsumError(NO_INSTALLING, USE_INSTALLED)
        if not (force_submission or run_pre_submit_check(Path(code_path))):
            raise WardsumError("The job was not submitted.", "Mend what the check found.")
        request = self.researcher.submit_script(
            code_path,
            dataset,
            entrypoint=entrypoint,
            name=job_name or "",
            purpose=purpose,
            ethics_ref=ethics_ref,
            sites=[site],
        )
        self.sync()
        sent = Stored.find(self.researcher.party.home, request).request.terms.files
        print(f"Submitted {', '.join(sent)} to {site} as {request}. It awaits the owner's review.")


def login_ds(home: Path | str | None = None) -> Scientist:
    """PySyft's client for an enrolled researcher.

    Args:
        home: The researcher's folder. By default WARDSUM_HOME, else the usual one.
    """
    researcher = connect(home)
    researcher.party.route  # noqa: B018  It says how to join, if that is still to do.
    engine = Engine.of(researcher.party, Mirror(researcher).refresh)
    known = partial(_submitted, researcher.party.home)
    return Scientist.over(engine, known, researcher=researcher)


def _submitted(home: Path, filed: JobInfo) -> SubmittedJob | None:
    try:
        return SubmittedJob(filed, Stored.find(home, filed.name).request)
    except WardsumError:
        return None
