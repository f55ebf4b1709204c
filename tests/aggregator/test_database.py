import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import text

from tests.aggregator.hub import eventually
from wardsum.aggregator import database, tables
from wardsum.aggregator.home import Aggregator
from wardsum.errors import WardsumError
from wardsum.protocol.board import Unreachable


def test_the_migrations_build_the_tables_that_the_code_uses(hub):
    with hub.aggregator._transaction() as db:
        assert db.dialect.name == ("postgresql" if hub.aggregator.settings.database else "sqlite")
        context = MigrationContext.configure(db)
        assert context.get_current_revision() == database.REVISION
        assert compare_metadata(context, tables.metadata) == []


def test_a_newer_releases_database_is_left_alone(own_hub):
    aggregator = own_hub().aggregator
    with aggregator._transaction() as db:
        db.execute(text("UPDATE alembic_version SET version_num = '9999'"))
    with pytest.raises(WardsumError, match="newer release"):
        aggregator.roster()


@pytest.mark.parametrize("url", ["mysql://u:secret@127.0.0.1/x", "secret", "postgresql://h:secret"])
def test_another_kind_of_url_is_refused_without_showing_it(tmp_path, url):
    with pytest.raises(WardsumError, match="not a PostgreSQL URL") as refused:
        Aggregator.create(tmp_path, "https://127.0.0.1:8443", database=url)
    assert "secret" not in str(refused.value)


def test_postgresql_serves_one_aggregator_which_outlives_a_lost_connection(hub, tmp_path):
    url = hub.aggregator.settings.database
    if not url:
        pytest.skip("WARDSUM_TEST_POSTGRES is not set")
    member = hub.member()
    with pytest.raises(WardsumError, match="another aggregator's members"):
        Aggregator.create(tmp_path, hub.url, database=url)
    member.board.post("round/1", [member.card], b"weights")
    others = "pg_stat_activity WHERE datname = current_database() AND pid <> pg_backend_pid()"

    def none_left():
        with hub.aggregator._transaction() as db:
            return not db.execute(text(f"SELECT pg_terminate_backend(pid) FROM {others}")).all()

    eventually(none_left)
    with pytest.raises(Unreachable, match="database"):
        member.board.listing()
    assert member.board.read(member.card, "round/1", 9) == b"weights"
