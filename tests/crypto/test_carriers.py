"""One contract for every carrier, then what is particular to each."""

import sys
from functools import reduce

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import TypeAdapter

from wardsum.crypto import ckks
from wardsum.crypto.adder import Adder
from wardsum.crypto.carriers import Shape
from wardsum.crypto.ckks import carrier, seal
from wardsum.crypto.fixed_point import carry_bits, word_type
from wardsum.crypto.shares import Shares, split
from wardsum.errors import WardsumError

every_carrier = pytest.mark.parametrize(
    "name", ["masks", "paillier", "ckks", "shares", "paillier shares"]
)


def random_words(shape, seed=0):
    """With noise above the low `bits`, which a carrier must ignore."""
    word = word_type(shape.bits)
    size = shape.sites * shape.length * word.itemsize
    return np.frombuffer(np.random.default_rng(seed).bytes(size), word).reshape(shape.sites, -1)


def low(words, shape):
    return [int(word) % 2**shape.bits for word in words]


def aggregator_for(researcher, shape):
    """It has nothing but what travelled as JSON."""
    return TypeAdapter(Adder).validate_json(researcher.adder(shape).to_bytes())


def check_sum(pair, shape, vectors):
    site, researcher = pair
    payloads = [site.load(words, shape) for words in vectors]
    adder = aggregator_for(researcher, shape)
    assert {len(payload) for payload in payloads} == {researcher.size(shape)}
    assert researcher.size(shape) % adder.block_bytes == 0
    words = researcher.unload(reduce(adder.add, payloads), shape)
    assert words.dtype == word_type(shape.bits)
    assert words.flags.writeable
    assert low(words, shape) == low(vectors.astype(object).sum(axis=0), shape)


@every_carrier
@settings(max_examples=12)
@given(st.integers(1, 150), st.integers(1, 61), st.integers(1, 8), st.integers(0, 99))
def test_every_carrier_gives_the_plain_sum(carriers, name, length, bits, sites, seed):
    shape = Shape(length, bits, sites)
    check_sum(carriers(name), shape, random_words(shape, seed))


@every_carrier
@pytest.mark.parametrize(
    "shape",
    [Shape(4097, 28, 3), Shape(12_289, 8, 3), Shape(2049, 62, 4), Shape(64, 64, 1)],
    ids=str,
)
def test_long_narrow_and_wide_vectors(carriers, name, shape):
    carriers(name)[0].prepare(shape)
    check_sum(carriers(name), shape, random_words(shape))


