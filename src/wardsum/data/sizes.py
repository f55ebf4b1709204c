"""How far a dataset's true size can lie from the one that its site declares."""

# A size is at most this many times its `coarse_size`: half of the widest step, from 15 to 20.
COARSE_ERROR = 1.16
# A new version may keep the declared size until the true one is this many times as large or small.
DRIFT = 1.5


def size_error(version: int) -> float:
    """A first version declares the nearest round size. A later one may keep an earlier size."""
    return COARSE_ERROR if version == 1 else DRIFT
