"""A linear head on a public network: its features, its weights' pin, and its whole life."""

import json
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import product

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from pydantic import ValidationError

import wardsum as ws
from tests.leaks.test_with_noise import Stopwatch
from tests.networks import WIDTH, install_tiny_network, scans, tiny_weights
from wardsum.datasite.release.refusals import Breach
from wardsum.learning.features.encoder import Encoder
from wardsum.learning.features.transformer import Transformer
from wardsum.learning.hub import fetched
from wardsum.learning.imaging import as_imagenet
from wardsum.learning.methods.releases import Total
from wardsum.learning.rows import Rows
from wardsum.learning.tensors import pack, unpack
from wardsum.researcher.reporting.report import render
from wardsum.sandbox import Outcome
from wardsum.study import features as batching
from wardsum.study.code.job import WORKED
from wardsum.study.code.loading import to_torch
from wardsum.study.statement import patients_and_columns

SMALL = partial(ws.models.Probe, size=28, layers=2)
PROBE = {"dataset": "scans", "label": "label", "model": SMALL}
NOISED = {**PROBE, "privacy": ws.DPSGD(epsilon=0.1)}


@pytest.fixture
def network(monkeypatch, tmp_path, site_sandbox):
    monkeypatch.setattr("wardsum.simulator.simulate.own_sandbox", lambda: nullcontext(site_sandbox))
    return install_tiny_network(monkeypatch, tmp_path)


def saved_scans(path, count, seed=0):
    images, labels = scans(count, seed)
    np.savez(path, images=images, labels=labels)
    return path


@pytest.fixture
def clinic(ward, network, tmp_path):
    for seed, site in enumerate(ward.sites):
        site.add_dataset("scans", saved_scans(tmp_path / "scans.npz", 60, seed))
        site.publish("scans")
    return ward


def watch_features(monkeypatch, sandbox, change=lambda images, outcome: outcome):
    """Gives the list of the batches' sizes."""
    real, batches = sandbox.run, []

    def run(parts, limits, **options):
        outcome, job = real(parts, limits, **options), json.loads(parts["job"])
        if job["action"] != "features":
            assert unpack(parts["rows"]).get("x", np.zeros((0, WIDTH))).shape[1:] == (WIDTH,)
            return outcome
        assert job["code"] is None
        batches.append(len(images := unpack(parts["rows"])["x"]))
        return change(images, outcome)

    monkeypatch.setattr(sandbox, "run", run)
    return batches


@pytest.mark.slow
def test_the_published_network_gives_the_features_of_transformers():
    transformers, encoder = pytest.importorskip("transformers"), Encoder.of("dinov2-small", 42, 8)
    repository, commit = encoder.published.repository, encoder.published.commit
    try:
        fetched(repository, commit)
    except ws.WardsumError:
        pytest.skip("the Hugging Face Hub cannot be reached")
    images = torch.rand(2, 3, 30, 50, generator=torch.Generator().manual_seed(0)) * 2 - 1
    weights = to_torch(unpack(encoder.weights()))
    ours = Transformer(weights, encoder.architecture, (3, 30, 50)).one_by_one(images)

    theirs = transformers.Dinov2Model.from_pretrained(repository, revision=commit)
    resized = torch.nn.functional.interpolate(images, (42, 42), mode="bicubic", antialias=True)
    with torch.no_grad():
        tokens = theirs(as_imagenet(resized), output_hidden_states=True).hidden_states[8]
        expected = torch.nn.functional.normalize(theirs.layernorm(tokens)[:, 1:].mean(1))
    torch.testing.assert_close(ours, expected, atol=1e-4, rtol=0)


def test_an_images_features_do_not_depend_on_the_other_images(network):
    architecture = Encoder.of("dinov2-small", 42, 2).architecture
    model = Transformer(to_torch(tiny_weights()), architecture, (1, 9, 9))
    images = torch.rand(37, 1, 9, 9, generator=torch.Generator().manual_seed(0))
    apart = torch.cat([model.one_by_one(part) for part in images.split([1, 5, 31])])
    assert torch.equal(model.one_by_one(images), apart)