@every_carrier
@pytest.mark.parametrize(
    ("bits", "sites"), [(16, 4), (28, 16), (32, 32), (32, 64), (27, 1024), (58, 64)]
)
def test_the_largest_values_of_the_largest_cohort_do_not_overflow(carriers, name, bits, sites):
    """Doubling stands in for more sites. It gives CKKS more noise than they would."""
    site, researcher = carriers(name)
    shape = Shape(4096 if name == "ckks" else 70, bits, sites)
    words = np.full(shape.length, 2**bits - 1, word_type(bits))
    fresh = min(sites, 128 if name == "ckks" else 2)
    adder = aggregator_for(researcher, shape)
    total = reduce(adder.add, (site.load(words, shape) for _ in range(fresh)))
    for _ in range(carry_bits(sites // fresh)):
        total = adder.add(total, total)
    assert set(low(researcher.unload(total, shape), shape)) == {-sites % 2**bits}


@every_carrier
def test_payloads_add_piece_by_piece(carriers, name):
    site, researcher = carriers(name)
    shape = Shape(200, 28, 2)
    left, right = (site.load(words, shape) for words in random_words(shape))
    adder = aggregator_for(researcher, shape)
    cut = adder.block_bytes
    pieces = adder.add(left[:cut], right[:cut]), adder.add(left[cut:], right[cut:])
    assert b"".join(pieces) == adder.add(left, right)


@every_carrier
def test_any_bytes_of_the_right_size_add_and_open(carriers, name):
    """They open as garbage, which the researcher's check of the masks then catches."""
    _, researcher = carriers(name)
    shape = Shape(100, 28, 3)
    size = researcher.size(shape)
    junk, ones = np.random.default_rng(0).bytes(size), b"\xff" * size
    for total in junk, ones, aggregator_for(researcher, shape).add(junk, ones):
        assert len(researcher.unload(total, shape)) == 100
    for total in b"", junk[:-1], junk + junk:
        with pytest.raises(WardsumError, match="this release takes"):
            researcher.unload(total, shape)


@pytest.mark.parametrize("name", ["paillier", "ckks", "shares", "paillier shares"])
def test_one_vector_never_gives_the_same_bytes_twice(carriers, name):
    site, shape = carriers(name)[0], Shape(100, 32, 3)
    first, second = (np.frombuffer(site.load(np.zeros(100, "u4"), shape), "u8") for _ in range(2))
    assert (first != second).all()


def test_phe_opens_a_packed_ciphertext(carriers, paillier_key):
    shape = Shape(63, 28, 10)
    words = random_words(shape)[0]
    payload = carriers("paillier")[0].load(words, shape)
    plaintext = paillier_key.raw_decrypt(int.from_bytes(payload, "little"))
    assert plaintext == sum(word << 32 * i for i, word in enumerate(low(words, shape)))


def test_the_papers_model_fits_in_two_and_a_half_megabytes(carriers):
    assert carriers("paillier")[0].size(Shape(273_670 + 13, 28, 10)) <= 2_500_000


@pytest.mark.parametrize("name", ["shares", "paillier shares"])
def test_three_aggregators_each_add_their_own_shares(carriers, name):
    site, researcher = carriers(name)
    shape = Shape(100, 28, 4)
    vectors = random_words(shape)
    held = zip(*(split(site.load(words, shape), 3) for words in vectors), strict=True)
    totals = [reduce(aggregator_for(researcher, shape).add, shares) for shares in held]
    assert [len(total) for total in totals] == [researcher.inner.size(shape)] * 3
    words = researcher.unload(b"".join(totals), shape)
    assert low(words, shape) == low(vectors.sum(axis=0), shape)


def test_any_two_of_three_shares_are_uniform():
    shares, shape = Shares(), Shape(64_000, 3, 3)
    payload = shares.load(np.full(shape.length, 5, np.uint32), shape)
    a, b, c = (np.frombuffer(share, np.uint32) % 8 for share in split(payload, 3))
    for left, right in (a, b), (a, c), (b, c):
        counts = np.bincount(8 * left + right, minlength=64)
        assert np.abs(counts - 1000).max() < 250


def test_ckks_has_the_stated_primes_and_security(ckks_keys):
    import tenseal
    from tenseal import sealapi

    stored = tenseal.context_from(ckks_keys[1]).data.seal_context()
    parameters = sealapi.EncryptionParameters(sealapi.SCHEME_TYPE.CKKS)
    parameters.set_poly_modulus_degree(seal.DEGREE)
    parameters.set_coeff_modulus([sealapi.Modulus(prime) for prime in seal.PRIMES])
    stated = sealapi.SEALContext(parameters, True, sealapi.SEC_LEVEL_TYPE.TC128)
    assert stated.parameters_set()
    assert stated.key_parms_id() == stored.key_parms_id()


def test_ckks_noise_leaves_the_stated_margin_at_the_largest_cohort(ckks_keys):
    encryptor, decryptor = seal.Encryptor(ckks_keys[0]), seal.Decryptor(ckks_keys[1])
    noise = [decryptor.decrypt(encryptor.encrypt(np.zeros(seal.DEGREE))) for _ in range(4)]
    assert 0 < np.std(noise) * carrier.MOST_SITES**0.5 < 0.5 / 40
    with pytest.raises(WardsumError, match="at most 1024 sites"):
        ckks.PackedCkks(ckks_keys[0]).size(Shape(1, 28, 1025))


def test_another_ckks_key_opens_nothing(ckks_keys):
    shape = Shape(1000, 32, 3)
    words = random_words(shape)[0]
    payload = ckks.PackedCkks(ckks_keys[0]).load(words, shape)
    assert not (ckks.PackedCkks(*ckks.generate_keys()).unload(payload, shape) == words).any()


def test_a_bad_ckks_public_key_is_refused_before_seal_reads_it(ckks_keys):
    public, secret = ckks_keys
    too_large = public[:-8] + seal.PRIMES[1].to_bytes(8, "little")
    for key in b"", public[:-8], public + bytes(8), too_large, secret:
        with pytest.raises(WardsumError, match="CKKS public key"):
            ckks.PackedCkks(key).load(np.zeros(1, np.uint32), Shape(1, 28, 3))


def test_without_tenseal_the_aggregator_adds_and_a_site_is_told_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "tenseal.sealapi", None)
    seal._tenseal.cache_clear()
    site, shape = ckks.PackedCkks(bytes(ckks.PUBLIC_KEY_BYTES)), Shape(1, 28, 3)
    minus_one, two = (number.to_bytes(8, "little") for number in (seal.PRIMES[0] - 1, 2))
    assert int.from_bytes(aggregator_for(site, shape).add(minus_one, two), "little") == 1
    with pytest.raises(WardsumError, match="ckks extra"):
        site.load(np.zeros(1, np.uint32), shape)
