"""One aggregator process over TLS on loopback: a site's round, a crowd, and a very large model.

Every total is checked. The parties are threads of this process. Linux only: it reads /proc.
"""

import argparse
import hashlib
import os
import socket
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path

import numpy as np

from wardsum.aggregator.home import Aggregator
from wardsum.crypto.adder import IntegerAdder
from wardsum.crypto.fixed_point import Words
from wardsum.crypto.masks import StudyKey
from wardsum.protocol.board import Listing
from wardsum.protocol.party import Party

PAPERS_MODEL = 273_670
_WORDS = IntegerAdder(block_bytes=4)
_SERVE = "from wardsum.cli.aggregator import app; app()"


class Member:
    def __init__(self, party: Party) -> None:
        self.card, self.board = party.card, party.board()
        self._listing: Listing | None = None

    def wait(self) -> Listing:
        self._listing = self.board.listing(self._listing, 50)
        return self._listing

    def call(self, name: str, sites: list["Member"], weights: bytes) -> None:
        self.board.open_sum(name, [site.card.email for site in sites], _WORDS, len(weights))
        self.board.post("round", [site.card for site in sites], weights)

    def total(self, name: str, sites: list["Member"]) -> Words:
        while not any(state.name == name and not state.missing for state in self.wait().sums):
            pass
        total = self.board.collect(name, [site.card for site in sites])
        self.board.close_sum(name)
        return np.frombuffer(total, "<u4").copy()


class Running:
    def __init__(self, folder: Path, stack: ExitStack) -> None:
        with socket.create_server(("127.0.0.1", 0)) as free:
            url = f"https://127.0.0.1:{free.getsockname()[1]}"
        self._folder, self._stack = folder, stack
        self._aggregator = Aggregator.create(folder / "aggregator", url)
        began = time.perf_counter()
        command = [sys.executable, "-c", _SERVE, "serve", "--home", str(self._aggregator.home)]
        process = stack.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        stack.callback(process.terminate)
        assert process.stdout and process.stdout.readline()
        self.start_seconds = time.perf_counter() - began
        self._proc = Path(f"/proc/{process.pid}")

    def enrol(self, role: str, count: int) -> list[Member]:
        members = []
        for email in (f"{role}{number}@example.org" for number in range(count)):
            party = Party.create(self._folder / email, name=email, email=email, role=role)
            party.join(self._aggregator.invite(email, role))
            members.append(Member(party))
            self._stack.callback(members[-1].board.close)
        return members

    def cpu_seconds(self) -> float:
        user, system = (self._proc / "stat").read_text().rpartition(")")[2].split()[11:13]
        return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")

    def peak_megabytes(self) -> int:
        kilobytes = (self._proc / "status").read_text().partition("VmHWM:")[2].split()[0]
        return round(int(kilobytes) * 1024 / 1e6)

    def measure(self, work: Callable[[], object]) -> dict[str, float]:
        began, cpu = time.perf_counter(), self.cpu_seconds()
        work()
        return {
            "seconds": round(time.perf_counter() - began, 2),
            "aggregator_cpu_seconds": round(self.cpu_seconds() - cpu, 2),
            "aggregator_peak_mb": self.peak_megabytes(),
        }


@contextmanager
def running() -> Iterator[Running]:
    with tempfile.TemporaryDirectory() as folder, ExitStack() as stack:
        yield Running(Path(folder), stack)


def random_words(seed: int, count: int) -> Words:
    return np.random.default_rng(seed).integers(0, 2**32, count, "<u4")


def together(jobs: list[Callable[[], None]]) -> None:
    """The first failure ends the wait; the other jobs end when the aggregator is stopped."""
    threads = ThreadPoolExecutor(len(jobs))
    for job in as_completed([threads.submit(job) for job in jobs]):
        job.result()


