"""A study's way to its cohort, over the aggregator. It outlasts any outage."""

import time
from collections.abc import Callable, Collection, Mapping
from datetime import UTC, datetime
from typing import TypeVar

from wardsum.crypto.adder import Adder
from wardsum.errors import WardsumError, refuse_all
from wardsum.protocol.board import Gone, Listing, Unreachable
from wardsum.protocol.identity import Card, Signed
from wardsum.record import explained
from wardsum.researcher.running.rounds import SiteFailed, SitesLost
from wardsum.researcher.running.store import Standing, Stored
from wardsum.study.acceptance import Acceptance
from wardsum.study.adding import Aggregators
from wardsum.study.messages import MAX_STATUS_BYTES, OPEN, Call, Status

T = TypeVar("T")

_POLL_SECONDS, _WORTH_MENTIONING = 2, 15
_SECONDS_A_SITE = 0.01
_NOT_RECEIVED = "has not picked up the request; is its agent running?"
OLDER_COPY = "this folder is an older copy of the one that last ran the study"


def explain(status: Status | None) -> str:
    """What a site is doing about a request, as the end of a sentence that starts with its name."""
    if status is None:
        return _NOT_RECEIVED
    words = {"pending": "awaits its owner's review", "accepted": "has approved"}
    said = words.get(status.state, f"reports it as {status.state}")
    return f"{said}: {status.reason}" if status.reason else said


def last_seen(standing: Standing, site: str) -> str:
    """As the end of a sentence about that site."""
    return (
        f", last seen {standing.heard[site]:%Y-%m-%d %H:%M} UTC" if site in standing.heard else ""
    )


def closed_elsewhere(standing: Standing) -> bool:
    """Whether sites have had the researcher's last word on a study that is still open here."""
    closed = any(status.state in ("done", "cancelled") for status in standing.sites.values())
    return closed and not standing.outcome


