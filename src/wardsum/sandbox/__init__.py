"""Runs untrusted code, in a fresh confined child of a warmed fork server.

In the site's agent: `client` (the API), `launcher` (the server's process), `supervisor` (one run),
and `residents` (the children that stay for another).
Without `fork`, for the user's own code: `spawned`.
In the server and its children: `server`, `child`, `confinement`, `syscalls`, `files`, `memory`
and `libraries`.
"""

from wardsum.sandbox.client import Sandbox
from wardsum.sandbox.limits import Limits, Outcome, SandboxFault, Stopped
from wardsum.sandbox.paths import readable
from wardsum.sandbox.probe import confinement_problem

__all__ = [
    "Limits",
    "Outcome",
    "Sandbox",
    "SandboxFault",
    "Stopped",
    "confinement_problem",
    "readable",
]
