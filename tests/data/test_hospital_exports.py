import bz2
import gzip
import lzma
import zipfile
from datetime import date
from types import SimpleNamespace

import numpy as np
import openpyxl
import pandas as pd
import pyreadstat
import pytest
import xlwt

from wardsum.data.schema import Column, Mapping, Schema
from wardsum.data.table import load_table
from wardsum.errors import WardsumError


def values(table, name):
    return [None if pd.isna(value) else value for value in table.frame[name]]


def numbers(*names, bounds=(0, 100), unit=""):
    return Schema(columns=[Column(name=n, kind="number", bounds=bounds, unit=unit) for n in names])


@pytest.fixture
def mapping(write):
    def load(text):
        mapping = Mapping.load(write(f"version = 1\n{text}", "mapping.toml"))
        assert Mapping.model_validate_json(mapping.to_bytes()) == mapping  # as a site stores it
        return mapping

    return load


@pytest.mark.parametrize("suffix", ["gz", "bz2", "xz", "zip"])
@pytest.mark.parametrize("footer", ["", "\n(60 rows affected)\n"])
def test_a_compressed_file_gives_the_same_rows(suffix, footer, ward, write):
    text = (ward.to_csv(index=False) + footer).encode()
    path = write(b"", f"ward.csv.{suffix}")
    if suffix == "zip":
        with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("export/ward.csv", text)
            archive.writestr("__MACOSX/._ward.csv", "x")
    else:
        path.write_bytes({"gz": gzip, "bz2": bz2, "xz": lzma}[suffix].compress(text))
    pd.testing.assert_frame_equal(load_table(path).frame, load_table(ward).frame)
    path.write_bytes(path.read_bytes()[:-30])
    with pytest.raises(WardsumError, match="Cannot unpack"):
        load_table(path)


def test_a_file_that_unpacks_without_end_is_refused(write):
    with pytest.raises(WardsumError, match="more than 64 MB"):
        load_table(write(gzip.compress(b"1\n" * 500_000) * 100, "bomb.csv.gz"))


AGES = [30 + n * 7 % 11 * 5 for n in range(40)]
EF = [40 + n * 3 % 25 for n in range(40)]
HIDDEN = range(0, 40, 4)


def as_xlsx(path):
    book = openpyxl.Workbook()
    book.active.title = "About"
    sheet = book.create_sheet("Data")
    sheet.append(["age", "ef"])
    for n in range(40):
        sheet.append([AGES[n], EF[n] / 100])
        sheet.row_dimensions[n + 2].hidden = n in HIDDEN
        sheet.cell(n + 2, 1).number_format = '0"%"'  # shown with a sign, but not multiplied
        sheet.cell(n + 2, 2).number_format = "0.0%" if n % 2 else "0%"
    book.save(path)


def as_xls(path):
    book, percent = xlwt.Workbook(), xlwt.easyxf(num_format_str="0%")
    sheet = book.add_sheet("Data")
    sheet.write(0, 0, "age")
    sheet.write(0, 1, "ef")
    for n in range(40):
        sheet.write(n + 1, 0, AGES[n])
        sheet.write(n + 1, 1, EF[n] / 100, percent)
        sheet.row(n + 1).hidden = n in HIDDEN
    book.save(path)


def as_ods(path):
    def cell(kind, value):
        own = "string-value" if kind == "string" else "value"
        return f'<table:table-cell office:value-type="{kind}" office:{own}="{value}"/>'

    rows = [f"<table:table-row>{cell('string', 'age')}{cell('string', 'ef')}</table:table-row>"]
    for n in range(40):
        rows.append(
            f'<table:table-row table:visibility="{"filter" if n in HIDDEN else "visible"}">'
            f"{cell('float', AGES[n])}{cell('percentage', EF[n] / 100)}</table:table-row>"
        )
    urn = "urn:oasis:names:tc:opendocument:xmlns"
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest/>")
        archive.writestr(
            "content.xml",
            f'<office:document-content xmlns:office="{urn}:office:1.0" '
            f'xmlns:table="{urn}:table:1.0"><office:body><office:spreadsheet>'
            f'<table:table table:name="Data">{"".join(rows)}</table:table>'
            "</office:spreadsheet></office:body></office:document-content>",
        )


