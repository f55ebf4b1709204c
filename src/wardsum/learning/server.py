"""Moving the global model by the cohort's mean update."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]

_FIRST_DECAY, _SECOND_DECAY = 0.9, 0.99


def fed_adam(
    update: Array, moments: Array | None, learning_rate: float, tau: float
) -> tuple[Array, Array]:
    """The step, and the two running moments to keep (Reddi et al., 2021, Algorithm 2)."""
    first, second = (0, tau**2) if moments is None else moments
    first = _FIRST_DECAY * first + (1 - _FIRST_DECAY) * update
    second = _SECOND_DECAY * second + (1 - _SECOND_DECAY) * update**2
    return learning_rate * first / (np.sqrt(second) + tau), np.stack([first, second]).astype("f4")
