import io
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from wardsum.data.public import table_to_csv
from wardsum.data.readers.cells import tidy
from wardsum.data.rows.frames import frame_from_bytes, frame_to_bytes
from wardsum.data.schema import Column, Mapping, Schema, name_key
from wardsum.data.schema.condition import parse_condition
from wardsum.data.schema.mock import mock_table
from wardsum.data.table import load_table
from wardsum.errors import WardsumError
from wardsum.learning.encoding import (
    encode_features,
    passes_filter,
)
from wardsum.learning.task import resolve_task

reusing_files = settings(suppress_health_check=[HealthCheck.function_scoped_fixture])

TRICKY = ["None", "NA", "0", "01", "1.5", "1,5", "a;b", 'say "no"', "=1", "-", "Aa", "aa", "[0-10)"]
words = st.text("abcXYZéø漢 ,;|\"'=+-.()01", min_size=1, max_size=8).map(tidy).filter(bool)


@st.composite
def schemas(draw):
    columns = []
    for name in draw(st.lists(words, min_size=1, max_size=5, unique_by=name_key)):
        kind = draw(st.sampled_from(["number", "integer", "category"]))
        if kind == "category":
            levels = st.lists(st.sampled_from(TRICKY) | words, min_size=1, max_size=5, unique=True)
            fields = {"levels": draw(levels)}
        else:
            low = draw(st.integers(-(10**9), 10**9))
            fields = {"bounds": (low, low + draw(st.integers(1, 10**6)))}
        columns.append(Column(name=f"c{name}", kind=kind, **fields))
    return Schema(columns=columns)


@reusing_files
@given(schemas(), st.integers(1, 30))
def test_schemas_and_rows_come_back_from_every_stored_form(write, schema, rows):
    assert Schema.load(write(schema.to_toml(), "schema.toml")) == schema
    table, path = mock_table(schema, rows), write("")
    pd.testing.assert_frame_equal(frame_from_bytes(frame_to_bytes(table.frame)), table.frame)
    table_to_csv(table, path)
    loaded = load_table(path, schema=schema)
    pd.testing.assert_frame_equal(loaded.frame, table.frame, check_exact=True)


@reusing_files
@given(
    st.lists(st.decimals(-(10**9), 10**9, places=3), min_size=1, max_size=8),
    st.sampled_from([",.", ".,", " ,", "\u00a0,", "'."]),
    st.integers(0, 3),
    st.booleans(),
)
def test_a_number_is_read_rightly_or_refused(write, numbers, marks, places, declared):
    plain = [f"{number:,.{places}f}" for number in numbers]
    lines = [f"{text.translate(str.maketrans(',.', marks))};x" for text in plain]
    path = write("\n".join(["value;tag", *lines]))
    schema = Schema(columns=(Column(name="value", kind="number", bounds=(-1e9, 1e9)),))
    try:
        table = load_table(
            path, schema=schema, mapping=Mapping(decimal=marks[1] if declared else None)
        )
    except WardsumError as error:
        assert not declared
        assert "thousands mark" in error.cause
    else:
        assert table.frame["value"].tolist() == [float(text.replace(",", "")) for text in plain]


PIECES = [*",,,;\t\n\n\n\r\"' -.\0\ufeff", "1", "2.5", "1e400", "1e99", "age", "id", "Total", "é"]


@settings(reusing_files, max_examples=200)
@given(st.lists(st.sampled_from(PIECES), max_size=40).map("".join), st.sampled_from([1, 12]))
def test_any_text_loads_or_is_explained(write, text, copies):
    with suppress(WardsumError):
        table = load_table(write(text * copies))
        assert tuple(table.frame) == table.schema.names
        assert len(table) == len(table.row_digests) > 0


@pytest.mark.parametrize("suffix", ["xlsx", "parquet", "npz"])
def test_a_damaged_file_loads_or_is_explained(suffix, ward, write):
    whole = io.BytesIO()
    if suffix == "npz":
        np.savez_compressed(whole, images=np.ones((20, 4, 4), "u1"), labels=np.arange(20) % 2)
    else:
        (ward.to_excel if suffix == "xlsx" else ward.to_parquet)(whole, index=False)
    random, refused = np.random.default_rng(0), 0
    for _ in range(80):
        content = np.frombuffer(whole.getvalue(), np.uint8).copy()
        content[random.integers(len(content), size=3)] = random.integers(256, size=3)
        try:
            load_table(write(content.tobytes(), f"damaged.{suffix}"))
        except WardsumError:
            refused += 1
    assert refused


DIGITS = Schema(columns=[Column(name=name, kind="integer", bounds=(0, 5)) for name in "abc"])
comparisons = st.builds(
    "{} {}".format,
    st.sampled_from("ab"),
    st.sampled_from(["< 2", "<= 2", "> 3", ">= 3", "== 1", "!= 4", "in (1, 5)", "not in [0, 2]"]),
)
conditions = st.recursive(
    comparisons,
    lambda part: (
        st.builds("{} {} {}".format, part, st.sampled_from(["and", "or"]), part)
        | st.builds("not ({})".format, part)
    ),
    max_leaves=5,
).filter(lambda text: text.count("not (") <= 4)


@given(conditions)
def test_a_filter_means_what_pandas_reads_and_what_the_owner_is_shown(text):
    table = mock_table(DIGITS, 100)
    table = table.take(table.frame.notna().all(axis=1))
    task = resolve_task({"site": DIGITS}, "c", where=text)
    expected = table.frame.astype(int).eval(text, engine="python")
    assert passes_filter(task, table).tolist() == expected.tolist()
    assert parse_condition(str(task.where)) == task.where


TOKENS = [
    "a",
    "`b c`",
    "not",
    "and",
    "or",
    "is",
    "missing",
    "in",
    "1",
    "1e999",
    "'x'",
    *"()[],<='`",
]


@settings(max_examples=200)
@given(st.lists(st.sampled_from(TOKENS), max_size=8).map(" ".join))
def test_any_condition_parses_or_is_explained(text):
    with suppress(WardsumError):
        condition = parse_condition(text)
        assert condition.negated().negated() == condition


@given(schemas(), st.permutations(range(12)))
def test_a_rows_encoding_is_bounded_and_ignores_the_other_rows(schema, order):
    schema = Schema(columns=(*schema.columns, DIGITS.columns[0]))
    task, table = resolve_task({"site": schema}, "a"), mock_table(schema, 12)
    inputs = encode_features(task, table)
    assert not (np.abs(inputs) > 1).any()
    np.testing.assert_array_equal(encode_features(task, table.take(order[:5])), inputs[order[:5]])
