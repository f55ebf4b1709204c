"""A hospital as its owner sees it. The command line and the console both call this."""

import secrets
import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Self

from wardsum.data.recipes.cohort import Cohort
from wardsum.data.schema import Mapping, Schema
from wardsum.data.scratch import scratch_in
from wardsum.datasite.agent.turns import serving
from wardsum.datasite.approval.review import Review, review
from wardsum.datasite.core import Datasite
from wardsum.datasite.datasets.dataset import Dataset, Reading
from wardsum.datasite.datasets.layouts import Layout
from wardsum.datasite.release.releases import Releases
from wardsum.datasite.release.room import require_free_disk
from wardsum.datasite.store.alerts import Alert
from wardsum.datasite.store.ledger import Balance, Charge
from wardsum.datasite.store.requests import Entry
from wardsum.displayed import DisplayedDict, DisplayedList
from wardsum.errors import WardsumError
from wardsum.protocol.identity import checked_email
from wardsum.protocol.party import Party
from wardsum.record import explained
from wardsum.study.messages import RequestState
from wardsum.study.policy import Policy
from wardsum.study.trained import TrainedModel

if TYPE_CHECKING:
    import pandas as pd

    from wardsum.data.cases import Cases
    from wardsum.data.readers.sources import Source
    from wardsum.data.table import Table
    from wardsum.datasite.approval.trial import Trial
    from wardsum.learning.segmenting import Keeper
    from wardsum.sandbox import Sandbox

PathLike = Path | str


