"""A site's quantise-and-mask step beside Flower's SecAgg+, and what each carrier then adds."""

import argparse
import secrets
import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from benchmarks._peers import FLOWER
from wardsum.crypto import ckks, paillier
from wardsum.crypto.carriers import Carrier, Integers, PackedPaillier, Shape
from wardsum.crypto.fixed_point import FixedPoint, Words
from wardsum.crypto.masks import StudyKey
from wardsum.crypto.shares import Shares

PAPER_MODEL_WIDTHS = 34, 256, 256, 256, 256, 256, 6
SITES, BITS = 10, 28


def add_options(parser: argparse.ArgumentParser) -> None:
    FLOWER.add_option(parser)
    parser.add_argument("--repeats", type=int, default=31)
    parser.add_argument(
        "--carriers", type=int, metavar="PARAMETERS", help="time the carriers instead, at this size"
    )


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    if arguments.carriers:
        return carriers(Shape(arguments.carriers, BITS, SITES))
    sys.path.append(str(FLOWER.installed(arguments)))
    random, layers = np.random.default_rng(0), pairwise(PAPER_MODEL_WIDTHS)
    shapes = [shape for before, after in layers for shape in ((after, before), (after,))]
    tensors = [random.normal(0, 0.01, shape).astype(np.float32) for shape in shapes]
    steps = {"wardsum": wardsum(tensors), "flower": flower(tensors)}
    turns = [[timed(step)[0] for step in steps.values()] for _ in range(arguments.repeats)]
    ours, theirs = (1000 * statistics.median(times) for times in zip(*turns, strict=True))
    return {
        "parameters": sum(tensor.size for tensor in tensors),
        "masks": SITES,
        "cpu_ms": {"wardsum": round(ours, 2), "flower": round(theirs, 2)},
        "ratios": {"vs_flower": round(theirs / ours, 2)},
    }


def wardsum(tensors: list[Any]) -> Callable[[], bytes]:
    """As the gate does it, key agreement included. The peers are nine sites and the researcher."""
    key, peers = StudyKey(), [StudyKey().public for _ in range(SITES)]
    grid, shape = FixedPoint(16.0, BITS, SITES), Shape(sum(x.size for x in tensors), BITS, SITES)

    def step() -> bytes:
        words, start = np.zeros(shape.length, np.uint32), 0
        for tensor in tensors:
            assert grid.holds(tensor)
            words[start : (start := start + tensor.size)] = grid.encode(tensor.ravel(), 1 / SITES)
        key.mask(words, peers, secrets.token_bytes(32))
        words &= np.uint32(2**BITS - 1)
        return Integers().load(words, shape)

    return step


def flower(tensors: list[Any]) -> Callable[[], Any]:
    """The arithmetic of `_collect_masked_vectors`, at SecAggPlusWorkflow's default ranges.

    Flower is not charged for key agreement, for opening key shares, or for serialising.
    """
    from flwr.common.secure_aggregation import ndarrays_arithmetic as arithmetic
    from flwr.common.secure_aggregation.quantization import quantize
    from flwr.common.secure_aggregation.secaggplus_utils import pseudo_rand_gen

    seeds, shapes = [secrets.token_bytes(32) for _ in range(SITES)], [x.shape for x in tensors]

    def step() -> Any:
        masked = quantize(arithmetic.parameters_multiply(tensors, 1 / SITES), 8.0, 2**22)
        for seed in seeds:
            masked = arithmetic.parameters_addition(masked, pseudo_rand_gen(seed, 2**32, shapes))
        return arithmetic.parameters_mod(masked, 2**32)

    return step


def carriers(shape: Shape) -> dict[str, Any]:
    public, private = paillier.generate_keypair()
    modulus, factor = (number.to_bytes(256, "little") for number in (public.n, private.p))
    cases: dict[str, Carrier] = {
        "masks": Integers(),
        "shares": Shares(),
        "ckks": ckks.PackedCkks(*ckks.generate_keys()),
        "paillier": PackedPaillier(modulus, factor),
    }
    words = np.random.default_rng(0).integers(0, 2**BITS, shape.length, np.uint32)
    for carrier in cases.values():  # Loads the libraries and the keys.
        round_trip(carrier, words[:5000], Shape(len(words[:5000]), BITS, SITES))
    costs = {name: round_trip(carrier, words, shape) for name, carrier in cases.items()}
    return {"parameters": shape.length, "cpu_seconds": costs}


def round_trip(carrier: Carrier, words: Words, shape: Shape) -> dict[str, float]:
    loading, payload = timed(partial(carrier.load, words, shape))
    adding, total = timed(partial(carrier.adder(shape).add, payload, payload))
    opening, doubled = timed(partial(carrier.unload, total, shape))
    assert not ((doubled - 2 * words) % 2**BITS).any()
    costs = {"load": loading, "add": adding, "unload": opening, "megabytes": len(payload) / 1e6}
    return {name: round(cost, 3) for name, cost in costs.items()}


def timed(step: Callable[[], Any]) -> tuple[float, Any]:
    start = time.process_time()
    result = step()
    return time.process_time() - start, result
