import csv
import os
import sqlite3
from contextlib import closing
from decimal import Decimal

import openpyxl
import pandas as pd
import psycopg
import pytest

from wardsum.data.readers import sql
from wardsum.data.schema import MAX_COLUMNS, Mapping
from wardsum.data.table import load_table
from wardsum.errors import WardsumError


def assert_holds(table, frame):
    assert table.schema.names == tuple(frame.columns)
    pd.testing.assert_frame_equal(
        table.frame, frame, check_dtype=False, check_categorical=False, check_exact=True
    )


def text(frame, **options):
    return frame.to_csv(index=False, **options)


def below_header(frame, line):
    return text(frame).replace("\n", f"\n{line}\n", 1)


EXPORTS = {
    "plain": text,
    "windows": lambda f: "\ufeff" + text(f, lineterminator="\r\n"),
    "old mac": lambda f: text(f, lineterminator="\r"),
    "tabs": lambda f: text(f, sep="\t"),
    "pipes": lambda f: text(f, sep="|"),
    "european": lambda f: text(f, sep=";", decimal=","),
    "separator hint": lambda f: "sep=;\n" + text(f, sep=";"),
    "quoted": lambda f: text(f, quoting=csv.QUOTE_ALL),
    "spaced": lambda f: text(f).replace(",", ", "),
    "trailing separator": lambda f: text(f).replace("\n", ",\n"),
    "title": lambda f: "Ward 4, spring export\n\n" + text(f),
    "blank rows": lambda f: text(f).replace("\n", "\n\n,,,,,\n", 9),
    "dashes": lambda f: below_header(f, "-,,-,-,,-"),
    "totals": lambda f: text(f) + "3300,Total,90,4700,,30\n",
    "footnote": lambda f: text(f) + ",,,,,\nSource: ward records,,,,,\n",
    "question marks": lambda f: text(f, na_rep="?"),
    "pandas index": lambda f: f.to_csv(),
    "R row names": lambda f: f.set_axis(range(1, len(f) + 1)).to_csv(index_label=False),
    "R subset": lambda f: f.set_axis(range(2, 122, 2)).to_csv(index_label=False),
    "R defaults, sorted": lambda f: f.set_axis([str(n * 7 % 60) for n in range(60)]).to_csv(
        index_label=False, sep=" ", quoting=csv.QUOTE_NONNUMERIC, na_rep="NA"
    ),
    "SQL Server": lambda f: text(f) + "\n(60 rows affected)\n\nCompletion time: 2024-01-02\n",
    "psql": lambda f: text(f, sep="|") + "(60 rows)\n",
    "short footnote": lambda f: text(f) + "\nSource: ward records\n",
    "unicode text": lambda f: text(f, sep="\t").encode("utf-16"),
    "unicode text with a note": lambda f: (text(f) + "\nA note\n").encode("utf-16"),
    "stray spellings": lambda f: (
        text(f).replace("Norm", "norm.", 1).replace("None", "\uff2eone", 1)
    ),
}


@pytest.mark.parametrize("export", EXPORTS)
def test_every_export_gives_the_same_values(export, ward, write):
    assert_holds(load_table(write(EXPORTS[export](ward))), ward)


@pytest.mark.parametrize("export", ["title", "dashes", "totals", "footnote"])
def test_a_skipped_row_is_reported(export, ward, write):
    assert any("Skipped" in note for note in load_table(write(EXPORTS[export](ward))).notes)


def test_a_narrow_table_may_have_row_names(ward, write):
    rows = ward[["sex", "age"]]
    assert_holds(load_table(write(rows.set_axis(range(2, 122, 2)).to_csv(index_label=False))), rows)


def test_rising_ids_before_a_decimal_comma_are_no_row_names(write):
    with pytest.raises(WardsumError, match="3 fields"):
        load_table(write("id,weight\n" + "".join(f"{n},{70 + n % 5},5\n" for n in range(1, 25))))


def test_a_last_record_with_one_value_is_kept(ward, write):
    assert load_table(write(text(ward) + "44,,,,,\n")).frame["age"].tolist() == [*ward["age"], 44]


def test_a_file_without_header_is_named_by_place_schema_or_mapping(ward, write):
    schema = load_table(write(text(ward))).schema
    path = write(text(ward, header=False))
    assert_holds(load_table(path), ward.set_axis([f"column_{n}" for n in range(1, 7)], axis=1))
    assert_holds(load_table(path, schema=schema), ward)
    assert_holds(load_table(path, mapping=Mapping(header=tuple(ward))), ward)
    with pytest.raises(WardsumError, match="6 columns, but the mapping's header names 2"):
        load_table(path, mapping=Mapping(header=("a", "b")))