@pytest.mark.parametrize("save", [as_xlsx, as_xls, as_ods])
def test_hidden_rows_need_a_choice_and_percentages_are_read_as_shown(save, tmp_path):
    save(path := tmp_path / save.__name__.replace("_", "."))
    with pytest.raises(WardsumError, match=r"(?s)hides 10 rows.*row 2.*hidden_rows"):
        load_table(path)
    every = load_table(path, mapping=Mapping(hidden_rows="read"))
    assert every.frame.to_dict("list") == {"age": AGES, "ef": EF}
    assert every.schema.by_name()["ef"].unit == "%"
    shown = load_table(path, schema=numbers("ef", unit="%"), mapping=Mapping(hidden_rows="skip"))
    assert values(shown, "ef") == [ef for n, ef in enumerate(EF) if n not in HIDDEN]
    assert shown.lines.tolist() == [n + 2 for n in range(40) if n not in HIDDEN]


def test_percentages_are_never_mixed_with_fractions(mapping):
    signed, fractions = pd.DataFrame({"ef": ["40%", "7.5 %", ""]}), numbers("ef", bounds=(0, 1))
    assert values(load_table(signed, schema=numbers("ef")), "ef") == [40, 7.5]
    scaled = load_table(signed, schema=fractions, mapping=mapping("columns.ef.scale = 0.01"))
    assert values(scaled, "ef") == [0.4, 0.075]
    for cells, schema, complaint in [
        (["40%"], fractions, "no `scale`"),
        (["40%", "0.4"], numbers("ef"), "percentage among plain numbers"),
        ([0.4] * 20, numbers("ef", unit="%"), "scale = 100"),
    ]:
        with pytest.raises(WardsumError, match=complaint):
            load_table(pd.DataFrame({"ef": cells}), schema=schema)


@pytest.mark.parametrize(
    ("choice", "ends"), [("half", [0.15, 90, 1]), ("limit", [0.3, 90, 2]), ("missing", [None] * 3)]
)
@pytest.mark.parametrize("mark", ".,")
def test_values_beyond_a_laboratorys_limit_follow_the_mapping(choice, ends, mark, write):
    measured = [n / 4 for n in range(9, 36)]
    cells = [str(cell).replace(".", mark) for cell in ["<0.3", "> 90", "≤2", *measured]]
    path = write("crp;a1c\n" + "".join(f"{cell};>{7 + n % 2}\n" for n, cell in enumerate(cells)))
    for schema in (None, numbers("crp")):
        with pytest.raises(WardsumError, match=r"row 2, column 'crp'.*censored ="):
            load_table(path, schema=schema)
        table = load_table(path, schema=schema, mapping=Mapping(censored=choice))
        assert values(table, "crp") == [*ends, *measured]
        assert any("3 values beyond" in note for note in table.notes)
    assert load_table(path, mapping=Mapping(censored=choice)).schema.columns[1].levels == (
        ">7",
        ">8",
    )


def test_a_negative_limit_is_not_halved():
    frame = pd.DataFrame({"excess": ["<-30", "1"]})
    with pytest.raises(WardsumError, match="'<-30'"):
        load_table(frame, schema=numbers("excess"), mapping=Mapping(censored="half"))


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("birth_dt", [-9000 + n * 7919 % 20000 for n in range(24)]),
        ("BRTHDT", [-900 + n * 7919 % 2000 for n in range(24)]),
        ("admitdate", [23000 + n % 2 for n in range(24)]),
        ("seen", ["02JAN2024", "03JAN2024"] * 12),
        ("seen", ["02JAN2024:10:30:00", "03jan24"] * 12),
        ("seen", ["02-JAN-24", "03/Jan/2024"] * 12),
    ],
)
def test_dates_are_not_published(name, cells):
    frame = pd.DataFrame({name: cells, "mv_dt": [180, 220, 240] * 8})
    assert load_table(frame).schema.names == ("mv_dt",)


def test_a_common_date_among_words_is_no_level():
    frame = pd.DataFrame({"outcome": ["at home"] * 30 + ["2024-01-02"] * 12})
    assert load_table(frame).schema.columns[0].levels == ("at home", "other")


DERIVED = """
[columns.age]
years = { from = "start", to = "admitted" }
[columns.days]
days = { from = "admitted", to = ["died_on", "last_seen"] }
[columns.since]
days = { from = 2024-01-01, to = "admitted" }
[columns.died]
has_date = "died_on"
"""


