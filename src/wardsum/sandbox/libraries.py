"""Readies the warmed server's libraries for a child that has one thread and may have no files."""

import contextlib
import importlib
import sys

# What each library imports only when an everyday call needs it, such as printing a tensor.
_LOADED_ON_FIRST_USE = {
    "numpy": "char fft ma polynomial random rec strings",
    "pandas": "core.methods.to_dict core.reshape.reshape io.formats.csvs io.formats.string",
    "torch": "_subclasses.schema_check_mode utils.serialization.config",
    "wardsum.study": "definition",
}


def prepare() -> None:
    for library, modules in _LOADED_ON_FIRST_USE.items():
        if library in sys.modules:
            for module in modules.split():
                with contextlib.suppress(ImportError):  # Not every release has each.
                    importlib.import_module(f"{library}.{module}")
    if "numpy" in sys.modules:
        # scikit-learn finds its thread pools with this. Have it ask the loader instead of /proc.
        vars(importlib.import_module("threadpoolctl"))["_HAS_PROCFS"] = False
    if "torch" in sys.modules:
        # OpenMP ends the process when it cannot start a thread.
        vars(sys.modules["torch"])["set_num_threads"] = lambda count: None
