import hashlib
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.aggregator.hub import WORDS, words
from wardsum.crypto.adder import PaillierAdder
from wardsum.errors import WardsumError
from wardsum.protocol import wire
from wardsum.protocol.board import Gone, Listing, SumState, Unreachable
from wardsum.protocol.identity import Forged, Identity

NAME = "ab12/train/12/0"


@pytest.fixture
def owner(hub):
    return hub.member("researcher")


@pytest.fixture(scope="module")
def sites(hub):
    return [hub.member() for _ in range(3)]


def cards(sites):
    return [site.card for site in sites]


def open_sum(owner, sites, size, adder=WORDS):
    owner.board.open_sum(NAME, [site.email for site in sites], adder, size)


def test_repeated_and_simultaneous_contributions_are_added_once(hub, owner, sites):
    parts = [words(seed, 600_001) for seed in range(3)]
    before = hub.blobs()
    open_sum(owner, sites, parts[0].nbytes)
    with ThreadPoolExecutor(9) as threads:
        sent = [
            threads.submit(site.board.contribute, owner.email, NAME, part.tobytes())
            for site, part in [*zip(sites, parts, strict=True)] * 3
        ]
    assert [each.result() for each in sent] == [None] * 9
    sites[0].board.contribute(owner.email, NAME, parts[0].tobytes())
    open_sum(owner, sites[::-1], parts[0].nbytes)
    assert owner.board.listing().sums == (SumState(name=NAME, missing=()),)
    assert owner.board.collect(NAME, cards(sites)) == sum(parts).tobytes()
    assert len(hub.blobs() - before) == 1
    for _ in range(2):
        owner.board.close_sum(NAME)
    assert owner.board.listing() == Listing()
    assert hub.blobs() == before


def test_paillier_ciphertexts_are_added(owner, sites):
    import phe

    public, private = phe.generate_paillier_keypair(n_length=2048)
    open_sum(owner, sites, 1024, PaillierAdder(modulus=public.n.to_bytes(256, "little")))
    for value, site in enumerate(sites, 1):
        blocks = [public.raw_encrypt(each).to_bytes(512, "little") for each in (value, 10 * value)]
        site.board.contribute(owner.email, NAME, b"".join(blocks))
    total = owner.board.collect(NAME, cards(sites))
    blocks = [int.from_bytes(block, "little") for block in (total[:512], total[512:])]
    assert [private.raw_decrypt(block) for block in blocks] == [6, 60]


@pytest.mark.parametrize("modulus", [bytes(256), b"\x02" * 256, b"\x03" + bytes(255)])
def test_an_unusable_modulus_is_refused_and_is_no_server_error(owner, sites, modulus):
    with pytest.raises(WardsumError) as raised:
        open_sum(owner, sites, 512, PaillierAdder(modulus=modulus))
        for site in sites:
            site.board.contribute(owner.email, NAME, b"\xff" * 512)
    assert not isinstance(raised.value, Unreachable)


def test_a_partial_total_is_never_given_out(owner, sites):
    open_sum(owner, sites, 4)
    sites[1].board.contribute(owner.email, NAME, b"mine")
    assert owner.board.listing().sums[0].missing == (sites[0].email, sites[2].email)
    with pytest.raises(WardsumError, match="still waits for 2"):
        owner.board.collect(NAME, cards(sites[1:2]))


def test_other_bytes_sizes_and_terms_are_refused(owner, sites):
    site = sites[0]
    open_sum(owner, [site], 4)
    with pytest.raises(WardsumError, match="takes 4 bytes"):
        site.board.contribute(owner.email, NAME, bytes(8 * 2**20))
    site.board.contribute(owner.email, NAME, b"mine")
    with pytest.raises(WardsumError, match="other bytes"):
        site.board.contribute(owner.email, NAME, b"else")
    with pytest.raises(WardsumError, match="other terms"):
        open_sum(owner, sites, 4)
    assert owner.board.collect(NAME, [site.card]) == b"mine"


@pytest.mark.parametrize("size", [0, 6, 2**30 + 4])
def test_a_size_is_whole_blocks_within_the_limit(owner, sites, size):
    with pytest.raises(WardsumError, match="size"):
        open_sum(owner, sites, size)


def test_a_sum_does_not_exist_for_anyone_else(owner, sites):
    member, outsider, _ = sites
    open_sum(owner, [member], 4)
    with pytest.raises(Gone):
        outsider.board.contribute(owner.email, NAME, b"else")
    member.board.contribute(owner.email, NAME, b"mine")
    with pytest.raises(Gone):
        member.board.collect(NAME, [member.card])
    assert member.board.listing() == Listing()
    member.board.close_sum(NAME)
    assert owner.board.collect(NAME, [member.card]) == b"mine"
    owner.board.close_sum(NAME)
    with pytest.raises(Gone):
        member.board.contribute(owner.email, NAME, b"mine")


def test_no_member_contributes_in_anothers_name(hub, owner, sites):
    named, forger, _ = sites
    open_sum(owner, [named], 4)
    digest = hashlib.sha256(b"fake").digest()
    receipt = wire.Receipt(owner=owner.email, name=NAME, size=4, digest=digest)
    signed = forger.identity.sign(wire.CONTRIBUTION, receipt.to_bytes())
    content = wire.framed(signed.model_copy(update={"signer": named.email})) + b"fake"
    assert hub.http(forger.identity).put("/contribution", content=content).status_code == 403
    assert owner.board.listing().sums[0].missing == (named.email,)


def test_collecting_needs_a_receipt_from_each_pinned_member(hub, owner, sites):
    before = hub.blobs()
    open_sum(owner, sites[:2], 4)
    for site in sites[:2]:
        site.board.contribute(owner.email, NAME, b"part")
    other_key = Identity.generate(sites[1].email, "St Olav", "site").card
    for cohort in (cards(sites), cards(sites[:1]), [sites[0].card, other_key]):
        with pytest.raises(Forged):
            owner.board.collect(NAME, cohort)
    (total,) = hub.blobs() - before
    total.write_bytes(b"cut")
    with pytest.raises(Forged, match="size"):
        owner.board.collect(NAME, cards(sites[:2]))
