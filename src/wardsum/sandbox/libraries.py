"""Readies the server's libraries for a child that starts no process and may have no files."""

import contextlib
import ctypes
import functools
import importlib
import inspect
import os
import pkgutil
import sys
from collections.abc import Mapping
from typing import Any

# What each library imports only when an everyday call needs it, such as printing a tensor.
_LOADED_ON_FIRST_USE = {
    "numpy": "char fft ma polynomial random rec strings",
    "pandas": "core.methods.to_dict core.reshape.reshape io.formats.csvs io.formats.string",
    "torch": "_subclasses.schema_check_mode utils.serialization.config",
    "wardsum.study": "definition",
}

# Without Landlock a child can import nothing, so it has these and whatever the worker loaded.
_STANDARD = (
    "bisect cmath collections concurrent.futures.thread contextlib copy csv dataclasses datetime "
    "decimal enum fractions functools hashlib heapq io itertools json logging math numbers "
    "operator queue random re statistics string struct textwrap threading typing warnings"
)
_SCIENTIFIC = {
    "scipy": "fft integrate interpolate linalg ndimage optimize signal sparse special stats",
    "sklearn": (
        "calibration cluster compose decomposition ensemble feature_selection impute linear_model "
        "metrics mixture model_selection naive_bayes neighbors neural_network pipeline "
        "preprocessing svm tree"
    ),
    "monai": "inferers losses networks.nets transforms",
    "transformers.models": (
        "dinov2.modeling_dinov2 efficientnet.modeling_efficientnet "
        "mobilenet_v2.modeling_mobilenet_v2 resnet.modeling_resnet"
    ),
}

# A DataLoader's settings for doing its work in the calling process.
_NO_WORKERS = {
    "num_workers": 0,
    "timeout": 0,
    "prefetch_factor": None,
    "persistent_workers": False,
    "multiprocessing_context": None,
}

_granted_threads = 1


def prepare(files: bool) -> None:
    _load({name: parts for name, parts in _LOADED_ON_FIRST_USE.items() if name in sys.modules})
    _miss_absent_files_in_utime()
    if not files:
        _load_all_that_code_may_import()
    if "numpy" in sys.modules:
        # scikit-learn finds its thread pools with this. Have it ask the loader instead of /proc.
        vars(importlib.import_module("threadpoolctl"))["_HAS_PROCFS"] = False
    if torch := sys.modules.get("torch"):
        _keep_within_grant(torch)
        _keep_workers_inside(torch.utils.data.DataLoader)


def load_for_gpu() -> None:
    """In place of a warm-up, which would start CUDA. That does not survive a fork."""
    with contextlib.suppress(OSError):  # The run will say that there is no driver.
        ctypes.CDLL("libcuda.so.1")
    if "torch" in sys.modules:
        importlib.import_module("torch._dynamo")  # Every optimiser imports it.


def grant_threads(count: int) -> None:
    """In a child, once it is confined."""
    global _granted_threads
    _granted_threads = count
    if torch := sys.modules.get("torch"):
        torch.set_num_threads(count)


def _load(libraries: Mapping[str, str]) -> None:
    for library, modules in libraries.items():
        for module in modules.split():
            with contextlib.suppress(ImportError):  # Not every release has each.
                importlib.import_module(f"{library}.{module}")


def _load_all_that_code_may_import() -> None:
    for name in _STANDARD.split():
        importlib.import_module(name)
    if learning := sys.modules.get("wardsum.learning"):
        _load(_SCIENTIFIC)
        for module in pkgutil.walk_packages(learning.__path__, "wardsum.learning."):
            with contextlib.suppress(ImportError):  # It needs an extra.
                importlib.import_module(module.name)


def _miss_absent_files_in_utime() -> None:
    """The filter fakes its success, from which `Path.touch` would conclude that a file exists."""
    utime = os.utime

    def checked(path: Any, *arguments: Any, **options: Any) -> None:
        place = {name: value for name, value in options.items() if name not in ("times", "ns")}
        os.stat(path, **place)  # noqa: PTH116
        utime(path, *arguments, **options)

    vars(os)["utime"] = checked


def _keep_within_grant(torch: Any) -> None:
    """OpenMP ends the process when it cannot start a thread."""
    set_num_threads = torch.set_num_threads

    def within_grant(count: int) -> None:
        if _granted_threads > 1:
            set_num_threads(min(count, _granted_threads))

    torch.set_num_threads = within_grant


def _keep_workers_inside(loader: Any) -> None:
    initialise, signature = loader.__init__, inspect.signature(loader.__init__)

    @functools.wraps(initialise)
    def without_workers(*arguments: Any, **options: Any) -> None:
        initialise(**signature.bind(*arguments, **options).arguments | _NO_WORKERS)

    loader.__init__ = without_workers
