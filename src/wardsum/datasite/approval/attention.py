"""Approved requests that wait for their owner. Each stays so only for as long as it is true."""

from typing import Literal, NamedTuple

from wardsum.datasite.approval.inbox import Inbox
from wardsum.datasite.approval.outputs import Scripts
from wardsum.datasite.store.requests import Entry
from wardsum.study.messages import Unanswered


class Need(NamedTuple):
    entry: Entry
    kind: Literal["files", "failure"]
    text: str


def needs(inbox: Inbox, scripts: Scripts) -> list[Need]:
    return [need for entry in inbox.entries("accepted") if (need := _need(scripts, entry))]


def _need(scripts: Scripts, entry: Entry) -> Need | None:
    if entry.failed:
        failed = Unanswered.model_validate_json(entry.failed)
        why = failed.reason.rstrip(".")
        return Need(entry, "failure", f"Round {failed.release.round} failed here: {why}.")
    if entry.kind == "study" or (wrote := scripts.wrote_files(entry.id)) is None:
        return None
    if wrote:
        return Need(entry, "files", "Its files wait for you to read and release them.")
    return Need(entry, "failure", "It failed, or wrote no file.")
