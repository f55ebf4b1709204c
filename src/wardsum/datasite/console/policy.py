"""The policy as a form. Its fields come from `Policy`, and their words from the default's file."""

import hashlib
import re
from typing import Literal, NamedTuple, get_args, get_origin

from wardsum.bundled import bundled
from wardsum.datasite.console.datasets import dataset_of
from wardsum.datasite.site import Site
from wardsum.errors import WardsumError
from wardsum.record import explained
from wardsum.study.policy import Policy
from wardsum.web.pages import Page, PageError, Pages, Redirect, Reply, Visit

_FIELDS = {name: field for name, field in Policy.model_fields.items() if name != "version"}

pages = Pages()


class _Field(NamedTuple):
    name: str
    value: str
    choices: tuple[str, ...]


@pages.get("/policy")
@pages.get("/datasets/{name}/policy")
def policy(
    site: Site, visit: Visit, name: str | None = None, problem: WardsumError | None = None
) -> Reply:
    in_force = site.policy(name and dataset_of(site, name).name)
    # Values typed over a policy that has changed since would undo that change unseen.
    typed = visit.text("digest") == _digest(in_force)
    groups = [
        (words, [_field(f, visit.text(f) if typed else getattr(in_force, f)) for f in fields])
        for words, fields in _explanations()
    ]
    shown = {
        "dataset": name,
        "groups": groups,
        "digest": _digest(in_force),
        "with_own": [d.name for d in site.datasets.all() if site.records.has_own_policy(d.name)],
    }
    return Page("policy.html", shown, problem)


@pages.post("/policy")
@pages.post("/datasets/{name}/policy")
def set_policy(site: Site, visit: Visit, name: str | None = None) -> Reply:
    try:
        in_force = site.policy(name)
        if visit.text("digest") != _digest(in_force):
            raise PageError(409, "The policy has changed since you saw it.", "Read it again.")
        with explained("The policy", "Nothing was changed. Correct it."):
            wanted = in_force.changed(**{f: _value(f, visit.text(f)) for f in _FIELDS})
    except WardsumError as error:
        return policy(site, visit, name, error)
    page = f"/datasets/{name}/policy" if name else "/policy"
    if not (changed := [f for f in _FIELDS if getattr(wanted, f) != getattr(in_force, f)]):
        return Redirect(page, "That is the policy in force, so nothing was changed.")
    site.set_policy(wanted, name)
    return Redirect(page, f"You have changed {', '.join(changed)}.")


def _explanations() -> list[tuple[str, list[str]]]:
    """Each comment of the default policy, with the fields below it."""
    text = (bundled("policies") / "default.toml").read_text("utf-8")
    groups = [
        (" ".join(comment.replace("# ", "").split()), re.findall(r"(?m)^\w+", settings))
        for comment, settings in re.findall(r"(?m)((?:^#.*\n)+)((?:^\w.*\n)+)", text)
    ]
    explained_there = {name for _, names in groups for name in names}
    groups.append(("Other rules.", [name for name in _FIELDS if name not in explained_there]))
    return [(words, names) for words, names in groups if _FIELDS.keys() & names]


def _field(name: str, value: object) -> _Field:
    kind = _FIELDS[name].annotation
    choices = get_args(kind) if get_origin(kind) is Literal else ()
    return _Field(name, _text(value), ("yes", "no") if kind is bool else choices)


def _text(value: object) -> str:
    if isinstance(value, bool):
        return "yes" if value else "no"
    return ", ".join(value) if isinstance(value, tuple) else str(value).removesuffix(".0")


def _value(name: str, typed: str) -> object:
    if get_origin(_FIELDS[name].annotation) is tuple:
        return typed.replace(",", " ").split()
    return typed.strip()


def _digest(policy: Policy) -> str:
    return hashlib.sha256(policy.to_bytes()).hexdigest()
