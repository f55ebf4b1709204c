"""The commands with which a site or a researcher gets keys, joins and pins the others."""

from collections.abc import Callable, Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wardsum.cli.options import Home, Json, Yes, answer, confirm, default_home, say, table
from wardsum.errors import WardsumError
from wardsum.text import counted

if TYPE_CHECKING:
    from wardsum.protocol.identity import Card
    from wardsum.protocol.party import Party

Proxy = Annotated[str | None, typer.Option(metavar="URL", help="Dial out through this HTTP proxy.")]
CaBundle = Annotated[
    Path | None,
    typer.Option(metavar="FILE", help="PEM certificates of private authorities to accept."),
]

_EXAMPLES = {
    "site": '--name "St Olav" --email data@st-olav.example',
    "researcher": '--name "Heart group" --email heart@university.example',
}


def described(card: "Card") -> dict[str, str]:
    return {
        "email": card.email,
        "name": card.name,
        "role": card.role,
        "fingerprint": card.fingerprint,
    }


def listed(cards: Iterable["Card"]) -> str:
    # The name comes last: it is free text, and must not pass for another column.
    rows = [(card.email, card.role, card.fingerprint, card.name) for card in cards]
    return table(["Email", "Role", "Fingerprint", "Name"], rows)


def add_enrolment(app: typer.Typer, role: str) -> None:
    usual_home = default_home(role)

    def command(name: str, example: str = "") -> Callable[[Callable[..., None]], object]:
        return app.command(name, epilog=f"\b\nExample: wardsum {role} {name} {example}")

    def party_in(home: Path) -> "Party":
        from wardsum.protocol.party import Party

        return Party.open(home, role)

    @command("init", _EXAMPLES[role])
    def init(
        name: Annotated[str, typer.Option(prompt=True, help="The name that others will see.")],
        email: Annotated[str, typer.Option(prompt=True, help="The address that identifies you.")],
        home: Home = usual_home,
        as_json: Json = False,
    ) -> None:
        """Make this party's folder and keys."""
        from wardsum.protocol.party import Party

        party = Party.create(home, name=name, email=email, role=role)
        answer(
            as_json,
            {**described(party.card), "home": party.home},
            f"Set up {party.card.email} in {party.home}.\n"
            f"Fingerprint: {party.card.fingerprint}\n"
            f"Next: get an invitation from the aggregator's operator, and run "
            f"`wardsum {role} join INVITE`.",
        )

    @command("join", "wardsum1.eyJ1cmwi... --proxy http://proxy.example:3128")
    def join(
        invitation: Annotated[str, typer.Argument(metavar="INVITE", help="The operator's text.")],
        proxy: Proxy = None,
        ca_bundle: CaBundle = None,
        auxiliary: Annotated[
            bool, typer.Option("--auxiliary", help="It is an auxiliary aggregator, for shares.")
        ] = False,
        home: Home = usual_home,
        as_json: Json = False,
    ) -> None:
        """Enrol with an aggregator. Repeat it to change the proxy or the CA bundle."""
        party = party_in(home)
        party.join(invitation, proxy=proxy, ca_bundle=ca_bundle, auxiliary=auxiliary)
        if auxiliary:
            urls = sorted(party.auxiliaries.routes())
            return answer(as_json, {"auxiliaries": urls}, f"Auxiliaries joined: {', '.join(urls)}.")
        return answer(
            as_json,
            {**described(party.card), "url": party.route.url},
            f"Joined {party.route.url} as {party.card.email}.\n"
            f"Next: get the roster from its operator, and run `wardsum {role} trust ROSTER`.",
        )

    @command("trust", "roster.json")
    def trust(
        roster: Annotated[Path, typer.Argument(metavar="ROSTER", help="The operator's file.")],
        only: Annotated[
            list[str] | None, typer.Option(metavar="EMAIL", help="Pin just this party; repeatable.")
        ] = None,
        yes: Yes = False,
        home: Home = usual_home,
        as_json: Json = False,
    ) -> None:
        """Pin other parties' keys, once you have checked their fingerprints."""
        fresh, replaced = pin_checked(party_in(home), roster, only, yes)
        answer(
            as_json,
            {"pinned": list(map(described, fresh)), "replaced": list(map(described, replaced))},
            f"Pinned {counted(len(fresh), 'card')}." if fresh else "Nothing new to pin.",
        )

    @command("untrust", "data@st-olav.example")
    def untrust(
        email: Annotated[str, typer.Argument(metavar="EMAIL", help="The party's address.")],
        home: Home = usual_home,
        as_json: Json = False,
    ) -> None:
        """Drop a party's key, so that nothing more is accepted from it."""
        party_in(home).roster.unpin(email)
        answer(as_json, {"untrusted": email}, f"{email} is no longer trusted.")

    @command("fingerprint")
    def fingerprint(home: Home = usual_home, as_json: Json = False) -> None:
        """Show your fingerprint, to read out to the others, and those you have pinned."""
        party = party_in(home)
        pinned = party.roster.cards().values()
        answer(
            as_json,
            {**described(party.card), "pinned": list(map(described, pinned))},
            f"{party.card.email}: {party.card.fingerprint}"
            + (f"\n\nPinned:\n{listed(pinned)}" if pinned else ""),
        )

    @command("replace-key")
    def replace_key(yes: Yes = False, home: Home = usual_home, as_json: Json = False) -> None:
        """Make new keys, for instance when the old ones may have leaked."""
        party = party_in(home)
        confirm("Open studies cannot go on under a new key. Replace it?", yes)
        party.replace_key()
        answer(
            as_json,
            described(party.card),
            f"New fingerprint: {party.card.fingerprint}\n"
            "Next: join by a fresh invitation, which shuts the old key out, restart anything that "
            "still runs, and have the others trust the new roster.",
        )


def pin_checked(
    party: "Party", roster: Path, only: list[str] | None, yes: bool
) -> tuple[list["Card"], list["Card"]]:
    """Returns the cards that were pinned, and those that they replaced."""
    pinned = party.roster.cards()
    fresh = [card for card in _offered(party, roster, only) if pinned.get(card.email) != card]
    replaced = [pinned[card.email] for card in fresh if card.email in pinned]
    if fresh:
        say(listed(fresh))
        for old in replaced:
            say(f"CHANGED: {old.email} was pinned with the fingerprint {old.fingerprint}.")
        confirm("Has each party told you this fingerprint itself, say by phone?", yes)
        party.roster.pin(fresh, replacing=replaced)
    return fresh, replaced


def _offered(party: "Party", path: Path, only: list[str] | None) -> list["Card"]:
    from wardsum.protocol.roster import read_roster_file

    cards = read_roster_file(path)
    if any(card.email == party.card.email and card != party.card for card in cards):
        raise WardsumError(
            f"The roster gives your address, {party.card.email}, a key that is not yours.",
            "If you replaced your key, join again and get a new roster. If not, someone else has "
            "enrolled in your name: tell the aggregator's operator.",
        )
    wanted = {email.lower() for email in only or [card.email for card in cards]}
    if absent := wanted - {card.email for card in cards}:
        raise WardsumError(f"{path} has no card for {min(absent)}.", "Check the address.")
    return [card for card in cards if card.email in wanted]
