"""Masks as an outcome: the loss, Dice and its disclosure, the U-Net, and whole studies."""

import json
import re
from contextlib import nullcontext

import nibabel
import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from PIL import Image
from sklearn.metrics import f1_score
from torch import nn

import wardsum as ws
from tests.lesions import SCHEMA, add_scans, scan, write_scans
from tests.scans import save_nifti
from tests.ward import Ward
from wardsum.cli.outcome import described
from wardsum.data.schema import Mask, Pixels, Schema
from wardsum.data.schema.columns import MARKED_COLUMN
from wardsum.data.schema.mock import mock_table
from wardsum.learning import workspace
from wardsum.learning.methods.releases import EXACT_UNIT
from wardsum.learning.outcomes.masks import PADDING
from wardsum.learning.task import resolve_task
from wardsum.privacy.gradients import PatientGradients
from wardsum.privacy.graph.trace import trace
from wardsum.researcher.planning import plan as planning
from wardsum.researcher.planning.modelling import _traced
from wardsum.researcher.reporting.report import render
from wardsum.study import needs
from wardsum.study.code import sliced
from wardsum.study.messages import ReleaseId

LEVELS = Mask(levels=("background", "organ", "lesion"), values=(0, 1, 2))


def schema(image=(1, 4, 8, 8), mask=LEVELS):
    return Schema(columns=(MARKED_COLUMN,), image=image, pixels=Pixels(range=(0, 1)), mask=mask)


def outcome_of(*schemas):
    named = {f"site {n}": own for n, own in enumerate(schemas or [schema()])}
    return resolve_task(named, ws.Segmentation()).outcome


def summed(scorer, predicted, true, patients=None):
    patients = np.arange(len(true)) if patients is None else patients
    counts, _ = outcome_of().judged(predicted.reshape(len(true), -1), true, patients)
    return scorer.count(counts, true, np.full(len(counts), EXACT_UNIT)) / EXACT_UNIT


def masks(rows, seed=0):
    return np.random.default_rng(seed).integers(3, size=(rows, 4, 8, 8)).astype(np.int8)


def test_dice_is_scikit_learns_f1_over_each_patients_real_voxels():
    true, predicted, patients = masks(12), masks(12, 1), np.arange(12) % 5
    true[:6, 3:] = PADDING
    true[patients == 0] = true[patients == 0].clip(max=1)  # No lesion, and none is predicted.
    predicted[patients == 0] = predicted[patients == 0].clip(max=1)
    each = []
    for patient in range(5):
        real = true[patients == patient] >= 0
        pair = true[patients == patient][real], predicted[patients == patient][real]
        each.append(f1_score(*pair, labels=[1, 2], average=None, zero_division=np.nan))
    for scorer in (outcome_of().scorer(2), outcome_of().noised_scorer(2)):
        found = scorer.metrics(summed(scorer, predicted.astype(np.float32), true, patients))
        assert found.rows == 5
        assert found.by_level == pytest.approx(np.nanmean(each, axis=0), 1e-6)
        assert found.dice == pytest.approx(np.nanmean(each, axis=0).mean(), 1e-6)


@pytest.mark.parametrize("value", [np.nan, np.inf, -7, 1, 1.5, 200, 1e30])
def test_no_answer_lets_a_patient_add_more_than_the_sensitivity(value):
    scorer = outcome_of().noised_scorer(2)
    predicted = np.where(masks(3, 1) == 1, value, 2).astype(np.float32)
    sums = summed(scorer, predicted, masks(3), np.zeros(3, int))
    assert sums.min() >= 0
    assert all(np.linalg.norm(sums, norm) <= scorer.sensitivity(norm) + 1e-9 for norm in (1, 2))


def disclosed(predicted, true):
    scorer = outcome_of().scorer(2)
    sums = summed(scorer, predicted, true)
    return scorer.disclose(sums, sums, 5)


@pytest.mark.parametrize("having", [0, 1, 4])
def test_a_level_that_few_patients_have_is_withheld_with_the_mean(having):
    true = masks(20)
    true[having:] = true[having:].clip(max=1)
    shown = disclosed(masks(20, 1), true)
    assert shown.by_level[0] > 0
    assert (shown.by_level[1], shown.dice, shown.sums) == (None, None, ())


