import pytest

import wardsum as ws

SITES = ["do@org.com", "second@org.com", "third@org.com"]


@pytest.fixture(scope="package")
def lab():
    """One consortium of real processes. Its addresses are those of PySyft's quick start."""
    with ws.launch(SITES, data="breast-cancer", researcher="ds@org.com") as launched:
        yield launched


@pytest.fixture(scope="package")
def do(lab):
    return lab.login_do(yes=True)


@pytest.fixture(scope="package")
def ds(lab):
    return lab.login_ds()


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return tmp_path
