"""What the board does for a caller that has been admitted."""

import asyncio
import os
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from http import HTTPStatus
from typing import BinaryIO
from weakref import WeakValueDictionary

from sqlalchemy import Connection

from wardsum.aggregator import members, slots, sums
from wardsum.aggregator.admission import Admission
from wardsum.aggregator.blobs import fold
from wardsum.aggregator.change import Change
from wardsum.aggregator.errors import ApiError
from wardsum.aggregator.settings import Settings
from wardsum.aggregator.store import Store
from wardsum.aggregator.upload import Upload
from wardsum.crypto.adder import Adder
from wardsum.errors import WardsumError
from wardsum.protocol import wire
from wardsum.protocol.identity import Card, Signed
from wardsum.protocol.sealing import TAG_BYTES


class Service:
    def __init__(self, settings: Settings, store: Store, auxiliary: bool = False) -> None:
        self._auxiliary = auxiliary
        self.limits = settings.limits
        self.store = store
        self.admission = Admission(settings, store)
        # Threads of their own, so that long additions never hold up uploads and downloads.
        self._adders = ThreadPoolExecutor(os.cpu_count(), "adder")
        self._turns = WeakValueDictionary[tuple[str, str], asyncio.Lock]()

    async def enrol(self, upload: Upload) -> None:
        signed = Signed.model_validate_json(await upload.whole())
        claimed = wire.Enrolment.model_validate_json(signed.body)
        signed.verified(claimed.card, wire.ENROLMENT)
        self.admission.check_audience(claimed.audience)
        await self.store.run(members.enrol, claimed.card, claimed.token)

    async def listing(
        self, email: str, after: str, wait: float, hang_up: Callable[[], Awaitable[None]]
    ) -> wire.Listing:
        def current(db: Connection) -> wire.Listing:
            return wire.Listing(notices=slots.notices(db, email), sums=sums.states(db, email))

        deadline = asyncio.get_running_loop().time() + wait
        # Watch before reading, so that no change falls between the two.
        with self.store.watching(email) as changed:
            gone = asyncio.ensure_future(hang_up())
            gone.add_done_callback(lambda _: changed.set())
            try:
                listing = await self.store.run(current)
                with suppress(TimeoutError):
                    async with asyncio.timeout_at(deadline):
                        while listing.tag == after and not gone.done():
                            await changed.wait()
                            changed.clear()
                            listing = await self.store.run(current)
                return listing
            finally:
                gone.cancel()

    async def presence(self, email: str) -> wire.Presence:
        """Only of the parties that have addressed something to the caller."""
        senders = {notice.sender for notice in await self.store.run(slots.notices, email)}
        online = set(filter(self.admission.is_online, senders))
        return wire.Presence(online=tuple(sorted(online)), offline=tuple(sorted(senders - online)))

    async def post(self, sender: Card, sequence: int, upload: Upload) -> wire.Posted:
        if self._auxiliary:
            raise WardsumError(
                "This is an auxiliary aggregator, which adds shares and passes on no messages.",
                "Join it with --auxiliary, and join the main aggregator again.",
            )
        async with self.admission.room(sender.email, upload.size):
            signed = await upload.heading(wire.HEADING_BYTES)
            heading = wire.Heading.model_validate_json(signed.verified(sender, wire.POST))
            async with self.store.new_blob() as (blob, file):
                file.write(wire.framed(signed))
                await upload.save(file, heading.size + TAG_BYTES, heading.digest)
                await asyncio.to_thread(self.store.blobs.make_durable, file)
                change = await self.store.run(
                    slots.put, sender.email, heading, sequence, blob, upload.size, self.limits.slots
                )
        if blob in change.freed:
            sequence = await self.store.run(slots.held_sequence, sender.email, heading.slot)
        return wire.Posted(sequence=sequence)

    async def read(self, recipient: str, sender: str, slot: str) -> BinaryIO:
        # Opened within the transaction: an open file outlives the slot's replacement.
        return await self.store.run(
            lambda db: self.store.blobs.open(slots.blob_for(db, recipient, sender, slot))
        )

    async def open_sum(self, owner: str, upload: Upload) -> None:
        terms = wire.Terms.model_validate_json(await upload.whole())
        if not await self.store.run(sums.is_open, owner, terms):
            async with self.admission.room(owner, terms.size):
                await self.store.run(sums.open_sum, owner, terms, self.limits.sums)

    async def contribute(self, site: Card, upload: Upload) -> None:
        signed = await upload.heading(wire.RECEIPT_BYTES)
        receipt = wire.Receipt.model_validate_json(signed.verified(site, wire.CONTRIBUTION))
        if await self.store.run(sums.awaiting, signed, receipt) is None:
            return

        def standing(db: Connection) -> tuple[sums.Running | None, BinaryIO | None]:
            running = sums.awaiting(db, signed, receipt)
            total = running.total if running else None
            return running, self.store.blobs.open(total) if total else None

        turn = self._turns.setdefault((receipt.owner, receipt.name), asyncio.Lock())
        async with (
            self.admission.room(site.email, receipt.size),
            self.store.new_blob() as (blob, part),
        ):
            await upload.save(part, receipt.size, receipt.digest)
            async with turn:
                running, total = await self.store.run(standing)
                if running is None:  # A repeat of this request came first.
                    await self.store.run(lambda _: Change(freed=[blob]))
                    return
                await asyncio.wrap_future(
                    self._adders.submit(self._add, running.terms.adder, total, part)
                )
                await self.store.run(sums.record, signed, receipt, running, blob)

    async def collect(self, owner: str, name: str) -> tuple[wire.Receipts, BinaryIO]:
        def opened(db: Connection) -> tuple[wire.Receipts, BinaryIO]:
            receipts, total = sums.result(db, owner, name)
            return receipts, self.store.blobs.open(total)

        return await self.store.run(opened)

    def _add(self, adder: Adder, total: BinaryIO | None, part: BinaryIO) -> None:
        if total:
            with total:
                try:
                    fold(adder, total, part)
                except WardsumError as error:
                    raise ApiError(
                        HTTPStatus.UNPROCESSABLE_ENTITY,
                        f"The contribution cannot be added: {error.cause}",
                        "Check that the sum was opened with the study's public key.",
                    ) from None
        self.store.blobs.make_durable(part)