def test_a_dice_that_one_patient_makes_up_does_not_give_that_patients():
    true, usual = masks(20), disclosed(masks(20, 1), masks(20))
    assert not usual.rough
    assert usual.dice != round(usual.dice, 1)
    for others in (np.zeros_like(true), true):
        predicted = np.concatenate([masks(1, 1), others[1:]])
        assert disclosed(predicted, true).rough == ("dice",)
        assert disclosed(predicted, true).by_level == disclosed(others, true).by_level


def test_the_loss_is_cross_entropy_and_soft_dice_without_the_padding():
    torch.manual_seed(0)
    y, logits = torch.from_numpy(masks(2)).long(), torch.randn(2, 3, 4, 8, 8)
    y[:, 3:] = PADDING
    shares = logits[:, :, :3].softmax(1)
    dice = [
        2 * shares[:, k][y[:, :3] == k].sum() / (shares[:, k].sum() + (y == k).sum() + 1)
        for k in (1, 2)
    ]
    wanted = nn.functional.cross_entropy(logits, y) + 1 - sum(dice) / 2
    assert outcome_of().loss(logits, y, None).item() == pytest.approx(wanted.item(), 1e-5)


def test_sites_levels_are_matched_by_name():
    other = schema((1, 3, 8, 8), Mask(levels=("none", "lesion"), values=(0, 255)))
    outcome, table = outcome_of(schema(), other), mock_table(other, 2)
    assert outcome.mask == LEVELS
    assert (outcome.targets(table)[:, :3] == 2 * table.masks).all()
    assert (outcome.targets(table)[:, 3:] == PADDING).all()
    assert "'organ'" in outcome_of(other).mismatches(schema())[0]


@pytest.mark.parametrize(
    ("mask", "complaint"),
    [
        (None, "no masks"),
        (Mask(levels=("background", "255"), values=(0, 255)), "have '255', not"),
        (Mask(levels=("background", "organ", "cyst"), values=(0, 1, 2)), "2 in a mask is 'cyst'"),
    ],
)
def test_masks_that_do_not_agree_are_refused(mask, complaint):
    with pytest.raises(ws.WardsumError, match=complaint):
        outcome_of(schema(), schema(mask=mask))


def test_padding_costs_the_unet_no_work_and_changes_no_answer():
    torch.manual_seed(0)
    model, x, seen = ws.models.UNet((2, 9, 13, 10), 3), torch.randn(1, 2, 4, 13, 10), []
    padded = torch.cat([x, x.amin((2, 3, 4), True).expand(1, 2, 5, 13, 10)], 2)
    model.network.register_forward_pre_hook(lambda _, inputs: seen.append(len(inputs[0])))
    logits = model(padded)
    assert seen == [4]
    assert torch.allclose(logits[:, :, :4], model(x), atol=1e-4)
    assert not logits[:, :, 4:].argmax(1).any()
    assert not model(padded[:, :, 4:]).argmax(1).any()


@pytest.fixture(scope="module")
def clinic(tmp_path_factory, site_sandbox):
    ward = Ward(tmp_path_factory.mktemp("masks"), site_sandbox, size=10)
    for seed, site in enumerate(ward.sites):
        add_scans(site, seed)
    return ward


def settings(**changes):
    usual = {"dataset": "scans", "label": ws.Segmentation(), "model": ws.models.UNet}
    return usual | {"holdout": 0.5, "evaluations": 1} | changes


def run(ward, **changes):
    study = ward.submit(**settings(**changes))
    for site in study.sites:
        site.approve(study.id, override="A test")
    return study, study.run()


def eagerly(model, data, round):
    ws.fit(model, data, round, epochs=6, learning_rate=0.01)