def site_round(parameters: int, rounds: int = 20) -> dict[str, float]:
    """Ten sites take turns, so each time is that of one listing, one read and one contribution."""
    with running() as hub:
        start = {
            "start_seconds": round(hub.start_seconds, 2),
            "start_cpu_seconds": hub.cpu_seconds(),
        }
        (owner,), sites = hub.enrol("researcher", 1), hub.enrol("site", 10)
        weights, times, site_cpu, hub_cpu = random_words(0, parameters), [], [], 0.0
        for name in map(str, range(rounds)):
            owner.call(name, sites, weights.tobytes())
            hub_cpu -= hub.cpu_seconds()
            for site in sites:
                began, cpu = time.perf_counter(), time.process_time()
                site.wait()
                received = site.board.read(owner.card, "round", weights.nbytes)
                site.board.contribute(owner.card.email, name, received or b"")
                times.append(time.perf_counter() - began)
                site_cpu.append(time.process_time() - cpu)
            hub_cpu += hub.cpu_seconds()
            assert np.array_equal(owner.total(name, sites), weights * len(sites))
    return {
        "parameters": parameters,
        "median_ms": round(1e3 * statistics.median(times), 1),
        "site_cpu_ms": round(1e3 * statistics.mean(site_cpu), 1),
        "aggregator_cpu_ms": round(1e3 * hub_cpu / len(times), 1),
        **start,
    }


def crowd(site_count: int, studies: int, rounds: int) -> dict[str, float]:
    """Every site long-polls, and serves each round of every study."""
    with running() as hub:
        owners, sites = hub.enrol("researcher", studies), hub.enrol("site", site_count)
        cards = {owner.card.email: owner.card for owner in owners}

        def study(owner: Member, seed: int) -> None:
            for number in range(rounds):
                weights = random_words(seed * rounds + number, PAPERS_MODEL)
                weights[0] = number
                owner.call(str(number), sites, weights.tobytes())
                assert np.array_equal(owner.total(str(number), sites), weights * len(sites))

        def serve(site: Member) -> None:
            answered: set[str] = set()
            while len(answered) < studies * rounds:
                for notice in site.wait().notices:
                    if notice.version not in answered:
                        weights = site.board.read(cards[notice.sender], "round", notice.size) or b""
                        number = int.from_bytes(weights[:4], "little")
                        site.board.contribute(notice.sender, str(number), weights)
                        answered.add(notice.version)

        jobs: list[Callable[[], None]] = [partial(serve, site) for site in sites]
        jobs += [partial(study, owner, seed) for seed, owner in enumerate(owners)]
        figures = hub.measure(lambda: together(jobs))
    return {"sites": site_count, "studies": studies, "rounds": rounds, **figures}


def large_round(parameters: int, site_count: int) -> dict[str, float]:
    """All sites download the model, mask an update and upload it at the same time."""
    with running() as hub:
        (owner,), sites = hub.enrol("researcher", 1), hub.enrol("site", site_count)
        keys = {member: StudyKey() for member in (owner, *sites)}
        weights = random_words(0, parameters)

        def mask(member: Member, words: Words, received: bytes) -> None:
            peers = [key.public for other, key in keys.items() if other is not member]
            keys[member].mask(words, peers, hashlib.sha256(received).digest())

        def study() -> None:
            owner.call("1", sites, weights.tobytes())
            total = owner.total("1", sites)
            mask(owner, total, weights.tobytes())
            assert np.array_equal(total, weights * site_count + sum(range(site_count)))

        def serve(site: Member, number: int) -> None:
            while not site.wait().notices:
                pass
            received = site.board.read(owner.card, "round", weights.nbytes) or b""
            update = np.frombuffer(received, "<u4") + number
            mask(site, update, received)
            site.board.contribute(owner.card.email, "1", update.tobytes())

        jobs = [study, *(partial(serve, site, number) for number, site in enumerate(sites))]
        figures = hub.measure(lambda: together(jobs))
    return {"parameters": parameters, "sites": site_count, **figures}


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--sites", type=int, default=100, help="in the crowd")
    parser.add_argument("--studies", type=int, default=5, help="that the crowd serves at once")
    parser.add_argument("--rounds", type=int, default=2, help="of each of those studies")
    parser.add_argument("--parameters", type=int, default=25_000_000, help="of the large model")
    parser.add_argument("--large-sites", type=int, default=10, help="that train the large model")


def run(arguments: argparse.Namespace) -> dict[str, object]:
    return {
        "site_round": [site_round(parameters) for parameters in (1000, PAPERS_MODEL)],
        "crowd": crowd(arguments.sites, arguments.studies, arguments.rounds),
        "large_round": large_round(arguments.parameters, arguments.large_sites),
    }
