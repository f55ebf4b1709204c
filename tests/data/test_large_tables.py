"""A table that is read in batches, through scratch files, is read as a small one is."""

import gzip
import sqlite3
import tempfile
import tracemalloc
from contextlib import closing

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest

from wardsum.data import scratch
from wardsum.data.distinct import distinct, is_among
from wardsum.data.readers import delimited, files, sheet
from wardsum.data.rows import words
from wardsum.data.schema import Mapping
from wardsum.data.table import load_table, read_clean, write_clean
from wardsum.errors import WardsumError

MAPPING = Mapping.model_validate(
    {
        "censored": "half",
        "missing": ["-99"],
        "columns": {"stay": {"days": {"from": "admitted", "to": "left"}}},
    }
)


def in_small_batches(patch, rows=13):
    patch.setattr(scratch, "HELD_BYTES", 0)
    patch.setattr(scratch, "BATCH_BYTES", 32 * rows)
    patch.setattr(words, "_BATCHES_A_TABLE", 2)
    patch.setattr(delimited, "_BLOCK_CHARACTERS", 50 * rows)
    patch.setattr(sheet, "_BATCH_CELLS", 10 * rows)
    patch.setattr(sheet, "_LEAST_BATCH_ROWS", 1)


@pytest.fixture
def visits(ward):
    """What decides how a column is read comes in its last rows."""
    days = pd.Timestamp("2020-01-01") + pd.to_timedelta(np.arange(60) * 7 % 45, "D")
    return ward.assign(
        mrn=[f"{'0' * (n > 50)}{n * 7 % 41}" for n in range(60)],
        dose=[f"{n % 9},{n % 7 + 100}" for n in range(59)] + ["2,5"],
        crp=[str(n % 23) for n in range(58)] + ["-99", "<4"],
        unit=["east", "west"] * 28 + ["West ", "Zürich", "", "west\u00a0"],
        admitted=days.strftime("%Y-%m-%d"),
        left=(days + pd.to_timedelta(np.arange(60) % 31, "D")).strftime("%Y-%m-%d"),
    )


def outcome(source, **options):
    try:
        table = load_table(source, mapping=MAPPING, patient_id="mrn", **options)
    except WardsumError as error:
        return str(error)
    arrays = table.patient_ids, table.row_digests, table.lines
    frames = table.frame.to_csv(), table.unlisted.to_csv()
    return table.schema, table.notes, frames, [array.tolist() for array in arrays]


@pytest.mark.parametrize("form", ["csv", "csv.gz", "parquet", "sql", "frame"])
def test_each_form_gives_the_same_table_in_batches(form, visits, tmp_path, monkeypatch):
    source, options = tmp_path / f"visits.{form}", {}
    if form == "parquet":
        visits.to_parquet(source, row_group_size=11)
    elif form == "sql":
        with closing(sqlite3.connect(source)) as database:
            visits.to_sql("visits", database, index=False)
        source, options = f"sqlite:///{source}", {"query": "SELECT * FROM visits"}
    elif form == "frame":
        source = visits
    else:
        visits.to_csv(source, index=False)
    whole = outcome(source, **options)
    assert {"dose", "crp", "unit", "stay"} <= {*whole[0].names}
    declared = outcome(source, schema=whole[0], **options)
    in_small_batches(monkeypatch)
    assert outcome(source, **options) == whole
    assert outcome(source, schema=whole[0], **options) == declared


@pytest.mark.parametrize(
    ("change", "said"),
    [
        (lambda text: text.replace("\n", "\r"), "Read"),
        (lambda text: "Visits\n\n" + text.replace("\n", "\r\n") + "\r\nBy the ward", "row 65"),
        (lambda text: text.replace("Zürich", '"Zü\nrich"'), "Read"),
        (lambda text: text.replace("Zürich", "Zürich,CH"), "row 59, has 13 fields"),
        (lambda text: text.replace("Zürich", '"Zürich'), "is not valid CSV"),
        (lambda text: text.replace("<4", "high"), "row 61, column 'crp'"),
    ],
)
def test_a_late_oddity_is_treated_as_in_a_small_file(change, said, visits, write, monkeypatch):
    path = write(change(visits.to_csv(index=False)))
    whole = outcome(path)
    assert said in (whole if isinstance(whole, str) else f"Read {whole[1]}")
    in_small_batches(monkeypatch)
    assert outcome(path) == whole


