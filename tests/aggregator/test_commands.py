import json
import socket
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from tests.aggregator.hub import free_port
from wardsum.cli import aggregator
from wardsum.cli.enrolment import add_enrolment
from wardsum.cli.options import commands
from wardsum.errors import WardsumError
from wardsum.protocol.party import Party

APPS = {"aggregator": aggregator.app, "site": commands(""), "researcher": commands("")}
for role in ("site", "researcher"):
    add_enrolment(APPS[role], role)


class Terminal:
    def __init__(self, role, home):
        self.role, self.home = role, home

    def run(self, *words, typed=None):
        words = [*map(str, words), "--home", str(self.home)]
        return CliRunner().invoke(APPS[self.role], words, input=typed, catch_exceptions=False)

    def __call__(self, *words, typed=None):
        return json.loads(self.run(*words, "--json", typed=typed).stdout)

    def pinned(self):
        return {card["email"]: card["fingerprint"] for card in self("fingerprint")["pinned"]}


@pytest.fixture
def operator(hub):
    return Terminal("aggregator", hub.home)


@pytest.fixture
def enrolled(operator, tmp_path):
    def enrol(role, name="St Olav"):
        party = Terminal(role, tmp_path / role)
        party.email = party("init", "--name", name, "--email", f"{role}{free_port()}@x.org")[
            "email"
        ]
        party("join", operator("invite", party.email, "--role", role)["invitation"])
        return party

    return enrol


@pytest.fixture
def roster(operator, tmp_path):
    return lambda: operator("roster", "--output", tmp_path / "roster.json")["output"]


def test_from_an_invitation_to_a_pinned_roster_and_out_again(operator, enrolled, roster):
    site, researcher = enrolled("site"), enrolled("researcher", "Heart\x1b[2J group")
    fingerprint = researcher("fingerprint")["fingerprint"]
    for typed in ("n\n", ""):
        with pytest.raises(WardsumError, match="Not confirmed"):
            site("trust", roster(), typed=typed)
    assert site.pinned() == {}
    shown = site.run("trust", roster(), "--only", researcher.email, typed="y\n").stderr
    assert fingerprint in shown and "Heart\\x1b[2J" in shown
    assert site.pinned() == {researcher.email: fingerprint}
    assert site("trust", roster(), "--only", researcher.email)["pinned"] == []

    assert operator("remove", researcher.email, "--yes") == {"removed": researcher.email}
    assert researcher.email not in {card["email"] for card in operator("roster")["cards"]}
    site("untrust", researcher.email)
    assert site.pinned() == {}


def test_a_replaced_key_is_shown_as_changed_before_it_is_pinned(operator, enrolled, roster):
    site, researcher = enrolled("site"), enrolled("researcher")
    researcher("trust", roster(), "--yes")
    old, new = researcher.pinned()[site.email], site("replace-key", "--yes")["fingerprint"]
    with pytest.raises(WardsumError, match="a key that is not yours"):
        site("trust", roster(), "--yes")
    site("join", operator.run("invite", site.email, "--role", "site").stdout)
    assert researcher.pinned()[site.email] == old
    shown = researcher.run("trust", roster(), typed="y\n").stderr
    assert f"CHANGED: {site.email} was pinned with the fingerprint {old}" in shown
    assert researcher.pinned()[site.email] == new != old


@pytest.mark.parametrize(
    ("role", "words", "cause"),
    [
        ("site", ["fingerprint"], "no site in"),
        ("site", ["init", "--name", "St Olav", "--email", "../x"], "email"),
        ("aggregator", ["roster"], "no aggregator in"),
        ("aggregator", ["init", "--url", "http://127.0.0.1"], "https://HOST:PORT"),
    ],
)
def test_a_mistake_is_explained_and_leaves_nothing(tmp_path, role, words, cause):
    with pytest.raises(WardsumError, match=cause):
        Terminal(role, tmp_path / "home")(*words)
    assert not (tmp_path / "home").exists()


def test_init_then_serve_without_torch(tmp_path):
    operator, port = Terminal("aggregator", tmp_path / "hub"), free_port()
    url = operator("init", "--url", f"https://localhost:{port}")["url"]
    with pytest.raises(WardsumError, match="already initialised"):
        operator("init", "--url", url)
    with socket.create_server(("127.0.0.1", port)), pytest.raises(WardsumError, match="listen"):
        operator("serve")
    start = "import sys; sys.modules['torch'] = sys.modules['pandas'] = None\n"
    start += "from wardsum.cli.aggregator import app; app()"
    command = [sys.executable, "-c", start, "serve", "--json", "--home", operator.home]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process:
        try:
            assert json.loads(process.stdout.readline()) == {"url": url}
            party = Party.create(tmp_path / "site", name="A", email="a@example.org", role="site")
            party.join(operator("invite", "a@example.org", "--role", "site")["invitation"])
        finally:
            process.terminate()
    assert process.returncode == 0
    assert not any(path.stat().st_mode & 0o077 for path in operator.home.glob("*.[kst]*"))


@pytest.mark.parametrize("role", APPS)
def test_every_commands_help_has_an_example(role):
    for command in APPS[role].registered_commands:
        name = command.name or command.callback.__name__
        shown = CliRunner().invoke(APPS[role], [name, "--help"]).stdout
        assert f"Example: wardsum {role} {name}" in shown
