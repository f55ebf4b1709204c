"""Noise in steps of the public integer grid, and Poisson sampling.

Both kinds of noise are a continuous sample rounded to the nearest step. Added to an integer, that
is the continuous mechanism followed by rounding, so the continuous accounting holds.
"""

import math

import numpy as np
from numpy.typing import NDArray

from wardsum.errors import WardsumError
from wardsum.privacy.clipping import round_in_place
from wardsum.privacy.randomness import Keystream

# Below the minimum, rounding adds visibly to the noise. Above the maximum, too few 53-bit samples
# fall in each step for the low bits to be even.
MIN_STEPS = 2**4
MAX_STEPS = 2**24

_CACHED_PAIRS = 2**14
_TAIL = 2.0**-10
_FRACTION_BITS = 16


def gaussian(sigma: float, count: int) -> NDArray[np.int64]:
    """`count` rounded normal samples with standard deviation `sigma`, by Box and Muller."""
    _require_steps(sigma)
    stream = Keystream()
    noise = np.empty(count + count % 2)
    for start in range(0, count, 2 * _CACHED_PAIRS):
        piece = noise[start : start + 2 * _CACHED_PAIRS]
        sine, cosine = piece.reshape(2, -1)
        radius = _log_uniform(stream, len(sine))
        radius *= -2 * sigma**2
        np.sqrt(radius, out=radius)
        # One tangent of the half angle gives both sine and cosine, at a tenth of their cost:
        # with w = 2 / (1 + t²), the sine is wt and the cosine is w - 1.
        sine[:] = stream.words(len(sine)).view(np.int64)
        sine *= math.pi * 2.0**-64
        np.tan(sine, out=sine)
        np.square(sine, out=cosine)
        cosine += 1
        np.divide(radius, cosine, out=cosine)
        cosine *= 2
        sine *= cosine
        cosine -= radius
        round_in_place(piece)
    return noise.view(np.int64)[:count]


def laplace(scale: float, count: int) -> NDArray[np.int64]:
    """`count` rounded Laplace samples, drawn exactly and with unbounded tails, so δ is 0.

    The scale is rounded up to a multiple of 2^-16 steps.
    """
    _require_steps(scale)
    stream = Keystream()
    fine = _geometric(stream, math.ceil(scale * 2**_FRACTION_BITS), count)
    magnitude: NDArray[np.int64] = (fine + 2 ** (_FRACTION_BITS - 1)) >> _FRACTION_BITS
    return magnitude * (2 * stream.below(2, count) - 1)


def sample_patients(count: int, rate: float) -> NDArray[np.bool_]:
    """Choose each of `count` patients independently, with a probability never above `rate`."""
    if not 0 <= rate <= 1:
        raise WardsumError(f"The sampling rate is {rate}.", "Use a rate from 0 to 1.")
    return Keystream().uniform(count) + 2.0**-53 <= rate


def _require_steps(size: float) -> None:
    if not MIN_STEPS <= size <= MAX_STEPS:
        raise WardsumError(
            f"Noise of {size} grid steps cannot be drawn safely.",
            f"Choose a grid on which the noise is {MIN_STEPS} to {MAX_STEPS} steps.",
        )


def _log_uniform(stream: Keystream, count: int) -> NDArray[np.float64]:
    """Logarithms of uniform samples, with no gaps and no end in the tail.

    Near zero the 53-bit samples are so sparse that their logarithms would skip grid steps. A
    uniform sample known to lie below some level is that level times a new one, so draw again.
    """
    uniform = stream.uniform(count)
    tail = np.flatnonzero(uniform < _TAIL)
    uniform[tail] = _TAIL
    np.log(uniform, out=uniform)
    if tail.size:
        uniform[tail] += _log_uniform(stream, tail.size)
    return uniform


def _geometric(stream: Keystream, scale: int, count: int) -> NDArray[np.int64]:
    """Integers k ≥ 0 with probability proportional to exp(-k / scale).

    This and `_exp_coin` are Algorithms 2 and 1 of Canonne, Kamath and Steinke, "The Discrete
    Gaussian for Differential Privacy" (2020). They use integers alone.
    """
    remainders = np.empty(0, np.int64)
    while len(remainders) < count:
        offered = stream.below(scale, count - len(remainders))
        remainders = np.append(remainders, offered.compress(_exp_coin(stream, offered, scale)))
    quotients = np.zeros(count, np.int64)
    rising = np.arange(count)
    while rising.size:
        rising = rising.compress(_exp_coin(stream, np.ones_like(rising), 1))
        quotients[rising] += 1
    return quotients * scale + remainders


def _exp_coin(
    stream: Keystream, numerators: NDArray[np.int64], denominator: int, turn: int = 1
) -> NDArray[np.bool_]:
    """True with probability exp(-x), for each fraction x from 0 to 1.

    Coins of bias x/1, x/2, x/3... are tossed until one fails; that turn is odd with this chance.
    """
    odd = np.full(len(numerators), turn % 2 == 1)
    going = np.flatnonzero(stream.below(denominator * turn, len(numerators)) < numerators)
    if going.size:
        odd[going] = _exp_coin(stream, numerators[going], denominator, turn + 1)
    return odd