@pytest.mark.slow
def test_masks_are_learned_judged_reported_written_and_exported(clinic, tmp_path):
    study, result = run(clinic, train=eagerly)
    assert result.metrics.dice > 0.8
    assert result.summary()["dice_by_level"] == {"lesion": result.metrics.dice}
    review = clinic.site.review(study.id).text()
    assert "mark each voxel of a scan as 'lesion'" in review
    assert "mean Dice of held-out patients" in review
    assert "share a group" not in review
    assert "Dice coefficient of each held-out patient" in render(result)

    write_scans(tmp_path / "new", 9, count=2)
    source, folder = tmp_path / "new" / "images", tmp_path / "masks"
    answers = result.model.predict(source, masks=folder)
    assert list(answers["mask"]) == ["9-0.nii.gz", "9-1.nii.gz"]
    for answer in answers.to_dict("records"):
        written, true = (
            nibabel.load(own / answer["mask"]) for own in (folder, source.with_name("masks"))
        )
        found = np.asarray(written.dataobj)
        assert np.allclose(written.affine, true.affine)
        assert f1_score(np.asarray(true.dataobj).ravel(), found.ravel(), pos_label=7) > 0.7
        assert answer["lesion (voxels)"] == (found == 7).sum()
        assert answer["lesion (mL)"] == pytest.approx((found == 7).sum() * 0.012)
    with pytest.raises(ws.WardsumError, match="already holds"):
        result.model.predict(source, masks=source)
    save_nifti(source / "0-tall.nii.gz", np.zeros((99, 2, 2), np.int16))
    mixed = result.model.predict(source, masks=tmp_path / "mixed")
    assert mixed["reason"][0].startswith("the scan cannot be used: it takes")
    assert list(mixed["lesion (voxels)"][1:]) == list(answers["lesion (voxels)"])
    assert sorted(path.name for path in (tmp_path / "mixed").iterdir()) == list(answers["mask"])

    result.model.export(tmp_path / "model.onnx")
    image, true = scan(np.random.default_rng(0), 4)
    fed = {"image": np.stack([image, 0 * image])[:, None].astype(np.float32)}
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    about = {k: json.loads(v) for k, v in session.get_modelmeta().custom_metadata_map.items()}
    assert about["mask"] == {"levels": ["background", "lesion"], "values": [0, 7]}
    assert (about["pixels"]["range"], about["pixels"]["spacing"]) == ([0, 255], None)
    found, answered = session.run(None, fed)
    assert f1_score(true.ravel(), found[0].ravel(), pos_label=7) > 0.7
    assert list(answered) == [True, False]


@pytest.mark.slow
def test_a_folder_of_pictures_with_masks_needs_no_label_or_model(tmp_path):
    random = np.random.default_rng(0)
    for number in range(30):
        for name, volume in zip(("images", "masks"), scan(random, 1), strict=True):
            (tmp_path / name).mkdir(exist_ok=True)
            Image.fromarray(volume[0].astype(np.uint8)).save(tmp_path / name / f"{number}.png")
    found = ws.simulate(
        data=tmp_path, sites=2, rounds=1, encryption="masks", holdout=0.5, quiet=True
    )
    assert 0 <= found.summary["dice"] <= 1
    assert found.summary["dice_by_level"] == {"label_7": found.summary["dice"]}
    text = described(found.result, found.summary | {"dice_by_level": {"liver": 0.7, "cyst": None}})
    assert re.search(r"liver +0\.700\ncyst +-", text)
    answers = found.result.model.predict(tmp_path / "images" / "0.png", masks=tmp_path / "out")
    written = np.asarray(Image.open(tmp_path / "out" / "0.png"))
    assert written.shape == (12, 16)
    assert answers["label_7 (pixels)"][0] == (written == 7).sum()

    for name in ("0.png", "1.png"):
        (tmp_path / "images" / name).rename(tmp_path / "out" / name)
    save_nifti(tmp_path / "out" / "2.nii", scan(random, 4)[0].astype(np.int16))
    answers = found.result.model.predict(tmp_path / "out", masks=tmp_path / "mixed")
    assert list(answers["reason"]) == ["", "", "it is a volume, and the model marks flat images"]


