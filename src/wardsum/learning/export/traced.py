"""Arrays that write down, as ONNX nodes, what numpy is asked to do with them.

So a method's `inputs` and an outcome's `predictions` are exported as they are written. Each array
carries a few made-up rows, from which numpy itself gives every result's type and shape.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import numpy as np
import onnx
from numpy.lib.mixins import NDArrayOperatorsMixin
from numpy.typing import DTypeLike, NDArray
from onnx import helper, numpy_helper

OPSET = 18
_END = 2**62


@dataclass
class Recording:
    prefix: str = "wardsum/"  # of every name that it makes up
    nodes: list[onnx.NodeProto] = field(default_factory=list)
    constants: list[onnx.TensorProto] = field(default_factory=list)

    def name_of(self, value: Any, dtype: DTypeLike | None = None) -> str:
        """Of a traced array or a constant, as that type."""
        if isinstance(value, Traced):
            return value.name if dtype is None else value.astype(dtype).name
        name = f"{self.prefix}constant-{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.asarray(value, dtype), name))
        return name

    def node(self, operator: str, inputs: Sequence[Any], sample: Any, **options: Any) -> "Traced":
        """An input that is text is the name of an earlier result."""
        names = [each if isinstance(each, str) else self.name_of(each) for each in inputs]
        result = f"{self.prefix}{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [result], **options))
        return Traced(self, result, np.asarray(sample))


class Traced(NDArrayOperatorsMixin):
    """It has no length, since rows may be any number. What it cannot do raises a TypeError."""

    def __init__(self, recording: Recording, name: str, sample: NDArray[Any]) -> None:
        self.recording, self.name, self.sample = recording, name, sample
        self.dtype, self.ndim, self.shape = sample.dtype, sample.ndim, sample.shape

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        options.pop("out", None)  # as in `x /= y`, which also rebinds x
        if method != "__call__" or options:
            return NotImplemented
        if composed := _COMPOSED.get(ufunc):
            return composed(*inputs)
        if ufunc not in _OPERATORS:
            return NotImplemented
        samples = [*map(_sample, inputs)]
        with np.errstate(all="ignore"):
            result = ufunc(*samples)
        shared = np.result_type(*samples) if result.dtype == bool else result.dtype
        if ufunc is np.equal and shared == np.bool_:
            shared = np.dtype(np.int64)
        names = [self.recording.name_of(value, shared) for value in inputs]
        return self.recording.node(_OPERATORS[ufunc], names, result)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function.__name__ in _JOINING:
            return _JOINING[function.__name__](self.recording, *args, **kwargs)
        if isinstance(args[0], Traced) and hasattr(Traced, function.__name__):
            return getattr(args[0], function.__name__)(*args[1:], **kwargs)
        return NotImplemented

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        """`np.asarray` cannot be recorded, so it gives a box, which `unboxed` opens."""
        box = np.empty((), object)
        box[()] = self
        return box

    def __bool__(self) -> bool:
        raise TypeError("it branches on the rows' values")

    def __iter__(self) -> Iterator["Traced"]:
        return (self[place] for place in range(self.shape[0]))

    def __getitem__(self, key: Any) -> "Traced":
        result, axis = self, 0
        for part in key if isinstance(key, tuple) else (key,):
            sample = result.sample[(*[slice(None)] * axis, _sample(part))]
            if part is None:
                result = result._node("Unsqueeze", sample, [axis])
            elif isinstance(part, slice) and part.step is None:
                stop = _END if part.stop is None else part.stop
                result = result._node("Slice", sample, [part.start or 0], [stop], [axis])
            elif isinstance(part, int | np.integer | list | np.ndarray) and np.ndim(part) < 2:
                result = result._node(
                    "Gather", sample, np.arange(result.shape[axis])[part], axis=axis
                )
            else:
                raise TypeError(f"it indexes rows by {type(part).__name__}")
            axis += not isinstance(part, int | np.integer)
        return result

    @property
    def T(self) -> "Traced":  # noqa: N802
        return self._node("Transpose", self.sample.T)

    def astype(self, dtype: DTypeLike, copy: bool = True) -> "Traced":
        if np.dtype(dtype) == self.dtype:
            return self
        with np.errstate(all="ignore"):
            sample = self.sample.astype(dtype)
        return self._node("Cast", sample, to=helper.np_dtype_to_tensor_dtype(sample.dtype))

    def reshape(self, *shape: int) -> "Traced":
        """The number of rows is given as -1."""
        return self._node("Reshape", self.sample.reshape(*shape), np.ravel(shape))

    def clip(self, min: Any = None, max: Any = None, out: Any = None) -> Any:
        """ONNX's own Clip does not promise to keep NaN."""
        raised: Any = self if min is None else np.where(self < min, min, self)
        return raised if max is None else np.where(raised > max, max, raised)

    def nan_to_num(self, copy: bool = True, nan: float = 0, **infinities: float) -> Any:
        known: Any = np.where(np.isnan(self), nan, self)
        largest = np.finfo(self.dtype).max
        known = np.where(known == np.inf, infinities.get("posinf", largest), known)
        return np.where(known == -np.inf, infinities.get("neginf", -largest), known)

    def sum(self, axis: int, keepdims: bool = False) -> "Traced":
        sample = self.sample.sum(axis, keepdims=keepdims)
        return self.astype(sample.dtype)._node("ReduceSum", sample, [axis], keepdims=keepdims)

    def mean(self, axis: int, keepdims: bool = False) -> Any:
        return self.sum(axis, keepdims) / self.shape[axis]

    def max(self, axis: int, keepdims: bool = False) -> "Traced":
        sample = self.sample.max(axis, keepdims=keepdims)
        return self._node("ReduceMax", sample, [axis], keepdims=keepdims)

    def min(self, axis: int, keepdims: bool = False) -> Any:
        return -(-self).max(axis, keepdims)

    def any(self, axis: int) -> Any:
        return self.sum(axis) > 0

    def argmax(self, axis: int) -> "Traced":
        return self._node("ArgMax", self.sample.argmax(axis), axis=axis, keepdims=False)

    def cumsum(self, axis: int) -> "Traced":
        return self._node("CumSum", self.sample.cumsum(axis), axis)

    def take_along_axis(self, indices: "Traced", axis: int) -> "Traced":
        sample = np.take_along_axis(self.sample, indices.sample, axis)
        return self._node("GatherElements", sample, indices, axis=axis)

    def pick(self, table: NDArray[Any]) -> "Traced":
        """`table[self]`, which numpy would not pass on."""
        return self.recording.node("Gather", [table, self], table[self.sample])

    def _node(self, operator: str, sample: Any, *others: Any, **options: Any) -> "Traced":
        return self.recording.node(operator, [self, *others], sample, **options)


