import os
import random
from contextlib import contextmanager, nullcontext
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import settings

from wardsum.datasite.store import records
from wardsum.privacy import randomness

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


@contextmanager
def seeded(name):
    """Site secrets decide who is held out. In this process they and the noise follow a seed.

    So a test gives the same verdict every time. WARDSUM_TEST_SEED tries other draws.
    """
    seed = name + os.environ.get("WARDSUM_TEST_SEED", "")
    secrets, keys = (random.Random(seed + use).randbytes for use in ("secrets", "keys"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(records, "secrets", SimpleNamespace(token_bytes=secrets))
        patch.setattr(randomness, "os", SimpleNamespace(urandom=keys))
        yield


@pytest.hookimpl(wrapper=True)
def pytest_runtest_protocol(item):
    with nullcontext() if item.get_closest_marker("unseeded") else seeded(item.nodeid):
        return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(fixturedef):
    """A shared fixture must not depend on which test asks for it first."""
    with nullcontext() if fixturedef.scope == "function" else seeded(fixturedef.argname):
        return (yield)


@pytest.fixture(scope="session")
def public_data():
    folder = os.environ.get("WARDSUM_DATA")
    if not folder:
        pytest.skip("WARDSUM_DATA is not set")
    return Path(folder)


@pytest.fixture(scope="session")
def site_sandbox():
    from wardsum.sandbox import Sandbox

    with Sandbox() as sandbox:
        yield sandbox


@pytest.fixture
def ward(tmp_path, site_sandbox):
    from tests.ward import Ward

    return Ward(tmp_path, site_sandbox)
