"""What an owner reads before deciding. All text in it is safe to show as it is."""

from collections.abc import Mapping

from wardsum.data.scratch import scratch_in
from wardsum.datasite.approval.changes import changes, code_diff
from wardsum.datasite.approval.inbox import Inbox
from wardsum.datasite.datasets.registry import Datasets
from wardsum.datasite.store.ledger import Charge
from wardsum.datasite.store.records import Records
from wardsum.datasite.store.requests import Entry
from wardsum.displayed import html
from wardsum.errors import WardsumError
from wardsum.record import Record
from wardsum.study.messages import OPEN
from wardsum.study.request import Request
from wardsum.text import counted, exact, indented, visible


class Review(Record):
    entry: Entry
    digest: str
    answers: dict[str, list[str]]
    warnings: list[str]
    obstacles: list[str]
    overlaps: list[str]
    code: str  # every file's text in turn
    files: dict[str, str]
    replaces: str | None
    changes: dict[str, list[str]]  # from that request, in plain words
    diff: str  # of the code
    replaced_by: list[str]
    asks_for_figures: bool

    def text(self) -> str:
        entry = self.entry
        why = entry.reason or entry.held
        state = f"{entry.state}: {indented(why)}" if why else entry.state
        sections = {
            "Warnings": self.warnings,
            "In the way": self.obstacles,
            "Needs your override": self.overlaps,
            "Replaced by": self.replaced_by,
            **{title: [*map(indented, lines)] for title, lines in self.answers.items()},
            f"Changes from {self.replaces}": [
                indented(f"{title}. {line}")
                for title, lines in self.changes.items()
                for line in lines
            ],
        }
        # The bar marks the researcher's lines, so that none can pass for one of ours.
        quoted = {f"Code in {path}": text or "\n" for path, text in self.files.items()}
        for title, lines in {**quoted, "Changes in the code": self.diff}.items():
            sections[title] = [f"| {line}" for line in lines.splitlines()]
        blocks = ["\n  ".join([title, *lines]) for title, lines in sections.items() if lines]
        return "\n\n".join([f"{visible(entry.name)} ({entry.id}) is {state}", *blocks])

    def _repr_html_(self) -> str:
        return html("review", self)


def review(records: Records, datasets: Datasets, inbox: Inbox, study: str) -> Review:
    entry = inbox.entry(study)
    request = inbox.request(entry.id)
    terms, dataset = request.terms, datasets.find(entry.dataset)
    charge = inbox.charge_for(entry) if entry.state in OPEN else records.ledger.find(entry.id)
    unit = charge.unit if charge else dataset.unit if dataset else None
    obstacles, overlaps = _hindrances(inbox, entry)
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
        "Which patients and columns": [
            *request.patients_and_columns(),
            *(request.unpublished(dataset.columns) if dataset else []),
            *_unit(unit),
            *request.limits_on_rows(),
        ],
        **({"Whose code runs": whose} if (whose := request.whose_code()) else {}),
        "What will leave": request.what_leaves(),
        "To whom": [*request.protection(), f"Sites: {', '.join(terms.members)}."],
        "What it costs": [
            *_cost(request, entry, unit),
            *_total(records, charge),
            f"It ends by {entry.expires:%Y-%m-%d %H:%M} UTC.",
        ],
    }
    if dataset and dataset.scripts_only:
        answers["Which patients and columns"] = [
            f"The script can read every file of {dataset.name}, exactly as you gave it."
        ]
    earlier = records.requests.predecessor(request)
    before = inbox.request(earlier.id) if earlier else None
    return Review(
        entry=entry,
        digest=request.digest.hex(),
        answers={
            title: [visible(line, lines=title == "Why") for line in lines]
            for title, lines in answers.items()
        },
        warnings=[
            *map(visible, _warnings(records, inbox, request)),
            *_hidden_characters(terms.files),
            *_rows_past_cap(records, datasets, entry, request),
        ],
        obstacles=[visible(obstacle) for obstacle in obstacles],
        overlaps=[visible(overlap) for overlap in overlaps],
        code=exact(terms.source, lines=True),
        files={exact(path): exact(text, lines=True) for path, text in terms.files.items()},
        replaces=earlier.id if earlier else None,
        changes=changes((earlier, before), (entry, request)) if earlier and before else {},
        diff=exact(code_diff(before, request), lines=True) if before else "",
        replaced_by=[later.id for later in records.requests.successors(entry.id)],
        asks_for_figures=request.asks_for_figures,
    )


