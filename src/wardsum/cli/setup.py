"""`setup`: from an invitation to a working party. It asks for what it is not given.

Each step is skipped if it is done, so after any stop the same command carries on.
"""

import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wardsum.cli import consoles, options
from wardsum.cli.enrolment import CaBundle, Proxy, described, pin_checked
from wardsum.cli.options import SITE_HOME, Home, Json, answer, default_home, open_site, say
from wardsum.cli.site_datasets import fit_to_publish
from wardsum.cli.site_operations import checklist
from wardsum.cli.site_service import serve
from wardsum.errors import WardsumError

if TYPE_CHECKING:
    from wardsum.datasite.site import Site
    from wardsum.protocol.party import Party

Invite = Annotated[
    str | None, typer.Argument(metavar="[INVITE]", help="The operator's text, the first time.")
]
Name = Annotated[str | None, typer.Option(help="The name that others will see.")]
RosterFile = Annotated[Path | None, typer.Option(metavar="FILE", help="The operator's roster.")]
Unasked = Annotated[bool, typer.Option("--yes", "-y", help="Ask nothing, and confirm everything.")]

_RESEARCHER_HOME = default_home("researcher")


def set_up_site(
    invitation: Invite = None,
    name: Name = None,
    roster: RosterFile = None,
    data: Annotated[
        str | None, typer.Option(metavar="SOURCE", help="A file or a folder to publish.")
    ] = None,
    dataset: Annotated[
        str | None, typer.Option(metavar="NAME", help="Its name, the same at every hospital.")
    ] = None,
    schema: options.SchemaFile = None,
    mapping: options.MappingFile = None,
    patient_id: options.PatientId = None,
    independent_rows: options.IndependentRows = False,
    policy: Annotated[
        str | None, typer.Option(metavar="FILE", help="Or: default, dp-only, changing-cohort.")
    ] = None,
    proxy: Proxy = None,
    ca_bundle: CaBundle = None,
    bind: consoles.Bind = consoles.LOOPBACK,
    no_serve: Annotated[bool, typer.Option("--no-serve", help="Stop after the checks.")] = False,
    yes: Unasked = False,
    home: Home = SITE_HOME,
    as_json: Json = False,
) -> None:
    """Go from an invitation to a checked, serving site. Run it again to carry on.

    \b
    Example: wardsum site setup wardsum1.eyJ1cmwi...
    """
    from wardsum.datasite.operations.doctor import examine

    if not data and (dataset or schema or mapping or patient_id or independent_rows):
        raise WardsumError("A dataset is described, but not given.", "Give --data too.")
    party = _enrolled(home, "site", invitation, name, proxy, ca_bundle, yes)
    _trust(party, roster, yes)
    site = open_site(party.home)
    if not (policy or site.records.policies()):
        say("A policy limits every request. `dp-only` allows only studies with noise.")
        policy = _ask("Policy: default, dp-only or a file", yes, "default")
    if policy:
        site.set_policy(policy)
    if not (data or site.datasets.all()):
        data = _ask("A file or folder to publish (Enter for none yet)", yes)
    if data:
        usual = re.sub(r"[^a-z0-9_-]+", "-", Path(data).stem.lower()).strip("-_")
        dataset = dataset or _ask("Its name, the same at every hospital", yes, usual)
        if site.datasets.find(dataset):
            say(f"{dataset} is already added. `update-dataset` replaces its rows.")
        else:
            if not (patient_id or independent_rows):
                patient_id = _ask("The column that identifies a patient (Enter for none)", yes)
            schema = schema or _path(_ask("The agreed schema's file (Enter to draft one)", yes))
            added = site.add_dataset(
                dataset,
                Path(data).expanduser() if data.startswith("~") else data,
                schema=schema,
                mapping=mapping,
                patient_id=patient_id or None,
                independent_rows=independent_rows,
            )
            say("\n".join(added.notes))
        _publish(site, dataset, yes)
    elif unpublished := [held.name for held in site.datasets.all() if not held.published_to]:
        say(f"Not published: {', '.join(unpublished)}. `wardsum site publish NAME` previews one.")
    findings = examine(party.home)
    say(checklist(findings))
    if not all(finding.ok for finding in findings):
        raise WardsumError("The site is not ready.", "Mend what FAILED, and run `setup` again.")
    if no_serve:
        ready = described(party.card) | {"home": party.home, "ok": True}
        return answer(as_json, ready, "The site is ready. Next: `wardsum site serve`.")
    say("From now on, `wardsum site serve` starts the site.")
    return serve(bind=bind, home=party.home, as_json=as_json)


