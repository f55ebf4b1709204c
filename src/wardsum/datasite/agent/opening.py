"""Putting together, from what a site has stored, the parts that serve one study."""

from functools import partial

from wardsum.data.scratch import scratch_in
from wardsum.datasite.core import Datasite
from wardsum.datasite.release.blanks import Blank
from wardsum.datasite.release.cohort import Membership
from wardsum.datasite.release.following import Follower
from wardsum.datasite.release.gate import Gate
from wardsum.datasite.release.measuring import Measurer
from wardsum.datasite.release.pacing import Clock, Deadlines, Pacer, Part
from wardsum.datasite.release.refusals import Refused, Unreadable
from wardsum.datasite.release.releases import Releases
from wardsum.datasite.release.room import workspace
from wardsum.datasite.release.runs import Runs
from wardsum.datasite.store.checkpoints import Checkpoints
from wardsum.datasite.store.requests import Held
from wardsum.errors import WardsumError
from wardsum.learning.rows import Rows
from wardsum.learning.tensors import unframe, unpack
from wardsum.record import explained
from wardsum.sandbox import Sandbox
from wardsum.study.manifest import Manifest
from wardsum.study.messages import Relay
from wardsum.study.request import StudyRequest
from wardsum.study.trained import TrainedModel
from wardsum.study.upgrade.state import converted_state


def open_gate(site: Datasite, study: str, sandbox: Sandbox, clock: Clock | None = None) -> Gate:
    """A gate over the study's rows as they are now. It shuts when a patient opts out."""
    request, records = site.inbox.request(study).study, site.records
    manifest = request.manifest
    opt_outs = site.datasets.opt_outs(manifest.dataset)

    def permit() -> None:
        site.inbox.permit(study)
        if site.datasets.opt_outs(manifest.dataset) != opt_outs:
            raise Held("")

    permit()
    with scratch_in(records.scratch):
        rows, pacer = _load(site, manifest, clock or Clock(sandbox.sleep))
    policy, write = partial(records.policy, manifest.dataset), site.journal(study).write
    return Gate(
        member=_membership(site, request),
        follower=Follower(request, Checkpoints(records.database, study)),
        measurer=Measurer(
            rows, Runs(manifest, manifest.members[site.email], sandbox, policy, write, pacer)
        ),
        carrier=manifest.carriage.carrier(),
        releases=Releases(records.database, records.audit, study),
        permit=permit,
    )


def _load(site: Datasite, manifest: Manifest, clock: Clock) -> tuple[Rows, Pacer]:
    """With noise, a call that waits for the rows learns nothing from how long they take."""

    space = workspace(site.records, manifest)

    def load() -> Rows:
        try:
            table = site.datasets.table(manifest.dataset)
        except WardsumError as error:
            raise Unreadable(error.cause, error.remedy) from None
        return Rows.of(manifest.task, table, site.records.key("patients"), None, space)

    if not manifest.privacy:
        return load(), Pacer()
    dataset, member = site.datasets.get(manifest.dataset), manifest.members[site.email]
    pacer = Deadlines(Blank(manifest.task, dataset.columns, member, dataset.has_ids, space), clock)
    rows = pacer.run(
        Part("loading the rows"),
        lambda: load().capped(member.row_cap),
        lambda blank: blank.load,
    )
    return rows, pacer


def final_model(site: Datasite, request: StudyRequest, closing: bytes) -> TrainedModel:
    """In a fixed cohort, the one that follows from the sums. Raises `Refused`."""
    manifest, (header, tensors) = request.manifest, unframe(closing)
    try:
        if request.is_outdated:
            return TrainedModel(manifest, converted_state(manifest, unpack(closing)))
        if not manifest.fixed_cohort:
            return TrainedModel(manifest, unpack(tensors, manifest.chain.specs))
        with explained("The final model", "Both sides need the same version of Wardsum."):
            relay = Relay.model_validate_json(header)
        follower = Follower(request, Checkpoints(site.records.database, request.id))
        cohort = _membership(site, request).check(relay)
        return TrainedModel(manifest, follower.final_state(relay, tensors, cohort))
    except WardsumError as error:
        raise Refused(error.cause) from None


def _membership(site: Datasite, request: StudyRequest) -> Membership:
    cards = site.party.roster.cards() | {site.email: site.party.card}
    return Membership(request, site.party.identity, site.inbox.key(request.id), cards)
