"""A site's reasons not to serve a request. None depends on a patient."""

import sys

from wardsum.data.schema import listed
from wardsum.datasite.datasets.registry import Datasets
from wardsum.datasite.release.room import shortfalls
from wardsum.datasite.store.ledger import Charge
from wardsum.datasite.store.records import Records
from wardsum.errors import WardsumError
from wardsum.privacy.accounting import scaled
from wardsum.privacy.composition import loss_of
from wardsum.sandbox import imports
from wardsum.sandbox.kernel import why_no_landlock
from wardsum.study.cost import exposures
from wardsum.study.request import Request


def on_arrival(records: Records, datasets: Datasets, request: Request) -> list[str]:
    """What is checked once, because it is costly or cannot change."""
    terms = request.terms
    if not datasets.is_offered(terms.dataset, terms.researcher.email):
        return [f"no dataset {terms.dataset} is published to this researcher"]
    if records.ledger.is_charged(request.id):
        return ["it was already approved once, before this site was restored"]
    if request.is_study and datasets.get(terms.dataset).offered.scripts_only:
        return [f"{terms.dataset} is not published as a table, so it serves scripts only"]
    try:
        columns = datasets.get(terms.dataset).columns
        policy = records.policy(terms.dataset)
        return (
            request.policy_problems(policy, records.email)
            or request.lasting_problems(columns)
            or _missing_imports(request)
            or (shortfalls(records, request.manifest) if request.is_study else [])
        )
    except WardsumError as error:
        return [error.cause]


def _missing_imports(request: Request) -> list[str]:
    model = request.manifest.model if request.is_study else None
    if (
        model
        and model.code
        and _has_seccomp_alone()
        and (absent := imports.missing(tuple(model.code.imports)))
    ):
        return [f"its code imports {listed(absent)}, which a site without Landlock cannot load"]
    return []


def _has_seccomp_alone() -> bool:
    return sys.platform == "linux" and bool(why_no_landlock())


def at_present(
    records: Records, datasets: Datasets, request: Request, epsilon: float | None
) -> list[str]:
    """What is checked on arrival, at approval, and before and after every run."""
    terms = request.terms
    member, dataset = terms.members[records.email], datasets.find(terms.dataset)
    claimed = member.version, member.patients, member.rows
    # A script may have been signed while only the mock was published.
    known = [dataset.offered] if dataset else []
    known += [] if request.is_study else [each.undescribed for each in known]
    if not dataset or claimed not in [(each.version, each.patients, each.rows) for each in known]:
        return [f"the dataset {terms.dataset} has changed since the study was planned"]
    cards, policy = records.party.roster.cards(), records.policy(terms.dataset)
    cards[records.email] = records.party.card
    named = [(terms.researcher, "researcher"), *((site, "site") for site in request.other_sites)]
    if not request.is_study and _has_seccomp_alone():
        return ["a script needs files, which a machine without Landlock cannot give it safely"]
    auxiliaries = set(request.auxiliaries)
    return [
        *(
            f"{party.email} is not pinned at {records.email} as a {role} with that key"
            for party, role in named
            if not (party.is_(card := cards.get(party.email)) and card and card.role == role)
        ),
        *(
            f"{records.email} has not joined the auxiliary aggregator {url}"
            for url in sorted(
                auxiliaries and auxiliaries - records.party.auxiliaries.routes().keys()
            )
        ),
        *request.policy_problems(policy, records.email),
        *records.ledger.problems(charge_for(records, datasets, request, epsilon), policy),
    ]


def for_the_owner_alone(records: Records, datasets: Datasets, request: Request) -> list[str]:
    """These stop an approval but deny nothing, since the dataset's size may not be public."""
    dataset = datasets.find(request.terms.dataset)
    if request.is_study or not dataset:
        return []
    least = records.policy(dataset.name).min_patients
    return [f"the dataset has fewer than {least} patients"] if dataset.patients < least else []


def charge_for(
    records: Records, datasets: Datasets, request: Request, epsilon: float | None
) -> Charge:
    if made := records.ledger.find(request.id):
        return made
    terms, loss = request.terms, None
    if request.delta is not None:
        factor = terms.members[records.email].noise_factor
        loss = loss_of([scaled(events, factor) for events in exposures(request.manifest)])
    return Charge(
        study=request.id,
        dataset=terms.dataset,
        researcher=terms.researcher.email,
        epsilon=None if request.delta is None else epsilon,
        delta=request.delta or 0,
        cohort=tuple(terms.members),
        loss=loss,
        unit=datasets.get(terms.dataset).unit,
    )
