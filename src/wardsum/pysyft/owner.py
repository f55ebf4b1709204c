"""`ws.login_do`: PySyft's client for a data owner."""

import sys
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from wardsum.data.bundles import MAX_BUNDLE_BYTES
from wardsum.data.schema import Mapping
from wardsum.datasite.agent.syncing import sync as sync_site
from wardsum.datasite.approval.syft_jobs import IN_SYFT
from wardsum.datasite.datasets import own_mocks
from wardsum.datasite.datasets.preview import preview, question
from wardsum.datasite.site import PathLike, Site
from wardsum.errors import WardsumError, refuse_all
from wardsum.files import chosen_home, read_folder
from wardsum.pysyft.client import Client, refuse_private_copy
from wardsum.pysyft.engine import Engine
from wardsum.pysyft.jobs import refuse_logs
from wardsum.pysyft.reviewing import Desk
from wardsum.study.messages import OwnMock
from wardsum.text import visible

Users = Sequence[str] | str | None


class Owner(Client):
    """A `SyftRDSClient`. `site` has the rest of Wardsum, such as the policy and the budget."""

    site: Site
    desk: Desk
    yes: bool

    def create_dataset(
        self,
        name: str,
        mock_path: PathLike | None,
        private_path: PathLike,
        summary: str | None = None,
        readme_path: PathLike | None = None,
        location: str | None = None,
        tags: Sequence[str] | None = None,
        users: Users = None,
        upload_private: bool = False,
        sync: bool = True,
        *,
        scripts_only: bool = False,
        **reading: Any,
    ) -> Any:
        """Copy a dataset into the site, and publish it to `users`.

        Your own mock is published without a question, for scripts. A table with a CSV mock, or
        with none, serves studies too once you have confirmed its schema and size, which
        `share_dataset` asks for. If any step fails, the dataset is not kept.

        Args:
            name: Lower-case letters, digits, - and _.
            mock_path: A made-up file or folder. With None, mock rows derive from the schema.
            private_path: The file or folder that stays at the site.
            summary: A sentence for researchers.
            readme_path: A Markdown file for researchers.
            location: Where the data is from, for researchers.
            tags: Words for researchers.
            users: Researchers' addresses, or "any" for every pinned one. By default, nobody.
            upload_private: Must be False.
            sync: Whether to tell the researchers at once.
            scripts_only: Keep even a table as it is, with every column, for scripts alone.
            reading: How to read a table, as for `ws.Site.add_dataset`: `patient_id`, `schema`...
        """
        if upload_private:
            refuse_private_copy()
        if not mock_path and (readme_path or location or tags or scripts_only):
            raise WardsumError("That option needs a mock of your own.", "Give `mock_path`.")
        readers, private, mock = self._readers(users), Path(private_path).expanduser(), None
        if mock_path:
            readme = Path(readme_path).expanduser() if readme_path else None
            mock = own_mocks.read_own_mock(
                Path(mock_path).expanduser(), readme, tags or (), location
            )
        is_files = mock and (scripts_only or not _serves_studies(private, mock))
        if mock and is_files:
            self._add_files(name, private, mock, summary or "", reading)
        else:
            added = self.site.add_dataset(name, private_path, summary=summary or "", **reading)
            for note in added.notes:
                print(visible(note))
        try:
            if mock and not is_files:
                self._check_beside_table(name, private, mock)
            if mock:
                self.site.datasets.set_own_mock(name, mock, self.site.actor)
            if readers and mock and not self.yes:
                self._publish_mock(name, readers)
            elif readers:
                self._publish(name, readers)
        except BaseException:
            self.site.remove_dataset(name)
            raise
        if sync:
            self.sync()
        return self.dataset_manager.get(name)

    def share_dataset(self, tag: str, users: Users, sync: bool = True) -> None:
        """Publish a dataset, after a preview, to these addresses or to "any" pinned researcher."""
        if not (readers := self._readers(users)):
            raise WardsumError("No researcher is named.", 'Give their addresses, or "any".')
        self._publish(tag, readers)
        if sync:
            self.sync()

    def delete_dataset(
        self,
        name: str,
        datasite: str | None = None,
        require_confirmation: bool = True,
        sync: bool = True,
    ) -> None:
        """Open requests on it end. What its patients have been charged is remembered."""
        if datasite not in (None, self.email):
            raise WardsumError(f"This is not {datasite}.", "Leave `datasite` out.")
        if require_confirmation:
            self._confirm(f"Delete {self.site.datasets.get(name).name} from this site?")
        self.site.remove_dataset(name)
        self.desk.clear()
        if sync:
            self.sync()

    def process_approved_jobs(
        self,
        stream_output: bool = True,
        timeout: float | None = None,
        force_execution: bool = False,
        share_outputs_with_submitter: bool = False,
        share_logs_with_submitter: bool = False,
        ignore_peer_version: bool = False,
    ) -> None:
        """See each approved script through the sandbox. Studies are the agent's work.

        Args:
            stream_output: Whether to show what each script printed, once it has ended.
            timeout: Seconds to wait for the agent. The policy's `run_seconds` limits the run.
            force_execution: Has no effect: in Syft it skips a check of versions.
            share_outputs_with_submitter: Release the files, unread, of each script that was
                approved with Syft's `approve`.
            share_logs_with_submitter: Must be False.
            ignore_peer_version: Has no effect.
        """
        if share_logs_with_submitter:
            refuse_logs()
        self.site.inbox.reconcile()
        problems = []
        for job in [job for job in self.job_client.jobs if job.status == "approved"][::-1]:
            if job.is_study:
                print(f"{job.name!r} is a study, which `wardsum site serve` takes part in.")
                continue
            try:
                job.process(share_outputs_with_submitter, stream_output, timeout)
            except WardsumError as error:
                problems.append(f"{job.id}: {error.cause}")
        self.sync()
        refuse_all("Not every job was processed:", problems, "Remove the cause, or reject it.")

    def _add_files(
        self, name: str, private: Path, mock: OwnMock, summary: str, reading: dict[str, Any]
    ) -> None:
        if for_tables := sorted(reading.keys() - {"same_patients_as"}):
            raise WardsumError(
                f"`{for_tables[0]}` is for one table with a CSV mock, or with none.",
                "Leave it out, or give such a table.",
            )
        if not (files := read_folder(private, MAX_BUNDLE_BYTES)):
            raise WardsumError(f"{private} holds no file.", "Check the path.")
        own_mocks.check_beside_files(mock, files)
        self.site.datasets.add_files(name, files, self.site.actor, summary, **reading)

    def _check_beside_table(self, name: str, private: Path, mock: OwnMock) -> None:
        datasets = self.site.datasets
        mapping = datasets.get(name).reading.mapping or Mapping()
        own_mocks.check_beside_table(mock, private, mapping, datasets.table(name))

    def _readers(self, users: Users) -> list[str]:
        if users == "any":
            return ["*"]
        named = [users] if isinstance(users, str) else users or []
        return [self.sync_engine.pinned(user) for user in named]

    def _publish_mock(self, name: str, readers: list[str]) -> None:
        """To give a mock and name its readers is to decide. What the site drafted is not theirs."""
        dataset = self.site.datasets.publish(name, readers, self.site.actor, mock_only=True)
        print(f"Published your mock of {name}, for scripts.")
        if not dataset.scripts_only:
            print("Studies need its schema and size too. `share_dataset` shows them, and asks.")

    def _publish(self, name: str, readers: list[str]) -> None:
        datasets = self.site.datasets
        dataset, mock = datasets.get(name), datasets.own_mock(name)
        everyone = sorted({*dataset.published_to, *readers})
        whom = "Every pinned researcher" if "*" in everyone else ", ".join(everyone)
        print(f"{whom} would see:\n\n{preview(dataset, mock)}\n")
        self._confirm(question(mock))
        datasets.publish(name, readers, self.site.actor)
        print(f"Published {name}.")

    def _confirm(self, asked: str) -> None:
        sys.stdout.flush()
        try:
            agreed = self.yes or input(f"{asked} [y/N] ").strip().lower() in ("y", "yes")
        except (EOFError, OSError, NotImplementedError):  # the last from a notebook run unattended
            agreed = False
        if not agreed:
            raise WardsumError(
                "Not confirmed, so nothing was changed.",
                "Answer y. Where nobody can answer, pass `yes=True` to `login_do`.",
            )


def login_do(home: PathLike | None = None, *, yes: bool = False) -> Owner:
    """PySyft's client for an enrolled site's owner. The site's agent may be serving or not.

    Args:
        home: The site's folder. By default WARDSUM_HOME, else the usual one.
        yes: Publish and delete datasets without asking, as `--yes` does.
    """
    site = Site(chosen_home(home, "site"))
    site.party.route  # noqa: B018  It says how to join, if that is still to do.
    engine = Engine.of(site.party, partial(sync_site, site))
    desk = Desk(site.acting_as(site.actor + IN_SYFT))
    return Owner.over(engine, desk.job, site=site, desk=desk, yes=yes)


def _serves_studies(private: Path, mock: OwnMock) -> bool:
    """A script gets a table as CSV, so only a CSV mock looks like it."""
    is_csv = [name.lower().endswith(".csv") for name in mock.data] == [True]
    return is_csv and private.is_file() and own_mocks.is_table(private)
