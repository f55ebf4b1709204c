import json
import stat

import pytest
from typer.testing import CliRunner

from wardsum.cli.main import app
from wardsum.datasite.site import Site
from wardsum.errors import WardsumError
from wardsum.web import sessions as limits
from wardsum.web.logins import Logins
from wardsum.web.pages import PageError
from wardsum.web.sessions import Sessions


class Clock:
    now = 0

    def __call__(self):
        return self.now


@pytest.fixture
def logins(tmp_path):
    return Logins(tmp_path)


def test_the_first_password_is_made_once_and_kept_until_it_changes(logins, tmp_path):
    password = logins.set_up("owner")
    assert logins.set_up("owner") is None and logins.check("owner", password)
    logins.add("Second Person")
    assert logins.first_password_file.read_text() == f"{password}\n"
    assert stat.S_IMODE(logins.first_password_file.stat().st_mode) == 0o600
    stored = (tmp_path / "console/logins.json").read_text()
    assert password not in stored and stored.count("$argon2id$") == 2
    logins.reset("owner")
    assert not logins.first_password_file.exists() and not logins.check("owner", password)
    for login in logins.all():
        logins.remove(login.name)
    assert logins.set_up("owner") is None


@pytest.mark.parametrize(
    "name", ["", "Site", "policy", "a@b.example", "a\u202eb", "a\u3164", "OWNER"]
)
def test_a_name_cannot_pass_for_another_in_the_audit_trail(logins, name):
    logins.add("owner")
    with pytest.raises(WardsumError):
        logins.add(name)


def test_sessions_end_with_time_and_with_their_login(logins):
    sessions = Sessions(logins, clock := Clock())
    login = logins.check("owner", logins.add("owner"))
    idle, busy = sessions.open(login), sessions.open(login)
    clock.now = limits.IDLE_SECONDS - 1
    assert sessions.find(idle.token, active=False) and sessions.find(busy.token)
    clock.now += 2
    assert not sessions.find(idle.token)
    for clock.now in range(clock.now, limits.LONGEST_SECONDS, 600):  # noqa: B020
        assert sessions.find(busy.token)
    clock.now += 601
    assert not sessions.find(busy.token)
    fresh = sessions.open(login)
    logins.remove("owner")
    logins.add("owner")
    assert not sessions.find(fresh.token)


def test_guesses_are_counted_by_name_and_by_address(logins):
    sessions, password = Sessions(logins, clock := Clock()), logins.add("owner")

    def status(name, guess, address):
        try:
            return sessions.check(name, guess, address) and 200
        except PageError as refusal:
            return refusal.status

    assert {status(f"person {n}", "wrong", "one") for n in range(20)} == {403}
    assert (status("owner", password, "one"), status("owner", password, "two")) == (429, 200)
    assert {status(" OWNER", "wrong", f"address {n}") for n in range(5)} == {403}
    assert status("owner", password, "three") == 429
    clock.now = limits.WINDOW_SECONDS
    assert status("owner", password, "one") == 200


def test_commands_change_logins_and_are_audited(tmp_path):
    def run(*words):
        result = CliRunner().invoke(
            app, ["site", "login", *words, "--home", str(tmp_path), "--json"]
        )
        return json.loads(result.stdout)

    site, logins = Site.create(tmp_path, name="Site", email="data@site.example"), Logins(tmp_path)
    for verb in ("add", "reset"):
        assert logins.check("An Officer", run(verb, "An Officer")["password"])
    assert run("list") == {"logins": ["An Officer"]}
    run("remove", "an officer")
    assert not logins.all()
    actions = [entry.action for entry in site.audit.entries()]
    assert actions == ["login removed", "login reset", "login added"]
