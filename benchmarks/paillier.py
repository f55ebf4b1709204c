"""Paillier beside HEU, phe and LightPHE: one key, full plaintexts, the same thread count."""

import argparse
import os
import secrets
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import Any

from lightphe.cryptosystems.Paillier import Paillier as LightPaillier

from benchmarks import _heu
from wardsum.crypto import paillier
from wardsum.crypto.paillier.arithmetic import kernel_runs_here
from wardsum.crypto.paillier.blocks import byte_length, to_blocks

PAPER_MODEL_CIPHERTEXTS = 4344

# How to encrypt a list of integers, and how to decrypt the result to one.
Library = tuple[Callable[[list[int]], Any], Callable[[Any], list[int]]]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--bits", type=int, default=2048)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--count", type=int, default=512, help="ciphertexts in a batch")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--scaling", action="store_true", help="also time up to 80,000 ciphertexts")


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    threads, count = arguments.threads, arguments.count
    os.environ["WARDSUM_THREADS"] = str(threads)
    best = os.environ.get("WARDSUM_ARITHMETIC") or ("ifma" if kernel_runs_here() else "gmpy2")
    public, private = paillier.generate_keypair(arguments.bits)
    numbers = [secrets.randbits(arguments.bits - 1) for _ in range(count)]
    light = LightPaillier(
        {
            "public_key": {"g": public.g, "n": public.n},
            "private_key": {"phi": (private.p - 1) * (private.q - 1)},
        }
    )
    # phe and LightPHE hold the GIL, so their users need processes to use more than one core.
    with ProcessPoolExecutor(threads) as pool:
        spread = pool.map if threads > 1 else map

        def one_by_one(*steps: Callable[[int], int]) -> Any:
            return tuple(lambda batch, step=step: list(spread(step, batch)) for step in steps)

        cases = {
            "phe": (one_by_one(public.raw_encrypt, private.raw_decrypt), numbers[: 16 * threads]),
            "lightphe": (one_by_one(light.encrypt, light.decrypt), numbers[: 2 * threads]),
            "heu": (heu(private), numbers),
            "gmpy2": (wardsum(private, "gmpy2"), numbers),
            best: (wardsum(private, best), numbers),
        }
        costs = in_turn(cases, arguments.repeats)

    ratios = {}
    for step in "encrypt", "decrypt":
        for peer in "heu", "phe", "lightphe":
            ratios[f"{step}_vs_{peer}"] = costs[peer][step] / costs[best][step]
        ratios[f"gmpy2_{step}_vs_heu"] = costs["heu"][step] / costs["gmpy2"][step]
    os.environ["WARDSUM_ARITHMETIC"] = best
    result = {
        "bits": arguments.bits,
        "threads": threads,
        "arithmetic": best,
        "ms_per_ciphertext": costs,
        "paper_model_ms_with_randomisers_ready": prepared(public, arguments.repeats),
        "ratios": {case: round(ratio, 2) for case, ratio in ratios.items()},
    }
    if arguments.scaling:
        result["scaling_ms_per_ciphertext"] = scaling(private)
    return result


def wardsum(private: Any, arithmetic: str) -> Library:
    def call(function: Callable[..., list[int]], key: Any, batch: list[int]) -> list[int]:
        os.environ["WARDSUM_ARITHMETIC"] = arithmetic
        return function(key, batch)

    encrypt = partial(call, paillier.encrypt_many, private.public_key)
    return encrypt, partial(call, paillier.decrypt_many, private)


def heu(private: Any) -> Library:
    """Ciphertexts stay in HEU's own arrays, so it pays for no serialising."""
    n, kit = private.public_key.n, _heu.private_kit(private.p, private.q)
    return (
        lambda batch: kit.encryptor().encrypt(_heu.plaintext_array(n, batch)),
        lambda batch: _heu.integers(n, kit.decryptor().decrypt(batch)),
    )


def in_turn(cases: dict[str, tuple[Library, list[int]]], repeats: int) -> dict[str, Any]:
    """Median milliseconds a ciphertext. An untimed first turn builds each library's tables."""
    samples = {name: {"encrypt": [], "decrypt": []} for name in cases}
    for _ in range(1 + repeats):
        for name, ((encrypt, decrypt), batch) in cases.items():
            encrypting, ciphertexts = timed(encrypt, batch)
            decrypting, plaintexts = timed(decrypt, ciphertexts)
            assert plaintexts == batch, name
            samples[name]["encrypt"].append(encrypting / len(batch))
            samples[name]["decrypt"].append(decrypting / len(batch))
    return {
        name: {step: round(statistics.median(times[1:]), 4) for step, times in steps.items()}
        for name, steps in samples.items()
    }


def prepared(public: Any, repeats: int) -> float:
    encryptor, times = paillier.Encryptor(public), []
    blocks = random_blocks(public, PAPER_MODEL_CIPHERTEXTS)
    for _ in range(repeats):
        encryptor.prepare(len(blocks))
        times.append(timed(encryptor.encrypt, blocks)[0])
    return round(statistics.median(times), 1)


def scaling(private: Any) -> dict[int, dict[str, float]]:
    """Each size starts with a new Encryptor, so its table is part of the cost."""
    public, costs = private.public_key, {}
    for count in 160, PAPER_MODEL_CIPHERTEXTS, 80_000:
        blocks = random_blocks(public, count)
        encrypting, ciphertexts = timed(paillier.Encryptor(public).encrypt, blocks)
        adding, _ = timed(paillier.add_blocks, public, ciphertexts, ciphertexts)
        decrypting, plaintexts = timed(paillier.decrypt_blocks, private, ciphertexts)
        assert (plaintexts == blocks).all()
        steps = {"encrypt": encrypting, "add": adding, "decrypt": decrypting}
        costs[count] = {step: round(total / count, 4) for step, total in steps.items()}
    return costs


def random_blocks(public: Any, count: int) -> Any:
    return to_blocks((secrets.randbelow(public.n) for _ in range(count)), byte_length(public.n))


def timed(function: Callable[..., Any], *arguments: Any) -> tuple[float, Any]:
    """Milliseconds: of CPU on one thread, which other work on the machine disturbs less."""
    clock = time.process_time if os.environ["WARDSUM_THREADS"] == "1" else time.perf_counter
    start = clock()
    result = function(*arguments)
    return 1000 * (clock() - start), result
