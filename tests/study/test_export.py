"""An exported model, in onnxruntime, beside `predict`."""

import json
import subprocess
import sys
from contextlib import nullcontext

import numpy as np
import pandas as pd
import pytest
import torch
from typer.testing import CliRunner

import wardsum as ws
from tests.scans import save_nifti
from tests.ward import patients, study
from wardsum.cli.main import app

onnxruntime = pytest.importorskip("onnxruntime")
pytestmark = pytest.mark.slow

ALONE = """
import json, sys
sys.modules.update(wardsum=None, torch=None, onnx=None)
import numpy as np, onnxruntime

session = onnxruntime.InferenceSession(sys.argv[1])
given = {"age": [50, 50, 900, 10], "marker": [2, np.nan, 2, 2], "ward": ["east", ""] * 2}
feeds = {k: np.array(v, object if k == "ward" else float) for k, v in given.items()}
names = [output.name for output in session.get_outputs()]
print(json.dumps([given, {k: v.tolist() for k, v in zip(names, session.run(None, feeds))}]))
"""

DERIVED = {
    "curved": "log(marker + 1) * sqrt(age) + min(marker, 2 / 4) ** 2 - log10(abs(marker))",
    "old": "age > 60 and not ward == 'east' or marker < age / 50",
    "band": "'low' if marker < 0 else 'middle' if curved < 3 else 'high'",
}


@pytest.fixture(autouse=True)
def one_sandbox(site_sandbox, monkeypatch):
    for home in ("simulator.simulate", "sandbox.choosing"):
        monkeypatch.setattr(f"wardsum.{home}.own_sandbox", lambda: nullcontext(site_sandbox))


def with_gaps(count, seed):
    rows, random = patients(count, seed), np.random.default_rng(seed)
    rows["stay"] = (5 + rows["marker"] + random.normal(size=count)).round(2)
    for name in ("age", "marker", "ward"):
        rows[name] = rows[name].mask(random.random(count) < 0.15)
    return rows


def trained(data=None, **settings):
    data = with_gaps(300, 0) if data is None else data
    return ws.simulate(study(**settings), data=data, quiet=True).result.model


def assert_same(model, source, columns, path):
    model.export(path)
    assert b"site-packages" not in path.read_bytes()
    session, expected = onnxruntime.InferenceSession(path), model.predict(source)
    feeds = {given.name: columns[given.name] for given in session.get_inputs()}
    *found, answered = session.run(None, feeds)
    assert answered.tolist() == (expected["reason"] == "").tolist()
    assert 0.5 < answered.mean() < 1
    for name, values in zip(expected.attrs["predicted"], found, strict=True):
        if values.dtype == object:
            assert values.tolist() == expected[name].fillna("").tolist()
        else:
            np.testing.assert_allclose(values, expected[name].astype(float), 1e-4, 1e-5)


def test_the_command_writes_a_file_that_needs_no_wardsum(tmp_path):
    model = trained(features=["age", "marker", "ward"], where="age >= 18", scale=True)
    model.save(tmp_path)
    done = CliRunner().invoke(app, ["export", str(tmp_path), "--onnx", f"{tmp_path}/model.onnx"])
    assert done.exit_code == 0, done.exception
    printed = subprocess.check_output([sys.executable, "-I", "-c", ALONE, tmp_path / "model.onnx"])
    given, found = json.loads(printed)
    expected = model.predict(pd.DataFrame(given))
    assert found["answered"] == [True, True, False, False]
    assert found["class"] == expected["class"].fillna("").tolist()
    np.testing.assert_allclose(found["P(yes)"], expected["P(yes)"], atol=1e-6)


