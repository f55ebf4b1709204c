"""Runs untrusted code, each time in a fresh confined child of a warmed fork server.

In the site's agent: `client` (the API), `launcher` (the server's process), `supervisor` (one run).
In the server and its children: `server`, `child`, `confinement`, `syscalls`, `memory`, `libraries`.
"""

from wardsum.datasite.sandbox.client import Sandbox
from wardsum.datasite.sandbox.limits import Limits, Outcome
from wardsum.datasite.sandbox.paths import readable
from wardsum.datasite.sandbox.probe import confinement_problem

__all__ = ["Limits", "Outcome", "Sandbox", "confinement_problem", "readable"]
