"""What studies have cost each group of patients, whatever its dataset is called. Owns `charges`."""

import math

from pydantic import Field

from wardsum.datasite.store.audit import Audit
from wardsum.datasite.store.database import Database
from wardsum.datasite.store.populations import NOBODY, Populations, Pseudonyms
from wardsum.record import Record
from wardsum.study.policy import Policy


class Charge(Record):
    """An ε of None is a study without noise."""

    study: str
    dataset: str
    researcher: str
    epsilon: float | None = Field(ge=0)
    delta: float = Field(ge=0)
    cohort: tuple[str, ...] = ()


class Balance(Record):
    """The sums are over the studies with noise. After one without, no total is finite."""

    charges: tuple[Charge, ...]

    @property
    def epsilon(self) -> float:
        return math.fsum(charge.epsilon or 0 for charge in self.charges)

    @property
    def delta(self) -> float:
        return math.fsum(charge.delta for charge in self.charges)

    @property
    def noiseless(self) -> list[Charge]:
        return [charge for charge in self.charges if charge.epsilon is None]


class Ledger:
    def __init__(self, database: Database, audit: Audit) -> None:
        self._database, self._audit = database, audit
        self.populations = Populations(database)

    def link(self, name: str, pseudonyms: Pseudonyms = NOBODY, same_as: str | None = None) -> None:
        """Give a dataset one account with all that ever had its name, or any of its pseudonyms."""
        with self._database.transaction():
            account, merged = self.populations.link(name, pseudonyms, same_as)
            for old in merged:
                statement = "UPDATE charges SET account = ? WHERE account = ?"
                self._database.execute(statement, account, old)

    def balance(self, dataset: str) -> Balance:
        query = "SELECT entry FROM charges WHERE account = ? ORDER BY rowid"
        rows = self._database.execute(query, self.populations.account(dataset))
        return Balance(charges=tuple(Charge.model_validate_json(row[0]) for row in rows))

    def all_charges(self) -> tuple[Charge, ...]:
        rows = self._database.execute("SELECT entry FROM charges ORDER BY rowid")
        return tuple(Charge.model_validate_json(row[0]) for row in rows)

    def is_charged(self, study: str) -> bool:
        return bool(self._database.value("SELECT 1 FROM charges WHERE study = ?", study))

    def problems(self, charge: Charge, policy: Policy) -> list[str]:
        """Why the budget cannot bear this charge, whether or not it has been made yet."""
        if self.frozen:
            return ["the ledger is frozen until its owner runs `wardsum site reconcile`"]
        if charge.epsilon is None:
            return []
        others = (c for c in self.balance(charge.dataset).charges if c.study != charge.study)
        spent = Balance(charges=tuple(others))
        return [
            f"it costs {name} = {cost:.3g}, and {max(budget - used, 0):.3g} of {budget:g} is left"
            for name, cost, used, budget in [
                ("ε", charge.epsilon, spent.epsilon, policy.epsilon_budget),
                ("δ", charge.delta, spent.delta, policy.delta_budget),
            ]
            if used + cost > budget * (1 + 1e-12)
        ]

    def charge(self, charge: Charge, actor: str = "site") -> None:
        """Check `problems` in the same transaction first. A study is charged once."""
        with self._database.transaction():
            if self.populations.account(charge.dataset) is None:
                self.link(charge.dataset)
            row = charge.study, self.populations.account(charge.dataset), charge.to_bytes()
            self._database.execute("INSERT INTO charges VALUES (?, ?, ?)", *row)
            cost = {"epsilon": charge.epsilon, "delta": charge.delta}
            self._audit.add(actor, "charged", charge.study, dataset=charge.dataset, **cost)

    def refund(self, study: str) -> None:
        """Only for a study that released nothing. A frozen ledger cannot be sure of that."""
        with self._database.transaction():
            if self.is_charged(study) and not self.frozen:
                self._database.execute("DELETE FROM charges WHERE study = ?", study)
                self._audit.add("site", "refunded", study)

    @property
    def frozen(self) -> bool:
        return bool(self.why_frozen)

    @property
    def why_frozen(self) -> str:
        return self._database.setting("frozen")

    def freeze(self, frozen: bool, actor: str, reason: str) -> None:
        with self._database.transaction():
            self._database.set("frozen", reason if frozen else "")
            self._audit.add(actor, "ledger frozen" if frozen else "ledger reconciled", why=reason)
