"""Simulated sites spread over a Ray cluster, with one worker and one sandbox on each node."""

import logging
import os
import socket
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from functools import partial
from itertools import cycle
from typing import Any
from urllib.parse import urlsplit

from wardsum.errors import WardsumError
from wardsum.learning.findings import Metrics
from wardsum.protocol.identity import Card, Identity, Signed
from wardsum.sandbox.choosing import own_sandbox
from wardsum.simulator.cohort import Holdings, Host, cards_of
from wardsum.simulator.population import Population
from wardsum.simulator.site import Answer, Holding, SimulatedSite
from wardsum.study.policy import Policy
from wardsum.study.request import Request, StudyRequest
from wardsum.text import visible

# Ray reads these as it is imported.
os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
# Otherwise it finds this machine's address by connecting a socket to a public DNS server.
os.environ.setdefault("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
# Otherwise, under `uv run`, it uploads the whole working folder.
os.environ.setdefault("RAY_ENABLE_UV_RUN_RUNTIME_ENV", "0")

try:
    import ray
    from ray.exceptions import RayError, RayTaskError
    from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy
except ModuleNotFoundError:
    raise WardsumError(
        "Ray is not installed.", "In Wardsum's folder, run: pip install '.[ray]'"
    ) from None

_PATIENCE_SECONDS = 5


class Worker:
    """A node's share of the sites, for one study at a time."""

    def __init__(self) -> None:
        self._sandbox = own_sandbox()
        self.sites: dict[str, SimulatedSite] = {}

    def host(
        self,
        signed: Signed,
        cards: dict[str, Card],
        share: Mapping[str, tuple[bytes, Population, Policy]],
    ) -> dict[str, Signed]:
        """Keys cannot be pickled, so each identity arrives as its seed."""
        request = Request.read(signed).study
        carrier, self.sites = request.manifest.carriage.carrier(), {}
        for email, (seed, own, policy) in share.items():
            holding = Holding(Identity(email, cards[email].name, "site", seed), own, policy)
            self.sites[email] = SimulatedSite(request, holding, cards, self._sandbox, carrier)
        return {email: site.acceptance() for email, site in self.sites.items()}

    def release(self, email: str, body: bytes) -> Answer:
        return self.sites[email].release(body)

    def own_metrics(self, email: str) -> Metrics | None:
        return self.sites[email].own_metrics()

    def close(self) -> None:
        self._sandbox.close()


class ClusterSites:
    def __init__(self, request: StudyRequest, holdings: Holdings, cores: Sequence[Any]) -> None:
        """`cores` has each worker once for every CPU of its node."""
        self.workers = dict(zip(holdings, cycle(cores)))
        shares: dict[Any, dict[str, tuple[bytes, Population, Policy]]] = {
            worker: {} for worker in cores
        }
        for email, (identity, own, policy) in holdings.items():
            shares[self.workers[email]][email] = identity.seed, own, policy
        cards = cards_of(holdings)
        hosting = [
            worker.host.remote(request.signed, cards, share) for worker, share in shares.items()
        ]
        accepted = {email: signed for each in hosting for email, signed in _result(each).items()}
        self._acceptances = {email: accepted[email] for email in holdings}

    def acceptances(self) -> dict[str, Signed]:
        return self._acceptances

    def answers(self, sites: list[str], body: bytes) -> Iterator[Answer]:
        shared = ray.put(body)
        pending = deque(self.workers[email].release.remote(email, shared) for email in sites)
        while pending:  # Ray frees each payload as its reference goes.
            yield _result(pending.popleft())

    def own_metrics(self) -> list[Metrics | None]:
        return [_result(worker.own_metrics.remote(email)) for email, worker in self.workers.items()]


@contextmanager
def cluster(address: str) -> Iterator[Host]:
    """Join a running cluster. It never starts one, and the sites' rows go to its nodes."""
    _connect(address)
    workers: dict[Any, int] = {}
    try:
        for node in ray.nodes():  # type: ignore[no-untyped-call]
            if node["Alive"] and (cpus := int(node["Resources"].get("CPU", 0))):
                workers[_worker(node["NodeID"], cpus)] = cpus
        if not workers:
            raise WardsumError("No node of the Ray cluster offers a CPU.", "Add one that does.")
        turns = range(max(workers.values()))
        cores = [worker for turn in turns for worker, cpus in workers.items() if turn < cpus]
        yield partial(ClusterSites, cores=cores)
    finally:
        with suppress(RayError):
            ray.get([worker.close.remote() for worker in workers], timeout=_PATIENCE_SECONDS)
        ray.shutdown()


def _connect(address: str) -> None:
    try:
        # Ray itself would retry for minutes, or take "local" as an order to start a cluster.
        parts = urlsplit(f"//{address}")
        if not (parts.hostname and parts.port):
            raise ValueError("it is not HOST:PORT")
        socket.create_connection((parts.hostname, parts.port), _PATIENCE_SECONDS).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, ValueError, RuntimeError, RayError) as error:
        raise WardsumError(
            f"Cannot join a Ray cluster at '{visible(address)}': {error}.",
            "Give the HOST:PORT that `ray start --head` printed, and run on one of its nodes.",
        ) from None


def _worker(node: str, cpus: int) -> Any:
    # It reserves no CPU, so that a busy cluster slows a study instead of stalling it.
    there = NodeAffinitySchedulingStrategy(node, soft=False)
    options = {"num_cpus": 0, "max_concurrency": cpus, "scheduling_strategy": there}
    return ray.remote(Worker).options(**options).remote()


def _result(reference: Any) -> Any:
    try:
        return ray.get(reference)
    except RayError as error:
        if isinstance(error, RayTaskError) and isinstance(error.cause, WardsumError):
            raise error.cause from None
        raise WardsumError(
            f"A node of the Ray cluster failed: {error}",
            "Check that every node is up, with the same versions of Python and Wardsum.",
        ) from None
