import csv
import io
import json
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
from PIL import Image
from typer.testing import CliRunner

import wardsum as ws
from tests.hosts import without_landlock
from tests.ward import patients, study
from wardsum.cli.main import app
from wardsum.data.schema import Column
from wardsum.learning.answers import plausible_range
from wardsum.sandbox import Sandbox

FILE = """Clinic list

number,age,chol,marker,ward
=A1,50,200,3,east
,,,,
007,50,5.2,3,east

B,60,,-3,north
C,50,high,1,east
D,10,200,1,east
E,50,310,3,west
Printed by the clinic
"""


@pytest.fixture(scope="module")
def simulate(site_sandbox):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("wardsum.simulator.simulate.own_sandbox", lambda: nullcontext(site_sandbox))
        yield lambda *study, **options: ws.simulate(*study, quiet=True, **options).result.model


@pytest.fixture(scope="module")
def model(simulate):
    rows = patients(300, 0).assign(chol=np.linspace(150, 290, 300).round())
    return simulate(study(where="age >= 18", scale=True, rounds=4), data=rows)


def test_each_answer_stands_beside_its_id_and_line(model, tmp_path, site_sandbox, monkeypatch):
    monkeypatch.setattr("wardsum.sandbox.choosing.model_sandbox", lambda: nullcontext(site_sandbox))
    model.save(tmp_path)
    (tmp_path / "new.csv").write_text(FILE)
    done = CliRunner().invoke(app, ["predict", str(tmp_path), f"{tmp_path}/new.csv", "--id=number"])
    assert done.stdout.startswith("row,class,probability,P(no),P(yes),number,line,missing,reason")
    rows = list(csv.DictReader(io.StringIO(done.stdout)))
    assert [(row["line"], row["number"], row["class"], row["missing"]) for row in rows] == [
        ("4", "'=A1", "yes", "0"),
        ("5", "", "", "4"),
        ("6", "007", "", "0"),
        ("7", "", "", "4"),
        ("8", "B", "no", "1"),
        ("9", "C", "", "0"),
        ("10", "D", "", "0"),
        ("11", "E", "yes", "0"),
        ("12", "Printed by the clinic", "", "4"),
    ]
    assert [row["reason"] for row in rows if not row["class"]] == [
        "the row has no value to go by",
        "chol is 5.2, far outside 150 to 300; is it in another unit?",
        "the row has no value to go by",
        "chol: 'high' is not a plain number",
        "the study covers rows where age >= 18",
        "the row has 1 field where the table has 5",
    ]
    assert "chol is 310, outside the 150 to 300" in rows[-2]["note"]
    assert "6 rows with no answer" in done.stderr


def test_a_dataframes_answers_join_by_its_index_and_by_its_ids(model):
    rows = patients(30, 1).assign(chol=200.0, mrn=np.arange(30) * 7).sample(frac=1, random_state=0)
    rows.loc[rows.index[3], ["age", "marker", "ward", "chol"]] = None
    answers = model.predict(rows)
    assert answers.index.equals(rows.index) and answers["mrn"].equals(rows["mrn"])
    assert answers["class"].isna().tolist() == [place == 3 for place in range(30)]
    alone = pd.concat(model.predict(rows.loc[[label]]) for label in rows.index[2:6])
    np.testing.assert_allclose(alone["P(yes)"], answers["P(yes)"].iloc[2:6], atol=1e-6)
    by_index = model.predict(rows.set_index("mrn")).reset_index()
    assert by_index["mrn"].tolist() == rows["mrn"].tolist()


def test_a_column_in_another_unit_gets_no_answer_even_where_it_looks_plausible(model):
    rows = patients(30, 1).assign(chol=np.linspace(280, 370, 30))
    assert model.predict(rows)["reason"].str.startswith("most values of chol").all()


@pytest.mark.parametrize(
    ("bounds", "plausible", "implausible"),
    [((50, 600), 700, 5.2), ((34, 42), 43, 98.6), ((140, 200), 130, 1.7), ((0, 10), 12, -9)],
)
def test_what_is_plausible(bounds, plausible, implausible):
    low, high = plausible_range(Column(name="a", kind="number", bounds=bounds))
    assert low <= plausible <= high and not low <= implausible <= high


