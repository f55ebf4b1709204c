"""What the owner's and the researcher's Syft clients share."""

from collections.abc import Callable
from typing import Any, NoReturn, Self

from syft_datasets.dataset_manager import SyftDatasetManager
from syft_job import JobInfo
from syft_rds import SyftRDSClient

from wardsum.errors import WardsumError
from wardsum.notebook.markup import page, table
from wardsum.pysyft.engine import Engine
from wardsum.pysyft.jobs import Job, JobReader


class Client(SyftRDSClient):
    @classmethod
    def over(cls, engine: Engine, known: Callable[[JobInfo], Job | None], **fields: Any) -> Self:
        return cls(
            sync_engine=engine,
            job_client=JobReader(engine, known),
            dataset_manager=SyftDatasetManager(engine.syftbox_folder, engine.email),
            **fields,
        )

    @property
    def peer_manager(self) -> Engine:
        """Syft's `auto_approve_and_run_jobs` reads `approved_peers` from it."""
        engine: Engine = self.sync_engine
        return engine

    def submit_python_job(self, *args: Any, **options: Any) -> Any:
        return self.job_client.submit_python_job()

    def submit_bash_job(self, *_: Any, **__: Any) -> Any:
        return self.job_client.submit_bash_job()

    def create_dataset(self, *args: Any, **options: Any) -> Any:
        _only_owners("create datasets")

    def share_dataset(self, *args: Any, **options: Any) -> None:
        _only_owners("share datasets")

    def delete_dataset(self, *args: Any, **options: Any) -> None:
        _only_owners("delete datasets")

    def process_approved_jobs(self, *args: Any, **options: Any) -> None:
        _only_owners("process jobs")

    def share_private_dataset(self, *_: Any, **__: Any) -> NoReturn:
        refuse_private_copy()

    def __str__(self) -> str:
        return repr(self)

    def _repr_html_(self) -> str:
        party = self.sync_engine.party
        role = "data owner" if self.has_do_role else "data scientist"
        row = [party.card.email, role, party.route.url, party.card.fingerprint]
        return page(table("", ["Logged in as", "Role", "Aggregator", "Fingerprint"], [row]))


def refuse_private_copy() -> NoReturn:
    raise WardsumError(
        "Private data never leaves the site, for a drive or for an enclave.",
        "`wardsum site backup` makes a copy for yourself.",
    )


def _only_owners(deed: str) -> NoReturn:
    raise WardsumError(f"Only a site's owner can {deed}.", "An owner logs in with `ws.login_do`.")
