"""What the containers of `docker-compose.yml` run, in place of the people of a real consortium.

Each party is served by the ordinary command. Each step may be repeated after any interruption.
"""

import asyncio
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from pathlib import Path

from wardsum.errors import WardsumError
from wardsum.files import write_durably

_HOSPITALS, _CONSOLE_PORT = 3, 8480
_INVITATION, _RESEARCHER = "invitation.txt", "research@university.example"


def setup(folder: str, url: str) -> None:
    """`folder` holds every party's volume. No other container sees more than its own."""
    from wardsum.aggregator.home import SETTINGS, Aggregator
    from wardsum.datasite.datasets.dataset import Reading
    from wardsum.datasite.site import Site
    from wardsum.demo.consortium import Hospital
    from wardsum.demo.scenario import Scenario
    from wardsum.protocol.party import Party

    def party(volume: str, name: str, email: str, role: str) -> Party:
        home = Path(folder, volume, "home")
        with suppress(WardsumError):
            return Party.open(home, role)
        return Party.create(home, name=name, email=email, role=role)

    home = Path(folder, "aggregator", "home")
    hub = Aggregator.open(home) if (home / SETTINGS).exists() else Aggregator.create(home, url)
    hospitals, scenario = Hospital.first(_HOSPITALS), Scenario.of(None, None, _HOSPITALS)
    sites = [party(f"hospital-{n}", h.name, h.email, "site") for n, h in enumerate(hospitals, 1)]
    parties = [*sites, party("researcher", "Demo research group", _RESEARCHER, "researcher")]
    # Once a party has joined, its folder is its owner's to change.
    for each in (each for each in parties if not each.joined):
        each.roster.pin(other.card for other in parties)
        invitation = hub.invite(each.card.email, each.card.role)
        write_durably(each.home / _INVITATION, invitation.encode())
    for each, hospital, table in zip(sites, hospitals, scenario.tables(), strict=True):
        if not each.joined:
            site, name = Site(each.home, "demo"), scenario.data
            site.set_policy(hospital.policy)
            if not site.datasets.find(name):
                site.datasets.add(
                    name, table, Reading(), site.actor, hospital.datasets.get(name, "")
                )
            site.publish(name)


def serve(role: str, command: str, console_url: str) -> None:
    from wardsum.protocol.party import Party

    party = Party.open(_home(), role)
    if not party.joined:
        party.join((party.home / _INVITATION).read_text())
        (party.home / _INVITATION).unlink()
    if role == "researcher" or not _reviewing():
        person = "train" if role == "researcher" else "approve"
        subprocess.Popen([sys.executable, "-m", "wardsum.demo.containers", person])
    _become(role, command, "--bind", f"0.0.0.0:{_CONSOLE_PORT}", "--url", console_url)


def approve() -> None:
    """Only the site's first request, which is the demo's. Any later one waits for a person."""
    from wardsum.datasite.site import Site

    site = Site(_home(), "demo")
    while not (requests := site.requests()):
        time.sleep(0.5)
    if (first := requests[-1]).state == "pending":
        site.approve(first.id, share_figures=True)
        print(f"Approved {first.id}. With WARDSUM_REVIEW=1, you would decide.")


def train() -> None:
    from wardsum.connection import connect
    from wardsum.demo.scenario import Scenario
    from wardsum.protocol.board import Unreachable
    from wardsum.researcher.running.store import Stored

    scenario = Scenario.of(None, None, _HOSPITALS)
    with connect(_home()) as researcher:
        while not (studies := Stored.all(_home())):
            time.sleep(0.5)
            with suppress(Unreachable):
                if len(researcher.datasets().get(scenario.data, ())) == _HOSPITALS:
                    print(f"Submitted the demo study as {researcher.submit(scenario.study())}.")
    if _reviewing():
        print("It needs approval in each hospital's console.")
    _become("researcher", "run", studies[-1].id, "--save", str(_home().parent / "model"))


def relay(address: str, *routes: str) -> None:
    """Pass each connection to `address` on to a party's console. A route is PORT=HOST."""

    async def copy(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(OSError):
            while piece := await reader.read(2**16):
                writer.write(piece)
                await writer.drain()

    async def pass_on(host: str, asked: asyncio.StreamReader, answer: asyncio.StreamWriter) -> None:
        with closing(answer), suppress(OSError):  # The console has not started yet.
            answered, ask = await asyncio.open_connection(host, _CONSOLE_PORT)
            await asyncio.gather(copy(asked, ask), copy(answered, answer))

    async def listen() -> None:
        for port, _, host in (route.partition("=") for route in routes):
            await asyncio.start_server(partial(pass_on, host), address, int(port))
            print(f"{host}: http://127.0.0.1:{port}")
        asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, (stop := asyncio.Event()).set)
        await stop.wait()

    asyncio.run(listen())


def _home() -> Path:
    return Path(os.environ["WARDSUM_HOME"])


def _reviewing() -> bool:
    return os.environ.get("WARDSUM_REVIEW", "") not in ("", "0")


def _become(*arguments: str) -> None:
    sys.stdout.flush()
    os.execv(sys.executable, [sys.executable, "-m", "wardsum", *arguments])


_STEPS: dict[str, Callable[..., None]] = {
    "site": partial(serve, "site", "serve"),
    "researcher": partial(serve, "researcher", "dashboard"),
    **{step.__name__: step for step in (setup, approve, train, relay)},
}

if __name__ == "__main__":
    try:
        _STEPS[sys.argv[1]](*sys.argv[2:])
    except WardsumError as error:
        sys.exit(f"Error: {error}")