def _cost(request: Request, entry: Entry, unit: str | None) -> list[str]:
    if request.delta is None:
        return ["Without noise there is no bound on what can be learned about a patient."]
    if entry.epsilon is None:
        return ["It asks for noise, but was denied on arrival, so it has no ε."]
    each = f" for each {unit}" if unit else ""
    return [f"ε = {entry.epsilon:.3g} and δ = {request.delta:g}{each}, in all."]


def _total(records: Records, charge: Charge | None) -> list[str]:
    if not charge or charge.epsilon is None:
        return []
    total = records.balance(charge.dataset).plus(charge).epsilon
    budget = records.policy(charge.dataset).epsilon_budget
    return [f"With it, studies with noise will have used ε = {total:.3g} of {budget:g}."]


def _unit(unit: str | None) -> list[str]:
    if unit != "row":
        return []
    return [
        "The dataset has no patient ids, so each row counts as one patient. Someone with several "
        "rows is protected less than is said here."
    ]


def _warnings(records: Records, inbox: Inbox, request: Request) -> list[str]:
    before, warnings = records.balance(request.terms.dataset).without(request.id), []
    for charges, which in [
        (before.noiseless, "without noise"),
        (before.breached, "ended by an alert"),
    ]:
        if charges:
            warnings.append(
                f"These patients were in {counted(len(charges), 'request')} {which}, "
                "so their total privacy loss has no finite bound."
            )
    if request.delta is None and (unknown := inbox.overlaps.uncompared(request)):
        warnings.append(
            f"Which patients were in {unknown:,} of them is not recorded, so check for yourself "
            "that this one does not differ from them by only a few."
        )
    return warnings + request.warnings(records.email)


def _hidden_characters(files: Mapping[str, str]) -> list[str]:
    plain = "\n".join([*files, *files.values()]).replace("\r\n", "\n")
    if exact(plain, lines=True) == plain:
        return []
    return [
        "The code holds hidden characters, which can make it seem to do something else. They are "
        "spelled out below. One of them, \\r, ends a line, and with it a comment."
    ]


def _rows_past_cap(
    records: Records, datasets: Datasets, entry: Entry, request: Request
) -> list[str]:
    dataset = datasets.find(entry.dataset)
    if not (entry.state in OPEN and request.delta is not None and dataset and dataset.has_ids):
        return []
    cap = request.terms.members[records.email].row_cap
    try:
        with scratch_in(records.scratch):
            rows = datasets.table(dataset.name).rows_of_each_patient()
    except WardsumError as error:
        return [visible(error.cause)]
    extra = rows[rows > cap] - cap
    if not len(extra):
        return []
    return [
        f"Up to {counted(int(extra.sum()), 'row')} of {counted(len(extra), 'patient')} will be "
        f"left out, since the study uses at most {cap:,} of each. To keep them, raise "
        "max_rows_per_patient in the policy and have the study submitted again. "
        "The researcher knows only the limit."
    ]


def _hindrances(inbox: Inbox, entry: Entry) -> tuple[list[str], list[str]]:
    """What keeps it from being approved, and what needs an override."""
    if entry.state != "pending":
        return [], inbox.overlaps.noticed(entry.id) if entry.state == "accepted" else []
    if obstacles := inbox.problems(entry.id):
        return obstacles, []
    try:
        return [], inbox.overlaps.of_pending(inbox.request(entry.id))
    except WardsumError as error:
        return [error.cause], []
