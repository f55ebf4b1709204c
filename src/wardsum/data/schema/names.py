"""Names and levels: how they are spelled, compared and shown."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Annotated

from pydantic import BeforeValidator, Field

from wardsum.text import visible

MAX_NAME = 200
INEXACT = 1e15  # from here on, two codes may be one floating-point number


def spelled(value: object) -> str:
    """A value as a level: 1, 1.0 and "1" are the same."""
    if isinstance(value, float) and value.is_integer() and abs(value) < INEXACT:
        return str(int(value))
    return str(value)


def as_number(text: str | float) -> float | None:
    try:
        number = float(text)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def exact_number(text: str) -> float | None:
    """The number that a level spells, if no other code could spell it through rounding."""
    number = as_number(text)
    return number if number is not None and abs(number) < INEXACT else None


def name_key(name: str) -> str:
    """The same for "Patient ID" and "patient_id", which name one column."""
    return re.sub(r"[\s_'-]+", "", unicodedata.normalize("NFKC", name).casefold())


def name_finder(names: Collection[str]) -> Callable[[str], str | None]:
    """Finds a name as it is spelled, or else the only one of `names` that is alike."""
    alike: dict[str, str | None] = {}
    for name in names:
        key = name_key(name)
        alike[key] = None if key in alike else name
    return lambda name: name if name in names else alike.get(name_key(name))


def find_name(name: str, names: Collection[str]) -> str | None:
    return name if name in names else name_finder(names)(name)


def repeated(names: Iterable[str]) -> list[str]:
    return [name for name, count in Counter(names).items() if count > 1]


def listed(names: Iterable[object], limit: int = 12) -> str:
    """Quoted and safe to print, with the tail of a long list counted."""
    shown = [f"'{visible(str(name)[:MAX_NAME])}'" for name in names]
    rest = f" and {len(shown) - limit:,} more" if len(shown) > limit else ""
    return ", ".join(shown[:limit]) + rest


# People write levels = [1, 2, 3] as readily as ["1", "2", "3"].
_AS_TEXT = BeforeValidator(lambda value: spelled(value) if type(value) in (int, float) else value)
Name = Annotated[str, Field(min_length=1, max_length=MAX_NAME)]
Level = Annotated[Name, _AS_TEXT]
Spelling = Annotated[str, _AS_TEXT]
