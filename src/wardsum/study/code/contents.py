"""What a running program holds, in a form that can be compared with another run's."""

import ast
import hashlib
from collections.abc import Container, Iterator, Mapping
from enum import Enum
from functools import cached_property
from types import BuiltinFunctionType, FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from wardsum.study.code.importing import LOADED
from wardsum.study.code.origins import closure_of, is_own, locate_function

_SCALARS = (type(None), bool, int, float, complex, str, bytes)
_DEEPEST = 40


def fingerprint(value: Any, skipped: Container[int] = (), within: tuple[int, ...] = ()) -> object:
    """Equal for values that are alike, even if each run made its own classes and functions."""
    if type(value) in _SCALARS:
        return repr(value)
    if id(value) in skipped or id(value) in within or len(within) > _DEEPEST:
        return "..."
    if isinstance(value, ModuleType):
        return value.__name__.removeprefix(f"{LOADED}.")
    if isinstance(value, type | BuiltinFunctionType):
        return value.__name__
    if isinstance(value, FunctionType):
        if found := locate_function(value):
            body = found.node.body
            return [ast.dump(part) for part in (body if isinstance(body, list) else [body])]
        return value.__code__.co_name
    if isinstance(value, torch.Tensor) and not torch.nn.parameter.is_lazy(value):
        flat = value.detach().to_dense().cpu().flatten()
        packed = flat.clone(memory_format=torch.contiguous_format).view(torch.uint8)
        return str(value.dtype), value.shape, _digest(packed.numpy())
    if isinstance(value, np.ndarray) and value.dtype != object:
        return str(value.dtype), value.shape, _digest(value)
    inner = [fingerprint(item, skipped, (*within, id(value))) for item in _members(value)]
    if isinstance(value, set | frozenset):
        inner.sort(key=repr)
    return type(value).__name__, inner


def _digest(array: "np.ndarray[Any, Any]") -> bytes:
    return hashlib.blake2b(array.tobytes()).digest()


def _members(value: Any) -> list[object]:
    if type(value) in (tuple, list, set, frozenset):
        return list(value)
    if type(value) is dict:
        return list(value.items())
    if isinstance(value, dict) and is_own(type(value)):
        return [*value.items(), vars(value)]
    if isinstance(value, Enum):
        return [value.name, value.value]
    if isinstance(value, BaseModel):
        return [sorted(value, key=lambda item: item[0]), value.__pydantic_private__]
    if isinstance(value, MethodType):
        return [value.__self__, value.__func__]
    try:
        # This is how `copy` reads an object. Nothing is serialised.
        pieces = value.__reduce_ex__(4)
    except Exception:  # An object that will not be copied may raise anything.
        return []
    if isinstance(pieces, str):
        return [pieces]
    _, arguments, *rest = pieces
    state = [
        sorted(p.items(), key=lambda item: str(item[0])) if type(p) is dict else p for p in rest
    ]
    return [arguments, *(list(part) if isinstance(part, Iterator) else part for part in state)]


def parts(path: str, value: Any, within: tuple[int, ...] = ()) -> Iterator[tuple[str, object]]:
    """A value, and whatever can be set on it after its definition, each with its expression.

    What no expression can set has a name in angle brackets.
    """
    yield path, value
    if id(value) not in within:
        for suffix, part in _settable(value).items():
            yield from parts(path + suffix, part, (*within, id(value)))


def _settable(value: Any) -> Mapping[str, object]:
    if isinstance(value, FunctionType):
        found = {f".{name}": item for name, item in vars(value).items() if not _is_special(name)}
        if "__wrapped__" in vars(value):
            found[".__wrapped__"] = vars(value)["__wrapped__"]
        if not is_own(value):
            return {name: item for name, item in found.items() if is_own(item)}
        found |= {".__defaults__": value.__defaults__, ".__kwdefaults__": value.__kwdefaults__}
        return found | {f".<{name}>": item for name, item in closure_of(value).items()}
    if isinstance(value, type) and is_own(value):
        return class_members(value)
    return {}


def class_members(kind: type) -> dict[str, object]:
    found: dict[str, object] = {}
    for name, member in vars(kind).items():
        if isinstance(member, classmethod):
            found[f".{name}.__func__"] = member.__func__
        elif isinstance(member, staticmethod):
            found[f".{name}"] = member.__func__
        elif isinstance(member, property | cached_property):
            found[f".<property {name}>"] = getattr(member, "fget", None) or member.func  # type: ignore[union-attr]
        elif isinstance(member, FunctionType) or not _is_special(name):
            found[f".{name}"] = member
    if issubclass(kind, BaseModel):
        found |= {f".<field {name}>": field.default for name, field in kind.model_fields.items()}
    return found


def _is_special(name: str) -> bool:
    """Python's own, or the bookkeeping of abc and enum."""
    return name.startswith("_") and name.endswith(("_", "_abc_impl"))
