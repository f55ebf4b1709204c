"""Runs the source in a part, and returns the `result` that it sets."""

import importlib


def warm_up():
    for name in ("ctypes", "fcntl", "mmap", "resource", "signal", "socket", "threading", "time"):
        importlib.import_module(name)


def work(parts):
    scope = {"parts": parts, "result": b""}
    exec(bytes(parts["source"]), scope)
    result = scope["result"]
    return result if isinstance(result, bytes) else repr(result).encode()
