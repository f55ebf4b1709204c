"""A hospital as its owner sees it. The command line and the console both call this."""

import getpass
import secrets
import threading
from collections.abc import Callable, Collection, Iterable
from contextlib import AbstractContextManager, nullcontext
from copy import copy
from datetime import datetime
from pathlib import Path
from typing import TYPE_CHECKING, Self

from wardsum.data.schema import Mapping, Schema
from wardsum.datasite.approval.inbox import Entry, Requests
from wardsum.datasite.approval.review import Review, review
from wardsum.datasite.datasets.registry import Dataset, Datasets, Reading
from wardsum.datasite.release.scripts import Scripts
from wardsum.datasite.store.journal import Journal
from wardsum.datasite.store.ledger import Balance, Charge
from wardsum.datasite.store.records import Records
from wardsum.errors import WardsumError
from wardsum.files import locked
from wardsum.protocol.identity import checked_email
from wardsum.protocol.party import Party
from wardsum.study.manifest import Manifest
from wardsum.study.messages import RequestState
from wardsum.study.policy import Policy
from wardsum.study.trained import TrainedModel

if TYPE_CHECKING:
    import pandas as pd

    from wardsum.data.table import Table
    from wardsum.datasite.approval.trial import Trial
    from wardsum.sandbox import Sandbox

PathLike = Path | str


