"""Using a trained model with its code kept in the sandbox."""

from collections.abc import Mapping

from wardsum.errors import WardsumError
from wardsum.sandbox import Limits, Sandbox
from wardsum.sandbox.limits import Failure
from wardsum.study.trained import Run

_SECONDS, _MEMORY_BYTES = 3600, 8 << 30


class ModelError(WardsumError):
    def __init__(self, failure: Failure | None) -> None:
        super().__init__(
            f"The model failed on these rows ({failure}).",
            "What it printed is not shown, since it can hold the rows. Its researcher can look "
            "for the fault with `wardsum researcher try`.",
        )
        self.failure = failure


def confined(sandbox: Sandbox, own_code: bool = False) -> Run:
    """Another's code could write the rows into its error, in a form that nobody would recognise."""

    def run(parts: Mapping[str, bytes], limit: int) -> bytes:
        outcome = sandbox.run(parts, Limits(_SECONDS, _MEMORY_BYTES, limit, threads=0))
        if outcome.output is not None:
            return outcome.output
        if own_code:
            raise WardsumError(f"The model {outcome.failure}:\n{outcome.log}", "Correct its code.")
        raise ModelError(outcome.failure)

    return run
