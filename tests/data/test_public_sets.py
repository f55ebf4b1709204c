import hashlib
import shutil
import threading
from dataclasses import replace
from functools import partial
from http.server import HTTPServer, SimpleHTTPRequestHandler

import numpy as np
import pandas as pd
import pytest

from wardsum.data import public
from wardsum.data.public import PUBLIC_SETS, public_set, table_to_csv
from wardsum.data.table import load_table
from wardsum.errors import WardsumError
from wardsum.learning.encoding import encode_features
from wardsum.learning.task import resolve_task

# Rows at each site and in each class, as the publishers count them.
COUNTS = {
    "breast-cancer": ([569], [357, 212]),
    "dermatology": ([366], [112, 61, 72, 49, 52, 20]),
    "hcv": ([615], [533, 7, 24, 21, 30]),
    "early-diabetes": ([520], [200, 320]),
    "heart": ([303, 294, 123, 200], [411, 509]),
    "diabetes-130": ([101_766], [90_409, 11_357]),
    "tcga-brca": ([311, 196, 206, 162, 162, 51], [937, 151]),
    "adult": ([32_561], [24_720, 7_841]),
    "pneumonia": ([5856], [1583, 4273]),
    "retina": ([1600], [714, 186, 326, 282, 92]),
}


@pytest.mark.parametrize("name", PUBLIC_SETS)
def test_each_set_loads_and_encodes(name, request, tmp_path):
    chosen = public_set(name)
    if chosen.url:
        request.getfixturevalue("public_data")
    tables = chosen.load()
    task = resolve_task({"site": tables[0].schema}, chosen.label)
    labels = np.concatenate([task.outcome.encode(table.frame) for table in tables])
    assert (list(map(len, tables)), np.bincount(labels).tolist()) == COUNTS[name]
    some = tables[-1].take(range(50))
    assert encode_features(task, some).shape == (50, *task.input_shape)
    table_to_csv(some, tmp_path / "some.csv")
    schema = some.schema.model_copy(update={"image": None})
    pd.testing.assert_frame_equal(
        load_table(tmp_path / "some.csv", schema=schema).frame, some.frame
    )


def test_hearts_zero_cholesterol_is_missing(public_data):
    assert public_set("heart").load()[2].frame["chol"].isna().all()


def test_a_draft_of_diabetes_130_keeps_none_and_no_identifier(public_data):
    table = load_table(public_set("diabetes-130").files()[0], patient_id="patient_nbr")
    assert len(set(table.patient_ids)) == 71_518
    assert "None" in table.schema.by_name()["A1Cresult"].levels
    assert table.frame["A1Cresult"].notna().all()
    assert table.frame["race"].isna().sum() == 2_273
    assert not {"encounter_id", "patient_nbr"} & set(table.frame)
    for name in ("diag_1", "admission_type_id", "age"):
        assert table.schema.by_name()[name].kind == "category"


def test_a_draft_of_hcv_drops_the_row_number_that_gives_the_label_away(public_data):
    assert load_table(public_set("hcv").files()[0]).schema.names[:2] == ("Category", "Age")


CONTENT = b"age,sex\n50,F\n"


@pytest.fixture
def publisher(tmp_path, write, monkeypatch):
    """A set that a local server publishes, and that WARDSUM_DATA lacks."""
    monkeypatch.setenv("WARDSUM_DATA", str(tmp_path / "data"))
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    served = write(CONTENT, "served/files/a.csv").parents[1]
    shutil.make_archive(served / "all", "zip", served, "files")
    server = HTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=served))
    threading.Thread(target=server.serve_forever, args=(0.01,)).start()
    yield lambda path, content=CONTENT: replace(
        public_set("hcv"),
        url=f"http://127.0.0.1:{server.server_port}/{path}",
        sha256={"a.csv": hashlib.sha256(content).hexdigest()},
    )
    server.shutdown()
    server.server_close()


@pytest.mark.parametrize("path", ["files/", "all.zip"])
def test_a_download_is_cached_and_repaired(path, publisher):
    (file,) = publisher(path).files()
    assert file.read_bytes() == CONTENT
    assert publisher("gone/").files() == [file]
    file.write_text("damaged")
    assert publisher(path).files()[0].read_bytes() == CONTENT


def test_wardsum_data_comes_first(publisher, write):
    own = write(CONTENT, "data/hcv/a.csv")
    assert publisher("gone/").files() == [own]


@pytest.mark.parametrize(
    ("path", "complaint"), [("files/", "SHA-256"), ("all.zip", "SHA-256"), ("gone/", "404")]
)
def test_a_wrong_download_is_not_kept(path, complaint, publisher, tmp_path):
    with pytest.raises(WardsumError, match=f"(?s){complaint}.*WARDSUM_DATA"):
        publisher(path, b"other content").files()
    assert not list(tmp_path.glob("cache/**/*.csv"))


def test_an_oversized_download_is_cut_off(publisher, monkeypatch):
    monkeypatch.setattr(public, "_MAX_DOWNLOAD_BYTES", 5)
    with pytest.raises(WardsumError, match="larger than"):
        publisher("files/").files()


def test_an_unknown_set_lists_the_known():
    with pytest.raises(WardsumError, match="'heart'"):
        public_set("hart")
