import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=50, database=None)
settings.load_profile("seeded")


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
