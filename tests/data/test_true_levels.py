import json

import numpy as np
import pandas as pd
import pytest
import safetensors.numpy

from wardsum.data.rows.frames import frame_to_arrays, frame_to_bytes, json_array
from wardsum.data.schema import Column, ColumnMapping, Mapping, Schema
from wardsum.data.schema.condition import parse_condition
from wardsum.data.table import concatenated, load_table, load_tables, read_clean, write_clean
from wardsum.errors import WardsumError
from wardsum.learning.rows import Rows
from wardsum.learning.task import resolve_task


def site(**counts):
    names = [name for name, count in counts.items() for _ in range(count)]
    return load_table(pd.DataFrame({"diagnosis": names, "age": np.arange(len(names)) % 7 * 9}))


def category(*levels, name="diagnosis", other=None):
    return Column(name=name, kind="category", levels=levels, other=other)


STUDY = category("flu", "Kuru", "other", other="other")


def counts(table):
    return table.with_levels([STUDY]).frame["diagnosis"].value_counts().to_dict()


def test_a_rare_level_is_unpublished_yet_counted_when_a_study_lists_it(tmp_path):
    write_clean(site(flu=30, kuru=4, pica=1), tmp_path / "rows")
    table = read_clean(tmp_path / "rows")
    assert table.schema == site(flu=30, gout=5).schema
    assert counts(table) == {"flu": 30, "Kuru": 4, "other": 1}
    assert counts(table.take([0, 31, 34])) == {"flu": 1, "Kuru": 1, "other": 1}
    assert b"kuru" not in frame_to_bytes(table.frame)
    assert b"pica" not in frame_to_bytes(table.with_levels([STUDY]).frame)


def test_a_study_counts_one_sites_rare_level_under_the_name_that_another_publishes():
    tables = {"a": site(flu=30, kuru=4, pica=1), "b": site(flu=20, kuru=63)}
    schemas = {name: table.schema for name, table in tables.items()}
    task = resolve_task(schemas, "age > 20")
    pooled = pd.concat([Rows.of(task, table, b"key").frame for table in tables.values()])
    assert pooled["diagnosis"].value_counts().to_dict() == {"kuru": 67, "flu": 50, "other": 1}
    rows = Rows.of(task, tables["a"], b"key")
    assert rows.x[:, task.input_names.index("diagnosis=kuru")].sum() == 4
    filtered = resolve_task(schemas, "age > 20", where="diagnosis == 'kuru'")
    assert len(Rows.of(filtered, tables["a"], b"key")) == 4


def test_a_removed_rows_level_is_not_stored(tmp_path):
    write_clean(site(flu=30, kuru=4, pica=1).take(np.arange(34)), tmp_path / "rows")
    assert b"pica" not in (tmp_path / "rows").read_bytes()


def test_a_site_too_small_for_any_level_keeps_the_column():
    table = site(flu=7, kuru=5)
    assert table.schema.columns[0].levels == ("other",)
    assert counts(table) == {"flu": 7, "Kuru": 5, "other": 0}


def test_joined_tables_keep_their_true_levels_and_lines():
    frames = [pd.DataFrame({"diagnosis": ["flu"] * 10 + rare}) for rare in ([], ["kuru"], ["pica"])]
    table = concatenated(load_tables(frames))
    assert counts(table) == {"flu": 30, "Kuru": 1, "other": 1}
    assert table.lines.tolist() == [*range(10), *range(11), *range(11)]


def test_a_value_that_the_owner_maps_to_other_stays_other():
    frame = pd.DataFrame({"diagnosis": ["flu", "kuru"]})
    mapping = Mapping(columns={"diagnosis": ColumnMapping(levels={"other": ("kuru",)})})
    schema = Schema(columns=(category("flu", "other", other="other"),))
    assert counts(load_table(frame, schema=schema))["Kuru"] == 1
    assert counts(load_table(frame, schema=schema, mapping=mapping))["Kuru"] == 0


