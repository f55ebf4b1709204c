"""What studies have cost each group of patients, whatever its dataset is called. Owns `charges`."""

from typing import Literal, Self

from pydantic import Field

from wardsum.datasite.store.audit import Audit
from wardsum.datasite.store.database import Database
from wardsum.datasite.store.populations import NOBODY, Populations, Pseudonyms
from wardsum.privacy.composition import ROUNDING, Cost, Loss, total
from wardsum.record import Record
from wardsum.study.policy import Policy


class Charge(Record):
    """An ε of None is a study without noise. A charge without a `loss` adds as (ε, δ)."""

    study: str
    dataset: str
    researcher: str
    epsilon: float | None = Field(ge=0)
    delta: float = Field(ge=0)
    cohort: tuple[str, ...] = ()
    loss: Loss | None = None
    # What ε protects. Charges from before this was recorded have none.
    unit: Literal["patient", "row"] | None = None
    # The study had noise, but something may have left that its ε does not cover.
    breached: bool = False


class Balance(Record):
    """ε and δ are for the studies with noise. After an unbounded one, no total is finite."""

    charges: tuple[Charge, ...]
    delta_budget: float = 0

    @property
    def epsilon(self) -> float:
        return self._total().epsilon

    @property
    def delta(self) -> float:
        return self._total().delta

    @property
    def noiseless(self) -> list[Charge]:
        return [charge for charge in self.charges if charge.epsilon is None]

    @property
    def breached(self) -> list[Charge]:
        return [charge for charge in self.charges if charge.breached]

    def without(self, study: str) -> Self:
        others = tuple(charge for charge in self.charges if charge.study != study)
        return self.model_copy(update={"charges": others})

    def plus(self, charge: Charge) -> Self:
        return self.model_copy(update={"charges": (*self.without(charge.study).charges, charge)})

    def _total(self) -> Cost:
        costs = [Cost(c.epsilon, c.delta, c.loss) for c in self.charges if c.epsilon is not None]
        return total(costs, self.delta_budget)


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

    def balance(self, dataset: str, policy: Policy | None = None) -> Balance:
        """Without a policy, whose δ budget the filters need, the charges are simply added."""
        query = "SELECT entry FROM charges WHERE account = ? ORDER BY rowid"
        rows = self._database.execute(query, self.populations.account(dataset))
        return Balance(
            charges=tuple(Charge.model_validate_json(row[0]) for row in rows),
            delta_budget=policy.delta_budget if policy else 0,
        )

    def all_charges(self) -> tuple[Charge, ...]:
        rows = self._database.execute("SELECT entry FROM charges ORDER BY rowid")
        return tuple(Charge.model_validate_json(row[0]) for row in rows)

    def find(self, study: str) -> Charge | None:
        entry = self._database.value("SELECT entry FROM charges WHERE study = ?", study)
        return Charge.model_validate_json(entry) if entry else None

    def is_charged(self, study: str) -> bool:
        return bool(self._database.value("SELECT 1 FROM charges WHERE study = ?", study))

    def problems(self, charge: Charge, policy: Policy) -> list[str]:
        """Why the budget cannot bear this charge, whether or not it has been made yet."""
        if self.frozen:
            return ["the ledger is frozen until its owner runs `wardsum site reconcile`"]
        if charge.epsilon is None:
            return []
        before = self.balance(charge.dataset, policy).without(charge.study)
        after = before.plus(charge)
        return [
            f"it costs {name} = {needed - used:.3g}, "
            f"and {max(budget - used, 0):.3g} of {budget:g} is left"
            for name, used, needed, budget in [
                ("ε", before.epsilon, after.epsilon, policy.epsilon_budget),
                ("δ", before.delta, after.delta, policy.delta_budget),
            ]
            if needed > budget * ROUNDING
        ]

    def charge(self, charge: Charge, actor: str = "site") -> None:
        """Check `problems` in the same transaction first. A study is charged once."""
        with self._database.transaction():
            if self.populations.account(charge.dataset) is None:
                self.link(charge.dataset)
            row = charge.study, self.populations.account(charge.dataset), charge.to_bytes()
            self._database.execute("INSERT INTO charges VALUES (?, ?, ?)", *row)
            cost = {"epsilon": charge.epsilon, "delta": charge.delta, "unit": charge.unit}
            self._audit.add(actor, "charged", charge.study, dataset=charge.dataset, **cost)

    def mark_breached(self, study: str) -> None:
        """For good: it is never refunded, and its patients' total is no longer finite."""
        with self._database.transaction():
            if (charge := self.find(study)) and not charge.breached:
                entry = charge.model_copy(update={"breached": True}).to_bytes()
                self._database.execute("UPDATE charges SET entry = ? WHERE study = ?", entry, study)
                self._audit.add("site", "charged as unbounded", study)

    def refund(self, study: str) -> None:
        """Only for a study that released nothing. A frozen ledger cannot be sure of that."""
        with self._database.transaction():
            if (charge := self.find(study)) and not (charge.breached or self.frozen):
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
