"""The tables of an OMOP store, in a folder or a database, as columns of text."""

from abc import ABC, abstractmethod
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pandas as pd

from wardsum.data.recipes.tables import read_table, table_file
from wardsum.data.schema import listed
from wardsum.errors import WardsumError

if TYPE_CHECKING:
    from sqlalchemy import Connection

Among = tuple[str, Collection[int]]  # a column, and the concept ids wanted in it

_IDS_IN_A_QUERY = 900  # Oracle takes 1,000
_SECONDS_A_DAY = 86_400


class Store(ABC):
    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def _read(
        self, name: str, columns: Sequence[str], optional: Sequence[str], among: Among | None
    ) -> pd.DataFrame: ...

    def read(
        self,
        name: str,
        columns: Sequence[str],
        optional: Sequence[str] = (),
        among: Among | None = None,
    ) -> pd.DataFrame:
        if not self.has(name):
            raise WardsumError(
                f"The cohort needs the OMOP table {name.upper()}, which is not there.",
                "Export it too. In a database, make the tables' schema the connection's default; "
                "docs/recipes.md shows how.",
            )
        table = self._read(name, columns, optional, among)
        for column in table.columns[table.columns.str.endswith("_id")]:
            table[column] = _whole(table[column])
        return table


def _whole(ids: "pd.Series[Any]") -> "pd.Series[Any]":
    """pandas writes the id 100000 as 100000.0, and R as 1e+05."""
    short = ids.str.fullmatch(r"\d(\.\d{1,9})?[eE]\+\d\d")
    spelled = ids[short].map(lambda text: f"{float(text):.0f}")
    return ids.mask(short, spelled).str.replace(r"\.0*$", "", regex=True)


class Folder(Store):
    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def has(self, name: str) -> bool:
        return bool(table_file(self._folder, name))

    def _read(
        self, name: str, columns: Sequence[str], optional: Sequence[str], among: Among | None
    ) -> pd.DataFrame:
        def is_wanted(rows: pd.DataFrame) -> "pd.Series[bool]":
            assert among
            return rows[among[0]].astype(float).isin(among[1])

        where = is_wanted if among else None
        return read_table(self._folder, name, columns, optional=optional, where=where)


class Database(Store):
    def __init__(self, connection: "Connection") -> None:
        import sqlalchemy

        self._connection, self._inspector = connection, sqlalchemy.inspect(connection)
        names = [*self._inspector.get_table_names(), *self._inspector.get_view_names()]
        self._names = {name.lower(): name for name in names}

    def has(self, name: str) -> bool:
        return name in self._names

    def _read(
        self, name: str, columns: Sequence[str], optional: Sequence[str], among: Among | None
    ) -> pd.DataFrame:
        import sqlalchemy as sql

        held = {c["name"].lower(): c for c in self._inspector.get_columns(self._names[name])}
        if absent := [column for column in columns if column not in held]:
            raise WardsumError(
                f"The OMOP table {name.upper()} has no column {listed(absent)}.",
                "Give a database in version 5 of the common data model.",
            )
        names = [column for column in (*columns, *optional) if column in held]
        table = sql.table(self._names[name], *(sql.column(held[n]["name"]) for n in names))
        queries = [table.select()]
        if among:
            column, ids = held[among[0]], sorted(among[1])
            key: Any = table.c[column["name"]]
            if not isinstance(column["type"], sql.Integer | sql.Numeric | sql.Float):
                key = sql.cast(key, sql.Numeric)  # a table imported from CSV holds text
            starts = range(0, len(ids), _IDS_IN_A_QUERY)
            queries = [table.select().where(key.in_(ids[i : i + _IDS_IN_A_QUERY])) for i in starts]
        rows = [
            list(map(_text, names, row))
            for query in queries
            for row in self._connection.execute(query)
        ]
        return (
            pd.DataFrame(rows, columns=names).reindex(columns=[*columns, *optional]).astype("str")
        )


def _text(column: str, value: object) -> str | None:
    if column.endswith("_date") and isinstance(value, int | float) and value % _SECONDS_A_DAY == 0:
        value = pd.Timestamp(value, unit="s")  # as OHDSI's tools keep dates in SQLite
    return None if value in (None, "") else str(value)
