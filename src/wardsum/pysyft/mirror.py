"""A researcher's Syft folder: a copy of what the sites have said. No site ever reads it."""

import hashlib
import tempfile
from pathlib import Path

from wardsum.files import locked, private_folder, write_folder
from wardsum.researcher.client import Researcher, UnusableOutputsError
from wardsum.researcher.running.store import Stored
from wardsum.study.messages import Offer, Status
from wardsum.syftbox.datasets import DatasetStore
from wardsum.syftbox.jobs import JobStage, JobStore

_STAGES: dict[str, JobStage] = {
    "pending": "pending",
    "accepted": "approved",
    "denied": "rejected",
    "revoked": "rejected",
}


class Mirror:
    def __init__(self, researcher: Researcher) -> None:
        self._researcher, self._home = researcher, researcher.party.home
        self._box = private_folder(self._home / "syftbox")
        self._job_stores: dict[str, JobStore] = {}

    def refresh(self) -> None:
        with locked(self._home / "syftbox.lock"):
            self._copy_datasets()
            requests = Stored.all(self._home)[::-1]
            for stored, overview in zip(
                requests, self._researcher.overviews(requests), strict=True
            ):
                self._copy_jobs(stored, overview.state)

    def _copy_datasets(self) -> None:
        published = self._researcher.datasets()
        offering = {site for offers in published.values() for site in offers}
        for site in offering | {folder.name for folder in self._box.glob("*@*")}:
            store = DatasetStore(self._box, site)
            offers = {name: offers[site] for name, offers in published.items() if site in offers}
            for name in set(store.names()) - offers.keys():
                store.delete(name)
            for offer in offers.values():
                self._copy_dataset(store, site, offer)

    def _copy_dataset(self, store: DatasetStore, site: str, offer: Offer) -> None:
        stamp = self._box / site / f".{offer.name}.sha256"
        digest, is_held = hashlib.sha256(offer.to_bytes()).digest(), offer.name in store.names()
        if is_held and stamp.exists() and stamp.read_bytes() == digest:
            return
        stamp.unlink(missing_ok=True)
        if is_held:
            store.delete(offer.name)
        with tempfile.TemporaryDirectory() as empty:
            store.create(offer.name, Path(empty), Path(empty), offer.summary)
        if own := offer.own_mock:
            store.replace_mock(offer.name, own.files, own.readme, own.tags, own.location)
        else:
            from wardsum.data.schema.mock import mock_files

            store.replace_mock(offer.name, mock_files(offer.columns))
        stamp.write_bytes(digest)

    def _copy_jobs(self, stored: Stored, state: str) -> None:
        request, own = stored.request, self._researcher.party.card.email
        terms, statuses = request.terms, stored.standing().sites
        for site in terms.members:
            store = self._job_store(site)
            if not store.is_intact(own, stored.id, request.job_files):
                store.receive(
                    own, stored.id, request.job_files, terms.name, terms.dataset, stored.submitted
                )
            status = statuses.get(site)
            stage, reason = _standing(status, state)
            is_news = store.decision(own, stored.id).stage != stage
            outputs = store.outputs_folder(own, stored.id)
            try:
                if is_news and (stage != "done" or self._copy_outputs(stored, site, outputs)):
                    store.move(own, stored.id, stage, site, reason)
            except UnusableOutputsError as error:
                store.move(own, stored.id, "failed", site, error.cause)

    def _copy_outputs(self, stored: Stored, site: str, folder: Path) -> bool:
        """False if there are none, whatever the site says."""
        if not stored.request.is_study:
            files = self._researcher.released(stored.id, site).get(site, {})
            write_folder(folder, files)
            return bool(files)
        if is_done := stored.standing().outcome == "done":
            self._researcher.result(stored.id).save(folder)
        return is_done

    def _job_store(self, site: str) -> JobStore:
        if site not in self._job_stores:
            self._job_stores[site] = JobStore(self._box, site)
        return self._job_stores[site]


def _standing(status: Status | None, state: str) -> tuple[JobStage, str]:
    """From a site's word and the whole request's state."""
    if state == "done" or (status and status.state == "done"):
        return "done", ""
    stage = _STAGES.get(status.state, "failed") if status else "received"
    if status and stage in ("rejected", "failed"):
        return stage, status.reason or status.state
    if state in ("cancelled", "expired", "stopped"):
        return "failed", state
    return "running" if (stage, state) == ("approved", "running") else stage, ""
