import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.aggregator.hub import eventually
from wardsum.errors import WardsumError
from wardsum.protocol import sealing, wire
from wardsum.protocol.board import Listing
from wardsum.protocol.identity import Forged, Identity


@pytest.fixture
def three(hub):
    return hub.member("researcher"), hub.member(), hub.member()


def blob_of(hub, reader):
    (notice,) = reader.board.listing().notices
    return hub.home / "blobs" / notice.version


@pytest.mark.parametrize("size", [0, 1, 3 * 2**20 + 5])
def test_every_recipient_reads_a_post(three, size):
    sender, body = three[0], os.urandom(size)
    slot = f"catalog/{sender.email}"
    sender.board.post(slot, [each.card for each in three], body)
    for each in three:
        (notice,) = each.board.listing().notices
        assert (notice.sender, notice.slot, notice.size) == (sender.email, slot, size)
        assert each.board.read(sender.card, slot, size) == body


def test_a_post_replaces_the_earlier_value_and_its_recipients(hub, three):
    sender, kept, dropped = three
    sender.board.post("round/1", [kept.card, dropped.card], b"old")
    old = blob_of(hub, kept)
    sender.board.post("round/1", [kept.card], b"new")
    new = blob_of(hub, kept)
    assert kept.board.read(sender.card, "round/1", 9) == b"new"
    assert dropped.board.listing() == Listing()
    assert new.exists() and not old.exists()
    for _ in range(2):
        sender.board.withdraw("round/1")
    assert kept.board.read(sender.card, "round/1", 9) is None
    assert not new.exists()


def test_no_party_reads_or_withdraws_anothers_message(hub, three):
    sender, recipient, other = three
    sender.board.post("request/1", [recipient.card], b"the study's code")
    assert other.board.listing() == Listing()
    query = {"sender": sender.email, "slot": "request/1"}
    assert hub.http(other.identity).get("/slot", params=query).status_code == 410
    assert hub.http().get("/slot", params=query).status_code == 401
    other.board.withdraw("request/1")
    assert recipient.board.read(sender.card, "request/1", 99) == b"the study's code"
    assert b"study" not in blob_of(hub, recipient).read_bytes()


def test_a_sender_with_another_key_than_the_pinned_one_is_forged(hub, three):
    _, site, _ = three
    impostor = hub.member("researcher")
    pinned = Identity.generate(impostor.email, impostor.card.name, "researcher").card
    impostor.board.post("request/1", [site.card], b"approve me")
    with pytest.raises(Forged):
        site.board.read(pinned, "request/1", 99)


def test_a_message_changed_on_the_aggregators_disk_is_forged(hub, three):
    sender, site, _ = three
    sender.board.post("round/1", [site.card], b"weights")
    blob = blob_of(hub, site)
    content = blob.read_bytes()
    other_slot, ciphertext = sealing.seal(sender.identity, "round/2", [site.card], b"weights")
    flipped = content[:-1] + bytes([content[-1] ^ 1])
    for changed in (flipped, content[:-1], wire.framed(other_slot) + ciphertext):
        blob.write_bytes(changed)
        with pytest.raises(Forged):
            site.board.read(sender.card, "round/1", 99)


def test_the_aggregator_refuses_a_post_that_the_caller_did_not_sign(hub, three):
    sender, site, other = three
    heading, ciphertext = sealing.seal(sender.identity, "round/1", [site.card], b"weights")
    before = hub.blobs()

    def put(caller, payload):
        content = wire.framed(heading) + payload
        return hub.http(caller.identity).put("/slot?sequence=1", content=content).status_code

    assert put(other, ciphertext) == 403
    assert put(sender, ciphertext[::-1]) == put(sender, ciphertext + b"x") == 400
    assert site.board.listing() == Listing()
    assert hub.blobs() == before


def test_a_message_over_the_readers_limit_is_refused(three):
    sender, site, _ = three
    sender.board.post("round/1", [site.card], bytes(101))
    with pytest.raises(WardsumError, match="101 bytes, and 100 are allowed"):
        site.board.read(sender.card, "round/1", 100)


def test_a_delayed_post_does_not_undo_a_later_one(hub, three):
    sender, site, _ = three
    heading, ciphertext = sealing.seal(sender.identity, "status", [site.card], b"delayed")

    def put(sequence):
        content = wire.framed(heading) + ciphertext
        hub.http(sender.identity).put(f"/slot?sequence={sequence}", content=content)
        return site.board.read(sender.card, "status", 99)

    earlier = time.time_ns()
    sender.board.post("status", [site.card], b"later")
    assert put(earlier) == b"later"
    # The sender's clock was an hour ahead, and has been set back.
    assert put(time.time_ns() + 3600 * 10**9) == b"delayed"
    sender.board.post("status", [site.card], b"latest")
    assert site.board.read(sender.card, "status", 99) == b"latest"


def test_a_long_poll_ends_on_a_change_for_that_party_only(hub, three):
    sender, site, other = three
    with ThreadPoolExecutor() as threads:
        mine, theirs = (threads.submit(each.board.listing, Listing(), 50) for each in (site, other))
        eventually(lambda: hub.metric("wardsum_long_polls") == 2)
        sender.board.post("round/1", [site.card], b"")
        assert mine.result(20).notices[0].slot == "round/1"
        assert not theirs.done()
        sender.board.post("round/2", [other.card], b"")
        assert theirs.result(20).notices[0].slot == "round/2"
    assert site.board.listing(Listing(), 50) == mine.result()
    began = time.monotonic()
    assert site.board.listing(mine.result(), 0.2) == mine.result()
    assert time.monotonic() - began >= 0.2


@pytest.mark.parametrize("slot", ["", "../x", "a b", "a\n", "x" * 201])
def test_a_bad_slot_name_is_refused(three, slot):
    with pytest.raises(WardsumError, match="slot"):
        three[0].board.post(slot, [three[0].card], b"")


def test_a_party_learns_only_whether_its_own_senders_are_online(three):
    researcher, site, stranger = three
    stranger.board.post("catalog/other", [site.card], b"")
    site.board.post("catalog/own", [researcher.card], b"")
    assert researcher.board.online() == {site.email: True}
