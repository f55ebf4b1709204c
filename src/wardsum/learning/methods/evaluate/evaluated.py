"""What an evaluation found."""

from pydantic import SerializeAsAny

from wardsum.learning.findings import Findings, Metrics, Plot, TextTable
from wardsum.learning.outcomes.registry import AnyOutcome


class Evaluated(Findings):
    outcome: AnyOutcome
    everyone: SerializeAsAny[Metrics]
    sites: dict[str, SerializeAsAny[Metrics]] = {}
    subgroups: dict[str, SerializeAsAny[Metrics]] = {}
    noise: float = 0  # the standard deviation on each sum
    patients: dict[str, str] = {}  # at each step, where sums without noise can say

    def flow(self) -> dict[str, str]:
        return {"Evaluated": f"about {self.everyone.rows:,.0f}"} if self.noise else self.patients

    def metrics(self) -> Metrics:
        return self.everyone

    def site_metrics(self) -> dict[str, Metrics]:
        return self.sites

    def summary(self) -> dict[str, object]:
        each = {name: {"rows": own.rows, **own.figures()} for name, own in self.subgroups.items()}
        return {"subgroups": each} if each else {}

    def tables(self) -> list[TextTable]:
        lines = {"All sites": self.everyone, **self.sites, **self.subgroups}
        return self.outcome.tables(lines, self.noise)

    def plots(self) -> dict[str, Plot]:
        return self.outcome.plots(self.everyone, self.noise)
