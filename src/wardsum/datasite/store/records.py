"""A site's folder: its identity, database, audit log, ledger and policies."""

import hashlib
import secrets
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from wardsum.datasite.store.alerts import Alerts
from wardsum.datasite.store.audit import Audit
from wardsum.datasite.store.database import Database
from wardsum.datasite.store.footprints import Footprints
from wardsum.datasite.store.ledger import Balance, Ledger
from wardsum.datasite.store.requests import Requests
from wardsum.datasite.store.reserve import make_room
from wardsum.datasite.store.set_apart import SitesSetApart
from wardsum.errors import WardsumError
from wardsum.files import locked, private_folder, write_durably
from wardsum.protocol.party import Party
from wardsum.study.policy import Policy

if TYPE_CHECKING:
    from wardsum.syftbox.datasets import DatasetStore
    from wardsum.syftbox.jobs import JobStore

DATABASE, SECRET, AUDIT_HEAD, SYFTBOX = "site.db", "site.secret", "audit-head.json", "syftbox"
UPLOADS = "uploads"  # where the console reads a browser's files, before it deletes them


class Records:
    def __init__(self, party: Party) -> None:
        self.party, self.home, self.email = party, party.home, party.card.email
        make_room(self.home)
        self._secret = self._read_secret()
        self.database = Database(self.home / DATABASE)
        self.audit = Audit(self.database, self.key("audit"), self.home / AUDIT_HEAD)
        self.ledger = Ledger(self.database, self.audit)
        self.populations = self.ledger.populations
        self.alerts = Alerts(self.database, self.audit)
        self.footprints, self.set_apart = Footprints(self.database), SitesSetApart(self.database)
        self.requests = Requests(self.database)
        if not (self.home / AUDIT_HEAD).exists():
            with self.database.transaction():
                if not self.audit.head().number:
                    self.audit.accept_head()

    def key(self, purpose: str) -> bytes:
        """Unlike the identity, these never change, so neither do the patients' splits."""
        return hashlib.blake2b(purpose.encode(), digest_size=32, key=self._secret).digest()

    @property
    def scratch(self) -> Path:
        """For the nameless files of what is too large to hold."""
        return self.folder("scratch")

    def folder(self, name: str) -> Path:
        return private_folder(self.home / name)

    # Syft takes half a second to import, which most commands can do without.
    @cached_property
    def syft_datasets(self) -> "DatasetStore":
        from wardsum.syftbox.datasets import DatasetStore

        return DatasetStore(self.folder(SYFTBOX), self.email)

    @cached_property
    def syft_jobs(self) -> "JobStore":
        from wardsum.syftbox.jobs import JobStore

        return JobStore(self.folder(SYFTBOX), self.email)

    def policy(self, dataset: str | None = None) -> Policy:
        """A dataset's own policy if it has one, and otherwise the site's."""
        stored = self.database.setting(f"policy/{dataset}") or self.database.setting("policy/")
        return Policy.model_validate_json(stored) if stored else Policy(version=1)

    def has_own_policy(self, dataset: str) -> bool:
        return bool(self.database.setting(f"policy/{dataset}"))

    def set_policy(self, policy: Policy, dataset: str | None, actor: str) -> None:
        with self.database.transaction():
            self.database.set(f"policy/{dataset or ''}", policy.model_dump_json())
            self.audit.add(
                actor, "policy set", dataset=dataset, policy=policy.model_dump(mode="json")
            )

    def balance(self, dataset: str) -> Balance:
        return self.ledger.balance(dataset, self.policy(dataset))

    def policies(self) -> list[str]:
        """As they are stored, to notice a change."""
        return self.database.settings("policy/")

    def pause(self, paused: bool, actor: str) -> None:
        make_room(self.home)
        with self.database.transaction():
            self.database.set("paused", "yes" if paused else "")
            self.audit.add(actor, "paused" if paused else "resumed")

    @property
    def paused(self) -> bool:
        return bool(self.database.setting("paused"))

    @property
    def trouble(self) -> str:
        """What keeps the agent from its work, such as an aggregator that is out of reach."""
        return self.database.setting("trouble")

    def note_trouble(self, trouble: str) -> None:
        if trouble != self.trouble:
            self.database.set("trouble", trouble)

    def _read_secret(self) -> bytes:
        path = self.home / SECRET
        with locked(self.home / "secret.lock"):
            if not path.exists():
                if (self.home / DATABASE).exists():
                    raise WardsumError(f"{path} is missing.", "Restore the site from a backup.")
                write_durably(path, secrets.token_bytes(32))
            return path.read_bytes()