def test_masks_on_disk_are_predicted_in_batches_to_the_same_sums(clinic, monkeypatch):
    study = clinic.submit(**settings())
    for site in study.sites:
        site.approve(study.id, override="A test")
    stage = next(s for s in study.request.study.stages if s.method.reads == "held-out")
    state, real, runs = study.manifest.chain.start(study.plan.weights), clinic.sandbox.run, []
    state |= {"model/network.last.bias": np.zeros(2, np.float32)}
    monkeypatch.setattr(clinic.sandbox, "run", lambda *a, **k: runs.append(1) or real(*a, **k))

    def summed():
        release = ReleaseId(fit=0, stage=0, round=1, attempt=0)
        return study.gate().measurer.begin(release, stage, state, {}).whole()

    held = summed()
    monkeypatch.setattr(needs, "HELD_BYTES", 0)
    monkeypatch.setattr(needs, "_MANY_OUTPUTS", 100)
    monkeypatch.setattr(workspace, "_BATCH_ROWS", 2)
    np.testing.assert_array_equal(summed(), held)
    assert held.any() and len(runs) > 2


def test_dp_sgd_clips_a_scans_slices_together_and_predicts_as_the_code_does(clinic):
    plan = clinic.plan(**settings(privacy=ws.DPSGD(epsilon=1)))
    graph, outcome = plan.manifest.model.graph, plan.manifest.task.outcome
    assert graph.input_shape == (3, 12, 16)
    model = ws.models.UNet((1, 4, 12, 16), 2)
    model.network.last.bias.data.zero_()
    x, y = torch.randn(2, 1, 4, 12, 16), torch.from_numpy(outcome.example(2))
    x[0, :, 3:], y[0, 3:] = x.min(), PADDING
    differing = sliced.predicted(graph, model.state_dict(), x) != outcome.answers(model(x))
    assert differing.float().mean() < 0.01

    def total(patients):
        rows = sliced.as_rows(graph, x, y, torch.tensor(patients))
        return PatientGradients(graph).clipped_sum(model.state_dict(), *rows, 1e-3, 2**24) / 2**24

    assert np.linalg.norm(total([0, 1]) - total([0, -1])) == pytest.approx(1, 1e-3)
    with pytest.raises(ws.WardsumError, match="graph does not fit"):
        clinic.file(
            plan.manifest.model_copy(update={"model": plan.manifest.model.changed(outputs=192)})
        )


def gradient_of(graph, model, *rows):
    return PatientGradients(graph).clipped_sum(model.state_dict(), *rows, 100, 2**24) / 2**24


@pytest.mark.parametrize("loss", [None, lambda logits, y: (logits[:, 1] - y).square().mean()])
def test_padding_neither_thins_a_scans_gradient_nor_meets_its_loss(loss):
    torch.manual_seed(0)
    task = resolve_task({"site": schema()}, ws.Segmentation())
    graph = _traced(model := ws.models.UNet(task.input_shape, 3), task, loss)
    x, y, patient = torch.randn(1, 1, 4, 8, 8), torch.from_numpy(masks(1)), torch.tensor([0])
    short = sliced.as_rows(graph, x[:, :, :2], y[:, :2], patient)
    x[:, :, 2:], y[:, 2:] = x[:, :, :2].min(), PADDING
    padded = sliced.as_rows(graph, x, y, patient)
    assert len(padded[0]) == 4
    wanted = gradient_of(graph, model, *short)
    assert (
        np.linalg.norm(gradient_of(graph, model, *padded) - wanted) < np.linalg.norm(wanted) / 100
    )


def test_a_traced_cross_entropy_ignores_padding():
    torch.manual_seed(0)
    model, x = nn.Conv2d(1, 3, 1), torch.randn(1, 1, 8, 8)
    y = torch.from_numpy(masks(1)[:, 0]).long()
    y[:, 5:] = PADDING

    def loss(logits, y):
        return nn.functional.cross_entropy(logits, y, reduction="sum")

    graph = trace(model, (1, 8, 8), 192, loss, lambda logits: logits.flatten(1), y)
    wanted = torch.autograd.grad(loss(model(x), y), [*model.parameters()])
    found = 100 * gradient_of(graph, model, x, y, torch.tensor([0]))
    assert found == pytest.approx(torch.cat([own.flatten() for own in wanted]).numpy(), abs=1e-3)


