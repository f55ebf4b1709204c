"""The service's state. One thread runs every transaction, so none of them race."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import asynccontextmanager, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO, Concatenate, ParamSpec, TypeVar

from sqlalchemy import Connection, Engine, bindparam, func, select, union_all
from sqlalchemy.exc import DBAPIError

from wardsum.aggregator import slots, sums, tables
from wardsum.aggregator.blobs import Blobs
from wardsum.aggregator.change import Change
from wardsum.aggregator.settings import DAY, Limits

P = ParamSpec("P")
T = TypeVar("T")

_REFERRED = union_all(select(tables.slots.c.blob), select(tables.sums.c.blob))
_HELD = union_all(
    select(func.sum(tables.slots.c.stored)).where(tables.slots.c.sender == bindparam("email")),
    select(func.sum(tables.sums.c.size)).where(tables.sums.c.owner == bindparam("email")),
)


class Store:
    def __init__(self, engine: Engine, folder: Path) -> None:
        self.blobs = Blobs(folder)
        self._engine = engine
        self._thread = ThreadPoolExecutor(1, "database")
        self._arriving: set[str] = set()
        self._watchers: defaultdict[str, set[asyncio.Event]] = defaultdict(set)

    def close(self) -> None:
        self._thread.shutdown()

    async def run(
        self, step: Callable[Concatenate[Connection, P], T], *args: P.args, **kwargs: P.kwargs
    ) -> T:
        """Run one transaction. If it returns a Change, carry that out after the commit."""

        def transact() -> T:
            with self._engine.begin() as db:
                outcome = step(db, *args, **kwargs)
            if isinstance(outcome, Change):
                self.blobs.delete(outcome.freed)
            return outcome

        outcome = await asyncio.wrap_future(self._thread.submit(transact))
        if isinstance(outcome, Change):
            for email in outcome.concerned & self._watchers.keys():
                for changed in self._watchers[email]:
                    changed.set()
        return outcome

    @contextmanager
    def watching(self, email: str) -> Iterator[asyncio.Event]:
        changed = asyncio.Event()
        self._watchers[email].add(changed)
        try:
            yield changed
        finally:
            self._watchers[email].remove(changed)

    @property
    def watchers(self) -> int:
        return sum(map(len, self._watchers.values()))

    @asynccontextmanager
    async def new_blob(self) -> AsyncIterator[tuple[str, BinaryIO]]:
        """A blob that is safe from the sweep until the block has stored it or freed it."""
        name = self.blobs.new_name()
        self._arriving.add(name)
        try:
            with self.blobs.create(name) as file:
                yield name, file
        except Exception:
            # A commit that reports failure may have happened, so only the rows can tell.
            with suppress(DBAPIError):
                await self.run(lambda db: Change(freed=[*_unreferred(db, {name})]))
            raise
        finally:
            self._arriving.remove(name)

    async def sweep(self, limits: Limits) -> None:
        """Drop what is abandoned, and the blobs that a crash or a removed party left."""
        await self.run(
            lambda db: Change(freed=[*_unreferred(db, self.blobs.names() - self._arriving)])
        )
        await self.run(slots.expire, time.time() - limits.slot_days * DAY)
        await self.run(sums.expire, time.time() - limits.sum_days * DAY)


def held_bytes(db: Connection, email: str) -> int:
    return sum(int(amount or 0) for amount in db.scalars(_HELD, {"email": email}))


def _unreferred(db: Connection, names: set[str]) -> set[str]:
    return names.difference(db.scalars(_REFERRED))
