"""What an owner reads before deciding. All text in it is safe to show as it is."""

import difflib
import json
from typing import Any

from wardsum.datasite.approval.inbox import Inbox
from wardsum.datasite.store.ledger import Balance
from wardsum.datasite.store.records import Records
from wardsum.datasite.store.requests import Entry
from wardsum.record import Record
from wardsum.study.policy import Policy
from wardsum.study.request import Request
from wardsum.text import counted, visible

# Keys and dates differ in every request, and code is shown as text.
_NOT_COMPARED: dict[str, Any] = {
    **dict.fromkeys(("researcher_key", "expires", "replaces", "source"), True),
    "carriage": {"modulus": True, "key": True, "each": {"modulus"}},
    "model": {"code": {"source", "files"}},
}


class Review(Record):
    entry: Entry
    digest: str
    answers: dict[str, list[str]]
    warnings: list[str]
    obstacles: list[str]
    code: str  # every file's text in turn
    files: dict[str, str]
    replaces: str | None
    diff: str
    asks_for_figures: bool

    def text(self) -> str:
        entry = self.entry
        state = visible(
            f"{entry.state}: {why}" if (why := entry.reason or entry.held) else entry.state
        )
        sections = {"Warnings": self.warnings, "In the way": self.obstacles, **self.answers}
        # The bar marks the researcher's lines, so that none can pass for one of ours.
        quoted = {f"Code in {path}": text or "\n" for path, text in self.files.items()}
        for title, lines in {**quoted, f"Changes from {self.replaces}": self.diff}.items():
            sections[title] = [f"| {line}" for line in lines.splitlines()]
        blocks = ["\n  ".join([title, *lines]) for title, lines in sections.items() if lines]
        return "\n\n".join([f"{visible(entry.name)} ({entry.id}) is {state}", *blocks])


def review(records: Records, inbox: Inbox, study: str) -> Review:
    entry = inbox.entry(study)
    request = inbox.request(entry.id)
    terms, policy = request.terms, records.policy(entry.dataset)
    balance = records.ledger.balance(entry.dataset)
    before = Balance(charges=tuple(c for c in balance.charges if c.study != entry.id))
    card = records.party.roster.cards().get(entry.researcher)
    who = (
        f"{card.name}, {entry.researcher}"
        if card and terms.researcher.is_(card)
        else entry.researcher
    )
    answers = {
        "Who asks": [f"{who} (fingerprint {terms.researcher.fingerprint})."],
        "Why": [
            terms.purpose or "No purpose was given.",
            f"Ethics approval: {terms.ethics_ref or 'none given'}.",
        ],
        "Which patients and columns": request.patients_and_columns(),
        "What will leave": request.what_leaves(),
        "To whom": [*request.protection(), f"Sites: {', '.join(terms.members)}."],
        "What it costs": [
            *_cost(request, entry, before, policy),
            f"It ends by {entry.expires:%Y-%m-%d %H:%M} UTC.",
        ],
    }
    earlier = inbox.find(terms.replaces) if terms.replaces else None
    earlier = earlier if earlier and earlier.researcher == entry.researcher else None
    return Review(
        entry=entry,
        digest=request.digest.hex(),
        answers={title: [visible(line) for line in lines] for title, lines in answers.items()},
        warnings=_warnings(request, records.email, before),
        obstacles=[visible(p) for p in inbox.problems(entry.id)]
        if entry.state == "pending"
        else [],
        code=visible(terms.source, lines=True),
        files={visible(path): visible(text, lines=True) for path, text in terms.files.items()},
        replaces=earlier.id if earlier else None,
        diff=_diff(inbox.request(earlier.id), request) if earlier else "",
        asks_for_figures=request.asks_for_figures,
    )


def _cost(request: Request, entry: Entry, before: Balance, policy: Policy) -> list[str]:
    if request.delta is None or entry.epsilon is None:
        return ["Without noise there is no bound on what can be learned about a patient."]
    total = before.epsilon + entry.epsilon
    return [
        f"ε = {entry.epsilon:.3g} and δ = {request.delta:g} for each patient, in all.",
        f"With it, studies with noise will have used ε = {total:.3g} of {policy.epsilon_budget:g}.",
    ]


def _warnings(request: Request, site: str, before: Balance) -> list[str]:
    warnings = []
    if before.noiseless:
        warnings.append(
            f"These patients were in {counted(len(before.noiseless), 'request')} without noise, "
            "so their total privacy loss has no finite bound."
        )
    warnings += request.warnings(site)
    if request.delta is not None or not request.is_study:
        return warnings
    cohort = set(request.terms.members)
    warnings += [
        f"The earlier study {charge.study} had the same sites but for {min(differing)}. "
        "Comparing the two can reveal that site."
        for charge in before.noiseless
        if len(differing := cohort ^ set(charge.cohort)) == 1
    ]
    return warnings


def _diff(earlier: Request, later: Request) -> str:
    def texts(request: Request) -> dict[str, str]:
        settings = request.terms.model_dump(mode="json", exclude=_NOT_COMPARED)
        return {
            **request.terms.files,
            "settings": json.dumps(settings, indent=1, ensure_ascii=False),
        }

    before, after, lines = texts(earlier), texts(later), []
    for path in before | after:
        old, new = (
            visible(side.get(path, ""), lines=True).splitlines() for side in (before, after)
        )
        if changes := list(difflib.unified_diff(old, new, lineterm=""))[2:]:
            lines += [f"@ {visible(path)}", *changes]
    return "\n".join(lines)
