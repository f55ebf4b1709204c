"""Arithmetic that gives the same bits on every processor, as numpy's own `log` does not."""

import math

import numpy as np

from wardsum.learning.tensors import Floats


def log(values: Floats) -> Floats:
    """Of positive numbers, by the series of artanh on the mantissa."""
    mantissa, exponent = np.frexp(values)
    ratio = (mantissa - math.sqrt(0.5)) / (mantissa + math.sqrt(0.5))
    series = np.zeros_like(ratio)
    for power in range(21, 0, -2):
        series = series * (ratio * ratio) + 1 / power
    return np.asarray(2 * ratio * series + (exponent - 0.5) * 0.6931471805599453)


def power_of_two(least: Floats) -> Floats:
    """The next one above."""
    return np.ldexp(1.0, np.frexp(least)[1])


def coarsened(values: Floats, effect: Floats) -> Floats:
    """Rounded to steps that are larger than `effect`, and that do not give its size away."""
    step = power_of_two(effect)
    return np.asarray(np.rint(values / step) * step)