class Site(Datasite):
    """A hospital's site: its datasets, its policy, and its decisions on researchers' requests.

    Example:
        >>> site = ws.Site("~/.wardsum/site")
        >>> for entry in site.requests("pending"):
        ...     print(site.review(entry.id).text())

    Args:
        home: The site's folder, made by `Site.create` or `wardsum site init`.
        actor: The name under which decisions are audited. By default, the account that runs this.
    """

    def __init__(self, home: PathLike, actor: str | None = None) -> None:
        super().__init__(home, actor)
        self._shared: list[Sandbox] = []

    @classmethod
    def create(cls, home: PathLike, *, name: str, email: str) -> Self:
        """Make a new site, with its own keys, and open it.

        Args:
            home: A folder that holds no site yet.
            name: The hospital's name, as researchers will see it.
            email: The address that identifies the site to the other parties.
        """
        return cls(Party.create(Path(home).expanduser(), name=name, email=email, role="site").home)

    def acting_as(self, actor: str) -> Self:
        """The same site, with decisions audited under another name.

        Args:
            actor: The person who decides.
        """
        site = copy(self)
        site.actor = actor
        return site

    def add_dataset(
        self,
        name: str,
        source: PathLike,
        *,
        schema: PathLike | None = None,
        mapping: PathLike | None = None,
        patient_id: str | None = None,
        independent_rows: bool = False,
        drop: Collection[str] = (),
        keep: Collection[str] = (),
        labels: PathLike | None = None,
        query: str | None = None,
        recipe: str | None = None,
        cohort: PathLike | None = None,
        outcome: str | None = None,
        summary: str = "",
        same_patients_as: str | None = None,
    ) -> Dataset:
        """Copy a table or images into the site. Nobody sees anything until it is published.

        Args:
            name: Lower-case letters, digits, - and _. Sites in one study use the same name.
            source: A table's file, a folder of images, or a database URL.
            schema: The agreed columns, as a TOML file. Without it, one is drafted from the data.
            mapping: A TOML file that turns local names, codes and units into the schema's.
            patient_id: The column that identifies a patient. It never leaves the site.
            independent_rows: Each row is another patient, although an id seems to repeat.
                Without it or `patient_id`, such a file is refused.
            drop: Columns to leave out.
            keep: Columns to keep although they look like identifiers.
            labels: For images, the table that gives each file's label.
            query: For a database, the SELECT statement to run.
            recipe: The name of a built-in recipe that makes one table from an export.
            cohort: For a recipe, the TOML file that defines the index date and the columns.
            outcome: For a recipe without `cohort`, a condition before which the features end.
            summary: A sentence for researchers.
            same_patients_as: An earlier dataset with these patients, when ids cannot show
                it. The two then share one privacy budget.
        """
        self.datasets.require_free(name)
        reading = Reading(
            mapping=Mapping.load(mapping) if mapping else None,
            patient_id=patient_id,
            independent_rows=independent_rows,
            drop=tuple(drop),
            keep=tuple(keep),
            query=query,
            recipe=recipe,
            cohort=Cohort.load(cohort) if cohort else None,
            outcome=outcome,
        )
        with scratch_in(self.records.scratch):
            table = reading.load(source, Schema.load(schema) if schema else None, _path(labels))
        return self.datasets.add(name, table, reading, self.actor, summary, same_patients_as)

    def update_dataset(
        self,
        name: str,
        source: PathLike,
        *,
        schema: PathLike | None = None,
        mapping: PathLike | None = None,
        labels: PathLike | None = None,
        patient_id: str | None = None,
        independent_rows: bool = False,
        recipe: str | None = None,
        cohort: PathLike | None = None,
        confirm: Callable[[Dataset], bool] = lambda dataset: False,
    ) -> Dataset:
        """Store a new version, read as the first was. The dataset's open studies end.

        Args:
            name: The dataset's name.
            source: The new file, folder or database URL.
            schema: Another schema. By default the present one stays.
            mapping: Another mapping. By default the present one stays.
            labels: For images, the table that gives each file's label.
            patient_id: The column that identifies a patient, if that is new.
            independent_rows: Each row is another patient, although an id seems to repeat.
            recipe: Another recipe, for an export in another form.
            cohort: Another cohort file. Its columns are drafted afresh, unless `schema` is given.
            confirm: Given the new version if it would publish another schema, size or unit.
                Unless it returns True, nothing is changed.
        """
        self.datasets.require_table(name)
        earlier = self.datasets.get(name)
        reading = earlier.reading
        if mapping:
            reading = reading.model_copy(update={"mapping": Mapping.load(mapping)})
        if patient_id:
            reading = reading.model_copy(update={"patient_id": patient_id})
        if independent_rows:
            reading = reading.model_copy(update={"independent_rows": True})
        if recipe:
            reading = reading.model_copy(update={"recipe": recipe, "query": None})
        if cohort:
            reading = reading.model_copy(
                update={"cohort": Cohort.load(cohort), "query": None, "outcome": None}
            )
        columns = earlier.columns if reading.cohort == earlier.reading.cohort else None
        with scratch_in(self.records.scratch):
            table = reading.load(source, Schema.load(schema) if schema else columns, _path(labels))
        self._keep_layouts()
        return self.datasets.update(name, table, reading, self.actor, confirm)

    def remove_dataset(self, name: str) -> None:
        """Delete a dataset, its scripts' files and its logs. Open studies end; charges stay.

        Args:
            name: The dataset's name.
        """
        self.inbox.end_all("the dataset was removed", self.actor, self.datasets.get(name).name)
        self.scripts.erase(name)
        self._keep_layouts()
        self.datasets.remove(name, self.actor)

    def publish(self, name: str, to: Collection[str] = ()) -> Dataset:
        """Show researchers a dataset's schema, declared size and policy.

        Args:
            name: The dataset's name.
            to: Researchers' addresses. By default, every pinned researcher.
        """
        readers = [to] if isinstance(to, str) else to
        return self.datasets.publish(name, [checked_email(r) for r in readers] or ["*"], self.actor)

    def opt_out(
        self, name: str, patients: Iterable[str] | PathLike, *, allow_absent: bool = False
    ) -> tuple[int, int]:
        """Leave patients out of every study from now on. Returns how many were named, and held.

        Studies with noise go on without them. Those without noise end if they have begun.

        Args:
            name: A dataset that holds them. Others with the same patients follow.
            patients: Their ids, or a file: one id a line, or a table with the dataset's id column.
            allow_absent: Accept ids that the dataset lacks, and keep them for later versions.
                By default one such id refuses the whole list.
        """
        from wardsum.datasite.datasets.opt_outs import read_list

        if isinstance(patients, Path | str):
            patients = read_list(Path(patients), self.datasets.get(name).reading.patient_id)
        return self.datasets.opt_out(name, patients, self.actor, allow_absent)

    def policy(self, dataset: str | None = None) -> Policy:
        """The policy in force.

        Args:
            dataset: A dataset, which may have a policy of its own. By default, the site's.
        """
        return self.records.policy(dataset and self.datasets.get(dataset).name)

    def set_policy(self, policy: Policy | PathLike, dataset: str | None = None) -> Policy:
        """Set the limits that every request must keep. They bind running studies too.

        Args:
            policy: A policy, its TOML file, or the name of one in `policies/`.
            dataset: The one dataset that it is for. By default, the whole site.
        """
        policy = policy if isinstance(policy, Policy) else Policy.load(policy)
        self.records.set_policy(policy, dataset and self.datasets.get(dataset).name, self.actor)
        return policy

    def requests(self, *states: RequestState) -> list[Entry]:
        """The requests that this site has received, the latest first.

        Args:
            states: Only those in these states, such as "pending". By default, all.
        """
        return DisplayedList("requests", self.inbox.entries(*states))

    def review(self, study: str) -> Review:
        """What to read before deciding: who asks, what will leave, and what it costs.

        Args:
            study: The request's id, or enough of its start.
        """
        return review(self.records, self.datasets, self.inbox, study)

    def try_request(self, study: str) -> "Trial":
        """Run a request in the sandbox on mock rows. No patient's record is read.

        Args:
            study: The request's id, or enough of its start.
        """
        from wardsum.datasite.approval.trial import trial

        entry = self.inbox.entry(study)
        mock, policy = self.datasets.mock(entry.dataset), self.policy(entry.dataset)
        if entry.state == "denied":
            raise WardsumError(f"{study} was denied.", "Only other requests can be tried.")
        request, own_mock = self.inbox.request(entry.id), self.datasets.own_mock(entry.dataset)
        with self.sandbox() as sandbox:
            return trial(request, self.email, mock, sandbox, policy, own_mock)

    def approve(
        self,
        study: str,
        *,
        note: str = "",
        until: datetime | None = None,
        share_figures: bool = False,
        override: str = "",
    ) -> Entry:
        """Let a pending request run, and charge its cost to the ledger.

        Args:
            study: The request's id, or enough of its start.
            note: Words for the audit log, such as a board's decision.
            until: When the approval lapses, if that is before the request's own end.
            share_figures: Whether the researcher may see this site's own test figures, if asked.
            override: Your reason for approving it although it nearly repeats an earlier request
                without noise. `review` lists such `overlaps`; without a reason they refuse it.
        """
        request = self.inbox.request((entry := self.inbox.entry(study)).id)
        if entry.state == "pending" and request.is_study:
            require_free_disk(self.records, request.manifest)
        return self.inbox.approve(
            study, self.actor, note, until and until.astimezone(), share_figures, override
        )

    def deny(self, study: str, reason: str) -> Entry:
        """Refuse a pending request.

        Args:
            study: The request's id, or enough of its start.
            reason: Why. The researcher reads it.
        """
        return self.inbox.deny(study, self.actor, reason)

    def revoke(self, study: str, reason: str = "") -> Entry:
        """Withdraw an approval for good. Nothing more leaves for the study.

        Args:
            study: The request's id, or enough of its start.
            reason: Why. The researcher reads it.
        """
        return self.inbox.revoke(study, self.actor, reason)

    def outputs(self, study: str) -> dict[str, bytes] | None:
        """The files that a one-off script wrote, by name; None until it has run.

        Args:
            study: The request's id, or enough of its start.
        """
        outputs = self.scripts.outputs(study)
        return outputs.files if outputs else None

    def release(self, study: str) -> list[str]:
        """Let a one-off script's files leave. Returns their names.

        Args:
            study: The request's id, or enough of its start.
        """
        return list(self.scripts.release(study, self.actor).files)

    def pause(self, paused: bool = True) -> None:
        """Stop everything from leaving. Studies wait.

        Args:
            paused: False resumes.
        """
        self.inbox.pause(paused, self.actor)

    def progress(self, study: str) -> int:
        """How many releases this site has made for a study.

        Args:
            study: The request's id.
        """
        return Releases(self.records.database, self.audit, study).count()

    def budget(self) -> dict[str, Balance]:
        """What studies have cost the patients of each dataset, by its name."""
        balances = {d.name: self.records.balance(d.name) for d in self.datasets.all()}
        return DisplayedDict("budget", balances)

    def alerts(self) -> list[Alert]:
        """What needs the owner's attention, such as a study with noise that broke its plan."""
        return self.records.alerts.open()

    def clear_alerts(self, study: str | None = None) -> list[Alert]:
        """Say that alerts were dealt with, which lets automatic approval resume. Returns them.

        Args:
            study: The whole id of the study that an alert names. By default, every alert.
        """
        return self.records.alerts.clear(study, self.actor)

    def reconcile(self, spent: dict[str, tuple[float, float]] | None = None) -> None:
        """Thaw the ledger, which a restore freezes, after checking its charges.

        Args:
            spent: The (ε, δ) of studies that the ledger lacks, by dataset.
        """
        ledger = self.records.ledger
        with self.records.database.transaction():
            for name, (epsilon, delta) in (spent or {}).items():
                study = f"reconciled-{secrets.token_hex(4)}"
                dataset = self.datasets.get(name).name
                charge = Charge(
                    study=study, dataset=dataset, researcher="", epsilon=epsilon, delta=delta
                )
                ledger.charge(charge, self.actor)
            ledger.freeze(False, self.actor, "the owner has checked the charges")
            self.records.database.after_commit(self.audit.accept_head)

    def models(self) -> list[Entry]:
        """The finished studies whose model this site has received."""
        return [e for e in self.requests("done") if (self.home / "models" / e.id).is_dir()]

    def model(self, study: str) -> TrainedModel:
        """The model of a finished study.

        Args:
            study: The request's id, or enough of its start.
        """
        return TrainedModel.load(self.home / "models" / self.inbox.entry(study).id)

    def layout(self, study: str) -> Layout:
        """The mapping and descriptions that the site keeps with a finished study's model.

        Args:
            study: The request's id, or enough of its start.
        """
        entry = self.inbox.entry(study)
        if not (folder := self.home / "models" / entry.id).is_dir():
            raise WardsumError(f"{entry.id} has no model here.", "Choose a finished study.")
        return Layout.kept_in(folder, self.datasets.find(entry.dataset))

    def name_outcome(self, study: str, name: str) -> None:
        """Say what this site's clinicians see in place of a label such as "num > 0".

        Args:
            study: The request's id, or enough of its start.
            name: Such as "Coronary disease". An empty one removes it.
        """
        entry = self.inbox.entry(study)
        with explained("The name", "Give a shorter one."):
            layout = self.layout(entry.id).changed(outcome_name=name)
        layout.save(self.home / "models" / entry.id)
        self.audit.add(self.actor, "outcome named", entry.id, name=name)

    def _keep_layouts(self) -> None:
        """Before a dataset changes, for models that an earlier version received without one."""
        for entry in self.models():
            self.layout(entry.id)

    def diagnose(
        self,
        study: str,
        source: "Source | Table | Cases",
        *,
        id: str | None = None,
        mapped: bool = True,
        masks: "Path | str | Keeper | None" = None,
    ) -> "pd.DataFrame":
        """A finished study's answers, as `ws.TrainedModel.predict` gives them. Nothing leaves.

        Args:
            study: The request's id, or enough of its start.
            source: A DataFrame, a table's file, an image or a folder of images.
            id: The column of patients' ids. By default, one that is named like it.
            mapped: The source is laid out like the site's own files were when the study ended,
                so their mapping applies. False is for the schema's own names and units.
            masks: The folder in which a segmentation model writes its masks.
        """
        from wardsum.sandbox.predicting import confined

        mapping = self.layout(study).mapping if mapped else None
        with self.sandbox() as sandbox, scratch_in(self.records.scratch):
            return self.model(study).predict(source, mapping, confined(sandbox), id=id, masks=masks)

    def sandbox(self) -> "AbstractContextManager[Sandbox]":
        """The agent's while it serves; otherwise one that lasts for the block."""
        from wardsum.sandbox.choosing import site_sandbox

        return nullcontext(self._shared[0]) if self._shared else site_sandbox(self.home)

    def serve(
        self,
        stop: threading.Event | None = None,
        *,
        ready: Callable[[], None] = lambda: None,
        received: Callable[[Entry], None] = lambda entry: None,
        alerted: Callable[[Alert], None] = lambda alert: None,
        sandbox: "Sandbox | None" = None,
    ) -> None:
        """Run the agent, which dials out to the aggregator and answers requests and calls.

        Args:
            stop: Ends the agent when set. By default it runs until interrupted.
            ready: Called once, when the agent has reached the aggregator.
            received: Called with each new request.
            alerted: Called with each alert that has not been cleared.
            sandbox: One to share among sites in a process. By default the site starts its own.
        """
        with (
            serving(self.home),
            self.party.board() as board,
            nullcontext(sandbox) if sandbox else self.sandbox() as shared,
        ):
            from wardsum.datasite.agent.agent import Agent

            self.datasets.sweep()
            self._shared.append(shared)
            try:
                Agent(self, board, shared, received, alerted).run(stop or threading.Event(), ready)
            finally:
                self._shared.clear()


def _path(given: PathLike | None) -> Path | None:
    return Path(given) if given else None
