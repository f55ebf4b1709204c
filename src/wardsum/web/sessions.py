"""Who is logged in, and how often a password may be guessed. Both last until the server stops."""

import math
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field

from wardsum.web.logins import Login, Logins, folded
from wardsum.web.pages import PageError

IDLE_SECONDS, LONGEST_SECONDS = 3600, 12 * 3600
WINDOW_SECONDS, FAILURES_FOR_A_NAME, FAILURES_FROM_AN_ADDRESS = 300, 5, 20


@dataclass
class Session:
    login: Login
    began: float
    used: float
    token: str = field(default_factory=secrets.token_urlsafe)
    csrf: str = field(default_factory=secrets.token_urlsafe)
    notice: str = ""
    lost: str = ""  # says that a form came after the last session had ended


class Sessions:
    def __init__(self, logins: Logins, clock: Callable[[], float] = time.time) -> None:
        self.logins, self._clock = logins, clock
        self._open: dict[str, Session] = {}
        self._failures: deque[tuple[float, str, str]] = deque()
        # One check at a time, so that parallel guesses neither beat the count nor fill the memory.
        self._checking = threading.Lock()

    def check(self, name: str, password: str, address: str) -> Login:
        guessed = folded(name[:200])
        with self._checking:
            if wait := self._wait(guessed, address):
                raise PageError(
                    429,
                    "There have been too many wrong passwords.",
                    f"Try again in {math.ceil(wait / 60)} min.",
                )
            if login := self.logins.check(guessed, password):
                return login
            self._failures.append((self._clock(), guessed, address))
        raise PageError(
            403, "The name or the password is wrong.", "Try again, or ask for a new password."
        )

    def open(self, login: Login) -> Session:
        for session in list(self._open.values()):
            if self._has_expired(session):
                self.close(session)
        session = Session(login, self._clock(), self._clock())
        self._open[session.token] = session
        return session

    def find(self, token: str, *, active: bool = True) -> Session | None:
        """A page that refreshes itself is not `active`, and so keeps nobody logged in."""
        session = self._open.get(token)
        if not session or self._has_expired(session) or session.login not in self.logins.all():
            return None
        if active:
            session.used = self._clock()
        return session

    def close(self, session: Session) -> None:
        self._open.pop(session.token, None)

    def _has_expired(self, session: Session) -> bool:
        return self._clock() > min(session.used + IDLE_SECONDS, session.began + LONGEST_SECONDS)

    def _wait(self, name: str, address: str) -> float:
        start = self._clock() - WINDOW_SECONDS
        while self._failures and self._failures[0][0] <= start:
            self._failures.popleft()
        limits = [
            ([at for at, who, _ in self._failures if who == name], FAILURES_FOR_A_NAME),
            ([at for at, _, where in self._failures if where == address], FAILURES_FROM_AN_ADDRESS),
        ]
        return max(
            (times[-most] - start for times, most in limits if len(times) >= most), default=0
        )
