"""A site's signed yes to a study, with its key and its part of the cohort secret."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated

from pydantic import Field

from wardsum.crypto.cohort import CohortSecret
from wardsum.crypto.masks import StudyKey
from wardsum.errors import WardsumError
from wardsum.protocol.identity import Bytes32, Card, Identity, Signed
from wardsum.protocol.sealing import unwrap_secret, wrap_secret
from wardsum.record import Record, explained
from wardsum.study.manifest import Manifest
from wardsum.study.request import Request
from wardsum.study.terms import MAX_SITES

_PURPOSE = "study acceptance"
# Every site learns the secret, so more contributors would guard against nothing but bad random
# numbers, and would make each call grow with the square of the cohort.
_CONTRIBUTORS = 3


class Acceptance(Record):
    digest: Bytes32
    key: Bytes32
    shares_figures: bool = False
    # A contributor's part of the cohort secret, sealed to each site.
    contribution: dict[str, Annotated[bytes, Field(max_length=128)]] = Field(
        default={}, max_length=MAX_SITES
    )

    @staticmethod
    @lru_cache(4 * MAX_SITES)  # Every call carries the whole cohort's again.
    def read(signed: Signed, site: Card) -> "Acceptance":
        with explained(f"The acceptance of {site.email}", "Submit the study again."):
            return Acceptance.model_validate_json(signed.verified(site, _PURPOSE))


def accept(
    request: Request, site: Identity, key: StudyKey, cards: Mapping[str, Card], shares_figures: bool
) -> Signed:
    email, contribution = site.card.email, {}
    if email in request.secret_sharers[:_CONTRIBUTORS]:
        members = request.terms.members
        contribution = {
            other: wrap_secret(key.contribution, cards[other], email, request.digest.hex())
            for other in request.secret_sharers
            if members[other].is_(cards.get(other))
        }
    acceptance = Acceptance(
        digest=request.digest,
        key=key.public,
        shares_figures=shares_figures,
        contribution=contribution,
    )
    return site.sign(_PURPOSE, acceptance.to_bytes())


def cohort_secret(
    request: Request, site: Identity, sites: Mapping[str, Acceptance]
) -> CohortSecret:
    """`sites` are the checked acceptances of the whole cohort."""
    parts = [request.digest]
    for email in request.secret_sharers:
        parts += [sites[email].key, bytes([sites[email].shares_figures])]
    for email in request.secret_sharers[:_CONTRIBUTORS]:
        if not (sealed := sites[email].contribution.get(site.card.email)):
            raise WardsumError(
                f"{email} has not sealed its secret to {site.card.email}.",
                "Submit the study again.",
            )
        parts.append(unwrap_secret(sealed, site, email, request.digest.hex()))
    return CohortSecret(parts)


def standing_apart(manifest: Manifest, sites: Mapping[str, Acceptance]) -> set[str]:
    """The sites whose figures are shown. None are, if the rest would make too small a sum."""
    agreeing = {site for site, acceptance in sites.items() if acceptance.shares_figures}
    rest = len(sites) - len(agreeing)
    return set() if 0 < rest < max(manifest.rules.min_sites, 2) else agreeing
