import itertools
import json
import signal
import sys

import pytest

from wardsum.cli.main import main
from wardsum.datasite.site import Site
from wardsum.demo.consortium import Consortium

_NUMBERS = itertools.count()


@pytest.fixture(scope="session")
def patients(tmp_path_factory):
    path = tmp_path_factory.mktemp("rows") / "patients.csv"
    rows = [f"p{n},{20 + n * 7 % 61}.5,{'yes' if n % 3 else 'no'}" for n in range(120)]
    path.write_text("\n".join(["id,age,ill", *rows]))
    return path


@pytest.fixture
def site(tmp_path, patients):
    """With a dataset, and no aggregator."""
    site = Site.create(tmp_path / "site", name="St Olav", email="data@st-olav.example")
    site.add_dataset("ward", patients, patient_id="id")
    yield site
    site.records.database.close()


@pytest.fixture(scope="session")
def consortium(tmp_path_factory):
    """A real aggregator, with a researcher."""
    with Consortium(tmp_path_factory.mktemp("consortium"), 0) as consortium:
        yield consortium


@pytest.fixture
def member(consortium, tmp_path, patients):
    """A site of its own for each test, which has joined and published a dataset."""
    email = f"data@site-{next(_NUMBERS)}.example"
    site = Site.create(tmp_path / "site", name="St Olav", email=email)
    site.party.join(consortium.aggregator.invite(email, "site"))
    site.party.roster.pin([consortium.researcher.party.card])
    consortium.researcher.party.roster.pin([site.party.card])
    site.add_dataset("ward", patients, patient_id="id")
    site.publish("ward")
    yield site
    site.records.database.close()


@pytest.fixture
def command(monkeypatch, capsys):
    """`wardsum site ... --json`: its exit status, and what it printed."""

    def run(home, *words):
        argv = ["wardsum", "site", *map(str, words), "--home", str(home), "--json"]
        monkeypatch.setattr(sys, "argv", argv)
        capsys.readouterr()
        with pytest.raises(SystemExit) as ended:
            main()
        return ended.value.code, json.loads(capsys.readouterr().out)

    handler = signal.getsignal(signal.SIGTERM)
    yield run
    signal.signal(signal.SIGTERM, handler)
