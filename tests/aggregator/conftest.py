"""Every aggregator here uses PostgreSQL if WARDSUM_TEST_POSTGRES holds a URL, else SQLite."""

import os
import secrets
from contextlib import ExitStack, contextmanager

import pytest
from sqlalchemy import make_url

from tests.aggregator.hub import Hub


@contextmanager
def empty_database():
    url = os.environ.get("WARDSUM_TEST_POSTGRES")
    if not url:
        yield None
        return
    import psycopg

    name = f"wardsum_{secrets.token_hex(8)}"
    with psycopg.connect(url, autocommit=True) as server:
        server.execute(f"CREATE DATABASE {name}")
        yield make_url(url).set(database=name).render_as_string(hide_password=False)
        server.execute(f"DROP DATABASE {name} WITH (FORCE)")


@pytest.fixture(scope="session")
def hub(tmp_path_factory):
    """Shared, so a test enrols parties of its own."""
    folder, limits = tmp_path_factory.mktemp("hub"), {"anonymous_requests_per_second": 10_000}
    with empty_database() as url, Hub(folder, limits, database=url) as hub:
        yield hub.start()


@pytest.fixture
def own_hub(tmp_path):
    """Makes an aggregator that has not started yet."""
    with ExitStack() as stack:
        url = stack.enter_context(empty_database())
        yield lambda **options: stack.enter_context(Hub(tmp_path, database=url, **options))
