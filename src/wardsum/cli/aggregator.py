"""`wardsum aggregator`: the operator's commands."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from wardsum.cli.enrolment import described, listed
from wardsum.cli.options import Home, Json, Yes, answer, commands, confirm, default_home, say
from wardsum.errors import WardsumError
from wardsum.files import write_durably

if TYPE_CHECKING:
    from wardsum.aggregator.home import Aggregator

app = commands("Run the service that passes sealed messages and adds contributions.")

HOME = default_home("aggregator")

Address = Annotated[str, typer.Argument(metavar="EMAIL", help="The party's address.")]


class Role(StrEnum):
    site = "site"
    researcher = "researcher"


def _open(home: Path) -> "Aggregator":
    from wardsum.aggregator.home import Aggregator

    return Aggregator.open(home)


@app.command()
def init(
    url: Annotated[str, typer.Option(help="The address that sites and researchers will dial.")],
    cert: Annotated[
        Path | None, typer.Option(help="Your own PEM certificate chain; else one is generated.")
    ] = None,
    key: Annotated[Path | None, typer.Option(help="The private key of --cert.")] = None,
    database: Annotated[
        str | None,
        typer.Option(
            envvar="WARDSUM_DATABASE", metavar="URL", help="A PostgreSQL URL; else SQLite is used."
        ),
    ] = None,
    home: Home = HOME,
    as_json: Json = False,
) -> None:
    """Set up an aggregator.

    \b
    Example: wardsum aggregator init --url https://hub.example.org:8443
    """
    from wardsum.aggregator.home import Aggregator

    aggregator = Aggregator.create(home, url, cert, key, database)
    answer(
        as_json,
        {"home": aggregator.home, "url": aggregator.url, "certificate": aggregator.cert},
        f"Set up the aggregator for {aggregator.url} in {aggregator.home}.\n"
        "Next: `wardsum aggregator serve`, and `wardsum aggregator invite` for each party.",
    )


@app.command()
def serve(
    bind: Annotated[
        str | None,
        typer.Option(metavar="HOST:PORT", help="Where to listen; by default, on the URL's port."),
    ] = None,
    auxiliary: Annotated[
        bool, typer.Option("--auxiliary", help="Only add shares; pass on no messages.")
    ] = False,
    home: Home = HOME,
    as_json: Json = False,
) -> None:
    """Serve until stopped.

    \b
    Example: wardsum aggregator serve --bind 0.0.0.0:8443
    """
    aggregator = _open(home)
    url = aggregator.url
    aggregator.serve(
        bind, lambda: answer(as_json, {"url": url}, f"Serving {url}. Ctrl-C stops."), auxiliary
    )


@app.command()
def invite(
    email: Address,
    role: Annotated[Role, typer.Option(help="What the party joins as.")],
    days: Annotated[float, typer.Option(help="How long the invitation lasts.")] = 7,
    home: Home = HOME,
    as_json: Json = False,
) -> None:
    """Print a one-time invitation. A member that uses one replaces its key.

    \b
    Example: wardsum aggregator invite data@st-olav.example --role site
    """
    invitation = _open(home).invite(email, role.value, days)
    say(f"Send this privately to {email}, who runs `wardsum {role} join INVITE`:")
    answer(as_json, {"invitation": invitation, "days": days}, invitation)


@app.command()
def roster(
    output: Annotated[
        Path | None, typer.Option("--output", "-o", help="Write it here instead of printing it.")
    ] = None,
    home: Home = HOME,
    as_json: Json = False,
) -> None:
    """Write the members' cards as the file that `trust` reads.

    \b
    Example: wardsum aggregator roster --output roster.json
    """
    from wardsum.protocol.roster import RosterFile

    cards = _open(home).roster()
    content = RosterFile(cards=tuple(cards)).to_bytes()
    if output is None:
        say(listed(cards))
        typer.echo(content, nl=False)
        return
    try:
        write_durably(output, content)
        output.chmod(0o644)  # public keys, made to be passed on
    except OSError as error:
        raise WardsumError(
            f"Cannot write {output}: {error.strerror}.", "Give another --output."
        ) from None
    result = {"output": output, "members": list(map(described, cards))}
    answer(as_json, result, f"{listed(cards)}\nWrote {output}.")


@app.command()
def remove(email: Address, yes: Yes = False, home: Home = HOME, as_json: Json = False) -> None:
    """Shut a party out, and delete its invitation, messages and sums.

    \b
    Example: wardsum aggregator remove data@st-olav.example
    """
    aggregator = _open(home)
    confirm(f"Remove {email}, with its messages and open sums?", yes)
    aggregator.remove(email)
    answer(
        as_json,
        {"removed": email},
        f"Removed {email}. Each party keeps its own roster: ask them to run `untrust {email}`.",
    )
