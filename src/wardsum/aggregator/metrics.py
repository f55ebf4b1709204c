"""Prometheus metrics. They count parties and never name one."""

import prometheus_client as prometheus
from sqlalchemy import Connection, func, select

from wardsum.aggregator import tables
from wardsum.aggregator.store import Store

CONTENT_TYPE = prometheus.CONTENT_TYPE_LATEST

_MEASURES = {
    "members": ("Enrolled parties.", select(func.count()).select_from(tables.members)),
    "slots": ("Slots that hold a value.", select(func.count()).select_from(tables.slots)),
    "slot_bytes": ("Bytes in slots.", select(func.sum(tables.slots.c.stored))),
    "sums": ("Open sums.", select(func.count()).select_from(tables.sums)),
    "sum_bytes": ("Bytes set aside for sums.", select(func.sum(tables.sums.c.size))),
    "awaited_contributions": (
        "Contributions that open sums still lack.",
        select(func.count()).where(tables.contributions.c.receipt.is_(None)),
    ),
}


class Metrics:
    def __init__(self, store: Store) -> None:
        self._store = store
        self._registry = prometheus.CollectorRegistry()
        prometheus.ProcessCollector(registry=self._registry)
        self.requests = prometheus.Histogram(
            "wardsum_request_seconds",
            "Requests, and the time to answer them.",
            ["route", "status"],
            buckets=(0.01, 0.1, 1, 10),
            registry=self._registry,
        )
        self._gauge("long_polls", "Parties' listings that wait for a change.").set_function(
            lambda: store.watchers
        )
        self._gauges = [
            (self._gauge(name, meaning), query) for name, (meaning, query) in _MEASURES.items()
        ]

    async def exposition(self) -> bytes:
        def measure(db: Connection) -> None:
            for gauge, query in self._gauges:
                gauge.set(db.scalar(query) or 0)

        await self._store.run(measure)
        return prometheus.generate_latest(self._registry)

    def _gauge(self, name: str, meaning: str) -> prometheus.Gauge:
        return prometheus.Gauge(f"wardsum_{name}", meaning, registry=self._registry)
