"""What a demo trains, on which public set and over how many hospitals."""

from dataclasses import dataclass, replace

from wardsum.bundled import bundled
from wardsum.data.public import public_set
from wardsum.data.table import Table
from wardsum.errors import WardsumError
from wardsum.learning.task import resolve_task
from wardsum.simulator.population import Population, load
from wardsum.study.definition import Study, load_study

HOLDOUT = 0.2


@dataclass(frozen=True)
class Scenario:
    file: str
    data: str
    sites: int | None = None
    rows: int | None = None
    shared_processes: bool = False  # They start sooner.

    @classmethod
    def of(cls, paper: int | None, data: str | None, sites: int | None) -> "Scenario":
        if paper is not None and paper not in _PAPERS:
            raise WardsumError(f"There is no paper {paper}.", "Choose from 1 to 5.")
        usual = _PAPERS[paper] if paper else Scenario("demo.py", "breast-cancer")
        return replace(usual, data=public_set(data or usual.data).name, sites=sites or usual.sites)

    def tables(self) -> list[Table]:
        """One for each hospital. The held-out patients are the same in every demo."""
        public = public_set(self.data)
        everyone = Population.of(natural := load([self.data])[0])
        task = resolve_task({self.data: everyone.table.schema}, public.label)
        everyone = everyone.drawn(task, 0, HOLDOUT)
        if self.sites not in (None, len(natural)) or len(natural) == 1:
            everyone = everyone.dealt(task, self.sites or 3, "even", 0)
        tables = [
            replace(own.table, held_out=own.split_points < HOLDOUT) for own in everyone.by_site()
        ]
        return [table.take(range(len(table))[: self.rows]) for table in tables]

    def study(self) -> Study:
        public = public_set(self.data)
        return load_study(bundled(f"researcher/{self.file}")).changed(
            dataset=self.data, label=public.label
        )


_PAPERS = {
    1: Scenario("paper_1.py", "dermatology", 10),
    2: Scenario("paper_2.py", "diabetes-130", 100, rows=500),
    3: Scenario("paper_3.py", "retina", 3),
    4: Scenario("paper_4.py", "pneumonia", 5),
    5: Scenario("paper_5.py", "pneumonia", 10, shared_processes=True),
}