@pytest.mark.parametrize(
    "settings",
    [
        {"model": ws.models.MLP, "impute": "model", "label": "ward"},
        {"impute": "median", "threshold": 0.3, "where": "ward != 'west' or age is missing"},
        {"privacy": ws.DPSGD(epsilon=8), "model": ws.models.MLP},
        {"label": "stay", "derived": DERIVED, "features": [*DERIVED], "where": "old in [0, 1]"},
        {"model": ws.models.BoostedTrees(depth=3), "rounds": 4},
        {"model": ws.models.BoostedTrees, "label": ws.TimeToEvent(time="stay", event="ill")},
        {"model": ws.models.RandomForest(trees=3, depth=3), "rounds": None},
        {"label": ["ill", "stay > 5"]},
    ],
    ids=["classes", "threshold", "traced", "number", "trees", "survival", "forest", "labels"],
)
def test_a_table_model_gives_the_answers_of_predict(settings, tmp_path):
    model, new = trained(**{"scale": True} | settings), with_gaps(60, 1)
    new.loc[0, "marker"], new.loc[1, "ward"], new.loc[2, "age"] = 99, "roof", 101
    columns = {name: new[name].to_numpy(float) for name in new.select_dtypes("number")}
    columns |= {name: new[name].fillna("").to_numpy(object) for name in ("ward", "ill")}
    assert_same(model, new, columns, tmp_path / "model.onnx")


def test_a_forest_on_images_gives_the_answers_of_predict(tmp_path):
    labels = np.arange(240) % 2
    images = np.random.default_rng(0).integers(0, 100, (240, 16, 16), np.uint8)
    images[labels == 1, :8] += 100
    images[0] = 7
    np.savez(scans := tmp_path / "scans.npz", images=images, labels=labels)
    model = trained(scans, model=ws.models.VAEForest, label="label", rounds=1)
    assert_same(model, scans, {"image": images[:, None]}, tmp_path / "model.onnx")


def test_a_cnn_on_ct_volumes_of_several_depths_gives_the_answers_of_predict(tmp_path):
    random, images = np.random.default_rng(0), []
    for number in range(120):
        volume = random.integers(-1000, 100, (3 + number % 3, 8, 8)).astype(np.int16)
        volume[1, 2:6, 2:6] += 2000 * (number % 2)
        volume *= number > 0
        save_nifti(tmp_path / f"scans/{['well', 'ill'][number % 2]}/{number}.nii", volume)
        images.append(
            np.pad(volume, [(0, 5 - len(volume)), (0, 0), (0, 0)], constant_values=volume.min())
        )
    model = trained(tmp_path / "scans", model=ws.models.CNN, label="label", rounds=1)
    order = [int(path.stem) for path in sorted(tmp_path.glob("scans/*/*"))]
    feeds = {"image": np.array(images, np.float32)[order, None]}
    assert_same(model, tmp_path / "scans", feeds, tmp_path / "model.onnx")


def test_a_regressions_formula_gives_the_answers_of_predict(tmp_path):
    analysis = ws.LogisticRegression(terms="marker + ward + log(decades)")
    model = trained(patients(300, 0), analysis=analysis, derived={"decades": "age / 10"})
    model.save(tmp_path)
    CliRunner().invoke(app, ["export", str(tmp_path), "--formula", f"{tmp_path}/formula.txt"])
    new = patients(20, 1)
    names = {"exp": np.exp, "log": np.log, **dict(new.items())}
    exec((tmp_path / "formula.txt").read_text(), names)
    np.testing.assert_allclose(names["risk"], model.predict(new)["P(yes)"], atol=1e-7)
    with pytest.raises(ws.WardsumError, match="Only a regression"):
        trained().export_formula(tmp_path / "none.txt")


class Branching(torch.nn.Linear):
    def forward(self, x):
        return super().forward(x if x.abs().max() < 1e6 else x * 0)


def test_what_cannot_be_exported_is_refused_and_leaves_no_file(tmp_path, monkeypatch):
    from wardsum.learning.methods.prepare.scaling import Scaling

    path, model = tmp_path / "model.onnx", trained(model=Branching, scale=True)
    with pytest.raises(ws.WardsumError, match="cannot export this network"):
        model.export(path)
    monkeypatch.setattr(Scaling, "exported_inputs", lambda self, x, state: np.sort(x))
    with pytest.raises(ws.WardsumError, match="'scaling' cannot be exported"):
        model.export(path)
    monkeypatch.setattr(Scaling, "exported_inputs", lambda self, x, state: x)
    with pytest.raises(ws.WardsumError, match="answers otherwise"):
        trained(scale=True).export(path)
    assert not path.exists()
