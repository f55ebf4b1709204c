"""Writing a live value as an expression that makes it again."""

import datetime
import inspect
import logging
import math
import re
import typing
from argparse import Namespace
from collections import Counter, OrderedDict, defaultdict, deque, namedtuple
from collections.abc import Callable, Iterable, Mapping
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import partial
from keyword import iskeyword
from pathlib import Path, PurePath
from types import MethodDescriptorType, MethodType, ModuleType, SimpleNamespace, UnionType
from typing import Any

import numpy as np
import torch
from pydantic import BaseModel

from wardsum.study.code.contents import fingerprint
from wardsum.study.code.origins import is_own, public_home

MAX_VALUES = 4096
_WIDTH = 88

# Gives the name under which the file at hand knows a module, class or function.
Namer = Callable[[Any], str]


class UnspellableError(Exception):
    """Its argument says what the value is, as in "a DataFrame"."""


def rebuilt(kind: Any, attributes: dict[str, object]) -> object:
    """An object with these attributes, made without running its `__init__`."""
    made = object.__new__(kind)
    for name, value in attributes.items():
        object.__setattr__(made, name, value)
    return made


def is_named(value: object) -> bool:
    """Whether it is known by a name, and is not made by an expression."""
    if isinstance(value, ModuleType | type) or inspect.isfunction(value) or public_home(value):
        return True
    may_wrap = callable(value) and not isinstance(value, MethodType)
    return may_wrap and is_own(getattr(value, "__wrapped__", None))


class Speller:
    def __init__(self, name_of: Namer) -> None:
        self._name_of = name_of
        self._within: list[int] = []

    def __call__(self, value: Any) -> str:
        if type(value) in (type(None), bool, int, str, bytes, range, type(...)):
            return repr(value)
        if type(value) is float:
            return repr(value) if math.isfinite(value) else f"float('{value}')"
        if is_named(value):
            return self._name_of(value)
        if id(value) in self._within:
            raise UnspellableError(f"a {type(value).__name__} that holds itself")
        self._within.append(id(value))
        try:
            for spell in (self._container, self._numeric, self._standard, self._annotation):
                if text := spell(value):
                    return text
            return self._instance(value)
        finally:
            self._within.pop()

    def call(self, function: Any, /, *arguments: object, **keywords: object) -> str:
        name = function if isinstance(function, str) else self._name_of(function)
        items = [self(argument) for argument in arguments]
        if all(map(_is_keyword, keywords)):
            items += [f"{key}={self(item)}" for key, item in keywords.items()]
        else:
            items.append(f"**{self(keywords)}")
        return _enclosed(f"{name}(", items, ")")

    def _container(self, value: Any) -> str | None:
        kind: Any = type(value)
        if kind is list:
            return _enclosed("[", map(self, value), "]")
        if kind is tuple:
            return (
                f"({self(value[0])},)" if len(value) == 1 else _enclosed("(", map(self, value), ")")
            )
        if kind is set:
            return _enclosed("{", sorted(map(self, value)), "}") if value else "set()"
        if kind is dict:
            return _enclosed("{", (f"{self(k)}: {self(v)}" for k, v in value.items()), "}")
        if kind is frozenset:
            return self.call(kind, set(value))
        if kind in (OrderedDict, Counter):
            return self.call(kind, dict(value))
        if isinstance(value, dict) and _makes(partial(kind, dict(value)), value):
            return self.call(kind, dict(value))
        if kind is defaultdict:
            return self.call(kind, value.default_factory, dict(value))
        if kind is deque:
            return self.call(kind, list(value), value.maxlen)
        if kind in (SimpleNamespace, Namespace):
            return self.call(kind, **vars(value))
        if isinstance(value, tuple) and hasattr(value, "_asdict"):
            return self.call(kind, **value._asdict())
        return None

    def _numeric(self, value: Any) -> str | None:
        if isinstance(value, torch.dtype):
            return str(value).replace("torch", self._name_of(torch))
        if isinstance(value, torch.device):
            return self.call(f"{self._name_of(torch)}.device", str(value))
        if isinstance(value, torch.Size):
            return self.call(f"{self._name_of(torch)}.Size", list(value))
        if isinstance(value, np.dtype):
            return self.call(f"{self._name_of(np)}.dtype", str(value))
        if isinstance(value, np.generic):
            return self.call(f"{self._name_of(np)}.{type(value).__name__}", value.item())
        if type(value) not in (np.ndarray, torch.Tensor):
            return None
        size = math.prod(value.shape)
        if size > MAX_VALUES:
            raise UnspellableError(f"an array of {size:,} values, where {MAX_VALUES:,} can be read")
        if isinstance(value, np.ndarray):
            text = self.call(f"{self._name_of(np)}.array", value.tolist(), dtype=str(value.dtype))
        elif value.requires_grad:
            raise UnspellableError("a tensor that is trained outside the model")
        else:
            text = self.call(f"{self._name_of(torch)}.tensor", value.tolist(), dtype=value.dtype)
        return text if size else f"{text}.reshape({tuple(value.shape)})"

    def _standard(self, value: Any) -> str | None:
        kind = type(value)
        if isinstance(value, Enum):
            if _is_keyword(value.name or ""):
                return f"{self(kind)}.{value.name}"
            return self.call(kind, value.value)
        if kind is partial:
            return self.call(kind, value.func, *value.args, **value.keywords)
        if kind is MethodType:
            return f"{self(value.__self__)}.{value.__name__}"
        if kind is MethodDescriptorType and value is getattr(torch.Tensor, value.__name__, kind):
            return f"{self(torch.Tensor)}.{value.__name__}"
        if kind in (complex, Decimal, Fraction):
            return self.call(kind, str(value))
        if isinstance(value, PurePath):
            return self.call(Path, str(value))
        if kind is slice:
            return self.call(kind, value.start, value.stop, value.step)
        if kind in (datetime.date, datetime.datetime):
            return self.call(f"{self(kind)}.fromisoformat", value.isoformat())
        if kind is re.Pattern:
            return self.call(f"{self(re)}.compile", value.pattern, value.flags)
        if isinstance(value, logging.Logger):
            return self.call(f"{self(logging)}.getLogger", value.name)
        return None

    def _annotation(self, value: Any) -> str | None:
        if isinstance(value, typing.TypeVar):
            return self.call(typing.TypeVar, value.__name__)
        if origin := typing.get_origin(value):
            items = [self(None if item is type(None) else item) for item in typing.get_args(value)]
            if origin is UnionType:
                return " | ".join(items)
            return _enclosed(f"{self(origin)}[", items, "]")
        return None

    def _instance(self, value: Any) -> str:
        """A call of its class, if that gives the same object again. Else attribute by attribute."""
        kind = type(value)
        arguments = _constructor_arguments(value)
        makers: dict[str, Callable[..., object]] = {"": kind}
        if isinstance(value, BaseModel):
            makers[".model_construct"] = kind.model_construct
        for suffix, make in makers.items():
            if _makes(partial(make, **arguments), value):
                return self.call(self(kind) + suffix, **arguments)
        attributes = _attributes(value)
        plain = is_own(kind) and not isinstance(value, torch.nn.Module)
        if plain and _makes(partial(rebuilt, kind, attributes), value):
            return self.call(rebuilt, kind, attributes)
        raise UnspellableError(f"a {kind.__name__}")


