"""Both implementations of the arithmetic, held to phe."""

import math
import random
from functools import cache

import numpy as np
import phe
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from wardsum.crypto import paillier
from wardsum.crypto.paillier.arithmetic import kernel_runs_here
from wardsum.crypto.paillier.blocks import all_below, to_blocks, to_numbers
from wardsum.errors import WardsumError

keys = cache(paillier.generate_keypair)
few = settings(max_examples=6, suppress_health_check=[HealthCheck.function_scoped_fixture])
sizes = pytest.mark.parametrize("bits", [2048, 3072])


@pytest.fixture(params=["gmpy2", "ifma"])
def arithmetic(request, monkeypatch):
    if request.param == "ifma" and not kernel_runs_here():
        pytest.skip("this processor has no AVX-512 IFMA")
    monkeypatch.setenv("WARDSUM_ARITHMETIC", request.param)


def edges(bound):
    top = bound.bit_length() - 1
    limbs = [2**52 - 1, 2**52, 2**520 - 1, 2**1040 - 1, 2**1040]
    return [0, 1, 2, *limbs, 2**top - 1, 2**top, bound // 2, bound - 2, bound - 1]


def numbers_below(bound):
    """The keys are random, so draw from the width and reduce."""
    width = bound.bit_length() // 8 + 1
    drawn = st.binary(min_size=width, max_size=width).map(lambda x: int.from_bytes(x) % bound)
    return st.lists(drawn | st.sampled_from(edges(bound)), min_size=1, max_size=10)


@sizes
def test_edge_plaintexts_pass_between_us_and_phe(arithmetic, bits):
    public, private = keys(bits)
    plaintexts = [*edges(public.n), private.p, private.q]
    ours = paillier.encrypt_many(public, plaintexts)
    assert all(type(c) is int and 0 < c < public.nsquare for c in ours)
    assert [private.raw_decrypt(c) for c in ours] == plaintexts
    bare = [public.raw_encrypt(m, r_value=1) for m in plaintexts]
    assert not set(ours) & set(bare)
    theirs = [*bare, public.raw_encrypt(public.n - 1)]
    assert paillier.decrypt_many(private, theirs) == [*plaintexts, public.n - 1]


@sizes
@few
@given(data=st.data())
def test_phe_decrypts_what_we_encrypt(arithmetic, bits, data):
    public, private = keys(bits)
    plaintexts = data.draw(numbers_below(public.n))
    assert [private.raw_decrypt(c) for c in paillier.encrypt_many(public, plaintexts)] == plaintexts


@sizes
@few
@given(data=st.data())
def test_we_decrypt_as_phe_does(arithmetic, bits, data):
    public, private = keys(bits)
    drawn = data.draw(numbers_below(public.nsquare))
    units = [c for c in [*drawn, public.nsquare - 1] if math.gcd(c, public.n) == 1]
    assert paillier.decrypt_many(private, units) == [private.raw_decrypt(c) for c in units]


@sizes
@few
@given(data=st.data())
def test_any_bytes_add_as_numbers_modulo_n_squared(arithmetic, bits, data):
    public, _ = keys(bits)
    full = 4**bits - 1
    left = [*data.draw(numbers_below(full)), full, public.nsquare, public.n, full]
    right = [*left[-5::-1], public.nsquare - 1, 5, public.n, full]
    blocks = [to_blocks(side, bits // 4) for side in (left, right)]
    for side in blocks:
        side.flags.writeable = False
    expected = [a * b % public.nsquare for a, b in zip(left, right, strict=True)]
    assert to_numbers(paillier.add_blocks(public, *blocks)) == expected


@pytest.mark.parametrize("count", [0, 1, 9, 263])
def test_a_sum_of_blocks_decrypts_on_three_threads(arithmetic, count, monkeypatch):
    monkeypatch.setenv("WARDSUM_THREADS", "3")
    public, private = keys(2048)
    left, right = np.random.default_rng(count).integers(0, 64, (2, count, 256), np.uint8)
    encryptor = paillier.Encryptor(public)
    total = paillier.add_blocks(public, encryptor.encrypt(left), encryptor.encrypt(right))
    assert total.shape == (count, 512)
    assert np.array_equal(paillier.decrypt_blocks(private, total[::-5]), (left + right)[::-5])


@pytest.mark.parametrize("bits", [1034, 2048])
def test_a_key_from_phe_works(arithmetic, bits):
    public, private = phe.generate_paillier_keypair(n_length=bits)
    plaintexts = [0, 1, public.n - 1]
    ciphertexts = paillier.encrypt_many(public, plaintexts)
    assert [private.raw_decrypt(c) for c in ciphertexts] == plaintexts
    assert paillier.decrypt_many(private, ciphertexts) == plaintexts


def test_a_multiple_of_n_is_refused_since_its_plaintext_would_factor_n(arithmetic):
    public, private = keys(2048)
    assert pow(private.raw_decrypt(0), -1, public.n) == private.p + private.q
    for block in 0, public.n, private.p, 7 * private.q:
        with pytest.raises(WardsumError, match="not a Paillier ciphertext"):
            paillier.decrypt_many(private, [1, block])


def test_numpy_integers_do_not_overflow():
    public, private = keys(2048)
    values = np.array([0, 2**63 - 1, 7], np.int64)
    assert paillier.decrypt_many(private, paillier.encrypt_many(public, values)) == values.tolist()


def test_bad_integers_are_named_by_position():
    public, private = keys(2048)
    for bad in -1, public.n, 1.0, "1", None:
        with pytest.raises(WardsumError, match="Plaintext 1 is"):
            paillier.encrypt_many(public, [0, bad])
    for bad in -1, public.nsquare, public.encrypt(1):
        with pytest.raises(WardsumError, match="Ciphertext 0 is"):
            paillier.decrypt_many(private, [bad])


def test_bad_blocks_are_refused():
    public, private = keys(2048)
    good = np.ones((2, 512), np.uint8)
    for bad in good[:, :511], good[0], good.astype(np.int8), good.tobytes(), good[None]:
        with pytest.raises(WardsumError, match="rows of 512 bytes"):
            paillier.add_blocks(public, good, bad)
        with pytest.raises(WardsumError, match="rows of 512 bytes"):
            paillier.decrypt_blocks(private, bad)
    with pytest.raises(WardsumError, match="cannot be added"):
        paillier.add_blocks(public, good, good[:1])
    with pytest.raises(WardsumError, match="not below"):
        paillier.Encryptor(public).encrypt(to_blocks([0, public.n], 256))


@given(*[st.lists(st.sampled_from([0, 1, 32, 127, 128, 255]), min_size=3, max_size=3)] * 2)
def test_blocks_compare_as_numbers(row, other):
    number, bound = int.from_bytes(row), int.from_bytes(other)
    assert all_below(to_blocks([number], 3), bound) == (number < bound)


@sizes
def test_keys_have_the_form_that_short_randomisers_need(bits):
    public, private = keys(bits)
    assert isinstance(public, phe.PaillierPublicKey)
    assert public.n.bit_length() == bits
    assert private.p % 4 == private.q % 4 == 3
    assert math.gcd(private.p - 1, private.q - 1) == 2
    assert paillier.study_private_key(private.q, private.p) == private


def test_bad_keys_are_refused():
    public, private = keys(2048)
    for bits in 1024, 2047, 2050, 1 << 20, 2048.0:
        with pytest.raises(WardsumError, match="not allowed"):
            paillier.generate_keypair(bits)
    for n in 0, public.n + 1, -public.n, public.n >> 1 | 1, random.getrandbits(10**6) | 1:
        with pytest.raises(WardsumError):
            paillier.study_public_key(n)
    for p, q in (private.p, private.p), (1, public.n), (-private.p, -private.q):
        with pytest.raises(WardsumError, match="not the primes"):
            paillier.study_private_key(p, q)


@pytest.mark.parametrize("name", ["WARDSUM_ARITHMETIC", "WARDSUM_THREADS"])
def test_a_bad_setting_is_explained(name, monkeypatch):
    monkeypatch.setenv(name, "0")
    with pytest.raises(WardsumError, match=name):
        paillier.encrypt_many(keys(2048)[0], [1])