def test_a_traced_network_cannot_enlarge_by_a_fraction_that_rounds_to_a_whole_factor():
    model = nn.Sequential(nn.Upsample(scale_factor=3.1), nn.Flatten(), nn.Linear(144, 2))
    with pytest.raises(ws.WardsumError, match="only by a whole factor"):
        trace(model, (1, 4, 4), 2)


def test_dp_sgd_takes_the_default_unet_at_a_ct_slices_size():
    task = resolve_task({"site": schema((1, 4, 512, 512))}, ws.Segmentation())
    assert _traced(ws.models.UNet(task.input_shape, 3), task).input_shape == (3, 512, 512)


def test_the_memory_that_a_study_needs_counts_filled_up_masks_and_sampled_slices(clinic):
    def needed(**privacy):
        manifest = clinic.plan(**settings(privacy=ws.DPSGD(epsilon=1, **privacy))).manifest
        member = manifest.cohort[0].changed(rows=1000, patients=1000)
        manifest = manifest.model_copy(update={"cohort": (member,)})
        vars(manifest).pop("members", None)
        return member, needs.Needs.of(manifest, member.email)

    voxels, (member, few) = 4 * 12 * 16, needed(sampling_rate=0.01)
    assert few.run_memory == pytest.approx(16 * voxels * member.sample_rows(0.5), abs=1)
    assert few.memory > needs._AGENT_BYTES + few.run_memory
    assert needed(sampling_rate=1)[1].run_memory == 13 * voxels * member.most_rows


@pytest.mark.slow
@pytest.mark.parametrize("noise", [ws.DPSGD, ws.UpdateNoise])
def test_a_study_with_noise_trains_and_releases_only_noised_sums(clinic, noise):
    study, result = run(clinic, privacy=noise(epsilon=1), rounds=1)
    assert "patients' Dice, the overlap" in clinic.site.review(study.id).text()
    assert not result.metrics.sums
    assert any("too few for the noise" in n for n in result.notes) == (result.metrics.dice is None)
    assert result.metrics.rows != round(result.metrics.rows) or not result.metrics.rows
    assert all((result.model.weights[k] != start).any() for k, start in study.plan.weights.items())


def brighter(inputs, classes):
    """Marks the lesions, and the brightest of the background too."""
    layer = nn.Conv3d(1, 2, 1)
    layer.weight.data = torch.tensor([0.0, 1]).reshape(2, 1, 1, 1, 1)
    layer.bias.data = torch.tensor([0, 1 - 2 * 85.5 / 255])
    return layer


def barely(model, data, round):
    ws.fit(model, data, round, epochs=1, learning_rate=1e-7)


def dice_of(seeds, numbers):
    """Of `brighter`, on each of these patients' two scans."""
    each = []
    for random in map(np.random.default_rng, seeds):
        scans = [scan(random, 3 + number % 2) for number in range(40)]
        for first in numbers:
            image, mask = map(np.concatenate, zip(*scans[first : first + 2], strict=True))
            each.append(f1_score(mask.ravel() > 0, image.ravel() > 85))
    return pytest.approx(np.mean(each), abs=6e-4)


@pytest.mark.slow
def test_folds_subgroups_and_a_validation_pool_each_patients_scans(clinic, tmp_path):
    (tmp_path / "schema.toml").write_text(
        f'{SCHEMA}[columns.scanner]\nkind = "category"\nlevels = ["new", "old"]\n'
    )
    for seed, site in enumerate(clinic.sites, 30):
        write_scans(folder := tmp_path / str(seed), seed, count=40, marked=40)
        rows = [(f"{seed}-{n}", f"P{n // 2}", "old" if n < 7 else "new") for n in range(40)]
        labels = pd.DataFrame(rows, columns=["file", "mrn", "scanner"])
        labels.to_csv(tmp_path / "labels.csv", index=False)
        files = {"schema": tmp_path / "schema.toml", "labels": tmp_path / "labels.csv"}
        site.add_dataset("twice", folder, patient_id="mrn", **files)
        site.publish("twice")
    usual = {"dataset": "twice", "label": ws.Segmentation(), "subgroups": ["scanner"]}
    study = clinic.submit(**usual, model=brighter, train=barely, rounds=1, folds=2)
    for site in study.sites:
        site.approve(study.id, override="A test")
    (crossed := study.run()).save(tmp_path / "model")
    study = clinic.submit(**usual, analysis=ws.Validation(model=tmp_path / "model"))
    for site in study.sites:
        site.approve(study.id, override="A test")
    for result in (crossed, study.run()):
        assert result.metrics.rows == 60
        assert result.summary()["dice_by_level"] == {
            "lesion": dice_of((30, 31, 32), range(0, 40, 2))
        }
        old = next(own for name, own in result.summary()["subgroups"].items() if "old" in name)
        assert old == {"rows": 12, "dice": dice_of((30, 31, 32), range(0, 8, 2))}