def _constructor_arguments(value: Any) -> dict[str, object]:
    if isinstance(value, BaseModel):
        return dict(value)
    try:
        parameters = inspect.signature(type(value)).parameters
    except (TypeError, ValueError):
        return {}
    held = {name: getattr(value, name) for name in parameters if hasattr(value, name)}
    if is_own(type(value)):
        return held
    return {k: v for k, v in held.items() if fingerprint(v) != fingerprint(parameters[k].default)}


def _attributes(value: object) -> dict[str, object]:
    slots = [name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ())]
    named = {name: getattr(value, name) for name in slots if hasattr(value, name)}
    return named | getattr(value, "__dict__", {})


def _makes(make: Callable[[], object], value: Any) -> bool:
    # An installed class is called only if it is plain settings: another might open or start things.
    harmless = is_own(type(value)) or isinstance(value, torch.nn.Module | BaseModel)
    if not (harmless or type(value).__module__.startswith(("torchvision.", "sklearn."))):
        return False
    try:
        with torch.random.fork_rng(devices=[]):
            return fingerprint(make()) == fingerprint(value)
    except Exception:  # The arguments were a guess.
        return False


def made_by_call(kind: type, spell: Speller) -> str | None:
    """A class that has no `class` statement."""
    if issubclass(kind, Enum):
        members: Mapping[str, Enum] = kind.__members__
        return spell.call(kind.__base__, kind.__name__, {k: v.value for k, v in members.items()})
    if kind.__base__ is tuple and hasattr(kind, "_fields"):
        defaults = list(vars(kind)["_field_defaults"].values())
        return spell.call(namedtuple, kind.__name__, kind._fields, defaults=defaults)
    return None


def _is_keyword(name: str) -> bool:
    return name.isidentifier() and not iskeyword(name)


def _enclosed(opening: str, items: Iterable[str], closing: str) -> str:
    """On one line if that is short, and else on filled lines."""
    items = list(items)
    if len(line := opening + ", ".join(items) + closing) <= _WIDTH and "\n" not in line:
        return line
    lines = [""]
    for item in items:
        if lines[-1] and len(lines[-1]) + len(item) > _WIDTH - 8:
            lines.append("")
        lines[-1] += f"{item}, "
    body = "\n".join(line.rstrip() for line in lines).replace("\n", "\n    ")
    return f"{opening}\n    {body}\n{closing}"
