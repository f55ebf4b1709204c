"""Which requests end when a dataset's patients change.

Without noise, a patient who leaves between two releases is exactly their difference. With noise, ε
covers that, so those studies go on without the patient.
"""

from wardsum.datasite.approval.inbox import Inbox
from wardsum.datasite.datasets.registry import Change
from wardsum.datasite.release.releases import Releases
from wardsum.datasite.store.records import Records


def end_affected(records: Records, inbox: Inbox, change: Change) -> None:
    if change.replaced:
        inbox.end_all(change.reason, change.actor, change.dataset)
        return
    for entry in inbox.entries("accepted"):
        if entry.dataset != change.dataset or entry.epsilon is not None:
            continue
        # A script's files, written or being written, may hold the patient.
        if entry.kind == "one-off" or Releases(records.database, records.audit, entry.id).any():
            inbox.close(entry.id, "ended", change.actor, change.reason)
