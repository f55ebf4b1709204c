import json
import subprocess
import sys
import tarfile
import threading
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest

import wardsum as ws
from tests.aggregator.hub import free_port
from tests.system.conftest import wardsum as wardsum
from tests.upgrade.observe import SITES


class Release(ExitStack):
    """A fresh copy of what 0.1.0 stored."""

    def __init__(self, folder):
        super().__init__()
        with tarfile.open(Path(__file__).with_name("0.1.0.tar.xz")) as archive:
            archive.extractall(folder, filter="tar")
        self.folder, self.said = folder, json.loads((folder / "said.json").read_text())
        self.ids = self.said["ids"]
        url = f"https://127.0.0.1:{free_port()}"
        for route in [*folder.glob("*/aggregator.json"), folder / "aggregator/aggregator.toml"]:
            route.write_text(route.read_text().replace(self.said["url"], url))
        self.sites = [ws.Site(folder / name) for name in SITES]
        self.site, self.researcher = self.sites[0], ws.connect(folder / "researcher")
        self.enter_context(self.researcher)

    def serve(self, sandbox):
        home = self.folder / "aggregator"
        command = [sys.executable, "-m", "wardsum", "aggregator", "serve", "--home", home, "--json"]
        aggregator = self.enter_context(subprocess.Popen(command, stdout=subprocess.PIPE))
        self.callback(aggregator.terminate)
        assert aggregator.stdout.readline()
        self.researcher.studies()  # This posts what the researcher has yet to tell the sites.
        for site in self.sites:
            self.enter_context(_serving(site, sandbox))


@contextmanager
def _serving(site, sandbox):
    stop, ready = threading.Event(), threading.Event()
    options = {"sandbox": sandbox, "ready": ready.set}
    agent = threading.Thread(target=site.serve, args=[stop], kwargs=options)
    agent.start()
    try:
        assert ready.wait(120)
        yield
    finally:
        stop.set()
        agent.join()


@pytest.fixture(scope="module")
def old(tmp_path_factory):
    with Release(tmp_path_factory.mktemp("release")) as release:
        yield release
