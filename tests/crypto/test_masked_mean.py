"""Fixed point and masks, put together as the gate and the researcher do."""

from functools import reduce

import numpy as np
import pytest
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF
from hypothesis import given
from hypothesis import strategies as st

from wardsum.crypto.carriers import Shape
from wardsum.crypto.fixed_point import FixedPoint, carry_bits, signed, word_type
from wardsum.crypto.masks import StudyKey
from wardsum.errors import WardsumError

ROUND = b"round 1"


class Study:
    def __init__(self, pair, shape):
        self.site_carrier, self.carrier = pair
        self.shape = shape
        self.researcher, *self.sites = (StudyKey() for _ in range(shape.sites + 1))

    def release(self, site, integers, context=ROUND):
        words = integers.astype(word_type(self.shape.bits))
        peers = [key.public for key in (self.researcher, *self.sites) if key is not site]
        site.mask(words, peers, context)
        return self.site_carrier.load(words, self.shape)

    def open(self, payloads, sites):
        total = reduce(self.carrier.adder(self.shape).add, payloads)
        words = self.carrier.unload(total, self.shape)
        self.researcher.mask(words, [site.public for site in sites], ROUND)
        return signed(words, self.shape.bits)

    def total(self, vectors):
        return self.open(map(self.release, self.sites, vectors), self.sites)


def looks_uniform(integers, bits):
    ones = (integers[:, None] >> np.arange(bits) & 1).mean(axis=0)
    return np.abs(ones - 0.5).max() < 3.5 / np.sqrt(len(integers))  # seven standard deviations


@pytest.mark.parametrize(("sites", "bits"), [(3, 28), (10, 28), (100, 32)])
def test_the_decrypted_mean_is_fedavg_within_half_a_step(carriers, sites, bits):
    """Eight tensors, of sizes 1e-4 to 1e3, each with a range of its own."""
    random = np.random.default_rng(sites)
    sizes = 10.0 ** np.arange(-4, 4)
    updates = (random.uniform(-1, 1, (sites, 8, 24)) * sizes[:, None]).astype(np.float32)
    weights = random.integers(20, 5000, sites)
    weights = weights / weights.sum()
    grids = [FixedPoint(2 * size, bits, sites) for size in sizes]
    encoded = [
        np.concatenate([grid.encode(x, weight) for grid, x in zip(grids, update, strict=True)])
        for update, weight in zip(updates, weights, strict=True)
    ]
    totals = Study(carriers("paillier"), Shape(8 * 24, bits, sites)).total(encoded).reshape(8, 24)
    fedavg = np.average(updates.astype(np.float64), axis=0, weights=weights)
    for grid, total, mean in zip(grids, totals, fedavg, strict=True):
        assert np.abs(grid.decode(total) - mean).max() <= grid.step / 2 < grid.limit * 1e-7


@given(
    st.lists(st.integers(1, 10**6), min_size=1, max_size=1000),
    st.floats(1e-9, 1e12),
    st.integers(0, 48),
)
def test_every_site_at_the_limit_does_not_wrap(rows, limit, bits):
    grid = FixedPoint(limit, max(bits, carry_bits(len(rows)) + 2), len(rows))
    values = np.array([limit, -limit, limit / 3, 0])
    assert grid.holds(values)
    words = sum(grid.encode(values, n / sum(rows)).astype(word_type(grid.bits)) for n in rows)
    error = np.abs(grid.decode(signed(words, grid.bits)) - values).max()
    assert error <= grid.step / 2 + limit * 2**-50


def test_rounding_up_at_every_site_does_not_wrap():
    for sites in range(2, 200):
        grid = FixedPoint(1.0, 10, sites)
        assert sites * grid.encode(np.ones(1), 1 / sites)[0] < 2**9


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf, 0.1, -0.1])
def test_what_lies_outside_the_range_is_noticed(value):
    """float32's 0.1 is above float64's by 32 steps of this grid."""
    assert not FixedPoint(0.1, 32, 3).holds(np.array([0, value], np.float32))


