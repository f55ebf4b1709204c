"""Which requests end when a dataset's patients change.

Without noise, a patient who leaves between two releases is exactly their difference. With noise, ε
covers that, so those studies go on without the patient.
"""

from wardsum.datasite.approval.inbox import Inbox
from wardsum.datasite.datasets.registry import Change
from wardsum.datasite.release.releases import Releases
from wardsum.datasite.store.records import Records
from wardsum.datasite.store.requests import Entry
from wardsum.errors import WardsumError


def end_affected(records: Records, inbox: Inbox, change: Change) -> None:
    if change.replaced:
        inbox.end_all(change.reason, change.actor, change.dataset)
        return
    for entry in inbox.entries("accepted"):
        if entry.dataset != change.dataset or entry.epsilon is not None:
            continue
        if not _may_go_on(records, inbox, entry):
            inbox.close(entry.id, "ended", change.actor, change.reason)


def _may_go_on(records: Records, inbox: Inbox, entry: Entry) -> bool:
    """If it may, its footprint is brought up to date."""
    # A script's files, written or being written, may hold the patient.
    if entry.kind == "one-off" or Releases(records.database, records.audit, entry.id).any():
        return False
    try:
        request = inbox.request(entry.id)
        # It might now differ from another by that patient. Ending it only then would tell on them.
        if inbox.overlaps.earlier(request):
            return False
        records.footprints.keep(entry.id, inbox.overlaps.footprint(request))
    except WardsumError:  # A damaged dataset must not hold up an opt-out.
        return False
    return True
