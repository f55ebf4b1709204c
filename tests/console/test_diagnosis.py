"""Diagnose at a site whose own export has other names and units than the schema."""

import csv
import io
import re
import zipfile
from functools import partial
from types import SimpleNamespace

import nibabel
import numpy as np
import pytest
from PIL import Image
from starlette.datastructures import FormData, UploadFile

import wardsum as ws
from tests.console.visitor import Visitor, add_login
from tests.lesions import add_scans, write_scans
from tests.networks import install_tiny_network
from tests.scans import save_series
from tests.ward import SCHEMA, patients
from wardsum.datasite.console.uploads import uploaded_cases
from wardsum.datasite.datasets.preview import preview
from wardsum.learning.task import resolve_task

DESCRIBED = SCHEMA.replace(
    "bounds = [-5, 5]", 'bounds = [-5, 5]\nunit = "g/L"\ndescription = "Serum marker"'
).replace('levels = ["no", "yes"]', 'levels = ["no", "yes"]\ndescription = "Biopsy result"')
MAPPING = 'version = 1\n[columns.marker]\nunit = "own"\nscale = 1\noffset = -2\n'
TABLE = b"case,age,marker,ward\nA-1,50,1,east\n"


def finished(ward, **settings):
    asked = ward.submit(**settings)
    for site in ward.sites:
        site.approve(asked.id, override="A test")
    asked.run().model.save(ward.site.home / "models" / asked.id)
    ward.site.inbox.close(asked.id, "done", "test")
    return f"/diagnose/{asked.id}"


@pytest.fixture
def page(ward, tmp_path):
    (tmp_path / "schema.toml").write_text(DESCRIBED)
    (tmp_path / "mapping.toml").write_text(MAPPING)
    for seed, site in enumerate(ward.sites, 10):
        rows = patients(60, seed).rename(columns={"mrn": "case"})
        rows.assign(marker=rows["marker"] + 2).to_csv(tmp_path / "own.csv", index=False)
        files = {name: tmp_path / f"{name}.toml" for name in ("schema", "mapping")}
        site.add_dataset("lab", tmp_path / "own.csv", patient_id="case", **files)
        site.publish("lab")
    trees = ws.models.BoostedTrees(trees=2, depth=1, learning_rate=1)  # Sure within a few rounds.
    return finished(ward, dataset="lab", label="ill == 'yes'", scale=True, model=trees, rounds=None)


def answers(visitor, page, content=TABLE, **fields):
    sent = visitor.send_form(page, files={"files": ("new.csv", content)}, **fields)
    link = re.search(r'href="([^"]*/answers/\w+)"', sent.text)[1]
    return sent.text, link, list(csv.DictReader(io.StringIO(visitor.get(link).text)))


def test_an_upload_is_converted_only_if_it_is_the_sites_own_export(ward, officer, page):
    ward.site.remove_dataset("lab")
    assert "other units" in officer.send_form(page, files={"files": ("new.csv", TABLE)}).text
    found = {name: answers(officer, page, layout=name)[2][0] for name in ("template", "export")}
    assert [row["class"] for row in found.values()] == ["ill == 'yes'", "ill != 'yes'"]
    assert found["export"]["case"] == "A-1"
    header = officer.get(f"{page}/template").content
    assert header == b"patient_id,age,marker,ward\r\n"
    (filled,) = answers(officer, page, header + b"A-1,50,1,east", layout="template")[2]
    assert (filled["patient_id"], filled["probability"]) == (
        "A-1",
        found["template"]["probability"],
    )
    assert "in own, to be multiplied by 1, with -2 to be added" in officer.get(page).text


@pytest.mark.parametrize(
    ("label", "heading"),
    [
        ("age", "age"),
        (["ill", "age > 50"], "P(age &gt; 50)"),
        (ws.TimeToEvent(time="age", event="ill"), "risk_score"),
    ],
)
def test_every_outcome_has_its_own_columns(ward, officer, label, heading):
    trees = ws.models.BoostedTrees(depth=1)
    page = finished(ward, label=label, features=["marker"], model=trees, scale=True)
    shown = officer.send_form(page, source="form", **{"field-0": "1.5"}).text
    assert f"<th>{heading}</th>" in shown and "Confidence" not in shown


def test_a_wrong_unit_is_refused_at_its_field_and_in_its_row(ward, officer, page, address):
    sent = officer.send_form(page, source="form", **{"field-0": "50", "field-1": "900"})
    assert sent.status_code == 400 and 'id="answers"' not in sent.text
    assert re.search(r'far outside -5 to 5 g/L[^<]*</span>\s*<input[^>]*"field-1"', sent.text)
    shown, link, rows = answers(officer, page, TABLE + b"A-2,50,900,east", layout="template")
    assert "No answer: marker is 900" in shown
    assert (rows[1]["class"], rows[1]["reason"][:13]) == ("", "marker is 900")
    add_login(ward.site.home, "Other")
    with Visitor(address) as other:
        other.log_in("Other")
        assert other.get(link).status_code == 404


