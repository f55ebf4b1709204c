"""Whether a run has left its process as it found it, so that the next round may use it too.

This keeps honest code's rounds alike in a fresh process and a used one. It is no guard: code that
hides something for its next round gains only what `round.state` gives it.
"""

import ast
import builtins
import gc
import os
import sys
import threading
import warnings
import weakref
from collections.abc import Mapping, Sized
from types import ModuleType
from typing import Any

import numpy as np
import torch
from torch.nn.modules import module as layers
from torch.optim import optimizer

from wardsum.study.code.importing import LOADED, load_libraries
from wardsum.study.code.source import Code, module_of

_ABSENT = object()
_CACHES = {"__warningregistry__", "__slotnames__", "__annotations__"}
# A library's function with such a name changes a setting that may be kept anywhere.
_SETTERS = ("set_", "enable_", "disable_", "use_")


class Surroundings:
    """The library objects that the code names, and the settings, from before its first run."""

    def __init__(self, code: Code) -> None:
        load_libraries(code)
        self._own_modules = [LOADED, *(f"{LOADED}.{module_of(path)}" for path in code.files)]
        self._held = [(named, dict(_contents(named))) for named in _named_by(code)]
        names = (getattr(named, "__name__", "") for named, _ in self._held)
        self._names_a_setter = any(name.startswith(_SETTERS) for name in names)
        self._settings = _settings()
        gc.freeze()  # Each collection then looks only at what the runs have made.

    def are_unchanged(self) -> bool:
        return (
            not self._names_a_setter
            and _are_gone(self._own_modules)
            and _settings() == self._settings
            and all(_is_same(before, _contents(named)) for named, before in self._held)
        )


def _named_by(code: Code) -> list[object]:
    """What its imports lead to, through the attributes that it mentions anywhere."""
    nodes = [node for text in code.listing.values() for node in ast.walk(ast.parse(text))]
    words = {node.attr for node in nodes if isinstance(node, ast.Attribute)}
    words |= {part for name in code.imports for part in name.split(".")}
    packages = {name.partition(".")[0] for name in code.imports} & sys.modules.keys()
    found: list[Any] = [builtins, *(sys.modules[name] for name in packages)]
    seen = {*map(id, found), id(sys.modules)}
    for named in found:  # It grows meanwhile.
        contents = _contents(named)
        on_demand = contents.get("__all__", ()) if isinstance(named, ModuleType) else ()
        for word in words:
            if word in contents or word in on_demand:
                inner = contents[word] if word in contents else getattr(named, word, None)
                if id(inner) not in seen:
                    seen.add(id(inner))
                    found.append(inner)
    return found


def _contents(named: object) -> Mapping[Any, Any]:
    if isinstance(named, dict):
        return named
    if isinstance(named, list | set):
        return dict(enumerate(named))
    return getattr(named, "__dict__", {})


def _is_same(before: Mapping[Any, Any], after: Mapping[Any, Any]) -> bool:
    """On first use libraries load their own modules, and torch wraps an optimiser's `step`."""
    return before.keys() <= after.keys() and all(
        isinstance(value, ModuleType)
        or name in _CACHES
        or getattr(value, "__wrapped__", None) is before.get(name, _ABSENT)
        for name, value in after.items()
        if before.get(name, _ABSENT) is not value
    )


def _settings() -> list[object]:
    hooks: tuple[Sized, ...] = (
        *(layers._global_forward_hooks, layers._global_forward_pre_hooks),
        *(layers._global_backward_hooks, layers._global_backward_pre_hooks),
        *(optimizer._global_optimizer_pre_hooks, optimizer._global_optimizer_post_hooks),
    )
    return [
        torch.get_default_dtype(),
        torch.get_default_device(),
        torch.get_num_threads(),
        torch.get_float32_matmul_precision(),
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.is_anomaly_enabled(),
        torch.are_deterministic_algorithms_enabled(),
        torch.backends.mkldnn.enabled,
        list(map(len, hooks)),
        np.geterr(),
        list(warnings.filters),
        dict(os.environ),
        os.getcwd(),  # noqa: PTH109
        threading.active_count(),
    ]


def _are_gone(own_modules: list[str]) -> bool:
    """Any function, class or hook that the code left with a library holds on to all of them."""
    modules = [weakref.ref(sys.modules.pop(name)) for name in own_modules if name in sys.modules]
    gc.collect()
    return not any(module() for module in modules)