@pytest.mark.slow
def test_a_probe_learns_predicts_exports_and_is_validated(
    network, tmp_path, monkeypatch, site_sandbox
):
    onnxruntime = pytest.importorskip("onnxruntime")
    monkeypatch.setattr(batching, "_RESIZED_PIXELS_AT_ONCE", 50 * 28**2)
    monkeypatch.setattr("wardsum.study.needs.HELD_BYTES", 0)  # as for a large dataset
    batches = watch_features(monkeypatch, site_sandbox)
    study = ws.Study(name="probe", rounds=10, evaluations=2, encryption=ws.Masks(), **PROBE)
    data = saved_scans(tmp_path / "scans.npz", 160)
    simulation = ws.simulate(study, data=data, sites=2, quiet=True, save=tmp_path / "model")
    assert simulation.summary["auc"] > 0.99
    assert sorted(batches) == [30, 30, 50, 50]

    model, (images, labels) = ws.TrainedModel.load(tmp_path / "model"), scans(60, 1)
    answers = model.predict(new := saved_scans(tmp_path / "new.npz", 60, 1))
    assert ((answers["P(1)"] > 0.5) == labels).all()
    model.export(tmp_path / "model.onnx")
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    exported = session.run(["P(1)"], {"image": images[:, None]})[0]
    np.testing.assert_allclose(exported, answers["P(1)"].astype(float), atol=1e-4)

    judging = study.changed(analysis=ws.Validation(model=tmp_path / "model"))
    assert ws.simulate(judging, data=new, sites=2, quiet=True).summary["auc"] > 0.99


