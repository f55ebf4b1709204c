"""Seeded faults. Each lets some messages pass, then strikes at the next one of its route."""

import random
import threading
import time
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial

from .machines import Machine
from .proxy import Message, Proxy, Reply

ROLES = ("site", "researcher", "aggregator")
_STOPS = ("kill", "power cut")
KINDS = (
    *(f"{stop} {role}" for stop in _STOPS for role in ROLES),
    "drop request",
    "drop reply",
    "repeat",
    "reorder",
    "full disk",
    "partition",
)
_WRITES = ("PUT /slot", "PUT /sum", "PUT /contribution", "DELETE /sum")
_READS = ("GET /listing", "GET /slot", "GET /sum")


@dataclass(frozen=True)
class Fault:
    kind: str
    route: str
    gap: int  # messages that pass first
    victim: str
    # When a party stops: before the message arrives, before its reply does, or just after that.
    moment: str
    share: float  # of the longest delay or duration
    source: str | None = None  # the address whose message it awaits; by default, any


def plan(seed: int, machines: dict[str, Sequence[str]]) -> Iterator[Fault]:
    """Every run of twelve has one of each kind. `machines` are the names, by role."""
    draw = random.Random(seed)
    while True:
        for kind in draw.sample(KINDS, len(KINDS)):
            role = kind.split()[-1] if kind.startswith(_STOPS) else draw.choice(ROLES)
            route = draw.choice(_WRITES if kind in ("repeat", "reorder") else _WRITES + _READS)
            victim, moment = (
                draw.choice(machines[role]),
                draw.choice(("before", "between", "after")),
            )
            yield Fault(kind, route, draw.randrange(6), victim, moment, draw.random())


def at_submit(faults: Iterator[Fault], source: str) -> Iterator[Fault]:
    """Those that spare the sites, aimed at the request or at the reading of a catalog before it."""
    for fault in faults:
        if fault.victim in ("researcher", "aggregator"):
            route = "PUT /slot" if fault.route in _WRITES else "GET /slot"
            yield replace(fault, route=route, gap=0, source=source)


class Saboteur:
    def __init__(self, proxy: Proxy, machines: Sequence[Machine]) -> None:
        self._proxy, self._machines = proxy, {machine.name: machine for machine in machines}
        self.waiting = deque[Fault]()
        self.struck, self.struck_submit = Counter[str](), Counter[str]()
        self.armed = False
        self._lock, self._passed = threading.Lock(), 0
        self._held: list[tuple[int, Message]] = []
        self._lasting: list[threading.Timer] = []

    def relay(self, message: Message) -> Reply | None:
        fault, overdue = self._due(message)
        reply = self._strike(fault, message) if fault else self._proxy.deliver(message)
        for late in overdue:
            self._proxy.deliver(late)
        return reply

    def rest(self) -> None:
        """Strike no more, and let the faults that last run their course."""
        with self._lock:
            self.armed = False
        while self._lasting:
            self._lasting.pop().join()

    def _due(self, message: Message) -> tuple[Fault | None, list[Message]]:
        with self._lock:
            self._passed += 1
            overdue = [late for left, late in self._held if not left]
            self._held = [(left - 1, late) for left, late in self._held if left]
            fault = self.waiting[0] if self.armed and self.waiting else None
            if not (fault and fault.route == message.route and self._passed > fault.gap):
                return None, overdue
            if fault.source not in (None, message.source):
                return None, overdue
            if fault.kind.startswith(_STOPS) and not self._machines[fault.victim].running:
                return None, overdue
            if fault.kind == "reorder":
                # Its sender tries again, and this copy arrives up to two rounds late.
                self._held.append((int(40 * fault.share) + 2, message))
            self._passed = 0
            (self.struck_submit if fault.source else self.struck)[fault.kind] += 1
            return self.waiting.popleft(), overdue

    def _strike(self, fault: Fault, message: Message) -> Reply | None:
        victim, deliver = self._machines[fault.victim], self._proxy.deliver
        print(f"{time.strftime('%X')} {fault} at {message.target}", flush=True)
        cut_power = partial(victim.cut_power, keep_names=fault.gap % 2 == 0)
        stop = cut_power if fault.kind.startswith("power cut") else victim.kill
        match fault.kind:
            case "drop request" | "reorder":
                return None
            case "drop reply":
                deliver(message)
                return None
            case "repeat":
                deliver(message)
            case "full disk" | "partition":
                outage = ExitStack()
                outage.enter_context(
                    victim.cut_off() if fault.kind == "partition" else victim.disk_full()
                )
                self._later(1 + 4 * fault.share, outage.close)
            case _ if fault.moment == "before":
                stop()
            case _ if fault.moment == "between":
                reply = deliver(message)
                stop()
                return None if victim.name == "aggregator" else reply
            case _:
                self._later(0.2 * fault.share, stop)
        return deliver(message)

    def _later(self, seconds: float, action: Callable[[], None]) -> None:
        timer = threading.Timer(seconds, action)
        timer.start()
        self._lasting.append(timer)
