"""The plain worker, whose child stays unless a run sets `os.leave`."""

import os

from plain_worker import warm_up, work

__all__ = ["warm_up", "watch", "work"]


def watch(parts):
    return lambda: not hasattr(os, "leave")