class NetworkLink:
    def __init__(
        self,
        sums: Aggregators,
        stored: Stored,
        cards: Mapping[str, Card],
        waiting: Callable[[str], None] = lambda why: None,
    ) -> None:
        """`cards` are the cohort's sites that are still pinned as the request names them."""
        self._sums, self._board, self._stored, self._cards = sums, sums.board, stored, cards
        self._id, self._waiting = stored.id, waiting
        self._versions: dict[str, str] = {}
        self._listing: Listing | None = None
        self._began = time.monotonic()
        standing = stored.standing()
        self.sites, self._heard = standing.sites, standing.heard

    def look(self, wait: float = 0) -> Listing:
        """Fetch the listing, and any status that has changed."""
        self._listing = self._board.listing(self._listing if wait else None, wait)
        self.take_in(self._listing)
        return self._listing

    def take_in(self, listing: Listing) -> None:
        fresh = {}
        for notice in listing.notices:
            site = notice.sender
            ours = notice.slot == f"status/{self._id}" and site in self._cards
            if ours and self._versions.get(site) != notice.version:
                if body := self._board.read(self._cards[site], notice.slot, MAX_STATUS_BYTES):
                    with explained(f"The status from {site}", "Use the same version of Wardsum."):
                        fresh[site] = Status.model_validate_json(body)
                self._versions[site] = notice.version
        if fresh:
            self._hear_from([site for site in fresh if fresh[site] != self.sites.get(site)])
            self.sites = self._stored.note(fresh).sites

    def _hear_from(self, sites: Collection[str]) -> None:
        """Only the minute is kept, so that most rounds write nothing."""
        minute = datetime.now(UTC).replace(second=0, microsecond=0)
        if heard := {site: minute for site in sites if self._heard.get(site) != minute}:
            self._heard = self._stored.note(heard=heard).heard

    def acceptances(self) -> dict[str, Signed]:
        manifest = self._stored.request.manifest
        wait = 0
        while True:
            self.keep_trying(self.look, wait)
            self._require_enough_sites()
            accepted = self._accepted()
            awaited = [s for s in self._cards if s not in accepted and not self._has_left(s)]
            waited_enough = time.monotonic() > self._began + manifest.attendance.patience
            if len(accepted) >= manifest.attendance.min_sites and (waited_enough or not awaited):
                return accepted
            self._waiting(f"{awaited[0]} {explain(self.sites.get(awaited[0]))}")
            wait = _POLL_SECONDS

    def exchange(self, call: Call, body: bytes, adder: Adder, size: int, last_try: bool) -> bytes:
        name, sites = call.release.sum_name(self._id), [signed.signer for signed in call.cohort]
        if unpinned := [site for site in sites if site not in self._cards]:
            self._require_enough_sites()
            raise SitesLost(unpinned)
        cards, start = [self._cards[site] for site in sites], time.monotonic()

        def send() -> None:
            self._sums.open(name, sites, adder, size)
            self._board.post(f"round/{self._id}", cards, body)

        self.keep_trying(send)
        awaited = set(sites)
        while True:
            listing = self.keep_trying(self.look, _POLL_SECONDS)
            sums = {state.name: state.missing for state in listing.sums}
            self._hear_from(answered := awaited.difference(sums.get(name, sites)))
            awaited -= answered
            for stale in sums.keys() - {name}:
                if stale.startswith(f"{self._id}/"):
                    self.keep_trying(self._sums.close, stale)
            if name not in sums:
                self.keep_trying(send)
            elif missing := sums[name]:
                self._check_on(missing, call, time.monotonic() - start, last_try)
                # Each answer changes the listing. While many are due, not all are worth a look.
                time.sleep(min(_SECONDS_A_SITE * (len(missing) - 1), 0.5))
            else:
                try:
                    return self.keep_trying(self._sums.collect, name, cards)
                except Gone:  # Start the sum afresh: each site then sends the same bytes again.
                    self.forget(call)

    def forget(self, call: Call) -> None:
        self.keep_trying(self._sums.close, call.release.sum_name(self._id))

    def _check_on(
        self, missing: Collection[str], call: Call, waited: float, last_try: bool
    ) -> None:
        manifest = self._stored.request.manifest
        self._require_enough_sites()
        for site in missing:
            failed = self.sites[site].failed if site in self.sites else None
            if failed and failed.release == call.release:
                if failed.already_past:
                    raise WardsumError(
                        f"{site} is already past round {call.release.round}: {OLDER_COPY}.",
                        f"Run it from the newest copy. If that is lost, {self._way_on()}",
                    )
                raise SiteFailed(
                    f"{site} did not answer round {call.release.round}: {failed.reason}",
                    "Try the code with `wardsum researcher try`; the site's owner has the log. "
                    "`run` again makes another attempt, if any was approved.",
                )
        if left := [site for site in missing if self._has_left(site)]:
            raise SitesLost(left)
        if not last_try and waited > manifest.attendance.patience:
            called = {signed.signer for signed in call.cohort}
            away = {*missing, *(set(self._stored.progress().lost) - called)}
            if len(self._accepted().keys() - away) >= manifest.attendance.min_sites:
                raise SitesLost(missing)
        site = min(missing)
        reason = self.sites[site].reason if site in self.sites else ""
        if reason:
            self._waiting(f"{site} is held: {reason}")
        elif waited > _WORTH_MENTIONING:
            self._waiting(
                f"waiting for {site}{last_seen(self._stored.standing(), site)}; a round on many "
                "rows can take minutes, but if the site is gone for good, see "
                f"`wardsum researcher status {self._id}`"
            )

    def _way_on(self) -> str:
        return f"`wardsum researcher status {self._id}` says how to go on from what is here."

    def _accepted(self) -> dict[str, Signed]:
        digest = self._stored.request.digest
        return {
            site: status.acceptance
            for site, status in self.sites.items()
            if status.state == "accepted"
            and status.acceptance
            and site in self._cards
            and Acceptance.read(status.acceptance, self._cards[site]).digest == digest
        }

    def _has_left(self, site: str) -> bool:
        return site not in self._cards or (
            site in self.sites and self.sites[site].state not in OPEN
        )

    def _require_enough_sites(self) -> None:
        manifest = self._stored.request.manifest
        remedy = "Change the study and run `wardsum researcher resubmit`."
        if (standing := self._stored.standing()).outcome == "cancelled":
            raise WardsumError("The study was cancelled.", remedy)
        if closed_elsewhere(standing):
            raise WardsumError(
                f"The sites have been told that the study is over: {OLDER_COPY}.",
                "Any result is in the newest copy, and a finished model is at each site too. "
                f"Otherwise {self._way_on()}",
            )
        if datetime.now(UTC) > manifest.expires:
            raise WardsumError("The study has expired.", remedy)
        left = [site for site in manifest.members if self._has_left(site)]
        if len(manifest.cohort) - len(left) < manifest.attendance.min_sites:
            reasons = [
                f"{site} {explain(self.sites[site]) if site in self._cards else 'is not pinned'}"
                for site in left
            ]
            refuse_all("The study cannot go on:", reasons, f"{remedy} {self._way_on()}")

    def keep_trying(self, action: Callable[..., T], *arguments: object) -> T:
        pause = 0.1
        while True:
            try:
                return action(*arguments)
            except Unreachable as error:
                self._waiting(error.cause)
                time.sleep(pause := min(2 * pause, _POLL_SECONDS))
