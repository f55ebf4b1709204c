"""Rows in a workspace are the rows in memory, and what they hold does not follow their number."""

import gc
import tracemalloc
from dataclasses import replace

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

import wardsum as ws
from tests import methods
from wardsum.data.distinct import count_distinct, numbered
from wardsum.data.schema import Column, Schema
from wardsum.data.schema.mock import mock_table
from wardsum.datasite.release.handing import column, frame_part, row_parts
from wardsum.learning import workspace
from wardsum.learning.methods import groups, limits
from wardsum.learning.methods.chain import for_model
from wardsum.learning.methods.statistics.regression import sample
from wardsum.learning.rows import Rows
from wardsum.learning.task import resolve_task
from wardsum.learning.workspace import Workspace

ILL = Column(name="ill", kind="category", levels=("no", "yes"))
TABLE = Schema(
    columns=(
        Column(name="age", kind="integer", bounds=(0, 100)),
        Column(name="marker", kind="number", bounds=(-5, 5)),
        Column(name="ward", kind="category", levels=("east", "north", "west")),
        Column(name="code", kind="category", levels=tuple("abcdefghijklmnopqrstuvwxyz")),
        ILL,
    )
)
IMAGES = Schema(columns=(ILL,), image=(1, 32, 32))


@pytest.fixture(autouse=True)
def small_batches(monkeypatch):
    monkeypatch.setattr(workspace, "_BATCH_BYTES", 1 << 15)
    monkeypatch.setattr(workspace, "_HELD_BYTES", 1 << 10)


def table_of(schema, count):
    ids = np.random.default_rng(0).integers(count // 2, size=count).astype(str).astype(object)
    return replace(mock_table(schema, count), patient_ids=ids)


def peak_of(work):
    tracemalloc.start()
    try:
        work()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("schema", [TABLE, IMAGES])
@pytest.mark.parametrize("kept", [0, 0.6])
def test_every_field_is_the_same(tmp_path, schema, kept):
    options = {} if schema.image else {"where": "older > 30", "derived": {"older": "age + 1"}}
    task, table = resolve_task({"site": schema}, "ill", **options), table_of(schema, 3000)
    held, stored = (Rows.of(task, table, b"", None, s) for s in (None, Workspace(tmp_path)))
    held, stored = (rows.take(rows.split_points < kept).capped(2) for rows in (held, stored))
    pd.testing.assert_frame_equal(stored.frame, held.frame)
    for name in ("x", "y", "patients", "split_points", "random_bits", "patient_weights"):
        np.testing.assert_array_equal(getattr(stored, name), getattr(held, name), strict=True)
    assert (stored.excluded, stored.included_patients) == (held.excluded, held.included_patients)
    assert bool(len(held)) == bool(kept)


@pytest.mark.parametrize(("schema", "count"), [(TABLE, 4000), (IMAGES, 250)])
def test_memory_does_not_follow_the_rows(tmp_path, schema, count):
    task = resolve_task({"site": schema}, "ill")

    def hand_over(table, space):
        rows = Rows.of(task, table, b"", None, space)
        rows = rows.take(rows.split_points > 0.2)
        return row_parts(rows, {"x": column(rows, "x", for_model)}, {}), frame_part(
            rows, reuse=True
        )

    def for_each_further_row(space):
        few, many = table_of(schema, count), table_of(schema, 5 * count)
        hand_over(few, space)
        peaks = [peak_of(lambda table=table: hand_over(table, space)) for table in (few, many)]
        return (peaks[1] - peaks[0]) / (4 * count)

    # At these sizes, ids are hashed in one batch, which takes most of this.
    assert for_each_further_row(Workspace(tmp_path)) < 128 < for_each_further_row(None) / 2


def test_the_disk_taken_is_the_same_whatever_is_stored(tmp_path):
    space = Workspace(tmp_path, 1 << 20)

    def taken(*stored):
        files = [space._spare, *(own.file for own in stored)]
        return sum(file.seek(0, 2) for file in files)

    assert taken() == 1 << 20
    stored = space.store(9000, lambda rows: {"x": np.arange(9000)[rows]})
    assert taken(stored) == 1 << 20 > taken()
    assert not any(tmp_path.iterdir())
    file, view = stored.file, stored.arrays["x"][5:]
    del stored
    assert view[0] == 5 and not view.flags.writeable and not file.closed
    del view
    gc.collect()
    assert file.closed and taken() == 1 << 20


@pytest.mark.parametrize(
    "method", [ws.TableOne(by="ward"), ws.LogisticRegression(), ws.Survival(time="age")]
)
def test_an_analysis_holds_no_more_than_it_says(tmp_path, monkeypatch, method):
    monkeypatch.setattr(limits, "_CELLS_AT_ONCE", 1 << 13)
    monkeypatch.setattr(sample, "_MOST_CELLS_KEPT", 0)
    task = resolve_task({"site": TABLE}, "ill", ["age", "marker", "ward"])
    rows = Rows.of(task, table_of(TABLE, 15_000), b"", None, Workspace(tmp_path))
    said = methods.bound(method, task).working_bytes() * len(rows)
    methods.run(method, task, [rows.take(np.arange(len(rows)) < 1000)])  # for its late imports
    assert said / 4 < peak_of(lambda: methods.run(method, task, [rows])) < said


@given(st.lists(st.tuples(st.sampled_from([-1.5, 0.0, 2.0, 7.0, np.nan]), st.integers(-4, 4))))
def test_patients_are_numbered_and_counted_as_pandas_does(pairs):
    frame = pd.DataFrame([(1.0, 0), *pairs], columns=["value", "patient"])
    values, patients = frame.value.to_numpy(), frame.patient.to_numpy()
    numbers = numbered(patients)
    assert numbers.tolist() == pd.factorize(patients, sort=True)[0].tolist()
    assert count_distinct(patients) == frame.patient.nunique()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(groups, "_PATIENTS_AT_ONCE", 3)
        commonest = groups._commonest(values, numbers)
    assert commonest == frame.groupby("value").patient.nunique().idxmax()
