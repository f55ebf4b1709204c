import os
import resource
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.aggregator.hub import WORDS, eventually, words
from wardsum.errors import WardsumError
from wardsum.protocol import sealing, wire
from wardsum.protocol.board import Listing, Unreachable


def status(line):
    return int(line.recv(4096).split()[1])


def hung_up(line):
    try:
        return line.recv(4096) == b""
    except TimeoutError:
        return False
    except OSError:
        return True


def memory(hub, field):
    lines = Path(f"/proc/{hub.process.pid}/status").read_text().splitlines()
    return next(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))


@pytest.mark.parametrize(
    ("target", "length", "start"),
    [
        ("/member", 2**12 + 1, b""),
        ("/sum", wire.HEADING_BYTES + 1, b""),
        ("/slot?sequence=1", 2**31, b""),
        ("/contribution", 10**19, b""),
        ("/slot?sequence=1", 2**30, (2**29).to_bytes(4)),
        ("/contribution", 2**30, (wire.RECEIPT_BYTES + 1).to_bytes(4)),
    ],
)
def test_oversized_input_is_refused_before_it_is_sent(hub, target, length, start):
    assert status(hub.begin(hub.member().identity, target, length, start)) == 413


def test_a_stranger_is_refused_before_its_body_is_read(hub):
    assert status(hub.begin(hub.party().identity, "/contribution", 2**30)) == 401


def test_a_body_must_state_its_length(hub):
    assert hub.http().put("/member", content=iter([b"{}"])).status_code == 411


@pytest.mark.parametrize("opening", [b"[", b'{"name":'])
def test_deep_nesting_is_refused(hub, opening):
    response = hub.http(hub.member().identity).put("/sum", content=opening * 60_000)
    assert response.status_code == 422


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.slow
def test_messages_larger_than_its_memory_cap_pass_through_or_are_refused(own_hub):
    hub = own_hub().start()
    owner, sites = hub.member("researcher"), [hub.member() for _ in range(2)]

    def a_round(part):
        owner.board.post("round", [sites[0].card], part.tobytes())
        assert sites[0].board.read(owner.card, "round", part.nbytes) == part.tobytes()
        owner.board.open_sum("1", [site.email for site in sites], WORDS, part.nbytes)
        for site in sites:
            site.board.contribute(owner.email, "1", part.tobytes())
        assert owner.board.collect("1", [site.card for site in sites]) == (2 * part).tobytes()
        owner.board.close_sum("1")

    a_round(words(0, 2**19))  # Threads start here; their stacks would count against the cap.
    room, resident = 48 * 2**20, memory(hub, "VmHWM")
    cap = memory(hub, "VmData") + room
    resource.prlimit(hub.process.pid, resource.RLIMIT_DATA, (cap, cap))
    large = words(1, 2**24)
    a_round(large)
    with pytest.raises(wire.Gone):
        sites[0].board.contribute(owner.email, "1", large.tobytes())
    endless_header = hub.connection()
    endless_header.sendall(b"GET /health HTTP/1.1\r\nx: " + b"a" * 2**19)
    assert status(endless_header) == 400
    assert owner.board.check().clock_agrees
    assert memory(hub, "VmHWM") - resident < room


def test_quotas_hold_for_each_party_and_deleting_frees_them(own_hub):
    hub = own_hub(limits={"stored_bytes": 100_000, "slots": 2, "sums": 1}).start()
    member, other = hub.member("researcher"), hub.member()
    board = member.board
    board.post("a", [other.card], bytes(60_000))
    with pytest.raises(WardsumError, match="100,000 bytes"):
        board.post("b", [other.card], bytes(60_000))
    with pytest.raises(WardsumError, match="100,000 bytes"):
        board.open_sum("1", [other.email], WORDS, 60_000)
    other.board.post("a", [member.card], bytes(60_000))
    for _ in range(2):
        board.post("b", [other.card], b"")
        board.open_sum("1", [other.email], WORDS, 4)
    with pytest.raises(WardsumError, match="2 slots"):
        board.post("c", [other.card], b"")
    with pytest.raises(WardsumError, match="1 open sums"):
        board.open_sum("2", [other.email], WORDS, 4)
    board.withdraw("a")
    board.post("c", [other.card], bytes(60_000))
    assert len(hub.blobs()) == 3

    heading, _ = sealing.seal(member.identity, "b", [other.card], bytes(30_000))
    start = wire.framed(heading)
    arriving = hub.begin(member.identity, "/slot?sequence=1", len(start) + 30_016, start)
    eventually(lambda: len(hub.blobs()) == 4)
    with pytest.raises(WardsumError, match="100,000 bytes"):
        board.post("b", [other.card], bytes(30_000))
    arriving.close()
    eventually(lambda: len(hub.blobs()) == 3)
    board.post("b", [other.card], bytes(30_000))


def test_one_callers_flood_leaves_the_others_served(own_hub):
    limits = {"requests_per_second": 3, "anonymous_requests_per_second": 3, "requests_at_once": 1}
    hub = own_hub(limits=limits).start()
    eager, named, patient = (hub.member() for _ in range(3))
    with pytest.raises(Unreachable, match="3 requests a second"):
        for _ in range(200):
            eager.board.listing()
    forger = hub.party(email=named.email)
    assert 429 in {
        client.get("/listing").status_code for client in [hub.http(forger.identity)] * 40
    }
    with ThreadPoolExecutor() as threads:
        polls = [threads.submit(patient.board.listing, Listing(), 50) for _ in range(2)]
        eventually(lambda: any(poll.done() for poll in polls))
        named.board.post("round/1", [patient.card], b"")
    (refusal,) = filter(None, (poll.exception() for poll in polls))
    assert "1 requests at once" in str(refusal)


def test_connections_are_bounded(own_hub):
    hub = own_hub(limits={"connections": 2}).start()
    lines = [hub.connection() for _ in range(3)]
    assert hung_up(lines[2])
    lines[1].sendall(b"GET /health HTTP/1.1\r\nhost: hub\r\n\r\n")
    assert status(lines[1]) == 200


def test_stalled_connections_are_dropped_and_long_polls_are_not(own_hub):
    hub = own_hub(limits={"stall_seconds": 1}).start()
    member = hub.member()
    with ThreadPoolExecutor() as threads:
        poll = threads.submit(member.board.listing, Listing(), 50)
        eventually(lambda: hub.metric("wardsum_long_polls") == 1)
        upload = hub.begin(member.identity, "/sum", 100, b"{")
        silent, dripping = hub.connection(), hub.connection()
        with pytest.raises(OSError):
            dripping.sendall(b"GET /")
            eventually(lambda: dripping.sendall(b"a"))
        assert status(upload) == 408
        assert hung_up(silent)
        member.board.post("round/1", [member.card], b"")
        assert poll.result(20).notices


def test_an_upload_may_not_take_the_disks_spare_room(own_hub):
    hub = own_hub().start()
    member = hub.member()
    member.board.post("round/1", [member.card], b"old")
    hub.kill()
    hub.limit(spare_disk_bytes=2**60).start()
    with pytest.raises(Unreachable, match="disk may be full"):
        member.board.post("round/1", [member.card], os.urandom(2**22))
    assert member.board.read(member.card, "round/1", 9) == b"old"
    member.board.withdraw("round/1")
    assert not hub.blobs()
