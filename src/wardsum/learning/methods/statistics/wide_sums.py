"""Real numbers of any likely size, as several integers each that sites can add up."""

import numpy as np

from wardsum.learning.methods.releases import EXACT_UNIT
from wardsum.learning.tensors import Floats, Integers

LIMBS = 8
# Each limb is a signed digit in base `EXACT_UNIT`, so none outweighs a row.
_PLACES = float(EXACT_UNIT) ** np.arange(4, 4 - LIMBS, -1)
LARGEST = _PLACES[0] * EXACT_UNIT


def to_limbs(values: Floats) -> Integers:
    """Of values smaller than `LARGEST`."""
    limbs, rest = [], values.ravel()
    for place in _PLACES:
        limbs.append(np.trunc(rest / place))
        rest = rest - limbs[-1] * place
    return np.array(limbs, np.int64).ravel()


def from_limbs(total: Floats) -> Floats:
    """From a `Total`'s values, adding in one order so that processors agree."""
    limbs = total.reshape(LIMBS, -1) * EXACT_UNIT * _PLACES[:, None]
    return np.asarray(sum(limbs[::-1]))
