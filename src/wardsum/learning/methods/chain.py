"""A study's methods in order, over one flat state in which each sees its own part."""

from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.methods.method import Method, Setup, State
from wardsum.learning.tensors import Flags, Tensors, TensorSpec, prefixed, under

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

MODEL, CLASS_WEIGHTS, SCREENING = "model", "class_weights", "screening"


def _is_shared(name: str) -> bool:
    return name == CLASS_WEIGHTS or name.startswith(f"{MODEL}/")


@lru_cache(256)
def _seen_by(method: str, names: tuple[str, ...]) -> dict[str, str]:
    """The whole name of each tensor in a method's view. A wide table has thousands to search."""
    whole = {name: name for name in names}
    shared = {name: name for name in names if _is_shared(name)}
    return shared | prefixed("small", under(f"{SCREENING}/{method}", whole)) | under(method, whole)


@dataclass(frozen=True)
class Chain:
    setup: Setup
    methods: tuple[Method, ...]
    class_weights: tuple[float, ...]

    def start(self, weights: Tensors) -> Tensors:
        return prefixed(MODEL, weights) | self._start

    @cached_property
    def _start(self) -> Tensors:
        state = {CLASS_WEIGHTS: np.array(self.class_weights, np.float32)}
        for method in self.methods:
            state |= self.placed(method, method.start())
        return state

    @cached_property
    def specs(self) -> dict[str, TensorSpec]:
        """The public state: the model, and each method's `start`."""
        own = {name: TensorSpec.of(tensor) for name, tensor in self._start.items()}
        return prefixed(MODEL, self.setup.tensors) | own

    def public(self, state: State) -> Tensors:
        return {name: state[name] for name in self.specs}

    def view(self, method: Method, state: State) -> Tensors:
        return {own: state[whole] for own, whole in _seen_by(method.name, tuple(state)).items()}

    def placed(self, method: Method, own: State) -> Tensors:
        """A method's tensors under their names in the whole state."""
        return {k if _is_shared(k) else f"{method.name}/{k}": np.asarray(v) for k, v in own.items()}

    def tied(self, changes: Tensors) -> Tensors:
        """With each of the model's tensors under its other names too."""
        firsts = {k: f"{MODEL}/{v.tied_to}" for k, v in self.setup.tensors.items() if v.tied_to}
        return changes | {f"{MODEL}/{k}": changes[v] for k, v in firsts.items() if v in changes}

    def disclosed(self, method: Method, state: State) -> Tensors:
        """All of a method's public state, under its whole names, as it may leave."""
        start, shown = method.start(), method.disclose(self.view(method, state))
        typed = {k: np.asarray(shown.get(k, first), first.dtype) for k, first in start.items()}
        return self.placed(method, typed)

    def before(self, method: Method | None) -> list[Method]:
        """None stands for the end of the plan."""
        return list(takewhile(lambda earlier: earlier is not method, self.methods))

    def keeps(self, rows: "Rows", state: State, method: Method) -> Flags:
        """The training rows that the methods before it leave it."""
        kept = np.ones(len(rows), bool)
        for earlier in self.before(method):
            kept &= earlier.keeps(rows, self.view(earlier, state))
        return kept

    def inputs(
        self, x: NDArray[np.float32], state: State, method: Method | None = None
    ) -> NDArray[np.float32]:
        """Encoded rows as `method` takes them: alike in training, evaluation and prediction."""
        for earlier in self.before(method):
            x = earlier.inputs(x, self.view(earlier, state))
        return x

    def targets(self, y: NDArray[Any], state: State, method: Method) -> NDArray[Any]:
        for earlier in self.before(method):
            y = earlier.targets(y, self.view(earlier, state))
        return as_targets(y)

    def outputs(
        self, outputs: NDArray[Any], state: State, method: Method | None = None
    ) -> NDArray[Any]:
        for earlier in self.before(method):
            outputs = earlier.outputs(outputs, self.view(earlier, state))
        return outputs


def as_targets(y: NDArray[Any]) -> NDArray[Any]:
    """In the precision of a model's outputs."""
    return y.clip(-1e30, 1e30).astype(np.float32) if y.dtype == np.float64 else y


def for_model(x: NDArray[np.float32]) -> NDArray[np.float32]:
    """A number that is still missing becomes 0, the centre of its scale."""
    return np.nan_to_num(x) if x.ndim == 2 else x