def test_a_mappings_header_keeps_a_first_row_that_looks_like_names(write):
    mapping = Mapping(header=("sex", "ward"))
    table = load_table(write("F,north\nM,south\n"), mapping=mapping, keep=["sex"])
    assert table.frame["sex"].tolist() == ["F", "M"]


@pytest.mark.parametrize("encoding", ["cp1252", "cp850"])
def test_another_encoding_must_be_named(encoding, ward, write):
    ward["sex"] = ward["sex"].replace("M", "männlich")
    path = write(text(ward).encode(encoding))
    with pytest.raises(WardsumError, match="encoding"):
        load_table(path)
    assert_holds(load_table(path, mapping=Mapping(encoding=encoding)), ward)


@pytest.mark.parametrize(("separator", "cell"), [(",", '"1,234"'), (";", "1.234")])
def test_a_doubtful_decimal_mark_is_never_guessed(separator, cell, write):
    path = write(f"dose{separator}age\n" + f"{cell}{separator}50\n" * 12)
    with pytest.raises(WardsumError, match=r"row 2, column 'dose'.*decimal or a thousands"):
        load_table(path)
    doses = {load_table(path, mapping=Mapping(decimal=mark)).frame["dose"][0] for mark in ".,"}
    assert doses == {1.234, 1234}


@pytest.mark.parametrize(
    ("line", "complaint"),
    [
        ("years,,mg/dL,kg,,", "row 2, column 'age': 'years' .* units"),
        ("50,F,1.1,70 kg,Norm,0", "row 2, column 'weight': '70 kg'"),
        ("50,F,<0.3,70,Norm,0", "row 2, column 'creatinine': '<0.3'"),
        ("50,F,inf,70,Norm,0", "row 2, column 'creatinine'"),
        ("50,F,1,1,70,Norm,0", "row 2, has 7 fields"),
        ("50,F,1.1", "row 2, has 3 fields"),
        ('50,"F,1.1,70,Norm,0', "line 2, is not valid CSV"),
    ],
)
def test_a_bad_row_is_named(line, complaint, ward, write):
    with pytest.raises(WardsumError, match=complaint):
        load_table(write(below_header(ward, line)))


@pytest.mark.parametrize(
    ("name", "content", "complaint"),
    [
        ("a.csv", "", "is empty"),
        ("a.csv", "age,sex\n", "no rows"),
        ("a.csv", "\0\n\n\n", "no rows"),
        ("a.csv", "age,age\n1,2\n", "several columns named 'age'"),
        pytest.param("a.csv", "a," * MAX_COLUMNS + "\n", "over 25,000 columns", id="wide"),
        ("a.xlsx", "age\n1\n", "not a readable workbook"),
        ("a.parquet", "age\n1\n", "not a readable Parquet"),
    ],
)
def test_an_unusable_file_is_explained(name, content, complaint, write):
    with pytest.raises(WardsumError, match=complaint):
        load_table(write(content, name))


def test_a_wrong_path_is_explained(tmp_path):
    with pytest.raises(WardsumError, match="No such file"):
        load_table(tmp_path / "absent.csv")
    with pytest.raises(WardsumError, match="holds no images"):
        load_table(tmp_path)


def test_a_workbook_gives_its_one_large_sheet(ward, tmp_path):
    path = tmp_path / "ward.xlsx"
    with pd.ExcelWriter(path) as book:
        pd.DataFrame({"About": ["Spring export"]}).to_excel(book, sheet_name="Notes", index=False)
        dated = ward.assign(admitted=pd.date_range("2024-01-01", periods=len(ward)))
        dated.to_excel(book, sheet_name="Data", index=False, startrow=3, startcol=2)
    assert_holds(load_table(path), ward)


def test_a_workbook_of_two_tables_needs_a_choice(ward, tmp_path):
    path = tmp_path / "ward.xlsx"
    with pd.ExcelWriter(path) as book:
        ward[:40].to_excel(book, sheet_name="2023", index=False)
        ward.to_excel(book, sheet_name="2024", index=False)
    with pytest.raises(WardsumError, match="'2023', '2024'"):
        load_table(path)
    assert_holds(load_table(path, mapping=Mapping(sheet="2024")), ward)


def test_a_merged_cell_counts_for_each_of_its_rows(ward, tmp_path):
    ward = ward.set_index(["sex", "age"]).sort_index()
    ward.to_excel(tmp_path / "ward.xlsx", merge_cells=True, startrow=1, startcol=1)
    assert_holds(load_table(tmp_path / "ward.xlsx"), ward.reset_index())


def test_a_cell_in_the_far_corner_does_not_exhaust_memory(tmp_path):
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = "x"
    book.save(tmp_path / "far.xlsx")
    with pytest.raises(WardsumError, match="stray cells"):
        load_table(tmp_path / "far.xlsx")


