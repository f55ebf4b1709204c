"""Watching torch run a model, and writing down each operation or why it is not allowed.

This runs on the researcher's side and is trusted with nothing: a site checks the graph it gets.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch._decomp import decomposition_table
from torch._ops import OpOverload
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from wardsum.privacy.graph.builder import Builder, memory
from wardsum.privacy.graph.layers import LAYERS
from wardsum.privacy.graph.recurrent import RECURRENT
from wardsum.privacy.graph.rewrites import REWRITES
from wardsum.privacy.graph.translations import TRANSLATIONS

MUTATION = "The model changes {} as it runs. Keep no state between rows."
_BRANCH = (
    "The code reads a tensor's value in Python (an if, .item(), .tolist() or NumPy). "
    "Compute with tensors throughout, and choose with torch.where."
)
_BATCH_NORM = "BatchNorm mixes rows. Use GroupNorm, or LayerNorm on flat features."

_TRANSLATIONS = TRANSLATIONS | LAYERS
_REWRITES = REWRITES | RECURRENT
_SHAPE_ONLY = {f"{fill}_like" for fill in ("empty", "full", "ones", "zeros")} | {
    f"new_{fill}" for fill in ("empty", "full", "ones", "zeros")
}
_INDEXING = {"cross_entropy_loss", "embedding", "gather", "index", "index_select"}
_INDEXING |= {"nll_loss_nd", "one_hot"}
_PYTHON_VALUES = {"__array__", "__bool__", "__float__", "__index__", "__int__"}
_PYTHON_VALUES |= {"item", "numpy", "tolist"}


class Recorder(TorchDispatchMode):
    """Under inference mode torch hands over whole layers, before it decomposes them."""

    def __init__(self, builder: Builder, protected: dict[int, str]) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.builder = builder
        self.problems: list[str] = []
        self._protected = protected
        self._callers: list[str] = []

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Otherwise the first operation imports the compiler, which takes seconds.

    def __torch_dispatch__(
        self, func: OpOverload, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, Tensor)]
        random = torch.Tag.nondeterministic_seeded in func.tags
        writes = func._schema.is_mutable
        if writes and args and tensors and memory(tensors[0]) in self._protected:
            self.problems.append(MUTATION.format(self._protected[memory(tensors[0])]))
            return args[0]
        if name in _SHAPE_ONLY or not (random or any(map(self.builder.follows, tensors))):
            return func(*args, **kwargs)
        if "batch_norm" in name:
            self.problems.append(_BATCH_NORM)
            return args[0]
        self._callers.append(name)
        try:
            if writes:
                return self._write(name, args, kwargs)
            return self._record(name, func, args, kwargs)
        except ValueError as error:
            self.problems.append(f"{self._callers[0]} cannot be traced: {error}.")
            return self._stand_in(func(*args, **kwargs))
        finally:
            self._callers.pop()

    def _stand_in(self, result: Any) -> Any:
        """Carry on past a refused operation, to find the problems after it."""
        for leaf in tree_leaves(result):
            if isinstance(leaf, Tensor):
                self.builder.bind(leaf, self.builder.value(torch.zeros(leaf.shape)))
        return result

    def _write(self, name: str, args: Any, kwargs: Any) -> Tensor:
        """An operation in place: record its twin that makes a new tensor, then copy that back."""
        target: Tensor = args[0]
        twin = getattr(torch.ops.aten, name.removesuffix("_"), None)
        if twin is None or "out" in kwargs:
            raise ValueError("it writes into a tensor. Use the form that returns a new one")
        with self:
            result = args[1].expand_as(target) if name == "copy_" else twin(*args, **kwargs)
            result = result.to(target.dtype)
        if result.shape != target.shape:
            raise ValueError("it reshapes a tensor in place. Use the form without the underscore")
        value = self.builder.value(result)
        self.builder.bind(target.copy_(result.clone()), value, written=True)
        return target

    def _record(self, name: str, func: OpOverload, args: Any, kwargs: Any) -> Any:
        if translate := _TRANSLATIONS.get(name):
            # The made-up row may give indices that are out of range; zero never is.
            safe = tree_map_only(Tensor, _zero_index, args) if name in _INDEXING else args
            out = func(*safe, **kwargs)
            arguments = [
                args[i] if i < len(args) else kwargs.get(argument.name, argument.default_value)
                for i, argument in enumerate(func._schema.arguments)
            ]
            if name == "one_hot" and arguments[1] < 0:
                raise ValueError("its shape depends on values. Give it num_classes")
            if isinstance(out, Tensor) and (value := translate(self.builder, out, *arguments)):
                self.builder.bind(out, self.builder.reshape(value, out.shape))
                return out
        with self:
            out = _REWRITES.get(name, func.decompose)(*args, **kwargs)
            if out is NotImplemented and func in decomposition_table and len(self._callers) < 12:
                out = decomposition_table[func](*args, **kwargs)
        if out is not NotImplemented:
            return out
        if torch.Tag.data_dependent_output in func.tags:
            self.problems.append(_BRANCH)
            return func(*args, **kwargs)
        raise ValueError("it is not allowed. Write it with those in docs/traced-models.md")


def _zero_index(tensor: Tensor) -> Tensor:
    return torch.zeros_like(tensor) if tensor.dtype in (torch.int32, torch.int64) else tensor


class ValueWatcher(TorchFunctionMode):
    """Notices values leaving for Python, some of which never pass the dispatcher."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder = recorder

    def __torch_function__(
        self, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if func.__name__ in _PYTHON_VALUES and self._recorder.builder.follows(args[0]):
            self._recorder.problems.append(_BRANCH)
        return func(*args, **(kwargs or {}))
