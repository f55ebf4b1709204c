"""What an owner reads before deciding. All text in it is safe to show as it is."""

import difflib
import json

from wardsum.datasite.approval.inbox import Inbox
from wardsum.datasite.store.ledger import Balance
from wardsum.datasite.store.records import Records
from wardsum.datasite.store.requests import Entry
from wardsum.record import Record
from wardsum.study import statement
from wardsum.study.manifest import Manifest, OneOff
from wardsum.study.policy import Policy
from wardsum.text import counted, visible

_FRESH_EACH_TIME = {
    "researcher_key",
    "modulus",
    "ckks_key",
    "expires",
    "replaces",
    "code",
    "source",
}


class Review(Record):
    entry: Entry
    digest: str
    answers: dict[str, list[str]]
    warnings: list[str]
    obstacles: list[str]
    code: str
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
        for title, lines in {"Code": self.code, f"Changes from {self.replaces}": self.diff}.items():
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
        "Which patients and columns": statement.patients_and_columns(terms),
        "What will leave": statement.what_leaves(terms),
        "To whom": [*statement.protection(terms), f"Sites: {', '.join(terms.members)}."],
        "What it costs": [
            *_cost(terms, entry, before, policy),
            f"It ends by {entry.expires:%Y-%m-%d %H:%M} UTC.",
        ],
    }
    earlier = inbox.find(terms.replaces) if terms.replaces else None
    earlier = earlier if earlier and earlier.researcher == entry.researcher else None
    return Review(
        entry=entry,
        digest=request.digest.hex(),
        answers={title: [visible(line) for line in lines] for title, lines in answers.items()},
        warnings=_warnings(terms, records.email, before),
        obstacles=[visible(p) for p in inbox.problems(entry.id)]
        if entry.state == "pending"
        else [],
        code=visible(terms.source, lines=True),
        replaces=earlier.id if earlier else None,
        diff=_diff(inbox.request(earlier.id).terms, terms) if earlier else "",
        asks_for_figures=isinstance(terms, Manifest) and terms.site_figures,
    )


def _cost(terms: Manifest | OneOff, entry: Entry, before: Balance, policy: Policy) -> list[str]:
    if not (isinstance(terms, Manifest) and terms.privacy and entry.epsilon is not None):
        return ["Without noise there is no bound on what can be learned about a patient."]
    total = before.epsilon + entry.epsilon
    return [
        f"ε = {entry.epsilon:.3g} and δ = {terms.privacy.delta:g} for each patient, in all.",
        f"With it, studies with noise will have used ε = {total:.3g} of {policy.epsilon_budget:g}.",
    ]


def _warnings(terms: Manifest | OneOff, site: str, before: Balance) -> list[str]:
    warnings = []
    if before.noiseless:
        warnings.append(
            f"These patients were in {counted(len(before.noiseless), 'request')} without noise, "
            "so their total privacy loss has no finite bound."
        )
    if isinstance(terms, OneOff):
        return [
            *warnings,
            "The script can copy records into its files. Read them before releasing.",
        ]
    if terms.privacy:
        return warnings
    if terms.analysis and terms.analysis.kind != "table-one":
        warnings.append(
            "The researcher chooses each round's coefficients, and could single out a patient."
        )
    warnings.append(
        "Without noise, privacy rests on an honest researcher and on your review. The total and "
        "the model can reveal patients"
        + (
            ", code can hide records in its update, and crafted weights can draw them out."
            if terms.code
            else "."
        )
    )
    if terms.min_sites < len(terms.cohort):
        warnings.append(
            "Rounds may go on without a site. Comparing two totals then reveals that site."
        )
    if terms.kept_out == site:
        warnings.append("This site is the one kept out: the researcher will see its own figures.")
    cohort = set(terms.members)
    warnings += [
        f"The earlier study {charge.study} had the same sites but for {min(differing)}. "
        "Comparing the two can reveal that site."
        for charge in before.noiseless
        if len(differing := cohort ^ set(charge.cohort)) == 1
    ]
    return warnings


def _diff(earlier: Manifest | OneOff, later: Manifest | OneOff) -> str:
    def lines(terms: Manifest | OneOff) -> list[str]:
        settings = terms.model_dump(mode="json", exclude=_FRESH_EACH_TIME)
        text = f"{terms.source}\n{json.dumps(settings, indent=1, ensure_ascii=False)}"
        return visible(text, lines=True).splitlines()

    return "\n".join(list(difflib.unified_diff(lines(earlier), lines(later), lineterm=""))[2:])
