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
