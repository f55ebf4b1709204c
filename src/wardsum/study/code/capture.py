"""From a researcher's functions to files of source that an owner can read.

Only what the functions reach is taken, from a file or a notebook alike, so the rest of the
researcher's script is neither shown nor run. The text is then run and compared with what this
process holds. A value that differs is set at the end of the main file, or the study is refused.
"""

import ast
import inspect
import sys
from collections.abc import Callable, Iterator
from functools import partial
from types import FunctionType
from typing import Any

import torch

from wardsum.errors import refuse_all
from wardsum.record import explained
from wardsum.study.code.contents import class_members, fingerprint, parts
from wardsum.study.code.draft import Draft
from wardsum.study.code.gathering import Gatherer, cannot_travel
from wardsum.study.code.importing import Program
from wardsum.study.code.origins import is_own, locate_function
from wardsum.study.code.source import Code
from wardsum.study.code.spelling import Speller, UnspellableError

_ABSENT = object()


def capture(model: Callable[..., Any], train: Callable[..., Any]) -> Code:
    """One error lists everything that cannot be sent."""
    gatherer = Gatherer()
    names = gatherer.entry(model, "build_model"), gatherer.entry(train, "train_model")
    already_set: set[tuple[str, str]] = set()
    while True:
        with explained("The study's code", "Send less: keep data out of the code's globals."):
            code = Code(
                source=gatherer.main.text,
                model=names[0],
                train=names[1],
                files={d.path: d.text for name, d in sorted(gatherer.drafts.items()) if name},
            )
        differing = [] if gatherer.problems else _differences(gatherer, code)
        for draft, path, value in differing:
            if "<" in path or (draft.module, path) in already_set:
                gatherer.problems.append(
                    f"{path} holds something other here than its source gives. "
                    "Set it where it is defined, from values that do not change afterwards."
                )
            else:
                already_set.add((draft.module, path))
                _set_afterwards(gatherer, draft, path, value)
        if gatherer.problems or not differing:
            break
    refuse_all(
        "Sites could not run the code as this process holds it:",
        list(dict.fromkeys([*gatherer.problems, *_changes_to_libraries(gatherer)])),
        "docs/training-code.md says what can be sent.",
    )
    return code


def _differences(gatherer: Gatherer, code: Code) -> list[tuple[Draft, str, object]]:
    """Each live value that running the text does not give, with the expression that holds it."""
    try:
        with torch.random.fork_rng(devices=[]):
            modules = Program(code).modules
    except Exception as error:
        gatherer.problems.append(f"Its files fail to load: {type(error).__name__}: {error}")
        return []
    found = []
    for draft in gatherer.drafts.values():
        for name, value in draft.bound.items():
            live = dict(parts(name, value))
            loaded = dict(parts(name, vars(modules[draft.module]).get(name)))
            # A definition is lifted out of the function around it, whose variables become globals.
            paths = [p for p in live | loaded if "<" not in p or (p in live and p in loaded)]
            replaced = "?"
            for path in sorted(paths):
                here, there = live.get(path, _ABSENT), loaded.get(path, _ABSENT)
                if not path.startswith(replaced) and fingerprint(here) != fingerprint(there):
                    found.append((draft, path, here))
                    replaced = f"{path}."
    # What is imported under several names is set once, where it is defined.
    return [(d, path, v) for d, path, v in found if "." not in path or _defines(d, path)]


def _defines(draft: Draft, path: str) -> bool:
    return path.partition(".")[0] in draft.statements


def _set_afterwards(gatherer: Gatherer, draft: Draft, path: str, value: object) -> None:
    main = gatherer.main
    spell = Speller(partial(gatherer.name_of, main))
    target = path if draft is main else f"{spell(sys.modules[draft.module])}.{path}"
    try:
        main.closing.append(f"del {target}" if value is _ABSENT else f"{target} = {spell(value)}")
    except UnspellableError as error:
        gatherer.problems.append(cannot_travel(path, error))


def _changes_to_libraries(gatherer: Gatherer) -> Iterator[str]:
    """A site has its own copy of an installed class, without what was set on this one."""
    if torch.get_default_dtype() != torch.float32:
        yield "torch's default dtype was set here, and sites keep float32. Give layers a dtype."
    reached = [
        *gatherer.installed,
        *(v for d in gatherer.drafts.values() for v in d.bound.values()),
    ]
    classes = {base for value in reached if isinstance(value, type) for base in value.__mro__}
    for kind in sorted((kind for kind in classes if not is_own(kind)), key=str):
        members = class_members(kind)
        changed = [name for name, member in members.items() if _is_patch(member)]
        if kind.__module__.startswith("wardsum.learning.models"):
            written = class_members(_as_written(kind))
            changed += [
                name
                for name, member in members.items()
                if fingerprint(member) != fingerprint(written.get(name, _ABSENT))
            ]
        for name in changed:
            yield (
                f"{kind.__name__}{name} was set here, and sites have their own {kind.__name__}. "
                "Set it in a subclass."
            )


def _is_patch(member: object) -> bool:
    """Methods that a library generates have no file."""
    if not (isinstance(member, FunctionType) and is_own(member)):
        return False
    return locate_function(member) is not None


def _as_written(kind: type) -> type:
    namespace = dict(vars(sys.modules[kind.__module__]))
    tree = ast.parse(inspect.getsource(sys.modules[kind.__module__]))
    tree.body = [node for node in tree.body if getattr(node, "name", "") == kind.__name__]
    exec(compile(tree, inspect.getfile(kind), "exec"), namespace)
    written: type = namespace[kind.__name__]
    return written