@pytest.mark.parametrize("seed", range(4))
def test_words_are_arrows_own(seed, monkeypatch):
    random = np.random.default_rng(seed)
    vocabulary = [None, "", "ab", "ba", "é", *map(str, range(5**seed))]
    texts = pa.array(vocabulary, pa.large_string()).take(random.integers(len(vocabulary), size=300))
    in_small_batches(monkeypatch)
    found, expected = words.words_of(texts), texts.dictionary_encode()
    assert found.texts.to_pylist() == expected.dictionary.to_pylist()
    assert found.codes.tolist() == expected.indices.fill_null(-1).to_pylist()


def test_sorted_sets_are_numpys_own(monkeypatch):
    ours, theirs = np.random.default_rng(0).integers(-200, 200, (2, 300))
    in_small_batches(monkeypatch)
    assert distinct(ours, theirs).tolist() == np.union1d(ours, theirs).tolist()
    assert is_among(ours, distinct(theirs)).tolist() == np.isin(ours, theirs).tolist()


@pytest.mark.parametrize("share", [0, 0.5])
def test_a_subset_has_the_rows_that_take_gives(share, visits, tmp_path, monkeypatch):
    write_clean(load_table(visits, mapping=MAPPING, patient_id="mrn"), tmp_path / "rows")
    table, chosen = read_clean(tmp_path / "rows"), np.random.default_rng(0).random(60) < share
    in_small_batches(monkeypatch)
    found, expected = table.subset(chosen), table.take(chosen)
    pd.testing.assert_frame_equal(found.frame, expected.frame)
    pd.testing.assert_frame_equal(found.unlisted, expected.unlisted)
    assert found.patient_ids.tolist() == expected.patient_ids.tolist()
    assert found.row_digests.tolist() == expected.row_digests.tolist()


def peak_bytes(work):
    """Of Python, numpy and Arrow. Unlike the process's size, it is the same in every run."""
    usual = pa.default_memory_pool()
    pa.set_memory_pool(pool := pa.proxy_memory_pool(usual))
    _POOLS.append(pool)
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1] + pool.max_memory()
    finally:
        tracemalloc.stop()
        pa.set_memory_pool(usual)


_POOLS = []  # A pool must outlive whatever it allocated.


@pytest.mark.slow
def test_peak_memory_does_not_follow_the_size(tmp_path, monkeypatch):
    def peak(rows):
        random = np.random.default_rng(0)
        columns = {f"x{n}": random.normal(1000, 99, rows).round(6 * (n % 2)) for n in range(14)}
        ids = np.char.add("MRN-", random.integers(10**9, size=rows).astype(str))
        pa.csv.write_csv(pa.table(columns | {"mrn": ids}), path := tmp_path / "rows.csv")
        return peak_bytes(lambda: write_clean(load_table(path, patient_id="mrn"), tmp_path / "out"))

    in_small_batches(monkeypatch, rows=5_000)
    small, large = peak(20_000), peak(80_000)
    # Held at once, a row's texts, numbers and typed values would take over 450 bytes.
    assert (large - small) / 60_000 < 90


def test_a_small_table_touches_no_disk_and_a_large_one_leaves_no_name(
    visits, write, tmp_path, monkeypatch
):
    path = write(gzip.compress(visits.to_csv(index=False).encode()), "visits.csv.gz")
    monkeypatch.setattr(scratch, "_space", scratch._Space())
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "absent"))
    whole = outcome(path)
    assert not isinstance(whole, str)
    in_small_batches(monkeypatch)
    assert "needs working room on disk" in outcome(path)
    (folder := tmp_path / "scratch").mkdir()
    with scratch.scratch_in(folder):
        table = load_table(path, mapping=MAPPING, patient_id="mrn")
    assert (table.frame.to_csv(), list(folder.iterdir())) == (whole[2][0], [])


@pytest.mark.parametrize("name", ["a.xlsx", "a.sav", "a.sas7bdat"])
def test_a_format_that_is_read_whole_has_a_limit(name, write, monkeypatch):
    monkeypatch.setattr(files, "MAX_WORKBOOK_BYTES", 9)
    monkeypatch.setattr(files, "MAX_PACKAGE_BYTES", 9)
    with pytest.raises(WardsumError, match="CSV or Parquet"):
        load_table(write(b"0123456789", name))


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_too_many_rows_are_refused(form, ward, tmp_path, monkeypatch):
    getattr(ward, f"to_{form}")(path := tmp_path / f"a.{form}")
    monkeypatch.setattr(sheet, "MAX_ROWS", 59)
    with pytest.raises(WardsumError, match="over 59 rows"):
        load_table(path)
