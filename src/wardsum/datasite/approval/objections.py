"""A site's reasons not to serve a request. None depends on a patient."""

import sys

from wardsum.datasite.datasets.registry import Datasets
from wardsum.datasite.store.ledger import Charge
from wardsum.datasite.store.records import Records
from wardsum.errors import WardsumError
from wardsum.sandbox.kernel import why_no_landlock
from wardsum.study.manifest import Manifest, OneOff, Request
from wardsum.study.policy import plan_problems


def on_arrival(records: Records, datasets: Datasets, request: Request) -> list[str]:
    """What is checked once, because it is costly or cannot change."""
    terms = request.terms
    if not datasets.is_offered(terms.dataset, terms.researcher.email):
        return [f"no dataset {terms.dataset} is published to this researcher"]
    if records.ledger.is_charged(request.id):
        return ["it was already approved once, before this site was restored"]
    if isinstance(terms, OneOff):
        return ["a script cannot read images"] if datasets.get(terms.dataset).columns.image else []
    try:
        columns = datasets.get(terms.dataset).columns
        policy = records.policy(terms.dataset)
        return policy.problems(terms, records.email) or terms.task.mismatches(
            columns
        ) + plan_problems(terms)
    except WardsumError as error:
        return [error.cause]


def at_present(
    records: Records, datasets: Datasets, request: Request, epsilon: float | None
) -> list[str]:
    """What is checked on arrival, at approval, and before and after every run."""
    terms = request.terms
    member, dataset = terms.members[records.email], datasets.find(terms.dataset)
    claimed = member.version, member.patients, member.rows
    if not dataset or claimed != (dataset.version, dataset.patients, dataset.rows):
        return [f"the dataset {terms.dataset} has changed since the study was planned"]
    cards, policy = records.party.roster.cards(), records.policy(terms.dataset)
    cards[records.email] = records.party.card
    named = [(terms.researcher, "researcher"), *((site, "site") for site in terms.cohort)]
    if isinstance(terms, OneOff):
        if sys.platform == "linux" and why_no_landlock():
            return ["a script needs files, which a machine without Landlock cannot give it safely"]
        named = named[:1]
    auxiliaries = set(terms.auxiliaries if isinstance(terms, Manifest) else ())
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
        *policy.problems(terms, records.email),
        *records.ledger.problems(charge_for(request, epsilon), policy),
    ]


def charge_for(request: Request, epsilon: float | None) -> Charge:
    terms = request.terms
    privacy = terms.privacy if isinstance(terms, Manifest) else None
    return Charge(
        study=request.id,
        dataset=terms.dataset,
        researcher=terms.researcher.email,
        epsilon=epsilon if privacy else None,
        delta=privacy.delta if privacy else 0,
        cohort=tuple(terms.members),
    )
