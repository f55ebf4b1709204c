import csv
import hashlib
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import safetensors.numpy

from wardsum.data import table as table_module
from wardsum.data.public import table_to_csv
from wardsum.data.rows.frames import frame_from_bytes, frame_to_bytes, json_array
from wardsum.data.rows.pseudonyms import patient_pseudonyms, row_pseudonyms
from wardsum.data.schema import Column, Schema
from wardsum.data.schema.mock import mock_table
from wardsum.data.table import load_table, read_clean, write_clean
from wardsum.errors import WardsumError


@pytest.fixture
def table(ward, write):
    rows = ward.assign(who=[f"p{n // 2}" for n in range(60)])
    return load_table(write(rows.to_csv()), patient_id="who")


@pytest.fixture
def images(tmp_path):
    pixels, labels = np.arange(20 * 48).reshape(20, 4, 4, 3) % 251, np.arange(20) % 2
    parts = {"train_images": pixels, "test_images": pixels[:4]}
    np.savez(tmp_path / "a.npz", train_labels=labels, test_labels=labels[:4], **parts)
    return load_table(tmp_path / "a.npz")


@pytest.mark.parametrize("kind", ["table", "images"])
@pytest.mark.parametrize("rows", [[], [7, 3, 22]])
def test_the_private_file_keeps_everything(kind, rows, request, tmp_path):
    table = request.getfixturevalue(kind).take(rows)
    write_clean(table, tmp_path / "clean")
    again = read_clean(tmp_path / "clean")
    pd.testing.assert_frame_equal(again.frame, table.frame)
    for name in ("row_digests", "images", "patient_ids", "held_out"):
        np.testing.assert_array_equal(getattr(again, name), getattr(table, name))
    assert (again.schema, again.notes) == (table.schema, table.notes)
    assert (tmp_path / "clean").stat().st_mode & 0o077 == 0


def test_the_private_file_is_mapped_and_not_copied(tmp_path):
    columns = (
        Column(name="age", kind="integer", bounds=(0, 100)),
        Column(name="bmi", kind="number", bounds=(10, 60)),
        Column(name="sex", kind="category", levels=("f", "m")),
    )
    ids = np.arange(200_000).astype(str).astype(object)
    table = replace(mock_table(Schema(columns=columns), len(ids)), patient_ids=ids)
    write_clean(table, tmp_path / "clean")
    before = pa.total_allocated_bytes()
    tracemalloc.start()
    again = read_clean(tmp_path / "clean")
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak + pa.total_allocated_bytes() - before < len(table)
    pd.testing.assert_frame_equal(again.frame, table.frame)
    assert again.patient_ids.tolist() == ids.tolist()
    assert safetensors.numpy.load_file(tmp_path / "clean")["1"].tobytes() == (
        table.frame["bmi"].to_numpy().tobytes()
    )


def test_the_first_version_keeps_its_ids_and_whole_numbers(tmp_path):
    schema = Schema(columns=(Column(name="age", kind="integer", bounds=(0, 100)),))
    about = {"schema": schema.model_dump(mode="json"), "notes": [], "patient_ids": ["a", "é"]}
    arrays = {
        "header": json_array({"version": 1} | about),
        "layout": json_array([2, [["age", "integer"]]]),
        "0": np.array([61, np.nan]),
        "row_digests": np.array([256, 2], np.uint64),
    }
    safetensors.numpy.save_file(arrays, tmp_path / "rows")
    old = read_clean(tmp_path / "rows")
    assert (old.frame["age"].tolist(), list(old.patient_ids)) == ([61, pd.NA], ["a", "é"])

    def hashed(*names):  # A site's stored opt-outs and accounts rest on these.
        digests = (hashlib.blake2b(name, digest_size=8, key=b"k").digest() for name in names)
        return [int.from_bytes(digest, "little", signed=True) for digest in digests]

    assert patient_pseudonyms(old, b"k").tolist() == hashed(b"a", "é".encode())
    assert row_pseudonyms(old, b"k").tolist() == hashed(
        *(n.to_bytes(8, "little") for n in (256, 2))
    )


def test_a_damaged_or_newer_file_is_explained(table, tmp_path, monkeypatch):
    path = tmp_path / "clean"
    with monkeypatch.context() as patch:
        patch.setattr(table_module, "CLEAN_VERSION", 99)
        write_clean(table, path)
    with pytest.raises(WardsumError, match="version 99"):
        read_clean(path)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(WardsumError, match="backup"):
        read_clean(path)


def test_a_frames_bytes_tell_no_rows_place(table):
    some = table.frame[40:]
    assert frame_to_bytes(some) == frame_to_bytes(some.reset_index(drop=True))
    assert frame_from_bytes(frame_to_bytes(some)).index.tolist() == list(range(20))


def test_mock_rows_fit_the_schema_and_follow_the_seed(table, images):
    mock = mock_table(table.schema, 200)
    assert mock.frame.dtypes.equals(table.frame.dtypes)
    for column in table.schema.columns:
        values = mock.frame[column.name].dropna()
        assert values.between(*column.bounds).all() if column.bounds else values.nunique() > 1
    assert mock.frame.equals(mock_table(table.schema, 200).frame)
    assert not mock.frame.equals(mock_table(table.schema, 200, seed=1).frame)
    assert mock_table(images.schema, 5).images.shape == (5, 3, 4, 4)


def test_csv_keeps_patient_ids(table, tmp_path):
    table_to_csv(table, tmp_path / "out.csv")
    again = load_table(tmp_path / "out.csv", schema=table.schema, patient_id="patient_id")
    assert again.patient_ids.tolist() == table.patient_ids.tolist()
    pd.testing.assert_frame_equal(again.frame, table.frame)


def test_csv_holds_no_formula(tmp_path):
    column = Column(name="=A1", kind="category", levels=("=1+1", "@x", "+x", "-x"))
    table_to_csv(mock_table(Schema(columns=(column,)), 4), tmp_path / "out.csv")
    cells = [row[0] for row in csv.reader((tmp_path / "out.csv").read_text().splitlines())]
    assert sorted(cells) == ["'+x", "'-x", "'=1+1", "'=A1", "'@x"]
