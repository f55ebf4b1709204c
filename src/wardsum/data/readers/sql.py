"""One query that reads from a database, and cannot write to it."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from wardsum.data.readers.sheet import Sheet, from_rows
from wardsum.data.schema import Mapping, listed
from wardsum.errors import WardsumError
from wardsum.text import visible

if TYPE_CHECKING:
    from sqlalchemy import Connection

_READS = re.compile(r"(?is)(?>\s|\(|--[^\n]*\n|/\*.*?\*/)*+(select|with)\b")
# These drivers refuse a second statement, and their databases have a read-only mode.
_GUARDED_DRIVERS = ("pysqlite", "psycopg")
# Dialects quote and comment in too many ways to tell where such a word is harmless.
_MAY_WRITE = re.compile(
    r"(?i);|(?<![a-z_])(commit|insert|update|delete|merge|into|create|alter|drop|truncate|grant"
    r"|revoke|exec|execute|call)\b"
)


def read_query(url: str, query: str | None, mapping: Mapping) -> Sheet:
    query = (query or "").removeprefix("\ufeff").rstrip("; \t\r\n")
    if not _READS.match(query):
        raise WardsumError("A database needs a query that reads rows.", "Give one SELECT query.")
    with read_only(url) as connection:
        if connection.dialect.driver not in _GUARDED_DRIVERS and (word := _MAY_WRITE.search(query)):
            raise WardsumError(
                f"The query holds {listed([word[0]])}, so it might change the database.",
                "Give one SELECT query without it, even in quotes and comments.",
            )
        # psycopg declares a cursor for a streamed result, and a cursor takes one statement.
        connection.execution_options(no_parameters=True, stream_results=True)
        with connection.exec_driver_sql(query) as result:
            return from_rows("The query's result", list(result.keys()), result, mapping)


@contextmanager
def read_only(url: str) -> Iterator["Connection"]:
    """A connection that is never committed. A failure in it becomes a WardsumError."""
    import sqlalchemy

    try:
        address = sqlalchemy.make_url(url)
        if address.get_backend_name() == "sqlite" and not Path(address.database or "").is_file():
            raise FileNotFoundError("there is no such SQLite file")  # connecting would create it
        address = address.difference_update_query(["autocommit"])
        engine = sqlalchemy.create_engine(address, poolclass=sqlalchemy.NullPool)
        with engine.connect() as connection:
            if engine.name == "sqlite":  # its driver opens no transaction for WITH ... DELETE
                connection.exec_driver_sql("PRAGMA query_only = ON")
            yield connection.execution_options(postgresql_readonly=True)
    except (sqlalchemy.exc.SQLAlchemyError, ImportError, OSError, ValueError) as error:
        # The address may hold a password, so it is never shown.
        raise WardsumError(
            f"The query failed: {visible(str(getattr(error, 'orig', error)))}.",
            "Check the address, that it is one query that only reads, and that the database's "
            "driver is installed.",
        ) from None
