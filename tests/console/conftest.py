import json
import re
import shutil
import subprocess
import sys
from contextlib import ExitStack, contextmanager, nullcontext
from types import SimpleNamespace

import pytest

from tests.console.browsing import DESKTOP, log_in
from tests.console.endpoints import mail_server, webhook
from tests.console.visitor import PASSWORD, Visitor, add_login
from tests.ward import add_patients, patients
from wardsum.datasite.console import console
from wardsum.demo.consortium import Consortium
from wardsum.web.server import Listening, served

ANY_PORT = "127.0.0.1:0"
PATIENCE_MS = 120_000


@pytest.fixture
def address(ward):
    """The console of a site that has no agent, and whose requests the test files itself."""
    add_login(ward.site.home, "Privacy Officer")
    ward.site.sandbox = lambda: nullcontext(ward.sandbox)
    with served(console(ward.site), ward.site.party, Listening(ANY_PORT)) as address:
        yield address


@pytest.fixture
def stranger(address):
    with Visitor(address) as visitor:
        yield visitor


@pytest.fixture
def officer(address):
    with Visitor(address) as visitor:
        assert visitor.log_in("Privacy Officer").status_code == 303
        yield visitor


@contextmanager
def command(home, *words):
    """A serving command, with its JSON and the first password that it printed."""
    arguments = [*words, "--bind", ANY_PORT, "--home", str(home), "--json"]
    with (
        (log := home / "test.log").open("w") as errors,
        subprocess.Popen(
            [sys.executable, "-m", "wardsum", *arguments], stdout=subprocess.PIPE, stderr=errors
        ) as process,
    ):
        try:
            said = json.loads(process.stdout.readline() or "{}")
            password = re.search(r"Log in as \w+ with (\S+)", log.read_text())
            assert said and password, log.read_text()
            yield SimpleNamespace(**said, password=password[1], pid=process.pid)
        finally:
            process.terminate()
    assert process.returncode == 0, log.read_text()


@pytest.fixture(scope="package")
def world(tmp_path_factory):
    """Three hospitals in real processes. The first and the researcher run their own commands."""
    with ExitStack() as stack:
        world = stack.enter_context(Consortium(tmp_path_factory.mktemp("world"), 3))
        world.site, *world.others = world.sites
        world.start("site", *(site.home for site in world.others))
        for seed, site in enumerate(world.sites):
            add_patients(site, patients(200, seed))
        url, world.announced = stack.enter_context(webhook())
        relay, world.mailed = stack.enter_context(mail_server())
        mail = "--smtp", f"smtp+plain://{relay}", "--mail-to", "officer@site.example"
        world.serving = stack.enter_context(
            command(world.site.home, "site", "serve", "--webhook", url, *mail)
        )
        world.following = stack.enter_context(
            command(world.researcher.party.home, "researcher", "dashboard")
        )
        world.wait_for_offers("clinic")
        yield world


@pytest.fixture(scope="package")
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if not path:
        pytest.skip("Chromium is not installed: apt-get install chromium")
    from playwright.sync_api import expect, sync_playwright

    expect.set_options(timeout=PATIENCE_MS)
    with sync_playwright() as playwright:
        quiet = ["--disable-background-networking", "--disable-component-update", "--disable-quic"]
        yield playwright.chromium.launch(executable_path=path, args=quiet)


@pytest.fixture
def tabs(chromium):
    """Opens tabs in one browser. None may break its security policy, throw, or leave loopback."""
    faults = []
    with chromium.new_context(viewport=DESKTOP, ignore_https_errors=True) as context:
        context.set_default_timeout(PATIENCE_MS)
        context.on("weberror", faults.append)
        context.on("dialog", lambda dialog: (faults.append(dialog.message), dialog.dismiss()))
        context.on("console", lambda m: "Security Policy" in m.text and faults.append(m.text))
        context.on("request", lambda r: "//127.0.0.1:" in r.url or faults.append(r.url))
        yield context.new_page
    assert not faults


@pytest.fixture
def page(tabs, address):
    """An owner's tab at the console that has no agent."""
    return log_in(tabs(), address, "Privacy Officer", PASSWORD)