def test_a_clinician_sees_descriptions_and_names_but_no_paths(ward, officer, page):
    assert "Serum marker (marker)" in officer.get(page).text
    assert "Biopsy result" in officer.get(page).text
    officer.send_form(f"{page}/outcome", name="Cancer")
    shown = answers(officer, page, layout="template")[0]
    assert "<th>Cancer</th>" in shown and "<strong>yes</strong>" in shown
    twin = finished(ward, where="age >= 50")
    listing = officer.get("/diagnose").text
    assert all(f">{path[-16:-8]}<" in listing for path in (page, twin))
    assert "Cancer" in listing and "age &gt;= 50" in listing
    for name, content in [("my list.csv", b"x,y\n1,2\n"), ("my list.xlsx", b"\0")]:
        refused = officer.send_form(page, files={"files": (name, content)}, layout="template").text
        assert name in refused and ward.site.home.parent.name not in refused


@pytest.mark.parametrize("model", [ws.models.PooledLogistic, partial(ws.models.Probe, size=28)])
def test_a_scan_keeps_its_whole_name(ward, officer, tmp_path, monkeypatch, model):
    install_tiny_network(monkeypatch, tmp_path)
    for seed, site in enumerate(ward.sites):
        images = np.random.default_rng(seed).integers(0, 256, (60, 8, 8), np.uint8)
        np.savez(tmp_path / "scans.npz", images=images, labels=np.arange(60) % 2)
        site.add_dataset("scans", tmp_path / "scans.npz")
        site.publish("scans")
    page = finished(ward, dataset="scans", label="label", model=model, rounds=1)
    Image.fromarray(images[0]).save(png := io.BytesIO(), "png")
    names = [f"patient-{number}-{'chest-' * 20}.png" for number in (2, 1)]
    files = [("files", (name, png.getvalue())) for name in names]
    saved = officer.send_form(page, files=files, **{"as": "csv"}).text
    assert [row["row"] for row in csv.DictReader(io.StringIO(saved))] == names


def test_an_uploaded_series_is_one_patient_under_a_name_of_its_own(ward, tmp_path):
    volume = np.random.default_rng(0).integers(-1000, 1000, (4, 8, 8))
    for name in ("ill/P1", "ill/P2", "well/P3"):
        series = save_series(tmp_path / "ct" / name, volume, name)
    dataset = ward.site.add_dataset("ct", tmp_path / "ct")
    assert "by up to 4 slices, grey, values from -1024 to 3071 HU" in preview(dataset)
    files = sorted(series.iterdir())
    form = FormData(
        [("files", UploadFile(io.BytesIO(p.read_bytes()), filename=p.name)) for p in files]
    )
    task = resolve_task({"site": dataset.columns}, "label")
    table = uploaded_cases(ward.site, SimpleNamespace(form=form), task, None, None).table
    assert table.row_names.tolist() == [files[0].name]
    np.testing.assert_array_equal(table.images, [[volume]])


@pytest.mark.slow
def test_a_scans_mask_is_shown_and_can_be_saved(ward, officer, tmp_path):
    for seed, site in enumerate(ward.sites):
        add_scans(site, seed, count=6)
    settings = {"label": ws.Segmentation(), "model": ws.models.UNet, "rounds": 1, "holdout": 0}
    page = finished(ward, dataset="scans", **settings)
    write_scans(tmp_path / "new", 9, count=1)
    scan = tmp_path / "new" / "images" / "9-0.nii.gz"
    text = officer.send_form(page, files={"files": ("../<b>.nii.gz", scan.read_bytes())}).text
    assert "lesion (mL)" in text
    assert "<b>" not in text
    picture = officer.get(re.search(r'<img src="([^"]*/masks/[^"]*)"', text)[1])
    assert Image.open(io.BytesIO(picture.content)).size == (256, 192)
    link = re.search(r'href="([^"]*/masks/\w+)"', text)[1]
    archive = zipfile.ZipFile(io.BytesIO(officer.get(link).content))
    assert archive.namelist() == ["for-research-only.csv", "_b_.nii.gz"]
    mask = nibabel.load(archive.extract("_b_.nii.gz", tmp_path))
    assert mask.shape == nibabel.load(scan).shape
    assert officer.get(f"{link}0").status_code == 404