def unboxed(value: Any) -> Traced:
    value = value[()] if isinstance(value, np.ndarray) else value
    if not isinstance(value, Traced):
        raise TypeError("its result does not follow from the rows")
    return value


def _sample(value: Any) -> Any:
    return value.sample if isinstance(value, Traced) else value


def _where(recording: Recording, condition: Any, yes: Any, no: Any) -> Traced:
    result = np.where(*map(_sample, (condition, yes, no)))
    shared = np.dtype(np.int64) if result.dtype == bool else result.dtype
    choices = [recording.name_of(value, shared) for value in (yes, no)]
    names = [recording.name_of(condition, bool), *choices]
    return recording.node("Where", names, result.astype(shared)).astype(result.dtype)


def _concatenate(recording: Recording, parts: Sequence[Traced], axis: int) -> Traced:
    result = np.concatenate([part.sample for part in parts], axis)
    return recording.node("Concat", [p.astype(result.dtype) for p in parts], result, axis=axis)


def _column_stack(recording: Recording, parts: Sequence[Traced]) -> Traced:
    return _concatenate(recording, [p[:, None] if p.ndim == 1 else p for p in parts], 1)


def _logarithm(base: float, x: Any) -> Any:
    return np.log(x) / math.log(base)


_JOINING: dict[str, Callable[..., Traced]] = {
    "where": _where,
    "concatenate": _concatenate,
    "column_stack": _column_stack,
}
_OPERATORS: dict[np.ufunc, str] = {
    np.add: "Add",
    np.subtract: "Sub",
    np.multiply: "Mul",
    np.divide: "Div",
    np.power: "Pow",
    np.matmul: "MatMul",
    np.negative: "Neg",
    np.absolute: "Abs",
    np.exp: "Exp",
    np.log: "Log",
    np.sqrt: "Sqrt",
    np.tanh: "Tanh",
    np.floor: "Floor",
    np.rint: "Round",
    np.isnan: "IsNaN",
    np.equal: "Equal",
    np.less: "Less",
    np.less_equal: "LessOrEqual",
    np.greater: "Greater",
    np.greater_equal: "GreaterOrEqual",
    np.bitwise_and: "And",
    np.bitwise_or: "Or",
    np.invert: "Not",
}
_COMPOSED: dict[np.ufunc, Callable[..., Any]] = {
    np.not_equal: lambda a, b: ~np.equal(a, b),
    np.isfinite: lambda x: abs(x) < np.inf,
    np.minimum: lambda a, b: np.where((a < b) | np.not_equal(a, a), a, b),
    np.maximum: lambda a, b: np.where((a > b) | np.not_equal(a, a), a, b),
    np.log1p: lambda x: np.log(1 + x),
    np.expm1: lambda x: np.exp(x) - 1,
    np.log2: partial(_logarithm, 2),
    np.log10: partial(_logarithm, 10),
    np.logaddexp: lambda a, b: np.maximum(a, b) + np.log1p(np.exp(-abs(a - b))),
}
