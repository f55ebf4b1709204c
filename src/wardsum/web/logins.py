"""The people who may log in, and their Argon2id password hashes."""

import re
import secrets
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Literal

from cryptography.exceptions import InvalidKey
from cryptography.hazmat.primitives.kdf.argon2 import Argon2id

from wardsum.errors import WardsumError
from wardsum.files import locked, private_folder, write_durably
from wardsum.record import Record, explained
from wardsum.text import visible

FIRST_NAMES = {"site": "owner", "researcher": "researcher"}
SHORTEST_PASSWORD = 15

# The audit log gives these names to the software itself.
_RESERVED = ("site", "policy")
# No two of these look alike, and twenty of them hold 99 bits.
_ALPHABET = "abcdefghjkmnpqrstuvwxyz23456789"


class Login(Record):
    name: str
    hash: str
    has_first_password: bool = False


class _Stored(Record):
    format: Literal[1] = 1
    logins: tuple[Login, ...] = ()


class Logins:
    def __init__(self, home: Path) -> None:
        self._folder = home / "console"
        self._file = self._folder / "logins.json"
        self.first_password_file = self._folder / "first-password"

    def all(self) -> tuple[Login, ...]:
        if not self._file.exists():
            return ()
        with explained(str(self._file), "Delete it, and add the logins again."):
            return _Stored.model_validate_json(self._file.read_bytes()).logins

    def find(self, name: str) -> Login | None:
        return next((login for login in self.all() if folded(login.name) == folded(name)), None)

    def check(self, name: str, password: str) -> Login | None:
        if not (login := self.find(name)):
            _hashed(password)  # An unknown name takes as long as a wrong password.
            return None
        try:
            Argon2id.verify_phc_encoded(_encoded(password), login.hash)
        except InvalidKey:
            return None
        return login

    def set_up(self, name: str) -> str | None:
        """Make the first login and return its password, unless there have ever been logins."""
        if self._file.exists():
            return None
        with self._changing() as logins:
            if logins:
                return None
            password = _generated()
            write_durably(self.first_password_file, f"{password}\n".encode())
            logins.append(Login(name=name, hash=_hashed(password), has_first_password=True))
        return password

    def add(self, name: str) -> str:
        """Returns the new password."""
        name = unicodedata.normalize("NFKC", name).strip()
        plain = re.fullmatch(r"\w[\w .'-]{0,63}", name) and visible(name) == name
        if not plain or folded(name) in _RESERVED:
            raise WardsumError(
                f"{name!r} cannot name a login.",
                "Give a person's name: up to 64 letters, digits, spaces and . ' - _",
            )
        with self._changing() as logins:
            if self.find(name):
                raise WardsumError(f"There is a login {name!r}.", "`login reset` renews it.")
            logins.append(Login(name=name, hash=_hashed(password := _generated())))
        return password

    def reset(self, name: str, password: str | None = None) -> str:
        """Give it this password, or a generated one. Its sessions end."""
        password = _generated() if password is None else password
        if len(password) < SHORTEST_PASSWORD:
            raise WardsumError(
                f"The new password has fewer than {SHORTEST_PASSWORD} characters.",
                "Choose a longer one, such as four unrelated words.",
            )
        with self._changing() as logins:
            login = self._get(name)
            logins[logins.index(login)] = Login(name=login.name, hash=_hashed(password))
        return password

    def remove(self, name: str) -> None:
        with self._changing() as logins:
            logins.remove(self._get(name))

    def _get(self, name: str) -> Login:
        if login := self.find(name):
            return login
        raise WardsumError(f"There is no login {name!r}.", "`login list` gives the names.")

    @contextmanager
    def _changing(self) -> Iterator[list[Login]]:
        with locked(private_folder(self._folder) / "logins.lock"):
            logins = list(self.all())
            yield logins
            write_durably(self._file, _Stored(logins=tuple(logins)).to_bytes())
            if not any(login.has_first_password for login in logins):
                self.first_password_file.unlink(missing_ok=True)


def folded(name: str) -> str:
    """The same for every spelling of one login's name."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def _generated() -> str:
    return "-".join("".join(secrets.choice(_ALPHABET) for _ in range(5)) for _ in range(4))


def _encoded(password: str) -> bytes:
    return unicodedata.normalize("NFKC", password).encode(errors="surrogatepass")


def _hashed(password: str) -> str:
    # OWASP's least costs for Argon2id: 19 MiB, two passes, one lane.
    argon = Argon2id(
        salt=secrets.token_bytes(16), length=32, iterations=2, lanes=1, memory_cost=19 * 1024
    )
    return argon.derive_phc_encoded(_encoded(password))