def test_parquet_keeps_typed_values_and_drops_the_rest(ward, tmp_path):
    stored = ward.astype({"sex": "category", "age": "UInt8"}).assign(
        creatinine=[Decimal(f"{value:.3f}") for value in ward["creatinine"]],
        seen=pd.date_range("2024-01-01", periods=len(ward), tz="Europe/Oslo"),
        readings=[[1, 2]] * len(ward),
    )
    stored.set_axis([n * n for n in range(len(ward))]).to_parquet(tmp_path / "ward.parquet")
    table = load_table(tmp_path / "ward.parquet")
    assert_holds(table, ward)
    assert any("'readings'" in note for note in table.notes)


@pytest.fixture
def database(ward, tmp_path):
    with closing(sqlite3.connect(tmp_path / "ward.db")) as connection:
        ward.to_sql("ward", connection, index=False)
    return f"sqlite:///{tmp_path}/ward.db"


def test_a_query_is_sent_as_written(database, ward):
    query = "/* all\nadults */ -- now\nSELECT * FROM ward WHERE sex LIKE '%' AND a1c != ':a;';"
    assert_holds(load_table(database, query=query), ward)


@pytest.mark.parametrize(
    "query",
    [
        None,
        "DELETE FROM ward",
        "WITH x AS (SELECT 1) DELETE FROM ward RETURNING age",
        "SELECT 1; DELETE FROM ward",
        "SELECT * FROM ward; COMMIT; PRAGMA query_only = OFF; DELETE FROM ward; COMMIT",
        "/* SELECT */ DELETE FROM ward RETURNING age",
        "SELECT * FROM absent",
        "SELECT * FROM ward WHERE age < 0",
    ],
)
def test_a_query_that_reads_no_rows_is_refused_and_changes_nothing(query, database, ward):
    with pytest.raises(WardsumError):
        load_table(database, query=query)
    assert_holds(load_table(database, query="SELECT * FROM ward"), ward)


def test_a_failed_connection_shows_no_password_and_makes_no_file(tmp_path):
    for address in (f"sqlite:///{tmp_path}/new.db", "nodriver://owner:hunter2@/records"):
        with pytest.raises(WardsumError) as caught:
            load_table(address, query="SELECT 1")
        assert "hunter2" not in str(caught.value)
    assert not (tmp_path / "new.db").exists()


def test_postgresql_is_read_in_a_read_only_transaction():
    if not (url := os.environ.get("WARDSUM_TEST_POSTGRES")):
        pytest.skip("WARDSUM_TEST_POSTGRES is not set")
    query = """SELECT n / 8.0 AS dose, current_setting('transaction_read_only') AS read_only
        FROM generate_series(1, 12) AS n WHERE 'a' LIKE '%'"""
    frame = load_table(url, query=query).frame
    assert frame.to_dict("list") == {
        "dose": [n / 8 for n in range(1, 13)],
        "read_only": ["on"] * 12,
    }


@pytest.fixture
def postgresql():
    if not (url := os.environ.get("WARDSUM_TEST_POSTGRES")):
        pytest.skip("WARDSUM_TEST_POSTGRES is not set")
    with psycopg.connect(url, autocommit=True) as connection:
        connection.execute("CREATE TABLE doses AS SELECT n % 3 AS n FROM generate_series(1, 10) n")
        connection.execute(
            "CREATE FUNCTION purge() RETURNS int AS 'DELETE FROM doses RETURNING n' LANGUAGE sql"
        )
        yield url
        connection.execute("DROP FUNCTION purge; DROP TABLE doses")


@pytest.mark.parametrize("options", ["", "?autocommit=true"])
@pytest.mark.parametrize(
    "query",
    [
        "SELECT n FROM doses; COMMIT; DELETE FROM doses; COMMIT",
        "SELECT n FROM doses; COMMIT; BEGIN READ WRITE; DELETE FROM doses; COMMIT",
        "WITH gone AS (DELETE FROM doses RETURNING n) SELECT n FROM gone",
        "/* /* */ SELECT */ DELETE FROM doses RETURNING n",
        "SELECT purge()",
        "SELECT set_config('transaction_read_only', 'off', true), purge()",
    ],
)
def test_a_query_cannot_change_postgresql(query, options, postgresql):
    with pytest.raises(WardsumError, match="query failed"):
        load_table(postgresql + options, query=query)
    reading = "/* all */ -- of them\nSELECT n FROM doses WHERE ';' LIKE '%'; -- done"
    assert len(load_table(postgresql + options, query=reading)) == 10


def test_another_driver_is_sent_no_query_that_might_write(database, ward, monkeypatch):
    monkeypatch.setattr(sql, "_GUARDED_DRIVERS", ())
    assert_holds(load_table(database, query="SELECT * FROM ward AS last_update;"), ward)
    for query in ("SELECT 1; SELECT 2", "SELECT 1DELETE FROM ward"):
        with pytest.raises(WardsumError, match="might change"):
            load_table(database, query=query)