def test_dates_give_derived_columns_and_go_no_further(mapping):
    rows = [
        ("1960-03-01", "2024-02-28T23:30:00+01:00", "01MAR2024", "2024-02-29"),
        ("29 Feb 1960", "2024/03/01 08:00", "", "2025-03-01"),
        ("", "2024-01-01", "NA", ""),
    ]
    frame = pd.DataFrame(rows * 10, columns=["start", "admitted", "died_on", "last_seen"])
    drafted = load_table(frame, mapping=mapping(DERIVED))
    for table in (drafted, load_table(frame, schema=drafted.schema, mapping=mapping(DERIVED))):
        assert {name: values(table, name)[:3] for name in table.schema.names} == {
            "age": [63, 64, None],
            "days": [2, 365, None],
            "since": [58, 60, 0],
            "died": ["yes", "no", "no"],
        }


@pytest.mark.parametrize(
    ("cells", "form"),
    [
        (("01/02/2024", "01/03/2024 10:15"), "%d/%m/%Y"),
        (("2/1/24", "3/1/24"), "%m/%d/%y"),
        (("23407", "2024-03-01"), "sas"),
        (("45323.5", "2024-03-01"), "excel"),
    ],
)
def test_an_unclear_date_is_never_guessed(cells, form, mapping):
    frame, rule = pd.DataFrame([cells], columns=["a", "b"]), 'columns.stay.days={from="a",to="b"}'
    with pytest.raises(WardsumError, match=r"row 0.*not a clear date.*date_format"):
        load_table(frame, mapping=mapping(rule))
    table = load_table(frame, mapping=mapping(f'date_format = "{form}"\n{rule}'))
    assert values(table, "stay") == [29]


def test_a_birth_in_the_wrong_century_is_refused(mapping):
    rule = 'date_format = "%d.%m.%y"\ncolumns.age.years = { from = "born", to = 2024-01-01 }'
    with pytest.raises(WardsumError, match="centuries"):
        load_table(pd.DataFrame({"born": ["01.02.50"]}), mapping=mapping(rule))


@pytest.fixture(params=["sav", "zsav", "dta"])
def survey(request, tmp_path):
    path, stata = tmp_path / f"survey.{request.param}", request.param == "dta"
    frame = pd.DataFrame(
        {
            "sex": [1.0, 2.0, 1.0, 2.0, "a" if stata else 9] * 6,
            "weight": [61.125, 80.5, 999.0, 72.0, "b" if stata else -9] * 6,
            "pain": [0, 3, 5, 10, 4] * 6,
            "visit": [date(2024, 1, 2)] * 30,
        }
    )
    about = {
        "column_labels": {"weight": "Weight at admission"},
        "variable_value_labels": {
            "sex": {1: "male", 2: "female"},
            "weight": {999: "Not measured"},
            "pain": {0: "none", 10: "worst"},
        },
    }
    if stata:
        pyreadstat.write_dta(
            frame, path, missing_user_values={"sex": ["a"], "weight": ["b"]}, **about
        )
    else:
        gaps = {"sex": [9], "weight": [{"lo": -99, "hi": -1}]}
        pyreadstat.write_sav(frame, path, missing_ranges=gaps, compress="z" in path.suffix, **about)
    return path


def test_a_statistics_file_gives_its_labels_and_missing_codes(survey):
    table = load_table(survey)
    assert {name: values(table, name)[:5] for name in table.schema.names} == {
        "sex": ["male", "female", "male", "female", None],
        "weight": [61.125, 80.5, None, 72, None],
        "pain": [0, 3, 5, 10, 4],
    }
    assert table.schema.by_name()["weight"].description == "Weight at admission"


@pytest.mark.parametrize(
    ("column", "rule", "read"),
    [
        ({"kind": "integer", "bounds": (1, 2)}, "", [1, 2]),
        ({"kind": "category", "levels": ("1", "2")}, "", ["1", "2"]),
        ({"kind": "category", "levels": ("Female", "Male")}, "", ["Male", "Female"]),
        ({"kind": "category", "levels": ("F", "M")}, 'levels = {M = [1], F = ["female"]}', [*"MF"]),
    ],
)
def test_a_schema_may_speak_of_codes_or_of_labels(column, rule, read, survey, mapping):
    schema = Schema(columns=(Column(name="sex", **column),))
    table = load_table(survey, schema=schema, mapping=mapping(f"[columns.sex]\n{rule}"))
    assert values(table, "sex")[:2] == read


@pytest.mark.parametrize(
    ("suffix", "save"), [("xpt", "write_xport"), ("sas7bdat", "write_sas7bdat")]
)
def test_a_sas_file_gives_its_values_and_dates(suffix, save, ward, tmp_path, mapping):
    path = tmp_path / f"ward.{suffix}"
    dated = ward.assign(visit=[date(2024, 1, 1 + n % 3) for n in range(60)])
    getattr(pyreadstat, save)(dated, path)
    pd.testing.assert_frame_equal(load_table(path).frame, load_table(ward).frame)
    rule = mapping('columns.day.days = { from = 2024-01-01, to = "visit" }')
    assert values(load_table(path, mapping=rule), "day")[:3] == [0, 1, 2]


