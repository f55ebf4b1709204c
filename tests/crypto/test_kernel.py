"""The IFMA kernel: its bounds, its independence of secrets, and how it is loaded."""

import os
import random
import re
import shutil
import subprocess
import sys
from pathlib import Path

import gmpy2
import numpy as np
import pytest

import wardsum
from wardsum.crypto.paillier.arithmetic import KERNEL_ROOT_BITS, arithmetic_for, kernel_runs_here
from wardsum.crypto.paillier.blocks import byte_length, to_blocks, to_numbers

needs_kernel = pytest.mark.skipif(not kernel_runs_here(), reason="no AVX-512 IFMA")

ROUND_TRIP = """
import sys
from wardsum.crypto import paillier
public, private = paillier.generate_keypair()
numbers = list(range(int(sys.argv[1])))
for _ in range(int(sys.argv[2])):
    assert paillier.decrypt_many(private, paillier.encrypt_many(public, numbers)) == numbers
kernel = sys.modules.get("wardsum.crypto.paillier.ifma.kernel")
if kernel:
    print("loaded" if kernel.power.stats.cache_hits else "compiled")
else:
    print("numba" if "numba" in sys.modules else "no numba")
"""


def start(count, rounds=1, **settings):
    clean = {k: v for k, v in os.environ.items() if not k.startswith(("WARDSUM_", "NUMBA_"))}
    command = [sys.executable, "-c", ROUND_TRIP, str(count), str(rounds)]
    return subprocess.Popen(command, env=clean | settings, stdout=subprocess.PIPE, text=True)


def outcome(process):
    return process.communicate()[0].strip()


@pytest.fixture
def kernel(monkeypatch):
    monkeypatch.setenv("WARDSUM_ARITHMETIC", "ifma")
    return lambda root: arithmetic_for(root, 8)


@needs_kernel
def test_no_column_can_overflow_at_any_size_that_the_kernel_takes():
    from wardsum.crypto.paillier.ifma.arithmetic import Modulus
    from wardsum.crypto.paillier.ifma.montgomery import MOST_LIMBS

    assert (6 * MOST_LIMBS + 2) * (2**52 - 1) < 2**64
    assert Modulus(4 ** KERNEL_ROOT_BITS[-1] - 1).limbs <= MOST_LIMBS
    for bits in range(1020, 1050):
        m = 2**bits - 1
        r = Modulus(m).r
        assert (2 * (2 * m) ** 2 + r + r * m) // r < 2 * m


@needs_kernel
def test_the_fullest_columns_reduce_exactly():
    """Every limb of every operand is 2^52 - 1, at the most limbs that the bound allows."""
    import numba

    from wardsum.crypto.paillier.ifma import montgomery, vectors

    reduce = vectors.array_intrinsic(montgomery.reduce_two_products)
    limbs = montgomery.MOST_LIMBS
    r = 2 ** (52 * limbs)
    full = np.full((limbs + 1, 8), 2**52 - 1, np.uint64)
    full[limbs] = 1  # -1/(R - 1) modulo 2^52
    out, quotient = np.zeros((2, limbs, 8), np.uint64)
    numba.njit(lambda out, q, x: reduce(out, q, x, x, x, x, x, x))(out, quotient, full)
    z, q = (sum(int(limb) << 52 * j for j, limb in enumerate(x[:, 7])) for x in (out, quotient))
    total = 2 * (r - 1) ** 2 + (r - 1) + q * (r - 1)
    assert total % r == 0
    assert z == total // r % r


# 1032 and 2072 bits are the longest roots for their number of limbs, so the size bound is tightest.
@needs_kernel
@pytest.mark.parametrize("bits", [64, 512, 1024, 1032, 1033, 1536, 2048, 2072, 3072, 4096, 8192])
@pytest.mark.parametrize("shape", ["ones", "zeros", "random"])
def test_the_kernel_agrees_with_gmp(kernel, bits, shape):
    draw = random.Random(bits).getrandbits
    root = {"ones": 2**bits - 1, "zeros": 0, "random": draw(bits)}[shape] | 1 << bits - 1 | 1
    modulus = root * root
    width = byte_length(modulus)
    numbers = [0, 1, root - 1, root, root + 1, modulus - 1, modulus, 256**width - 1]
    numbers += [draw(8 * width) for _ in range(3)]
    blocks, arithmetic = to_blocks(numbers, width), kernel(root)
    expected = [(x * x + y) % modulus for x, y in zip(numbers, numbers[::-1], strict=True)]
    assert to_numbers(arithmetic.multiply_add(blocks, blocks, blocks[::-1])) == expected
    for exponent in 1, 2**64, 0xFEDCBA9876543210FF:
        expected = [gmpy2.powmod(x, exponent, modulus) for x in numbers]
        assert to_numbers(arithmetic.power(blocks, exponent)) == expected


@needs_kernel
def test_no_limb_reaches_a_branch_or_an_address():
    """Limbs live in vector registers. Nothing in the machine code moves one out or masks by one."""
    import numba

    from wardsum.crypto.paillier.ifma import kernel

    exits = r"\bv?(ptest|testp|movmsk|pmovmsk|pextr|p?gather|p?scatter|u?comis|cvtt?s[sd]2u?si)"
    to_scalar = r"\bv?mov[dq]\s+%xmm\d+, %[er]"
    for function in kernel.power, kernel.multiply_add:
        # numba shows no code for a function that came from its cache.
        fresh = numba.njit(function.signatures[0], _nrt=False, no_cpython_wrapper=True)
        code = fresh(function.py_func).inspect_asm(function.signatures[0])
        assert "vpmadd52luq" in code
        assert not re.findall(rf"{exits}|{to_scalar}|%k\d", code)


@needs_kernel
def test_a_pick_outside_the_table_is_refused(kernel):
    arithmetic = kernel(2**127 - 1)
    with pytest.raises(IndexError):
        arithmetic.products(arithmetic.table([2, 3]), np.array([[[0, 2]]], np.uint32))


def test_a_small_study_does_not_import_numba():
    assert outcome(start(16, rounds=5)) == "no numba"


@needs_kernel
def test_many_short_batches_earn_the_kernel(monkeypatch):
    monkeypatch.delenv("WARDSUM_ARITHMETIC", raising=False)
    monkeypatch.setattr("wardsum.crypto.paillier.arithmetic._rows_seen", 0)
    kinds = [type(arithmetic_for(2**127 - 1, 32)).__name__ for _ in range(65)]
    assert kinds == ["GmpArithmetic"] * 63 + ["IfmaArithmetic"] * 2


@needs_kernel
def test_numba_told_to_target_another_processor_leaves_the_work_to_gmpy2():
    assert outcome(start(64, NUMBA_CPU_NAME="generic")) == "numba"


@needs_kernel
def test_of_processes_that_start_together_one_compiles(tmp_path):
    processes = [start(64, NUMBA_CACHE_DIR=str(tmp_path)) for _ in range(2)]
    assert sorted(map(outcome, processes)) == ["compiled", "loaded"]


@needs_kernel
def test_the_kernel_runs_with_nowhere_to_cache_it(tmp_path):
    """Files stand where the cache folders would go, which stops root too."""
    copy = tmp_path / "wardsum"
    shutil.copytree(
        Path(wardsum.__file__).parent, copy, ignore=shutil.ignore_patterns("__pycache__")
    )
    blocked = copy / "crypto/paillier/ifma/__pycache__"
    blocked.touch()
    process = start(64, PYTHONPATH=str(tmp_path), HOME=str(blocked), XDG_CACHE_HOME=str(blocked))
    assert outcome(process) == "compiled"