def test_a_blank_image_gets_no_answer(simulate, tmp_path):
    images = np.random.default_rng(0).integers(0, 256, (240, 8, 8), np.uint8)
    np.savez(tmp_path / "scans.npz", images=images, labels=np.arange(240) % 2)
    options = {"model": "pooled-logistic", "rounds": 1, "encryption": "masks"}
    model = simulate(data=tmp_path / "scans.npz", label="label", **options)
    (folder := tmp_path / "new").mkdir()
    for name, pixels in {"a": images[0] * 0, "b": images[0], "c": images[0] * 0 + 255}.items():
        Image.fromarray(pixels).save(folder / f"{name}.png")
    answers = model.predict(folder).set_index("row")
    assert answers["reason"].tolist() == ["the image is blank", "", "the image is blank"]
    assert answers["class"].dropna().index.tolist() == ["b.png"]


@pytest.mark.slow
def test_without_landlock_a_saved_model_is_still_confined(model, tmp_path):
    model.save(tmp_path / "model")
    patients(3, 0).assign(chol=200).to_csv(tmp_path / "new.csv", index=False)
    arguments = ["predict", f"{tmp_path}/model", f"{tmp_path}/new.csv"]
    used, run = [], Sandbox.run
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Sandbox, "run", lambda *given: used.append(given[0]) or run(*given))
        done = without_landlock(lambda: CliRunner().invoke(app, arguments))
    assert [bool(row["class"]) for row in csv.DictReader(io.StringIO(done.stdout))] == [True] * 3
    assert {(sandbox.confined, sandbox.files) for sandbox in used} == {(True, False)}


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_batches_give_the_answers_of_the_whole(model, form, tmp_path, site_sandbox, monkeypatch):
    monkeypatch.setattr("wardsum.sandbox.choosing.model_sandbox", lambda: nullcontext(site_sandbox))
    model.save(tmp_path)
    (path := tmp_path / "new.csv").write_text(FILE)
    # No batch has the 20 values that it takes to tell that a column is in another unit.
    low = patients(30, 0).assign(chol=[200] * 10 + [5] * 20)

    def found():
        done = CliRunner().invoke(app, ["predict", str(tmp_path), str(path), *form])
        assert done.exit_code == 0
        if form:
            printed = pd.DataFrame(json.loads(done.stdout)["predictions"])
        else:
            printed = pd.read_csv(io.StringIO(done.stdout))
        return done.stderr, printed, model.predict(path), model.predict(low)

    whole = found()
    monkeypatch.setattr("wardsum.learning.answers._BATCH_ROWS", 3)
    monkeypatch.setattr("wardsum.data.scratch.HELD_BYTES", 0)
    batched = found()
    assert batched[0] == whole[0]
    for frame, expected in zip(batched[1:], whole[1:], strict=True):
        pd.testing.assert_frame_equal(frame, expected, atol=1e-4)
        assert frame.attrs == expected.attrs
    assert batched[3]["reason"][0].startswith("most values of chol")
    assert len(list(model.predict_in_batches(low))) == 10


@pytest.mark.parametrize("form", [[], ["--json"]])
def test_a_model_that_fails_midway_prints_no_answer(model, form, tmp_path, monkeypatch):
    def outputs(self, table, run):
        if (table.frame["age"] == 60).any():
            raise ws.WardsumError("The model failed.", "Mend it.")
        return np.zeros((len(table), 2))

    monkeypatch.setattr("wardsum.sandbox.choosing.model_sandbox", nullcontext)
    monkeypatch.setattr("wardsum.learning.answers._BATCH_ROWS", 3)
    monkeypatch.setattr(ws.TrainedModel, "outputs", outputs)
    model.save(tmp_path)
    (tmp_path / "new.csv").write_text(FILE)
    done = CliRunner().invoke(app, ["predict", str(tmp_path), f"{tmp_path}/new.csv", *form])
    assert "The model failed" in f"{done.exception}{done.output}"
    assert "probability" not in done.stdout
