"""How long a step is, as training nears its end."""


def annealed(done: int, rounds: int) -> float:
    """Whole steps for the first half of the rounds, and then ever shorter ones."""
    return min(1, 2 * (rounds - done) / rounds)
