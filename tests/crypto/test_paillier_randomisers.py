"""Randomisers are long enough, and each is used once."""

import copy
import os
import threading
from concurrent.futures import ThreadPoolExecutor

import gmpy2
import numpy as np
import phe
import pytest

from wardsum.crypto import paillier
from wardsum.crypto.paillier import comb, encryptor
from wardsum.crypto.paillier.arithmetic import arithmetic_for
from wardsum.crypto.paillier.blocks import to_numbers
from wardsum.crypto.paillier.gmp import GmpArithmetic


@pytest.fixture(scope="module")
def private():
    return paillier.generate_keypair()[1]


@pytest.fixture
def public(private):
    return private.public_key


def randomisers(source, count):
    """A ciphertext of zero is its randomiser."""
    return to_numbers(source.encrypt(np.zeros((count, 256), np.uint8)))


@pytest.mark.parametrize("rows", [1, 64], ids=["gmpy2", "fastest"])
def test_the_comb_raises_its_base_to_the_exponent_its_digits_spell(public, rows):
    geometry = comb.Geometry(tables=3, teeth=5, steps=69)
    table = comb.Comb(arithmetic_for(public.n, rows), 12345, public.n, geometry)
    digits = np.random.default_rng(0).integers(0, 32, (9, 69, 3), np.uint16)
    digits[0], digits[1] = 0, 31
    for row, power in zip(digits.tolist(), to_numbers(table.powers(digits)), strict=True):
        exponent = sum(
            (row[s][t] >> b & 1) << (t * 5 + b + 1) * 69 - 1 - s for s, t, b in np.ndindex(69, 3, 5)
        )
        assert power == gmpy2.powmod(12345, exponent, public.nsquare)


@pytest.mark.parametrize("bits", [2048, 3072, 4096])
@pytest.mark.parametrize("count", [1, 30, 4344, 10**7])
def test_exponents_have_half_the_length_of_the_key(bits, count):
    geometry = comb.best_geometry(bits, count)
    assert geometry.tables * geometry.teeth * geometry.steps >= bits // 2


def test_every_bit_of_the_exponent_is_random(public, monkeypatch):
    table = comb.Comb(GmpArithmetic(public.n), 2, public.n, comb.Geometry(2, 9, 57))
    monkeypatch.setattr(table, "powers", lambda digits: digits)
    digits = table.random_powers(2000)
    bits = (digits[..., None] >> np.arange(9) & 1).reshape(2000, -1)
    assert digits.max() < 2**9
    assert np.abs(bits.mean(axis=0) - 0.5).max() < 0.1
    assert np.abs(np.corrcoef(bits.T) - np.eye(2 * 9 * 57)).max() < 0.2


def test_only_a_study_key_gets_short_randomisers(public):
    """Powers of h = -x² have Jacobi symbol 1. Half of all full randomisers have -1."""

    def symbols(key):
        return {gmpy2.jacobi(c, key.n) for c in paillier.encrypt_many(key, [0] * 40)}

    assert symbols(paillier.study_public_key(public.n)) == {1}
    assert symbols(phe.PaillierPublicKey(public.n)) == {1, -1}


def test_the_stock_is_topped_up_and_used_first(public, private):
    source = paillier.Encryptor(public)
    source.prepare(20)
    source.prepare(10)
    assert source.ready == 20
    used = randomisers(source, 7)
    assert source.ready == 13
    source.prepare(16)
    assert source.ready == 16
    used += randomisers(source, 25)
    assert source.ready == 0
    assert len(set(used)) == 32
    assert paillier.decrypt_many(private, used) == [0] * 32


def test_the_stock_is_bounded(public, monkeypatch):
    monkeypatch.setattr(encryptor, "STOCK_BYTES", 10 * 512)
    source = paillier.Encryptor(public)
    source.prepare(10**12)
    assert source.ready == 10


def test_threads_never_share_a_randomiser(public):
    source = paillier.Encryptor(public)
    source.prepare(100)
    with ThreadPoolExecutor(5) as pool:
        preparing = pool.submit(source.prepare, 300)
        batches = list(pool.map(lambda _: randomisers(source, 11), range(30)))
        preparing.result()
    used = [x for batch in batches for x in batch] + randomisers(source, source.ready)
    assert len(set(used)) == len(used) >= 330


def test_encryption_does_not_wait_for_preparation(public, monkeypatch):
    source, started, finish = paillier.Encryptor(public), threading.Event(), threading.Event()
    draw = comb.Comb.random_powers

    def stall_once(table, count):
        if not started.is_set():
            started.set()
            assert finish.wait(60)
        return draw(table, count)

    monkeypatch.setattr(comb.Comb, "random_powers", stall_once)
    with ThreadPoolExecutor(1) as pool:
        preparing = pool.submit(source.prepare, 4)
        assert started.wait(60)
        assert len(randomisers(source, 2)) == 2
        finish.set()
        preparing.result()


@pytest.mark.filterwarnings("ignore:.*fork:DeprecationWarning")
def test_a_forked_child_gets_none_of_the_stock(public):
    source = paillier.Encryptor(public)
    source.prepare(4)
    reader, writer = os.pipe()
    if (child := os.fork()) == 0:
        try:
            os.write(writer, randomisers(source, 1)[0].to_bytes(512))
        finally:
            os._exit(0)
    os.close(writer)
    with os.fdopen(reader, "rb") as pipe:
        theirs = int.from_bytes(pipe.read())
    os.waitpid(child, 0)
    assert source.ready == 4
    assert theirs not in [0, *randomisers(source, 4)]


def test_the_stock_cannot_be_copied(public):
    with pytest.raises(TypeError):
        copy.deepcopy(paillier.Encryptor(public))


def test_tables_suit_the_job_and_share_the_process(monkeypatch):
    live = []
    monkeypatch.setattr(comb, "_live_table_bytes", live)
    assert comb.best_geometry(2048, 4).entries <= 256
    for _ in range(100):
        live.append(comb.best_geometry(2048, 10**6).entries * 2048 // 3)
    assert max(live) < 52 << 20
    assert sum(live) < 356 << 20