def test_codes_grouped_by_ranges_keep_only_their_groups():
    mapping = Mapping(columns={"diagnosis": ColumnMapping(ranges={"flu": ((487, 489),)})})
    schema = Schema(columns=(category("flu", "other", other="other"),))
    table = load_table(pd.DataFrame({"diagnosis": ["487", "042"]}), schema=schema, mapping=mapping)
    asked = table.with_levels([category("flu", "042", "other", other="other")])
    assert asked.frame["diagnosis"].tolist() == ["flu", "other"]


@pytest.mark.parametrize("dead", [0, 1, 9, 30])
def test_a_pair_of_answers_is_drafted_alike_however_rare_one_is(dead):
    table = load_table(pd.DataFrame({"died": ["No"] * 40 + ["Yes"] * dead}))
    assert table.schema.columns == (category("No", "Yes", name="died"),)
    assert (table.frame["died"] == "Yes").sum() == dead


def test_a_table_of_the_first_version_opens_whole(tmp_path):
    table = site(flu=30, kuru=4)
    schema = json.loads(table.schema.to_bytes())
    header = {"version": 1, "schema": schema, "notes": ["a note"], "patient_ids": None}
    arrays = {"header": json_array(header), "row_digests": table.row_digests}
    safetensors.numpy.save_file(frame_to_arrays(table.frame) | arrays, tmp_path / "rows")
    old = read_clean(tmp_path / "rows")
    pd.testing.assert_frame_equal(old.frame, table.frame)
    assert counts(old) == {"flu": 30, "Kuru": 0, "other": 4}


def test_short_integers_are_quantities_in_one_file_or_several_kept_or_not(ward):
    ward["months"] = np.arange(60) * 7 % 12 + 1
    parts = [ward[:30], ward[30:]]
    drafts = [load_table(ward), load_table(ward, keep=list(ward)), *map(load_table, parts)]
    for table in [*drafts, *load_tables(parts, keep=["months", "died"])]:
        kinds = [column.kind for column in table.schema.columns]
        assert kinds == [
            "integer",
            "category",
            "number",
            "number",
            "category",
            "integer",
            "integer",
        ]
    assert drafts[1].schema.by_name()["months"].bounds == (1, 12)


def test_a_column_that_would_be_all_other_is_refused():
    frame = pd.DataFrame({"diagnosis": ["E11.9", "I25.1", None, "other"] * 6})
    with pytest.raises(WardsumError, match=r"'E11\.9'.*would become 'other'.*mapping"):
        load_table(frame, schema=Schema(columns=(STUDY,)))


@pytest.mark.parametrize(
    ("name", "codes"),
    [
        ("drug_code", ("12345671000001104", "12345671000001105")),
        ("drug", ("12345671000001104", "12345671000001105")),
        ("icd9", ("250.1", "250.10")),
        ("diag_1", ("401", "428")),
        ("ward", ("01", "1")),
        ("well_code", ("100", "1E2")),
    ],
)
def test_codes_that_look_like_numbers_stay_apart_as_they_are_spelled(name, codes, write):
    path = write(f"{name},age\n" + "".join(f"{codes[n % 2]},{n % 5}\n" for n in range(24)))
    table = load_table(path)
    assert table.schema.columns[0].levels == codes
    assert table.frame[name].tolist() == [*codes] * 12
    first_only = Schema(columns=(category(codes[0], "other", name=name, other="other"),))
    assert load_table(path, schema=first_only).frame[name].tolist() == [codes[0], "other"] * 12


def test_a_code_may_lose_its_zeros_but_not_its_digits(write):
    schema = Schema(columns=(category("007", "1.5", name="code"),))
    table = load_table(write("code\n7\n7.0\n1.50\n"), schema=schema)
    assert table.frame["code"].tolist() == ["007", "007", "1.5"]
    with pytest.raises(WardsumError, match="spreadsheet has rounded"):
        load_table(write("drug_code\n" + "1.23457E+16\n" * 12))
    long = category("12345671000001104", "12345671000001105", name="code")
    assert parse_condition("code == 12345671000001104").problem_with(long)
