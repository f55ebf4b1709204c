"""Setting up and running an aggregator, hospitals and a researcher in one folder."""

import os
import socket
import subprocess
import sys
import time
import tomllib
from collections.abc import Callable, Collection, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Self

from wardsum.aggregator.home import Aggregator
from wardsum.bundled import bundled
from wardsum.connection import Connection
from wardsum.datasite.datasets.dataset import Reading
from wardsum.datasite.site import Site
from wardsum.demo.forked import Forked, fork_parties
from wardsum.errors import WardsumError
from wardsum.protocol.party import Party
from wardsum.record import Record
from wardsum.researcher.running.watching import Bar
from wardsum.sandbox import Sandbox
from wardsum.study.carriers import SHARES
from wardsum.study.definition import Study
from wardsum.study.settings import Shares

if TYPE_CHECKING:
    from wardsum.data.table import Table

RESEARCHER = "research@university.example"

Process = subprocess.Popen[bytes] | Forked

_OWN_PROCESSES = 10
_PATIENCE_SECONDS = 300


class Hospital(Record):
    """A folder of `domains/`."""

    name: str
    email: str
    policy: str = "default"
    datasets: dict[str, str] = {}

    @classmethod
    def first(cls, count: int) -> list[Self]:
        files = sorted(bundled("domains").glob("*/site.toml"))[:count]
        described = [cls(**tomllib.loads(path.read_text("utf-8"))) for path in files]
        numbers = range(len(described) + 1, count + 1)
        return [
            *described,
            *(cls(name=f"Hospital {n}", email=f"data@hospital-{n:02}.example") for n in numbers),
        ]