@pytest.mark.parametrize(("bits", "sites"), [(8, 128), (1, 1), (49, 3)])
def test_a_grid_without_room_is_refused(bits, sites):
    with pytest.raises(WardsumError, match="cannot hold"):
        FixedPoint(1.0, bits, sites)


@given(st.integers(1, 64), st.integers(-(2**63), 2**63 - 1))
def test_low_bits_are_read_in_twos_complement(bits, number):
    words = np.array([number]).astype(word_type(bits))
    assert signed(words, bits)[0] == (number + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)


@pytest.mark.parametrize("bits", [28, 32, 50])
@pytest.mark.parametrize("length", [1, 65_536, 65_537])
def test_masks_cancel(carriers, bits, length):
    vectors = np.random.default_rng(0).integers(-(2 ** (bits - 3)), 2 ** (bits - 3), (4, length))
    total = Study(carriers("masks"), Shape(length, bits, 4)).total(vectors)
    assert np.array_equal(total, vectors.sum(axis=0))


@pytest.mark.parametrize("name", ["masks", "paillier", "ckks", "shares"])
def test_the_researchers_keys_open_no_part_of_the_cohort(carriers, name):
    study = Study(carriers(name), Shape(2000, 28, 3))
    payloads = [study.release(site, np.zeros(2000, np.int64)) for site in study.sites]
    assert not study.open(payloads, study.sites).any()
    for part in slice(0, 1), slice(1, 2), slice(2, 3), slice(0, 2):
        assert looks_uniform(study.open(payloads[part], study.sites[part]), 28)


def test_one_colluding_site_does_not_help_the_researcher(carriers):
    study = Study(carriers("masks"), Shape(2000, 28, 3))
    victim, colluder, other = study.sites
    words = np.frombuffer(study.release(victim, np.zeros(2000, np.int64)), np.uint32).copy()
    for key in study.researcher, colluder:
        key.mask(words, [victim.public], ROUND)
    assert looks_uniform(signed(words, 28), 28)
    other.mask(words, [victim.public], ROUND)
    assert not words.any()


def test_the_aggregator_cannot_read_the_sum(carriers):
    study = Study(carriers("masks"), Shape(2000, 28, 3))
    payloads = [study.release(site, np.zeros(2000, np.int64)) for site in study.sites]
    assert looks_uniform(study.open(payloads, sites=[]), 28)


def test_a_site_that_was_sent_another_round_spoils_the_sum(carriers):
    study = Study(carriers("masks"), Shape(2000, 28, 3))
    contexts = zip(study.sites, [ROUND, ROUND, b"round 2"], strict=True)
    payloads = [study.release(site, np.zeros(2000, np.int64), each) for site, each in contexts]
    assert looks_uniform(study.open(payloads, study.sites), 28)


def test_a_mask_is_one_unbroken_aes_stream_as_openssl_makes_it():
    first, second = sorted((StudyKey(), StudyKey()), key=lambda key: key.public)
    words = np.zeros(200_001, np.uint32)
    StudyKey(first.secret).mask(words, [second.public], ROUND)
    peer = X25519PublicKey.from_public_bytes(first.public)
    shared = X25519PrivateKey.from_private_bytes(second.secret).exchange(peer)
    info = b"wardsum mask 1" + first.public + second.public + ROUND
    key = HKDF(SHA256(), 32, None, info).derive(shared)
    cipher = Cipher(algorithms.AES(key), modes.CTR(bytes(16))).encryptor()
    assert words.tobytes() == cipher.update(bytes(words.nbytes))


@pytest.mark.parametrize("peer", [b"", bytes(31), bytes(32), (1).to_bytes(32, "little")])
def test_a_key_that_gives_a_known_secret_is_refused_before_any_masking(peer):
    words = np.zeros(4, np.uint32)
    with pytest.raises(WardsumError, match="not a usable X25519 key"):
        StudyKey().mask(words, [StudyKey().public, peer], ROUND)
    assert not words.any()


def test_an_erased_secret_does_not_become_a_new_key():
    with pytest.raises(ValueError, match="32 bytes"):
        StudyKey(b"")