class Site:
    def __init__(self, home: PathLike, actor: str | None = None) -> None:
        """Decisions are audited under `actor`: by default, the account that runs this."""
        self.party = Party.open(Path(home).expanduser(), "site")
        self.actor = actor or _account()
        self.records = Records(self.party)
        self.datasets = Datasets(self.records)
        self.inbox = Requests(self.records, self.datasets)
        self.scripts = Scripts(self.records, self.datasets, self.inbox)
        self.audit, self.email, self.home = (
            self.records.audit,
            self.records.email,
            self.records.home,
        )
        self._shared: list[Sandbox] = []
        # Held while a release is made. Sites that share a process, as in the demo, take turns.
        self.turn: AbstractContextManager[object] = nullcontext()

    @classmethod
    def create(cls, home: PathLike, *, name: str, email: str) -> Self:
        return cls(Party.create(Path(home).expanduser(), name=name, email=email, role="site").home)

    def acting_as(self, actor: str) -> Self:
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
        drop: Collection[str] = (),
        keep: Collection[str] = (),
        labels: PathLike | None = None,
        query: str | None = None,
        recipe: str | None = None,
        summary: str = "",
        same_patients_as: str | None = None,
    ) -> Dataset:
        """Nobody sees anything of it until it is published."""
        self.datasets.require_free(name)
        reading = Reading(
            mapping=Mapping.load(mapping) if mapping else None,
            patient_id=patient_id,
            drop=tuple(drop),
            keep=tuple(keep),
            query=query,
            recipe=recipe,
        )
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
    ) -> Dataset:
        """A new version, under the same schema unless another is given. Open studies end."""
        earlier = self.datasets.get(name)
        reading = earlier.reading
        if mapping:
            reading = reading.model_copy(update={"mapping": Mapping.load(mapping)})
        table = reading.load(
            source, Schema.load(schema) if schema else earlier.columns, _path(labels)
        )
        dataset = self.datasets.update(name, table, reading, self.actor)
        self.inbox.end_all("the dataset was updated", self.actor, name)
        return dataset

    def remove_dataset(self, name: str) -> None:
        self.datasets.remove(name, self.actor)
        self.inbox.end_all("the dataset was removed", self.actor, name)

    def publish(self, name: str, to: Collection[str] = ()) -> Dataset:
        """Show its schema and declared size to these researchers, or to all that are pinned."""
        readers = [to] if isinstance(to, str) else to
        return self.datasets.publish(name, [checked_email(r) for r in readers] or ["*"], self.actor)

    def opt_out(self, name: str, patients: Iterable[str] | PathLike) -> tuple[int, int]:
        """By their ids, or a file of them. Returns how many were named, and how many it holds."""
        if isinstance(patients, Path | str):
            try:
                lines = Path(patients).read_text(encoding="utf-8-sig").splitlines()
            except UnicodeError:
                raise WardsumError(
                    f"{patients} is not UTF-8 text.", "Save it so, one id a line."
                ) from None
            patients = filter(None, (line.strip().strip('"') for line in lines))
        return self.datasets.opt_out(name, patients, self.actor)

    def policy(self, dataset: str | None = None) -> Policy:
        return self.records.policy(dataset and self.datasets.get(dataset).name)

    def set_policy(self, policy: Policy | PathLike, dataset: str | None = None) -> Policy:
        """A policy, a file, or the name of one in `policies/`. It binds running studies too."""
        policy = policy if isinstance(policy, Policy) else Policy.load(policy)
        self.records.set_policy(policy, dataset and self.datasets.get(dataset).name, self.actor)
        return policy

    def requests(self, *states: RequestState) -> list[Entry]:
        return self.inbox.entries(*states)

    def review(self, study: str) -> Review:
        return review(self.records, self.inbox, study)

    def try_request(self, study: str) -> "Trial":
        """Run it in the sandbox, on mock rows."""
        from wardsum.datasite.approval.trial import trial

        terms = self.inbox.request(self.inbox.entry(study).id).terms
        mock, policy = self.datasets.mock(terms.dataset), self.policy(terms.dataset)
        if isinstance(terms, Manifest) and self.inbox.entry(study).state == "denied":
            raise WardsumError(f"{study} was denied.", "Only other requests can be tried.")
        with self.sandbox() as sandbox:
            return trial(terms, self.email, mock, sandbox, policy)

    def approve(
        self,
        study: str,
        *,
        note: str = "",
        until: datetime | None = None,
        share_figures: bool = False,
    ) -> Entry:
        return self.inbox.approve(
            study, self.actor, note, until and until.astimezone(), share_figures
        )

    def deny(self, study: str, reason: str) -> Entry:
        return self.inbox.deny(study, self.actor, reason)

    def revoke(self, study: str, reason: str = "") -> Entry:
        return self.inbox.revoke(study, self.actor, reason)

    def outputs(self, study: str) -> dict[str, bytes] | None:
        """What a one-off script wrote; None until it has run."""
        outputs = self.scripts.outputs(study)
        return outputs.files if outputs else None

    def release(self, study: str) -> list[str]:
        """Let a one-off script's files leave."""
        return list(self.scripts.release(study, self.actor).files)

    def pause(self, paused: bool = True) -> None:
        """While paused nothing leaves, and studies wait."""
        with self.records.database.transaction():
            self.records.database.set("paused", "yes" if paused else "")
            self.audit.add(self.actor, "paused" if paused else "resumed")

    def journal(self, study: str) -> Journal:
        return Journal(self.records, self.inbox.entry(study).id)

    def progress(self, study: str) -> int:
        """How many releases this site has made for a study."""
        query = "SELECT count(*) FROM releases WHERE study = ? AND failure IS NULL"
        return int(self.records.database.value(query, study))

    def budget(self) -> dict[str, Balance]:
        return {d.name: self.records.ledger.balance(d.name) for d in self.datasets.all()}

    def reconcile(self, spent: dict[str, tuple[float, float]] | None = None) -> None:
        """Thaw the ledger after a restore. `spent` is the (ε, δ), by dataset, that it lacks."""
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

    def audit_roster(self) -> None:
        """Record who was trusted or dropped since this was last called."""
        now = {f"{card.email} {card.fingerprint}" for card in self.party.roster.cards().values()}
        with self.records.database.transaction():
            before = set(self.records.database.setting("roster").splitlines())
            for action, cards in [("trusted", now - before), ("untrusted", before - now)]:
                if cards:
                    self.audit.add(self.actor, action, parties=[*sorted(cards)])
            if now != before:
                self.records.database.set("roster", "\n".join(sorted(now)))

    def models(self) -> list[Entry]:
        """The finished studies whose model this site has received."""
        return [e for e in self.requests("done") if (self.home / "models" / e.id).is_dir()]

    def model(self, study: str) -> TrainedModel:
        return TrainedModel.load(self.home / "models" / self.inbox.entry(study).id)

    def diagnose(self, study: str, source: "PathLike | Table") -> "pd.DataFrame":
        """A finished study's prediction for each row or image. Nothing of them leaves."""
        from wardsum.sandbox.predicting import predict

        model = self.model(study)
        dataset = self.datasets.find(model.manifest.dataset)
        with self.sandbox() as sandbox:
            return predict(model, source, sandbox, dataset.reading.mapping if dataset else None)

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
        sandbox: "Sandbox | None" = None,
    ) -> None:
        """Answer requests and calls until `stop` is set. Only the demo brings its own sandbox."""
        busy = WardsumError(f"An agent already serves {self.home}.", "Stop that one first.")
        with (
            locked(self.home / "serve.lock", busy),
            self.party.board() as board,
            nullcontext(sandbox) if sandbox else self.sandbox() as shared,
        ):
            from wardsum.datasite.agent.agent import Agent

            self._shared.append(shared)
            try:
                Agent(self, board, shared, received).run(stop or threading.Event(), ready)
            finally:
                self._shared.clear()


def _path(given: PathLike | None) -> Path | None:
    return Path(given) if given else None


def _account() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # A container's user may have no name.
        return "owner"
