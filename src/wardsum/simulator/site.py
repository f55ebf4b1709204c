"""A site with the real gate and sandbox, but no network, folder or owner."""

from functools import cache

from wardsum.crypto.carriers import Carrier
from wardsum.crypto.masks import StudyKey
from wardsum.datasite.release.gate import Gate
from wardsum.datasite.release.releases import Releases, RunFailed
from wardsum.datasite.release.runs import Runs
from wardsum.datasite.store.audit import Audit
from wardsum.datasite.store.database import Database
from wardsum.errors import WardsumError
from wardsum.learning.rows import Rows
from wardsum.protocol.identity import Card, Identity, Signed
from wardsum.sandbox import Sandbox
from wardsum.simulator.population import Population
from wardsum.study.manifest import Request
from wardsum.study.messages import ACCEPTANCE, Acceptance
from wardsum.study.policy import Policy


@cache
def open_policy() -> Policy:
    """The data is the user's own, so any cohort will do."""
    lenient = {"min_sites": 0, "min_patients": 0, "changing_cohort": "always"}
    return Policy(
        version=1, max_releases=10**9, max_model_values=2**31, max_days=36_500
    ).model_copy(update=lenient)


class SimulatedSite:
    def __init__(
        self,
        request: Request,
        identity: Identity,
        cards: dict[str, Card],
        own: Population,
        sandbox: Sandbox,
        carrier: Carrier,
    ) -> None:
        manifest, email, key = request.manifest, identity.card.email, StudyKey()
        database, self._log = Database(None), list[str]()
        rows = Rows.of(manifest.task, own.table, manifest.seed.to_bytes(4), own.lots)
        self._gate = Gate(
            request=request,
            site=email,
            key=key,
            cohort=cards,
            runs=Runs(
                manifest, email, rows, sandbox, open_policy, self._log.append, lambda _: None
            ),
            carrier=carrier,
            releases=Releases(database, Audit(database, identity.secret("audit")), request.id),
            permit=lambda: None,
        )
        accepted = Acceptance(digest=request.digest, key=key.public, shares_figures=True)
        self._acceptance = identity.sign(ACCEPTANCE, accepted.to_bytes())

    def acceptance(self) -> Signed:
        return self._acceptance

    def release(self, body: bytes) -> tuple[bytes, str, int]:
        """The payload, what the code printed, and how many shards have failed so far."""
        self._log.clear()
        try:
            payload = self._gate.release(body)
        except RunFailed as failure:
            raise WardsumError(
                "\n".join(
                    [f"The run failed at {self._gate.site}: {failure.category}.", *self._log]
                ).rstrip(),
                "Correct the study's code. An update must be finite and keep the model's shapes.",
            ) from None
        return payload, "\n".join(self._log), self._gate.runs.failed_shards
