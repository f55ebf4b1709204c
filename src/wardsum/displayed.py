"""Giving a class, a list or a dict a notebook's display, which loads only when it is shown."""

from collections.abc import Iterable, Mapping
from importlib import import_module
from typing import TypeVar

Key = TypeVar("Key")
Value = TypeVar("Value")


def html(view: str, shown: object) -> str:
    """`view` is a function of `wardsum.notebook.views`."""
    return str(getattr(import_module("wardsum.notebook.views"), view)(shown))


class DisplayedList(list[Value]):
    def __init__(self, view: str, items: Iterable[Value]) -> None:
        super().__init__(items)
        self._view = view

    def _repr_html_(self) -> str:
        return html(self._view, self)


class DisplayedDict(dict[Key, Value]):
    def __init__(self, view: str, items: Mapping[Key, Value]) -> None:
        super().__init__(items)
        self._view = view

    def _repr_html_(self) -> str:
        return html(self._view, self)
