"""Runs the source in a part, and returns the `result` that it sets."""


def warm_up():
    pass


def work(parts):
    scope = {"parts": parts, "result": b""}
    exec(bytes(parts["source"]), scope)
    result = scope["result"]
    return result if isinstance(result, bytes) else repr(result).encode()
