"""The commands for the consoles' logins, and `wardsum researcher dashboard`."""

import logging
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from wardsum.cli.options import Home, Json, answer, commands, default_home, names, open_site, say

if TYPE_CHECKING:
    from wardsum.protocol.party import Party
    from wardsum.web.logins import Logins
    from wardsum.web.pages import Console

Bind = Annotated[
    str,
    typer.Option(
        envvar="WARDSUM_CONSOLE_BIND", metavar="ADDRESS", help="Listen on this HOST or HOST:PORT."
    ),
]
Url = Annotated[
    str | None,
    typer.Option(
        "--url",
        envvar="WARDSUM_CONSOLE_URL",
        metavar="URL",
        help="The address that browsers use, if a proxy or a container changes it.",
    ),
]
Hosts = Annotated[
    list[str] | None,
    typer.Option(
        "--allow-host",
        envvar="WARDSUM_CONSOLE_HOSTS",
        metavar="NAME",
        help="Also answer to this host name; repeatable.",
    ),
]
Cert = Annotated[
    Path | None,
    typer.Option(envvar="WARDSUM_CONSOLE_CERT", metavar="FILE", help="A PEM chain, for HTTPS."),
]
Key = Annotated[
    Path | None,
    typer.Option(envvar="WARDSUM_CONSOLE_KEY", metavar="FILE", help="The private key of --cert."),
]
_Name = Annotated[str, typer.Argument(metavar="NAME", help="The person's name.")]

LOOPBACK = "127.0.0.1"
_RESEARCHER_HOME = default_home("researcher")


def keep_log() -> None:
    logging.basicConfig(format="%(asctime)s %(message)s")
    logging.getLogger("wardsum").setLevel(logging.INFO)


@contextmanager
def announced(
    console: "Console[Any]",
    party: "Party",
    bind: str,
    url: str | None,
    hosts: list[str] | None,
    cert: Path | None,
    key: Path | None,
) -> Iterator[str]:
    """Serve a console, say where, and make its first password if it has never had one."""
    from wardsum.web.logins import FIRST_NAMES, Logins
    from wardsum.web.server import Listening, served

    with served(console, party, Listening(bind, url, names(hosts), cert, key)) as address:
        logins, name = Logins(party.home), FIRST_NAMES[party.card.role]
        say(f"{console.title}: {address}")
        if password := logins.set_up(name):
            say(f"Log in as {name} with {password}")
        if logins.first_password_file.exists():
            say(f"Until it is changed, the password of {name} is in {logins.first_password_file}")
        yield address


def add_dashboard(app: typer.Typer) -> None:
    add_logins(app, "researcher")

    @app.command()
    def dashboard(
        bind: Bind = LOOPBACK,
        url: Url = None,
        hosts: Hosts = None,
        cert: Cert = None,
        key: Key = None,
        home: Home = _RESEARCHER_HOME,
        as_json: Json = False,
    ) -> None:
        """Follow hospitals, approvals and training in a browser, until stopped.

        \b
        Example: wardsum researcher dashboard
        """
        from wardsum.connection import connect
        from wardsum.researcher.dashboard import dashboard

        keep_log()
        with (
            suppress(KeyboardInterrupt),
            connect(home) as researcher,
            dashboard(researcher) as console,
            announced(console, researcher.party, bind, url, hosts, cert, key) as address,
        ):
            answer(as_json, {"dashboard": address}, "Ctrl-C stops.")
            threading.Event().wait()


def add_logins(app: typer.Typer, role: str) -> None:
    group, usual_home = commands("Say who may log in from a browser."), default_home(role)
    app.add_typer(group, name="login")

    def command(name: str, example: str = '"Privacy Officer"') -> Callable[..., object]:
        return group.command(name, epilog=f"\b\nExample: wardsum {role} login {name} {example}")

    def logins_in(home: Path) -> "Logins":
        from wardsum.protocol.party import Party
        from wardsum.web.logins import Logins

        return Logins(Party.open(home.expanduser(), role).home)

    def report(home: Path, action: str, name: str, password: str | None, as_json: bool) -> None:
        if role == "site":
            site = open_site(home)
            site.audit.add(site.actor, f"login {action}", login=name)
        shown = f"\nPassword, shown only now: {password}" if password else ""
        answer(as_json, {"name": name, "password": password}, f"{name} is {action}.{shown}")

    @command("list", "")
    def list_logins(home: Home = usual_home, as_json: Json = False) -> None:
        """List the logins."""
        known = [login.name for login in logins_in(home).all()]
        answer(as_json, {"logins": known}, "\n".join(known) or "There are no logins.")

    @command("add")
    def add(name: _Name, home: Home = usual_home, as_json: Json = False) -> None:
        """Give a person a login, and print its password."""
        report(home, "added", name, logins_in(home).add(name), as_json)

    @command("reset")
    def reset(name: _Name, home: Home = usual_home, as_json: Json = False) -> None:
        """Give a login a new password, and end its sessions."""
        report(home, "reset", name, logins_in(home).reset(name), as_json)

    @command("remove")
    def remove(name: _Name, home: Home = usual_home, as_json: Json = False) -> None:
        """Remove a login, and end its sessions."""
        logins_in(home).remove(name)
        report(home, "removed", name, None, as_json)