def test_sas_labels_come_from_the_catalog_beside_the_file(write, monkeypatch):
    path = write("", "formats.sas7bcat").with_name("ward.sas7bdat")
    frame = pd.DataFrame({"sex": [1.0, 2.0] * 10})
    pyreadstat.write_sas7bdat(frame, path, variable_format={"sex": "SEXF8."})
    catalog = SimpleNamespace(value_labels={"SEXF": {1.0: "male", 2.0: "female"}})
    monkeypatch.setattr(pyreadstat, "read_sas7bcat", lambda _: (None, catalog))  # it writes none
    assert values(load_table(path), "sex")[:2] == ["male", "female"]


def test_files_of_other_writers_and_older_formats_are_read(ward, tmp_path):
    ward.astype({"sex": "category"}).to_stata(tmp_path / "ward.dta", write_index=False)
    pd.testing.assert_frame_equal(load_table(tmp_path / "ward.dta").frame, load_table(ward).frame)
    pyreadstat.write_por(ward[["age", "weight"]].rename(columns=str.upper), tmp_path / "ward.por")
    assert np.allclose(
        load_table(tmp_path / "ward.por").frame["WEIGHT"], ward.weight, equal_nan=True
    )


@pytest.mark.parametrize("suffix", ["sav", "dta", "xpt", "sas7bdat", "por"])
def test_a_damaged_statistics_file_is_explained(suffix, write):
    with pytest.raises(WardsumError, match="not a readable SAS, SPSS or Stata"):
        load_table(write("age\n1\n", f"a.{suffix}"))


REDCAP = "record_id,redcap_repeat_instrument,redcap_repeat_instance,died,sbp,crp\n"
MEASURES = numbers("died", "sbp", "crp", bounds=(0, 250))


def test_redcap_rows_are_joined_by_record(write):
    path = write(REDCAP + "1,,,1,,\n1,bp,1,,120,\n1,lab,1,,,7\n2,,,0,,\n2,bp,1,,130,\n")
    table = load_table(path, schema=MEASURES)
    assert [values(table, name) for name in MEASURES.names] == [[1, 0], [120, 130], [7, None]]
    assert (table.patient_ids.tolist(), table.lines.tolist()) == (["1", "2"], [2, 5])
    assert load_table(path).schema.names == MEASURES.names


@pytest.mark.parametrize(
    ("choice", "rows"),
    [
        ("first", [("1", 1, 120, 7), ("2", 0, None, None)]),
        ("last", [("1", 1, 140, 7), ("2", 0, None, None)]),
        ("each", [("1", 1, 140, 7), ("1", 1, 120, 7), ("2", 0, None, None)]),
    ],
)
def test_redcap_repeats_need_a_choice(choice, rows, write):
    path = write(REDCAP + "1,,,1,,\n1,bp,10,,140,\n1,bp,2,,120,\n1,lab,1,,,7\n2,,,0,,\n")
    with pytest.raises(WardsumError, match=r"(?s)several values of 'sbp'.*repeats"):
        load_table(path)
    table = load_table(path, schema=MEASURES, mapping=Mapping(repeats=choice))
    columns = (values(table, name) for name in MEASURES.names)
    assert list(zip(table.patient_ids, *columns, strict=True)) == rows


def test_redcap_repeats_are_not_paired_or_copied_by_chance(write):
    each = Mapping(repeats="each")
    two = write(REDCAP + "1,bp,1,,120,\n1,bp,2,,140,\n1,lab,1,,,7\n1,lab,2,,,9\n")
    with pytest.raises(WardsumError, match="different instruments"):
        load_table(two, mapping=each)
    one = write(REDCAP + "1,,,1,,\n1,bp,1,,120,7\n1,bp,2,,140,\n")
    assert values(load_table(one, schema=MEASURES, mapping=each), "crp") == [7, None]


def test_redcap_events_share_what_was_asked_once(write):
    path = write("id,redcap_event_name,died,sbp,crp\n1,start,,120,7\n1,year_1,,140,\n1,end,1,,\n")
    table = load_table(path, schema=MEASURES, mapping=Mapping(repeats="each"))
    assert np.array_equal(table.frame, [[1, 120, 7], [1, 140, 7]])