def set_up_researcher(
    invitation: Invite = None,
    name: Name = None,
    roster: RosterFile = None,
    proxy: Proxy = None,
    ca_bundle: CaBundle = None,
    yes: Unasked = False,
    home: Home = _RESEARCHER_HOME,
    as_json: Json = False,
) -> None:
    """Go from an invitation to a researcher who has pinned the sites. Run it again to carry on.

    \b
    Example: wardsum researcher setup wardsum1.eyJ1cmwi...
    """
    party = _enrolled(home, "researcher", invitation, name, proxy, ca_bundle, yes)
    _trust(party, roster, yes)
    ready = described(party.card) | {"home": party.home, "ok": True}
    answer(as_json, ready, "Ready. Next: `wardsum researcher datasets`, or `ws.login_ds()`.")


def _enrolled(
    home: Path,
    role: str,
    invitation: str | None,
    name: str | None,
    proxy: str | None,
    ca_bundle: Path | None,
    yes: bool,
) -> "Party":
    from wardsum.protocol.invitation import Invitation
    from wardsum.protocol.party import Party

    home = home.expanduser()
    party = Party.open(home, role) if Party.is_in(home) else None
    if not (party and party.joined) or proxy or ca_bundle or invitation:
        invitation = invitation or _needed("The invitation", "INVITE", yes)
        invited = Invitation.from_text(invitation)
        if invited.role != role:
            raise WardsumError(
                f"The invitation is for a {invited.role}.", f"Run `wardsum {invited.role} setup`."
            )
        if not party:
            name = name or _needed(f"The name that others see for {invited.email}", "--name", yes)
            party = Party.create(home, name=name, email=invited.email, role=role)
        is_same = party.joined and (party.route.url, party.card.email) == (
            invited.url,
            invited.email,
        )
        if not is_same or proxy or ca_bundle:
            party.join(invitation, proxy=proxy, ca_bundle=ca_bundle)
    assert party
    say(
        f"{party.card.email} has joined {party.route.url}.\n"
        f"Your fingerprint, to read out to the others: {party.card.fingerprint}"
    )
    return party


def _trust(party: "Party", roster: Path | None, yes: bool) -> None:
    def has_peers() -> bool:
        return any(card.role != party.card.role for card in party.roster.cards().values())

    if not (roster or has_peers()):
        say("Once everyone has joined, the aggregator's operator sends a roster of their keys.")
        roster = _path(_ask("The roster's file (Enter if you have none yet)", yes))
    if roster:
        pin_checked(party, roster, None, yes)
    if not has_peers():
        other = "researcher" if party.card.role == "site" else "site"
        raise WardsumError(
            f"You have joined, but no {other} is pinned yet.",
            f"When you have a roster with one, run `wardsum {party.card.role} setup` again.",
        )


def _publish(site: "Site", name: str, yes: bool) -> None:
    if not (dataset := site.datasets.get(name)).published_to:
        fit_to_publish(dataset, yes, site.datasets.own_mock(name))
        site.publish(name)
        say(f"Published {name} to every pinned researcher.")


def _ask(question: str, yes: bool, usual: str = "") -> str:
    if yes:
        return usual
    return str(typer.prompt(question, usual, show_default=bool(usual), err=True)).strip()


def _needed(question: str, option: str, yes: bool) -> str:
    if not (given := _ask(question, yes)):
        raise WardsumError(f"{question} is missing.", f"Give {option}.")
    return given


def _path(text: str) -> Path | None:
    return Path(text).expanduser() if text else None