class Consortium(ExitStack):
    """On leaving the block, every process that it started is gone."""

    def __init__(
        self,
        folder: Path,
        sites: int | Sequence[str],
        entry: Sequence[str] = ("-m", "wardsum.demo.party"),
        researcher: str = RESEARCHER,
        sandbox: Sandbox | None = None,
    ) -> None:
        """`sites` is how many, or their addresses.

        With a `sandbox` the parties start sooner: they share it, and are forks of this process.
        """
        super().__init__()
        self._sandbox = sandbox
        self.folder, self._entry, self._researcher_email = folder, entry, researcher
        if isinstance(sites, int):
            self.hospitals = Hospital.first(sites)
        else:
            self.hospitals = [Hospital(name=email, email=email) for email in sites]
        self.processes: dict[Path, Process] = {}
        self._forks: list[Forked] = []

    def __enter__(self) -> Self:
        with ExitStack() as failing:
            failing.push(super().__enter__())
            self.callback(self.stop, self.processes.values())
            self.callback(self.stop, self._forks)
            if self._sandbox and len(self.hospitals) <= _OWN_PROCESSES:
                self._forks += fork_parties(1 + len(self.hospitals), self._sandbox)
            self._enrol()
            failing.pop_all()
        return self

    def _enrol(self) -> None:
        self.aggregator = self._start_aggregator("aggregator")
        self.sites = [
            Site.create(self.folder / f"hospital-{number:02}", name=each.name, email=each.email)
            for number, each in enumerate(self.hospitals, 1)
        ]
        self.researcher = self.enter_context(
            Connection.create(
                self.folder / "researcher",
                name="Demo research group",
                email=self._researcher_email,
            )
        )
        self._join(self.aggregator)
        for party in self._parties:
            party.roster.pin(other.card for other in self._parties)
        for site, hospital in zip(self.sites, self.hospitals, strict=True):
            site.set_policy(hospital.policy)
            self.callback(site.records.database.close)

    @property
    def _parties(self) -> list[Party]:
        return [self.researcher.party, *(site.party for site in self.sites)]

    def _start_aggregator(self, name: str, role: str = "aggregator") -> Aggregator:
        with socket.create_server(("127.0.0.1", 0)) as free:
            url = f"https://127.0.0.1:{free.getsockname()[1]}"
        aggregator = Aggregator.create(self.folder / name, url)
        self.start(role, aggregator.home)
        return aggregator

    def _join(self, aggregator: Aggregator, auxiliary: bool = False) -> None:
        self.wait_until_ready(aggregator.home)
        for party in self._parties:
            party.join(aggregator.invite(party.card.email, party.card.role), auxiliary=auxiliary)

    def submit(self, study: Study) -> str:
        """Once the sites offer its dataset, and with the auxiliary aggregators that it needs."""
        if isinstance(study.encryption, Shares) and not self.researcher.party.auxiliaries.routes():
            names = (f"auxiliary-{number + 1}" for number in range(SHARES))
            for auxiliary in [self._start_aggregator(name, "auxiliary") for name in names]:
                self._join(auxiliary, auxiliary=True)
        self.wait_for_offers(study.dataset)
        return self.researcher.submit(study, sandbox=self._sandbox)

    def start_sites(self, shared: bool = False) -> None:
        """Many sites, or `shared` ones, have one process for each core between them."""
        shared = shared or len(self.sites) > _OWN_PROCESSES
        count = (os.cpu_count() or 1) if shared else len(self.sites)
        # Shared processes are busy ones, for which a single server would fork too slowly.
        for first in range(min(count, len(self.sites))):
            self.start(
                "site", *(site.home for site in self.sites[first::count]), borrows=not shared
            )

    def publish(self, dataset: str, tables: Sequence["Table"]) -> None:
        for site, hospital, table in zip(self.sites, self.hospitals, tables, strict=True):
            site.datasets.add(
                dataset, table, Reading(), site.actor, hospital.datasets.get(dataset, "")
            )
            site.publish(dataset)

    def wait_for_offers(self, dataset: str) -> None:
        self.wait_for(lambda: len(self.researcher.datasets().get(dataset, ())) == len(self.sites))

    def approve(self, study: str, sites: Sequence[Site] | None = None) -> None:
        """Act as these sites' owners."""
        for site in self.sites if sites is None else sites:
            self.wait_for(lambda: site.inbox.find(study))  # noqa: B023
            if (entry := site.inbox.entry(study)).state == "denied":
                raise WardsumError(f"{site.email} refuses the study: {entry.reason}.", "Change it.")
            if entry.state == "pending":
                site.approve(study, share_figures=True)

    def watcher(self, title: str) -> Bar:
        """A real study would wait for a site that died. The demo says so instead."""
        require_running = self.require_running

        class Alert(Bar):
            def waiting(self, why: str) -> None:
                require_running()
                super().waiting(why)

        return Alert(title)

    def start(self, role: str, *homes: Path, borrows: bool = False) -> None:
        if self._forks:
            self.processes[homes[0]] = fork = self._forks.pop()
            fork.become(role, homes, homes[0] / "demo.log", borrows=borrows)
            return
        with (homes[0] / "demo.log").open("ab") as log:
            process = subprocess.Popen(
                [sys.executable, "-P", *self._entry, role, *map(str, homes)],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                start_new_session=True,  # Ctrl-C goes to the demo, which ends them in order.
            )
        self.processes[homes[0]] = process

    def wait_until_ready(self, home: Path) -> None:
        output = self.processes[home].stdout
        if not (output and output.readline()):
            self.processes[home].wait()
            self.require_running()

    def wait_for(self, condition: Callable[[], object], seconds: float = _PATIENCE_SECONDS) -> None:
        deadline = time.monotonic() + seconds
        while not condition():
            self.require_running()
            if time.monotonic() > deadline:
                raise WardsumError(
                    "A party stopped answering.", f"See each demo.log in {self.folder}."
                )
            time.sleep(0.02)

    def require_running(self) -> None:
        for home, process in self.processes.items():
            if process.poll() is not None:
                last_words = (home / "demo.log").read_text(errors="replace")[-2000:]
                raise WardsumError(
                    f"{home.name} stopped:\n{last_words}", "Check that memory and disk suffice."
                )

    @staticmethod
    def stop(processes: Collection[Process]) -> None:
        for process in processes:
            process.terminate()
        for process in processes:
            try:
                process.communicate(timeout=10)
            except subprocess.TimeoutExpired:
                process.kill()
                process.communicate()
