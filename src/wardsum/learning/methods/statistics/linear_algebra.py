"""Linear algebra that gives the same bits on every processor, since each site steers by it.

It adds, multiplies, divides and takes roots in a fixed order. BLAS and LAPACK promise no order.
"""

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.tensors import Flags, Floats

_COLLINEAR, _NO_INFORMATION = 1e-10, 1e-11


def added(values: Floats) -> NDArray[Any]:
    """Along the last axis."""
    if not values.shape[-1]:
        return np.zeros(values.shape[:-1])
    return values.cumsum(axis=-1)[..., -1]


def product(left: Floats, right: Floats) -> Floats:
    result = np.zeros((len(left), right.shape[1]))
    for column, row in zip(left.T, right, strict=True):
        result += column[:, None] * row
    return result


def whitening(gram: Floats, wanted: Flags) -> Floats:
    """The lower triangle that makes the wanted columns orthonormal, each against those before it.

    The row of a column that is not wanted, or that earlier ones explain, is all zeros.
    """
    left, root = gram.copy(), np.diag(wanted.astype(np.float64))
    for place in np.flatnonzero(wanted):
        if not left[place, place] > max(_COLLINEAR * gram[place, place], _NO_INFORMATION):
            root[place] = 0
            continue
        pivot, later = math.sqrt(left[place, place]), slice(place + 1, None)
        shares = left[later, place] / pivot
        root[place] /= pivot
        left[later, later] -= shares[:, None] * shares
        root[later, : place + 1] -= shares[:, None] * root[place, : place + 1]
    root[~wanted] = 0
    return root


def kept(root: Floats) -> Flags:
    return np.asarray(root.diagonal() != 0)


def solved(root: Floats, vector: Floats) -> Floats:
    """The vector divided by the matrix that `root` whitens."""
    return added(root.T * added(root * vector))


def triangle_size(width: int) -> int:
    return width * (width + 1) // 2


def triangle(symmetric: Floats) -> Floats:
    return symmetric[np.triu_indices(len(symmetric))]


def square(upper: Floats) -> Floats:
    width = math.isqrt(2 * len(upper))
    symmetric, places = np.zeros((width, width)), np.triu_indices(width)
    symmetric[places] = symmetric.T[places] = upper
    return symmetric