def worse(model, data, round):
    model.bias.data[1] += 0.02


@pytest.mark.slow
def test_early_stopping_keeps_the_round_with_the_best_dice(clinic, monkeypatch):
    monkeypatch.setattr(planning, "_STOPPING_SHARE", 0.5)
    changes = {"model": brighter, "train": worse, "rounds": 4, "early_stopping": 1}
    _, result = run(clinic, **changes, holdout=0, evaluations=None)
    assert "Training ended after round 2 of 4, with round 1's model." in result.notes


def test_a_level_that_few_training_patients_have_stops_the_study(clinic):
    for seed, site in enumerate(clinic.sites):
        add_scans(site, 20 + seed, "healthy", marked=1)
    with pytest.raises(ws.WardsumError, match="fewer than 5 training patients have 'lesion'"):
        run(clinic, dataset="healthy", holdout=0, evaluations=None)


def from_monai(inputs, classes):
    from monai.networks.nets import UNet

    return ws.models.Slicewise(UNet(2, inputs[0], classes, channels=(4, 8), strides=(2,)))


def with_monais_loss(model, data, round):
    from monai.losses import DiceCELoss

    optimizer = torch.optim.Adam(model.parameters())
    for x, y in model.slice_batches(data, 16):
        optimizer.zero_grad()
        DiceCELoss(to_onehot_y=True, softmax=True)(model(x), y[:, None]).backward()
        optimizer.step()


@pytest.mark.slow
def test_a_monai_network_trains_in_the_sandbox_and_can_be_traced(clinic):
    study = clinic.submit(**settings(model=from_monai, train=with_monais_loss, rounds=1))
    for site in study.sites:
        site.approve(study.id, override="A test")
    assert "from monai.networks.nets import UNet" in clinic.site.review(study.id).code
    state, stage = study.ready().loop.checkpoint.course.state, study.stage
    release = ReleaseId(**study.loop.checkpoint.course.next._asdict(), attempt=1)
    assert np.abs(study.gate().measurer.begin(release, stage, state, {}).whole()).max() > 1e-4
    assert clinic.plan(
        **settings(model=from_monai, privacy=ws.DPSGD(epsilon=1))
    ).manifest.model.graph


def test_an_analysis_takes_no_masks(clinic):
    with pytest.raises(ws.WardsumError, match="masks are the label of a model"):
        clinic.plan(dataset="scans", label=ws.Segmentation(), analysis=ws.TableOne())


def one_logit(inputs, classes):
    return nn.Conv3d(inputs[0], 1, 1)


def one_hot_of_padding(model, data, round):
    for _, y in data.batches(1):
        nn.functional.one_hot(y)


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"model": ws.models.Logistic}, "cannot predict masks"),
        ({"model": ws.models.BoostedTrees(), "evaluations": None}, "takes a table's columns"),
        ({"label": "marked"}, "UNet predicts masks"),
        ({"features": ["marked"]}, "no features|read twice"),
        ({"model": one_logit}, r"\(2, 4, 12, 16\) is needed"),
        ({"train": one_hot_of_padding}, "Training fails on mock rows"),
    ],
)
def test_a_model_or_code_that_does_not_suit_masks_is_refused(clinic, changes, complaint):
    with pytest.raises(ws.WardsumError, match=complaint):
        clinic.plan(lambda: nullcontext(clinic.sandbox), **settings(**changes))
