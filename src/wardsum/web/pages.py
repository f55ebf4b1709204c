"""What a role's pages are written against. `app` puts every one of them behind a login."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Generic, TypeVar
from urllib.parse import quote

from starlette.datastructures import FormData, QueryParams
from starlette.responses import Response

from wardsum.errors import WardsumError

FORM_BYTES = 1 << 16

Subject = TypeVar("Subject")


class PageError(WardsumError):
    def __init__(self, status: int, cause: str, remedy: str) -> None:
        super().__init__(cause, remedy)
        self.status = status


@dataclass(frozen=True)
class Visit:
    query: QueryParams
    form: FormData

    def text(self, name: str) -> str:
        """A field of the form; empty if it is absent or a file."""
        value = self.form.get(name)
        # A browser sends every line break as two characters.
        return value.replace("\r\n", "\n") if isinstance(value, str) else ""

    def number(self, name: str) -> int:
        """A count in the address; 0 if it is absent or no count."""
        digits = self.query.get(name, "")
        return int(digits) if digits.isdecimal() and len(digits) < 13 else 0


@dataclass(frozen=True)
class Page:
    template: str
    shown: Mapping[str, Any] = field(default_factory=dict)
    problem: WardsumError | None = None


@dataclass(frozen=True)
class Redirect:
    path: str
    notice: str = ""


Reply = Page | Redirect | Response
Handler = Callable[..., Reply]


@dataclass(frozen=True)
class Action:
    method: str
    path: str
    handler: Handler
    most_bytes: int = FORM_BYTES

    def matches(self, path: str) -> bool:
        return bool(re.fullmatch(re.sub(r"{\w+}", "[^/]+", self.path), path))


class Pages(list[Action]):
    """A handler takes the console's subject, the `Visit`, and the path's parameters."""

    def get(self, path: str) -> Callable[[Handler], Handler]:
        return lambda handler: self._add(Action("GET", path, handler))

    def post(self, path: str, most_bytes: int = FORM_BYTES) -> Callable[[Handler], Handler]:
        return lambda handler: self._add(Action("POST", path, handler, most_bytes))

    def _add(self, action: Action) -> Handler:
        self.append(action)
        return action.handler


@dataclass(frozen=True)
class Console(Generic[Subject]):
    title: str
    package: str  # whose `templates` folder holds the pages, and `layout.html` the navigation
    actions: list[Action]
    subject: Callable[[str], Subject]  # given the login's name
    everywhere: Callable[[], Mapping[str, Any]] = dict


def attachment(name: str) -> dict[str, str]:
    """Headers with which a browser saves a file, and never shows or runs it."""
    return {
        "content-type": "application/octet-stream",
        "content-disposition": f"attachment; filename*=UTF-8''{quote(name, safe='')}",
    }
