import numpy as np
import pytest
from Crypto.Cipher import AES
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from wardsum.crypto import cohort
from wardsum.crypto.cohort import CohortSecret, tag_from_limbs, tag_to_limbs

SECRET, CALL = CohortSecret([b"one", b"two"]), bytes(32)


@given(arrays(np.int64, st.integers(0, 40)), st.sampled_from([1, 500]))
def test_the_inner_product_is_exact(values, repeats):
    values = np.tile(values, repeats)
    stream = AES.new(bytes(32), AES.MODE_CTR, nonce=b"").encrypt(bytes(8 * len(values)))
    pairs = zip(np.frombuffer(stream, "<u8").tolist(), values.tolist(), strict=True)
    assert cohort._inner_product(values, 64, bytes(32)) == sum(key * value for key, value in pairs)


@given(arrays(np.int64, (3, 5), elements=st.integers(-(2**60), 2**60)), st.integers(4, 60))
def test_tags_add_up_in_limbs_and_notice_any_change(vectors, bits):
    tags = [
        SECRET.tag(own, "values", [site], CALL) for site, own in zip("abc", vectors, strict=True)
    ]
    limbs = map(sum, zip(*(tag_to_limbs(tag, bits) for tag in tags), strict=True))
    tag, total = tag_from_limbs(list(limbs), bits), vectors.sum(axis=0)
    assert tag == SECRET.tag(total, "values", "abc", CALL)
    assert tag != SECRET.tag(total + np.eye(5, dtype=int)[2], "values", "abc", CALL)
    assert tag != SECRET.tag(total, "flags", "abc", CALL)
    assert tag != SECRET.tag(total, "values", "ab", CALL)
    assert tag != SECRET.tag(total, "values", "abc", bytes(31) + b"\1")
    assert tag != CohortSecret([b"one", b"too"]).tag(total, "values", "abc", CALL)


def test_pads_hide_a_sum_until_all_are_taken_away():
    words = np.zeros(10_000, np.uint32)
    for site in "ab":
        SECRET.hide(words, site, CALL)
    SECRET.reveal(words, "a", CALL)
    assert 0.28 < (words / 2**32).std() < 0.3
    SECRET.reveal(words, "b", CALL)
    assert not words.any()


@pytest.mark.parametrize("bits", [8, 16, 17, 32, 33, 48, 63])
def test_a_tag_is_the_same_in_any_width_that_holds_the_values(bits):
    values = np.array([-(2 ** (bits - 1)), -1, 0, 1, 2 ** (bits - 1) - 1])
    assert SECRET.tag(values, "values", "a", CALL, bits) == SECRET.tag(values, "values", "a", CALL)
