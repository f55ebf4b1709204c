"""A researcher's steps, for Python and for the command line alike."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache, cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, Self

from wardsum.displayed import DisplayedDict, DisplayedList
from wardsum.errors import WardsumError
from wardsum.files import write_durably
from wardsum.learning.findings import Findings
from wardsum.learning.tensors import pack
from wardsum.protocol.board import Board, Unreachable
from wardsum.protocol.identity import Card
from wardsum.protocol.party import Party
from wardsum.record import explained
from wardsum.researcher.planning import plan as planning
from wardsum.researcher.reporting.overview import Overview, overview
from wardsum.researcher.reporting.results import Result
from wardsum.researcher.running.checkpoint import Checkpoint
from wardsum.researcher.running.link import OLDER_COPY, NetworkLink, closed_elsewhere, last_seen
from wardsum.researcher.running.rounds import RoundLoop
from wardsum.researcher.running.store import Stored
from wardsum.researcher.running.watching import Bar, Watcher
from wardsum.researcher.scripts import ScriptFiles
from wardsum.study import messages
from wardsum.study.adding import Aggregators
from wardsum.study.definition import Study
from wardsum.study.messages import OPEN, Catalog, Closing, NewOutputs, Offer, Outputs
from wardsum.study.request import Request
from wardsum.study.terms import Script
from wardsum.study.upgrade.first import OUTDATED, RESUBMIT

if TYPE_CHECKING:
    import pandas as pd

    from wardsum.sandbox import Sandbox

_SAME_VERSION = "Both sides need the same version of Wardsum."


class UnusableOutputsError(WardsumError):
    """Asking again will not help."""


@dataclass(frozen=True)
class Researcher:
    party: Party

    @classmethod
    def create(cls, home: Path | str, *, name: str, email: str) -> Self:
        """Make a researcher's folder and keys.

        Args:
            home: A new folder. It will hold private keys.
            name: Your group's name, as owners see it.
            email: The address by which the consortium knows you.
        """
        return cls(Party.create(Path(home), name=name, email=email, role="researcher"))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        """Close the connection to the aggregator. Studies go on waiting."""
        if board := vars(self).pop("board", None):
            board.close()

    @cached_property
    def board(self) -> Board:
        return self.party.board()

    def datasets(self) -> dict[str, dict[str, Offer]]:
        """What the pinned sites have published to this researcher: by dataset, then by site."""
        cards, found = self.party.roster.cards(), dict[str, dict[str, Offer]]()
        for notice in sorted(self.board.listing().notices, key=lambda notice: notice.sender):
            card = cards.get(notice.sender)
            if not (card and card.role == "site" and notice.slot.startswith("catalog/")):
                continue
            if body := self.board.read(card, notice.slot, messages.MAX_CATALOG_BYTES):
                with explained(f"The catalog of {card.email}", _SAME_VERSION):
                    for offer in Catalog.model_validate_json(body).offers:
                        found.setdefault(offer.name, {})[card.email] = offer
        return DisplayedDict("offered", found)

    def offers(self, dataset: str, sites: Sequence[str] | None = None) -> dict[str, Offer]:
        """What each site has published of one dataset: its schema, declared size and policy.

        Args:
            dataset: The name under which the sites have published it.
            sites: Their addresses. By default, all that offer it.
        """
        published = self.datasets()
        offers = published.get(dataset, {})
        wanted = [site.lower() for site in sites] if sites else list(offers)
        if absent := [site for site in wanted if site not in offers] if offers else ["No site"]:
            lack = f"{absent[0]} has not" if offers else "No site has"
            raise WardsumError(
                f"{lack} published a dataset {dataset!r} to you.",
                f"Published: {', '.join(published) or 'nothing'}. A site appears once you have "
                "pinned each other, its owner has run `publish` and its agent is serving.",
            )
        return DisplayedDict("offers", {site: offers[site] for site in wanted})

    def mock(self, dataset: str, site: str | None = None, rows: int = 200) -> "pd.DataFrame":
        """Made-up rows that follow a site's schema.

        Args:
            dataset: The name under which the sites have published it.
            site: The address of the site whose schema it is. By default, the first that offers it.
            rows: How many to make.
        """
        from wardsum.data.schema.mock import published_mock

        offer, *_ = self._tables(dataset, [site] if site else None).values()
        return published_mock(offer.columns, rows)

    def plan(
        self, study: Study, replaces: str | None = None, sandbox: "Sandbox | None" = None
    ) -> planning.Plan:
        """The signed request that `submit` would send. Nothing is sent.

        Args:
            study: The `ws.Study`.
            replaces: The id of a study that it succeeds.
            sandbox: Where its code is rehearsed on mock rows. By default, in a new one.
        """
        from wardsum.sandbox.choosing import own_sandbox

        offers, cards = self._tables(study.dataset, study.sites), self.party.roster.cards()
        return planning.plan(
            study,
            offers,
            self.party.identity,
            cards,
            replaces=replaces,
            auxiliaries=self.party.auxiliaries.routes(),
            rehearse_in=(lambda: nullcontext(sandbox)) if sandbox else own_sandbox,
        )

    def submit(self, study: Study, *, sandbox: "Sandbox | None" = None) -> str:
        """Ask the owners to approve a study, and return its id. `run` then waits for them.

        Args:
            study: The `ws.Study`. It is refused here if it cannot run, or a policy forbids it.
            sandbox: Where its code is rehearsed on mock rows. By default, in a new one.
        """
        return self._submit(self.plan(study, sandbox=sandbox))

    def resubmit(
        self,
        earlier: str,
        study: Study,
        *,
        without: Sequence[str] = (),
        keep_weights: bool = False,
    ) -> str:
        """Cancel a study, submit its successor and return the new id. Owners see what changed.

        Args:
            earlier: The earlier study's id, or enough of its start.
            study: The `ws.Study` that takes its place.
            without: Sites of the earlier study to leave out.
            keep_weights: Start from the weights that the earlier study reached.
        """
        stored = self._stored(earlier)
        if without:
            study = study.changed(sites=_remaining(stored, study, without))
        if keep_weights:
            study = study.changed(starting_weights=self._weights_reached(stored, study))
        plan = self.plan(study, replaces=stored.id)
        if not stored.standing().outcome:
            self.cancel(stored.id)
        stored.note(successor=plan.request.id)
        return self._submit(plan)

    def describe(self, study: Study, by: str | None = None) -> str:
        """Submit a Table 1 of a study's cohort, and return its id. `run` then gives it.

        Args:
            study: The `ws.Study` whose patients, columns and protection it takes.
            by: The column whose groups are compared. By default, the outcome.
        """
        return self.submit(study.described(by))

    def plan_script(
        self,
        script: Path | str,
        dataset: str | None = None,
        *,
        entrypoint: str | None = None,
        name: str = "",
        purpose: str = "",
        ethics_ref: str = "",
        sites: Sequence[str] | None = None,
        days: float = 30,
    ) -> Request:
        """The signed request that `submit_script` would send. Nothing is sent.

        Args:
            script: A Python file, or a folder of Python and other text files.
            dataset: The name under which the sites have published it. By default, the one that
                the code names.
            entrypoint: Where a folder starts. By default main.py, or its only Python file.
            name: The request's. By default, the file's or the folder's.
            purpose: Why you ask, in your own words.
            ethics_ref: Your ethics approval.
            sites: Their addresses. By default, all that offer the dataset.
            days: Until the request expires.
        """
        files = ScriptFiles.read(script, entrypoint)
        if not dataset:
            asked = {site.lower() for site in sites or ()}
            held = self.datasets().items()
            dataset = files.dataset([each for each, offers in held if asked <= offers.keys()])
        offers, cards = self.offers(dataset, sites), self.party.roster.cards()
        said = {"name": name or files.name, "purpose": purpose, "ethics_ref": ethics_ref}
        terms = planning.terms_of(self.party.card, cards, offers, days, dataset=dataset, **said)
        with explained("The script", "Rename its files, or submit fewer or shorter ones."):
            request = Request.sign(self.party.identity, Script(**dict(terms) | files.fields()))
        planning.check_policies(request, offers)
        return request

    def submit_script(self, script: Path | str, dataset: str | None = None, **options: Any) -> str:
        """Ask each owner to run a plain PySyft script once, and return the request's id.

        Args:
            script: A Python file or a folder. Its outputs leave only when an owner releases them.
            dataset: The one that it reads. By default, the one that the code names.
            options: `purpose`, `ethics_ref`, `sites` and the rest, as for `plan_script`.
        """
        return self._send(
            Stored.create(self.party.home, self.plan_script(script, dataset, **options))
        )

    def released(self, request: str, site: str | None = None) -> dict[str, dict[str, bytes]]:
        """The files that owners have released from a script, by site and name.

        Args:
            request: The id that `submit_script` gave, or enough of its start.
            site: The address of one site, to leave the others out.
        """
        stored = self._stored(request)
        if (standing := stored.standing()).unsent and not standing.outcome:
            self._post_request(stored)
        members, pinned, files = stored.request.terms.members, self._cohort(stored), {}
        if site and site not in members:
            raise WardsumError(f"{site} was not asked.", f"Name one of {', '.join(members)}.")
        kept = {email: stored.folder / f"outputs-{email}.json" for email in members}
        for email in [site] if site else members:
            if email in pinned and not kept[email].exists():
                self._fetch_outputs(stored, pinned[email], kept[email])
            if kept[email].exists():
                with explained(f"What {email} released", _SAME_VERSION):
                    files[email] = Outputs.model_validate_json(kept[email].read_bytes()).files
        if all(path.exists() for path in kept.values()):
            self._close(stored, "done")
        return files

    def _fetch_outputs(self, stored: Stored, site: Card, path: Path) -> None:
        if body := self.board.read(site, f"outputs/{stored.id}", 2 * messages.MAX_OUTPUT_BYTES):
            remedy = (
                "Submit the script again, with other names for its outputs. Python's "
                f"`released(request, site)` gives another site's files. {_SAME_VERSION}"
            )
            try:
                with explained(f"What {site.email} released", remedy):
                    NewOutputs.model_validate_json(body)
            except WardsumError as error:
                raise UnusableOutputsError(error.cause, error.remedy) from None
            write_durably(path, body)

    def outputs(self, request: str, folder: Path | str) -> dict[str, list[Path]]:
        """Save the files that owners have released from a script, and return their paths by site.

        Args:
            request: The id that `submit_script` gave, or enough of its start.
            folder: Where they go, in a folder for each site.
        """
        saved: dict[str, list[Path]] = {}
        for site, files in self.released(request).items():
            Path(folder, site).mkdir(parents=True, exist_ok=True)
            saved[site] = [Path(folder, site, name) for name in files]
            for path in saved[site]:
                write_durably(path, files[path.name])
        return saved

    def studies(self) -> list[Overview]:
        """Every request, the latest first."""
        return DisplayedList("studies", self.overviews(Stored.all(self.party.home)))

    def status(self, study: str) -> Overview:
        """Where a study stands, and which site is awaited and why.

        Args:
            study: The study's id, or enough of its start.
        """
        return next(self.overviews([self._stored(study)]))

    def overviews(self, studies: Iterable[Stored]) -> Iterator[Overview]:
        """The `status` of several studies, from one look at the aggregator.

        Args:
            studies: As this researcher's folder stores them.
        """
        listing = cache(self.board.listing)
        for stored in studies:
            missing: set[str] = set()
            if not stored.standing().tidied:
                self._link(stored).take_in(listing())
                own = (one for one in listing().sums if one.name.startswith(stored.id))
                missing = {site for one in own for site in one.missing}
                self._tidy(stored)
            yield _with_own_knowledge(overview(stored, missing), stored)

    def run(
        self, study: str, save: Path | str | None = None, watcher: Watcher | None = None
    ) -> Result:
        """Wait for the approvals, then run the study. After any interruption it carries on.

        Args:
            study: The study's id, or enough of its start.
            save: A folder for the model and its card.
            watcher: What is told of the progress. By default, a bar.

        Returns:
            Its `model`, `metrics`, `analysis`, `history` and `summary()`.
        """
        stored = self._stored(study)
        name = stored.request.manifest.name
        with stored.running():
            checkpoint = stored.checkpoint()
            outcome = stored.standing().outcome
            if outcome == "cancelled":
                raise WardsumError(f"{stored.id} was cancelled.", "Use `resubmit`.")
            if outcome is None:
                with watcher or Bar(name) as shown:
                    checkpoint = self._train(stored, checkpoint, shown)
            result = Result.of(checkpoint)
            with suppress(Unreachable):  # The next `status` or `list` tells the sites.
                self._close(stored, "done")
        if save:
            result.save(save)
        return result

    def result(self, study: str) -> Result:
        """What `run` returns, as far as the study has got.

        Args:
            study: The study's id, or enough of its start.
        """
        return Result.of(self._stored(study).checkpoint())

    def so_far(self, study: str) -> Result:
        """A finished study's result, or else the model so far, with a note that says so.

        Args:
            study: The study's id, or enough of its start.
        """
        stored = self._stored(study)
        if stored.standing().outcome == "done":
            return self.result(study)
        request, progress = stored.request.study, stored.progress()
        fitting = {
            stage.method.name for stage in request.stages if stage.method.reads == "training"
        }
        begun = {step.kind for step in progress.history if step.fit == progress.history[-1].fit}
        if not (request.manifest.model and fitting <= begun):
            raise WardsumError(
                f"{stored.id} has not finished, and has no usable model so far.",
                f"See `wardsum researcher status {stored.id}`.",
            )
        note = (
            f"This study has not finished: it made {progress.place} of {request.planned_releases} "
            "releases. Any figures are from its latest evaluation, which may be of earlier weights."
        )
        result = self.result(study)
        return replace(result, findings=(*result.findings, Findings(notes=(note,))))

    def report(
        self, study: str, path: Path | str | None = None, tables: Path | str | None = None
    ) -> Path:
        """Write a study's report, as far as it has got, and return its path.

        Args:
            study: The study's id, or enough of its start.
            path: The HTML file. By default, `report-ID.html` in the working folder.
            tables: A folder in which to write each table as CSV. The report also links to them.
        """
        from wardsum.researcher.reporting.report import render
        from wardsum.researcher.reporting.tables import write_tables

        result = self.so_far(study)
        path = Path(path or f"report-{result.id}.html")
        write_durably(path, render(result).encode())
        if tables:
            write_tables(result, Path(tables))
        return path

    def cancel(self, study: str) -> None:
        """End a study. Sites that released nothing refund its ε.

        If the aggregator is out of reach, the sites are told by the next `status` or `studies`.

        Args:
            study: The study's id, or enough of its start.
        """
        stored = self._stored(study)
        if stored.standing().outcome == "done":
            raise WardsumError(f"{stored.id} has finished.", "There is nothing to cancel.")
        with suppress(Unreachable):
            self._close(stored, "cancelled")

    def _tables(self, dataset: str, sites: Sequence[str] | None) -> dict[str, Offer]:
        offers = self.offers(dataset, sites)
        if other := [site for site, offer in offers.items() if offer.scripts_only]:
            raise WardsumError(
                f"At {other[0]}, {dataset} is not published as a table, so it serves scripts only.",
                "Submit a script, leave that site out, or ask its owner to publish the schema.",
            )
        return offers

    def _train(self, stored: Stored, checkpoint: Checkpoint, shown: Watcher) -> Checkpoint:
        if stored.request.is_outdated:
            raise WardsumError(f"{stored.id} cannot go on: {OUTDATED}.", RESUBMIT)
        link = self._link(stored, shown.waiting)
        link.keep_trying(self._post_request, stored)
        loop = RoundLoop(checkpoint, stored.keys(), link, stored.keep)
        loop.run(shown.progress)
        return loop.checkpoint

    def _stored(self, study: str) -> Stored:
        try:
            return Stored.find(self.party.home, study)
        except WardsumError:
            if lost := self._known_only_to_sites(study):
                raise WardsumError(
                    f"Sites know {lost}, but this folder is from before it was submitted.",
                    "Use the newest copy of the folder. If that is lost, so are the study's keys: "
                    "ask each owner to deny or revoke it, and submit it again.",
                ) from None
            raise

    def _known_only_to_sites(self, study: str) -> str | None:
        with suppress(WardsumError):
            for notice in self.board.listing().notices:
                kind, _, known = notice.slot.partition("/")
                named = kind == "status" and len(study) >= 4 and known.startswith(study)
                if named and not (self.party.home / "studies" / known).exists():
                    return known
        return None

    def _weights_reached(self, stored: Stored, successor: Study) -> Path:
        result = self.so_far(stored.id)
        if not result.manifest.model or result.manifest.split.fits > 1 or successor.folds:
            raise WardsumError(
                "An analysis has no weights, and a fold would be judged on patients that kept "
                "weights have learned from.",
                "Resubmit without --keep-weights.",
            )
        write_durably(path := stored.folder / "reached.safetensors", pack(result.model.weights))
        return path

    def _cohort(self, stored: Stored) -> dict[str, Card]:
        cards = self.party.roster.cards()
        return {
            m.email: cards[m.email]
            for m in stored.request.terms.cohort
            if m.is_(cards.get(m.email))
        }

    def _link(
        self, stored: Stored, waiting: Callable[[str], None] = lambda why: None
    ) -> NetworkLink:
        return NetworkLink(self._sums(stored), stored, self._cohort(stored), waiting)

    def _sums(self, stored: Stored) -> Aggregators:
        return Aggregators(self.board, self.party.auxiliaries.boards(stored.request.auxiliaries))

    def _submit(self, plan: planning.Plan) -> str:
        start = Checkpoint.starting(plan.request, plan.weights)
        return self._send(Stored.create(self.party.home, plan.request, plan.keys, start))

    def _send(self, stored: Stored) -> str:
        try:
            self._post_request(stored)
        except Unreachable as error:
            # It may have arrived all the same, so its keys are kept.
            remedy = f"{error.remedy} Then {_sending_again(stored)}."
            raise Unreachable(error.cause, remedy) from None
        return stored.id

    def _post_request(self, stored: Stored) -> None:
        cards = list(self._cohort(stored).values())
        self.board.post(f"request/{stored.id}", cards, stored.request.signed.to_bytes())
        stored.note(unsent=False)

    def _close(self, stored: Stored, outcome: Literal["done", "cancelled"]) -> None:
        stored.note(outcome=outcome)
        self._tidy(stored)

    def _tidy(self, stored: Stored) -> None:
        """Tell the sites how it ended, and clear the board once they have all heard."""
        standing, cohort = stored.standing(), self._cohort(stored)
        if standing.outcome and not standing.announced:
            if standing.outcome == "done" and stored.request.is_study:
                approving = [site for site, status in standing.sites.items() if status.acceptance]
                cards = [card for site, card in cohort.items() if site in approving]
                self.board.post(f"model/{stored.id}", cards, stored.checkpoint().closing())
            closing = Closing(outcome=standing.outcome).to_bytes()
            self.board.post(f"closing/{stored.id}", list(cohort.values()), closing)
            for slot in ("round", "request"):
                self.board.withdraw(f"{slot}/{stored.id}")
            for state in self.board.listing().sums:
                if state.name.startswith(stored.id):
                    self._sums(stored).close(state.name)
            stored.note(announced=True)
        elif standing.outcome and all(s.state not in OPEN for s in standing.sites.values()):
            for slot in ("model", "closing"):
                self.board.withdraw(f"{slot}/{stored.id}")
            stored.note(tidied=True)


def _sending_again(stored: Stored) -> str:
    command = "run {}" if stored.request.is_study else "outputs {} --save DIR"
    return f"`wardsum researcher {command.format(stored.id)}` sends it again"


def _with_own_knowledge(seen: Overview, stored: Stored) -> Overview:
    """Where a site's silence or last word is down to this folder, or has lasted."""
    standing, sites = stored.standing(), {}
    behind = stored.request.is_study and closed_elsewhere(standing)
    for email, site in seen.sites.items():
        words = site.words
        if site.state == "not received" and standing.unsent and not standing.outcome:
            words = (
                f"may not have been sent it, as `submit` was cut short; {_sending_again(stored)}"
            )
        elif behind and site.state in ("done", "cancelled"):
            words += f"; {OLDER_COPY}"
        elif site.awaited and site.state == "accepted":
            words += last_seen(standing, email)
        sites[email] = site.changed(words=words)
    return seen.changed(sites=sites, state="stopped" if behind else seen.state)


def _remaining(stored: Stored, successor: Study, without: Sequence[str]) -> list[str]:
    cohort, gone = stored.request.terms.members, {site.lower() for site in without}
    sites = [site for site in successor.sites or cohort if site.lower() not in gone]
    if gone - set(cohort) or not sites:
        raise WardsumError(
            f"Only some of the sites of {stored.id} can be left out.",
            f"Its sites are {', '.join(cohort)}.",
        )
    return sites
