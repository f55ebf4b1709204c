import hashlib
import resource
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
from sqlalchemy import true, update

from tests.aggregator.hub import WORDS, eventually, words
from wardsum.aggregator.settings import DAY
from wardsum.aggregator.tables import members, sums
from wardsum.errors import WardsumError
from wardsum.protocol import wire
from wardsum.protocol.board import Listing, Unreachable

# The aggregator kills itself in the midst of adding, before the commit, and just after it.
DIE = """
import os, signal
from wardsum.aggregator import blobs, sums
from wardsum.crypto import adder
original = {0}
def fatal(*arguments):
    if {1}:
        os.kill(os.getpid(), signal.SIGKILL)
    return original(*arguments)
{0} = fatal
"""
STEPS = [
    DIE.format("adder.IntegerAdder.add", "len(arguments[1]) < 2**20"),
    DIE.format("sums.record", "original(*arguments)"),
    DIE.format("blobs.Blobs.delete", "sums.recorded")
    + "record, sums.recorded = sums.record, False\n"
    + "sums.record = lambda *arguments: setattr(sums, 'recorded', True) or record(*arguments)\n",
]
linux = pytest.mark.skipif(not hasattr(resource, "prlimit"), reason="needs Linux's prlimit")


def test_kill_9_at_any_step_of_a_sum_loses_nothing_and_adds_nothing_twice(own_hub):
    hub = own_hub().start()
    owner, sites = hub.member("researcher"), [hub.member() for _ in range(5)]
    parts = [words(seed, 700_000) for seed in range(5)]

    def contribute(index):
        sites[index].board.contribute(owner.email, "1", parts[index].tobytes())

    owner.board.open_sum("1", [site.email for site in sites], WORDS, parts[0].nbytes)
    owner.board.post("round/1", [sites[0].card], b"weights")
    contribute(0)

    payload = parts[1].tobytes()
    receipt = wire.Receipt(
        owner=owner.email, name="1", size=len(payload), digest=hashlib.sha256(payload).digest()
    )
    request = wire.framed(sites[1].identity.sign(wire.CONTRIBUTION, receipt.to_bytes())) + payload
    hub.begin(sites[1].identity, "/contribution", len(request), request[: 2**21])
    eventually(lambda: len(hub.blobs()) == 3)
    hub.kill()

    for index, prelude in enumerate(STEPS, 2):
        hub.start(prelude)
        with pytest.raises(Unreachable):
            contribute(index)
        assert hub.process.wait(20) == -signal.SIGKILL

    hub.start()
    assert len(hub.blobs()) == 2
    assert owner.board.listing().sums[0].missing == tuple(site.email for site in sites[1:4])
    for index in range(1, 5):
        contribute(index)
    assert owner.board.collect("1", [site.card for site in sites]) == sum(parts).tobytes()
    assert sites[0].board.read(owner.card, "round/1", 99) == b"weights"


@linux
def test_a_full_disk_is_reported_and_loses_nothing(own_hub):
    hub = own_hub().start()
    owner, sites = hub.member("researcher"), [hub.member() for _ in range(2)]
    parts = [words(seed, 2**20) for seed in range(2)]
    owner.board.open_sum("1", [site.email for site in sites], WORDS, parts[0].nbytes)
    owner.board.post("round/1", [owner.card], b"old")
    sites[0].board.contribute(owner.email, "1", parts[0].tobytes())

    def room(size):
        resource.prlimit(hub.process.pid, resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))

    room(2**21)
    with pytest.raises(Unreachable, match="disk may be full"):
        sites[1].board.contribute(owner.email, "1", parts[1].tobytes())
    if not hub.aggregator.settings.database:
        room(2**12)  # enough for the blob, and none for SQLite's log
        with pytest.raises(Unreachable, match="disk may be full"):
            owner.board.post("round/1", [owner.card], b"new")
    assert len(hub.blobs()) == 2
    room(resource.RLIM_INFINITY)
    assert owner.board.read(owner.card, "round/1", 9) == b"old"
    sites[1].board.contribute(owner.email, "1", parts[1].tobytes())
    assert owner.board.collect("1", [site.card for site in sites]) == sum(parts).tobytes()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGINT])
def test_a_signal_stops_it_with_long_polls_and_uploads_open(own_hub, stop, capfd):
    hub = own_hub().start()
    member = hub.member()
    with pytest.raises(WardsumError, match="already serves"):
        hub.aggregator.serve()
    hub.begin(member.identity, "/slot?sequence=1", 100)
    with ThreadPoolExecutor() as threads:
        poll = threads.submit(member.board.listing, Listing(), 50)
        eventually(lambda: hub.metric("wardsum_long_polls") == 1)
        hub.process.send_signal(stop)
        assert hub.process.wait(10) == 0
        assert isinstance(poll.exception(), Unreachable)
    assert capfd.readouterr().err == ""


def test_abandoned_slots_and_sums_expire(own_hub):
    hub = own_hub().start("from wardsum.aggregator import server; server._SWEEP_SECONDS = 0.05")
    away, present = hub.member("researcher"), hub.member()
    for member in (away, present):
        member.board.post("catalog", [present.card], b"")
    for name in ("old", "recent"):
        present.board.open_sum(name, [away.email], WORDS, 4)
        away.board.contribute(present.email, name, b"part")

    def age(column, which, days):
        with hub.aggregator._transaction() as db:
            db.execute(update(column.table).where(which).values({column: column - days * DAY}))

    age(members.c.seen, true(), 89)
    age(sums.c.touched, true(), 29)
    assert len(present.board.listing().notices) == 2
    age(members.c.seen, true(), 2)
    age(sums.c.touched, sums.c.name == "old", 2)
    eventually(lambda: len(hub.blobs()) == 2)
    listing = present.board.listing()
    assert [notice.sender for notice in listing.notices] == [present.email]
    assert [state.name for state in listing.sums] == ["recent"]
