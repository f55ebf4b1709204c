"""The sites that a call names, once each one's acceptance has been checked."""

from collections.abc import Mapping
from dataclasses import dataclass

from wardsum.crypto.cohort import CohortSecret
from wardsum.crypto.masks import StudyKey
from wardsum.datasite.release.refusals import Refused
from wardsum.protocol.identity import Card, Identity
from wardsum.study.acceptance import Acceptance, cohort_secret, standing_apart
from wardsum.study.messages import Relay
from wardsum.study.request import StudyRequest


@dataclass(frozen=True)
class Cohort:
    sites: dict[str, Acceptance]
    apart: set[str]  # those whose own figures are shown
    secret: CohortSecret | None  # only a fixed cohort has one


class Membership:
    """This site's place in one study. `cards` are those that it has pinned."""

    def __init__(
        self, request: StudyRequest, identity: Identity, key: StudyKey, cards: Mapping[str, Card]
    ) -> None:
        self.request, self.site, self.key = request, identity.card.email, key
        self._identity = identity
        self._cards = {
            m.email: cards[m.email] for m in request.terms.cohort if m.is_(cards.get(m.email))
        }
        self._latest: Cohort | None = None

    def check(self, relay: Relay) -> Cohort:
        manifest = self.request.manifest
        if relay.digest != self.request.digest:
            raise Refused("The call is for other code or settings than were approved.")
        sites = {}
        for signed in relay.cohort:
            if signed.signer not in self._cards:
                raise Refused(f"{signed.signer} is not in the approved cohort.")
            acceptance = Acceptance.read(signed, self._cards[signed.signer])
            if acceptance.digest != relay.digest:
                raise Refused(f"{signed.signer} accepted a different study.")
            sites[signed.signer] = acceptance
        keys = {site: acceptance.key for site, acceptance in sites.items()}
        if keys.get(self.site) != self.key.public:
            raise Refused("The call's cohort lacks this site's own key.")
        if len({manifest.researcher_key, *keys.values()}) != len(relay.cohort) + 1:
            raise Refused("A site or a key is in the call's cohort twice.")
        if len(keys) < (needed := manifest.attendance.min_sites):
            raise Refused(f"The call has {len(keys)} sites; {needed} were approved.")
        if not (self._latest and self._latest.sites == sites):
            fixed = manifest.fixed_cohort
            secret = cohort_secret(self.request, self._identity, sites) if fixed else None
            self._latest = Cohort(sites, standing_apart(manifest, sites), secret)
        return self._latest
