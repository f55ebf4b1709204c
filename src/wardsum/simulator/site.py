"""A site with the real gate and sandbox, but no network, folder or owner."""

from typing import NamedTuple

from wardsum.crypto.carriers import Carrier
from wardsum.crypto.masks import StudyKey
from wardsum.datasite.release.cohort import Membership
from wardsum.datasite.release.following import Follower
from wardsum.datasite.release.gate import Gate
from wardsum.datasite.release.measuring import Measurer
from wardsum.datasite.release.refusals import RunFailed
from wardsum.datasite.release.releases import Releases
from wardsum.datasite.release.runs import Runs
from wardsum.datasite.store.audit import Audit
from wardsum.datasite.store.checkpoints import Checkpoints
from wardsum.datasite.store.database import Database
from wardsum.errors import WardsumError
from wardsum.learning.findings import Metrics
from wardsum.learning.rows import Rows
from wardsum.learning.workspace import Workspace
from wardsum.protocol.identity import Card, Identity, Signed
from wardsum.sandbox import Sandbox
from wardsum.sandbox.limits import machine_threads
from wardsum.simulator.population import Population
from wardsum.study.acceptance import accept
from wardsum.study.needs import Needs
from wardsum.study.policy import Policy
from wardsum.study.request import StudyRequest


def usual_policy() -> Policy:
    """The default rules on small groups. The data is the user's own, so any cohort will do."""
    limits = {"max_releases": 10**9, "max_model_values": 2**31, "max_days": 36_500}
    return Policy(version=1).model_copy(
        update={"min_sites": 0, "changing_cohort": "always", **limits}
    )


def open_policy() -> Policy:
    """With no rules at all, for mock rows and baselines."""
    return usual_policy().model_copy(update={"min_patients": 0, "min_cell": 0})


class Holding(NamedTuple):
    identity: Identity
    own: Population
    policy: Policy


class Answer(NamedTuple):
    payload: bytes
    log: str
    failed_shards: int  # so far


class SimulatedSite:
    def __init__(
        self,
        request: StudyRequest,
        holding: Holding,
        cards: dict[str, Card],
        sandbox: Sandbox,
        carrier: Carrier,
    ) -> None:
        (identity, own, policy), manifest, key = holding, request.manifest, StudyKey()
        database, self._log = Database(None), list[str]()
        member = manifest.members[identity.card.email]
        space = Workspace() if Needs.of(manifest, member.email).disk else None
        rows = Rows.of(manifest.task, own.table, manifest.seed.to_bytes(4), own.split_points, space)
        if manifest.privacy:
            rows = rows.capped(member.row_cap)
        # The sites work side by side, so threads beyond twice the cores would only contend.
        share = min(machine_threads(), -(-2 * machine_threads() // len(manifest.cohort)))
        policy = policy.model_copy(update={"threads": policy.threads or share})
        runs = Runs(manifest, member, sandbox, lambda: policy, self._log.append)
        self._gate = Gate(
            member=Membership(request, identity, key, cards),
            follower=Follower(request, Checkpoints(database, request.id)),
            measurer=Measurer(rows, runs),
            carrier=carrier,
            releases=Releases(database, Audit(database, identity.secret("audit")), request.id),
            permit=lambda: None,
        )
        self._acceptance = accept(request, identity, key, cards, shares_figures=True)

    def acceptance(self) -> Signed:
        return self._acceptance

    def release(self, body: bytes) -> Answer:
        self._log.clear()
        try:
            payload = self._gate.release(body)
        except RunFailed as failure:
            heading = f"The run failed at {self._gate.member.site}: {failure.category}."
            raise WardsumError(
                "\n".join([heading, *self._log]).rstrip(),
                "Correct the study's code. An update must be finite and keep the model's shapes.",
            ) from None
        return Answer(payload, "\n".join(self._log), self._gate.measurer.failed_shards)

    def own_metrics(self) -> Metrics | None:
        """What its owner would see: exact, on its own held-out patients."""
        return self._gate.measurer.runs.own_metrics()