@pytest.mark.slow
@pytest.mark.parametrize(
    ("label", "epsilon", "figure"),
    [
        ("level", 50, "r2"),
        (["level > 100", "level > 140"], None, "auc"),
        (ws.TimeToEvent(time="days", event="died == 1"), 50, "concordance"),
    ],
)
def test_other_outcomes_are_learned(network, tmp_path, label, epsilon, figure):
    random, folder = np.random.default_rng(0), tmp_path / "scans"
    folder.mkdir()
    levels, names = random.integers(40, 200, 300), [f"{number}.png" for number in range(300)]
    for name, level in zip(names, levels, strict=True):
        pixels = random.integers(0, 20, (8, 8), np.uint8) + np.uint8(level // 2)
        Image.fromarray(pixels).save(folder / name)
    known = {"file": names, "level": levels + 0.5, "days": 250.5 - levels, "died": levels % 4 > 0}
    pd.DataFrame(known).astype({"died": int}).to_csv(tmp_path / "labels.csv", index=False)
    study = ws.Study(name="probe", rounds=None if figure == "r2" else 10, evaluations=1, **PROBE)
    given = {"data": folder, "labels": tmp_path / "labels.csv", "label": label, "sites": 2}
    summary = ws.simulate(study, epsilon=epsilon, encryption="masks", quiet=True, **given).summary
    assert summary[figure] > 0.7


def test_a_table_and_bad_options_are_refused(clinic):
    with pytest.raises(ws.WardsumError, match="Probe needs images"):
        clinic.plan(model=ws.models.Probe)
    options = {"network": "someone/else", "size": 100, "layers": 13}
    for name, problem in {"network": "no public", "size": "14", "layers": "8 layers"}.items():
        with pytest.raises(ws.WardsumError, match=problem):
            clinic.plan(**PROBE | {"model": partial(ws.models.Probe, **{name: options[name]})})


def test_a_manifest_names_only_a_known_network(clinic):
    manifest = clinic.plan(**NOISED).manifest
    assert not manifest.files
    assert "facebook/dinov2-small" in " ".join(patients_and_columns(manifest))
    for name in ("sha256", "network", "repository"):
        fields = json.loads(manifest.to_bytes())
        fields["task"]["encoder"][name] = "someone/else"
        with pytest.raises(ValidationError, match="encoder"):
            type(manifest).model_validate_json(json.dumps(fields))


def test_other_weights_never_meet_a_record_and_are_no_breach(clinic, network, monkeypatch):
    study, honest = clinic.approved(**NOISED), network.read_bytes()
    gate, batches = study.gate(), watch_features(monkeypatch, clinic.sandbox)
    network.write_bytes(pack(tiny_weights(seed=1)))
    with pytest.raises(ws.WardsumError, match="weights that the study pins"):
        gate.release(study.call())
    network.unlink()
    with pytest.raises(ws.WardsumError, match="Cannot read"):
        gate.release(study.call())
    assert not batches
    network.write_bytes(honest)
    assert gate.release(study.call())


@pytest.mark.slow
def test_with_noise_every_step_keeps_its_deadline_and_the_report_names_the_network(clinic):
    study = clinic.approved(**NOISED, rounds=1, sites=[clinic.site.email])
    assert clinic.site.try_request(study.id).passed
    assert "facebook/dinov2-small" in render(study.run())


def timed(monkeypatch, ward, clock, seconds=lambda images: 1):
    """Each image is so many seconds' work."""

    def change(images, outcome):
        clock.work(len(images) * seconds(images))
        return Outcome(pack(unpack(outcome.output) | {WORKED: np.array(0.0)}), None, "")

    return watch_features(monkeypatch, ward.sandbox, change)


def test_with_noise_the_first_answers_time_does_not_count_the_images(clinic, monkeypatch):
    monkeypatch.setattr(batching, "_RESIZED_PIXELS_AT_ONCE", 40 * 28**2)
    taken, batches = [], timed(monkeypatch, clinic, clock := Stopwatch())
    for where in (None, "label == 1"):
        study, start = clinic.approved(**NOISED, where=where), clock.now()
        study.gate(clock=clock).release(study.call())
        taken.append(clock.now() - start)
    assert batches == [10, 40, 20, 10, 30]
    assert taken[0] == pytest.approx(taken[1])


def test_with_noise_features_that_overrun_are_a_breach(clinic, monkeypatch):
    study, clock = clinic.approved(**NOISED), Stopwatch()
    timed(monkeypatch, clinic, clock, lambda images: 9 if images.mean() < -0.2 else 1)
    with pytest.raises(Breach, match="computing features"):
        study.gate(clock=clock).release(study.call())


def centring_of(ward, **settings):
    manifest = ward.plan(**settings).manifest
    rows = Rows.of(manifest.task, ward.site.datasets.table("scans"), b"")
    return next(step for step in manifest.steps if step.kind == "centring"), rows


def test_a_patient_adds_no_more_to_the_centre_than_is_declared(clinic):
    centring, rows = centring_of(clinic, **NOISED)
    for value, norm in product([1e30, 1, -0.3, np.nan], [1, 2]):
        one = replace(rows.take(np.arange(len(rows)) == 0), x=np.full((1, WIDTH), value, "f4"))
        added = centring.measure(one, {}, None) / one.unit
        assert np.linalg.norm(added, norm) <= centring.release().sensitivity(norm)


def test_without_noise_the_centre_is_the_mean_but_hides_a_patient(clinic):
    centring, rows = centring_of(clinic, **PROBE)
    centres, x = [], np.zeros((len(rows), WIDTH), "f4")
    x[:, 0], x[:, 1] = 0.6, 0.8
    for lone in (2, 3):
        x[0] = np.arange(WIDTH) == lone
        total = centring.measure(replace(rows, x=x), {}, None) / rows.unit
        centres.append(centring.disclose(centring.absorb(Total(total), {}))["centre"])
    np.testing.assert_allclose(centres[0][:2], [0.6, 0.8], atol=1 / 16)
    np.testing.assert_equal(*centres)
