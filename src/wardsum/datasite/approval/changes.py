"""How a request differs from the one that it replaces. `changes` are safe to show as they are.

Both requests' own statements are compared, and then every field, so that no method is named here
and a change that no statement mentions still shows.
"""

import difflib
from collections.abc import Iterator, Mapping
from datetime import UTC, timedelta
from itertools import zip_longest
from typing import Any

from wardsum.datasite.store.requests import Entry
from wardsum.study.request import Request
from wardsum.text import exact, visible

# Keys are made anew for every request, and the statements give their size. The end and the code
# are compared in their own ways.
_NOT_COMPARED: dict[str, Any] = {
    **dict.fromkeys(("researcher_key", "expires", "replaces", "source"), True),
    "carriage": {"modulus": True, "key": True, "each": {"modulus"}},
    "model": {"code": {"source", "files"}},
}
# A part with more changes than this, such as a traced graph, gets one line that says where.
_MOST_LINES = 20


def changes(earlier: tuple[Entry, Request], later: tuple[Entry, Request]) -> dict[str, list[str]]:
    before, after = _statements(*earlier), _statements(*later)
    found = {title: list(_reworded(before[title], after[title])) for title in after}
    old, new = (request.terms.model_dump(exclude=_NOT_COMPARED) for _, request in (earlier, later))
    found["Settings"] = list(_differences([], old, new))
    return {title: [*map(visible, lines)] for title, lines in found.items() if lines}


def code_diff(earlier: Request, later: Request) -> str:
    """Hidden characters are still in it, so that a page can mark them as it spells them out."""
    before, after, lines = earlier.terms.files, later.terms.files, []
    for path in before | after:
        # Compared before they are spelled out, since then a character and its spelling are alike.
        old, new = (side.get(path, "").split("\n") for side in (before, after))
        if old != new or (path in before) != (path in after):
            lines += [f"@ {exact(path)}", *list(difflib.unified_diff(old, new, lineterm=""))[2:]]
    return "\n".join(lines)


def _statements(entry: Entry, request: Request) -> dict[str, list[str]]:
    end = request.terms.expires
    days = round((end - entry.received) / timedelta(1), 1)
    cost = "Not worked out." if request.delta else "Unbounded, since no noise is added."
    return {
        "Which patients and columns": [*request.patients_and_columns(), *request.limits_on_rows()],
        "What will leave": request.what_leaves(),
        "To whom": request.protection(),
        "What it costs": [cost if entry.epsilon is None else f"ε = {entry.epsilon:.3g}."],
        "How long it lasts": [f"{days:g} days, until {end.astimezone(UTC):%Y-%m-%d}."],
    }


def _reworded(before: list[str], after: list[str]) -> Iterator[str]:
    matcher = difflib.SequenceMatcher(None, before, after)
    for tag, start, end, new_start, new_end in matcher.get_opcodes():
        if tag != "equal":
            for old, new in zip_longest(before[start:end], after[new_start:new_end]):
                pair = {"Was": old, "Now": new}
                yield from (f"{when}: {line}" for when, line in pair.items() if line)


def _differences(path: list[str], old: Any, new: Any) -> Iterator[str]:
    if old == new:
        return
    where, before, after = ", ".join(path), _parts(old), _parts(new)
    if before is None or after is None:
        yield f"{where}: was {_words(old)}, now {_words(new)}."
        return
    kept = [name for name in before if name in after]
    if isinstance(old, Mapping) and len(before.keys() ^ after.keys()) <= _MOST_LINES:
        kept = list(before | after)  # A field may be left out where it has its usual value.
    else:
        for verb, names in [("removed", before), ("added", after)]:
            if others := [name for name in names if name not in kept]:
                yield f"{where}: {verb} {', '.join(others)}."
        if kept != [name for name in after if name in before]:
            yield f"{where}: the order has changed."
    each = {
        name: list(_differences([*path, name], before.get(name), after.get(name))) for name in kept
    }
    if len(path) > 1 and sum(map(len, each.values())) > _MOST_LINES:
        yield f"{where}: changed in {', '.join(name for name in kept if each[name])}."
    else:
        yield from (line for lines in each.values() for line in lines)


def _parts(value: Any) -> dict[str, Any] | None:
    """A record's fields, or a list's records, by name. None for a plain value."""
    if isinstance(value, Mapping):
        return {str(name): part for name, part in value.items()}
    if not (isinstance(value, list | tuple) and all(isinstance(v, Mapping) for v in value)):
        return None
    named = {part.get("name") or part.get("email"): part for part in value}
    if None in named or len(named) < len(value):
        return {f"no. {place}": part for place, part in enumerate(value, 1)}
    return named


def _words(value: Any) -> str:
    if isinstance(value, bytes):
        return value[:8].hex()
    if isinstance(value, bool):
        return "yes" if value else "no"
    if isinstance(value, str):
        return f"“{value}”"
    if value is None or value in ((), [], {}):
        return "none"
    if not isinstance(value, Mapping | list | tuple):
        return str(value)
    if isinstance(value, Mapping):
        parts = [f"{name} {_words(part)}" for name, part in value.items() if part is not None]
    else:
        parts = [*map(_words, value)]
    nested = isinstance(value, Mapping) or isinstance(value[0], Mapping)
    if nested and len(", ".join(parts)) > 50 * _MOST_LINES:
        return f"a structure of {len(parts):,} parts"
    return f"({', '.join(parts)})"
