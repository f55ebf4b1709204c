"""Planning a study on scans far larger than its model works at."""

from functools import partial

import pytest
import torch

import wardsum as ws
from wardsum.data.schema import Column, Pixels, Schema
from wardsum.learning.task import resolve_task
from wardsum.learning.tensors import unpack
from wardsum.protocol.identity import Identity
from wardsum.researcher.planning import rehearsing
from wardsum.researcher.planning.modelling import BuiltModel
from wardsum.researcher.planning.plan import plan
from wardsum.simulator.site import open_policy
from wardsum.study.code.loading import build_model
from wardsum.study.messages import Offer

LABEL = Column(name="label", kind="category", levels=("ill", "well"))


class Slower(ws.models.CNN):
    learning_rate = 0.001


class Own(ws.models.CNN):
    def __init__(self, inputs, classes):
        super().__init__(inputs, classes)


def built(model, image, **changes):
    task = resolve_task({"site": Schema(columns=(LABEL,), image=image)}, "label")
    study = ws.Study(name="scans", dataset="scans", label="label", model=model, **changes)
    return BuiltModel.of(study, task)


@pytest.mark.parametrize(
    ("model", "changes", "sides"),
    [
        (ws.models.CNN, {}, (64, 64)),
        (ws.models.CNN, {"privacy": ws.DPSGD(epsilon=1)}, (64, 64)),
        (partial(Slower, width=4), {}, (64, 64)),
        (partial(ws.models.CNN, size=96), {}, (96, 96)),
        (Own, {}, (100, 128)),
    ],
)
def test_a_new_study_gives_the_cnn_a_working_size(model, changes, sides):
    module, x = built(model, (1, 100, 128), **changes).module, torch.rand(3, 1, 100, 128)
    assert module.augment(x).shape == (3, 1, *sides)
    assert module(x).shape == module(module.augment(x)).shape == (3, 2)


def test_code_that_names_no_size_builds_the_cnn_that_0_1_0_saved():
    tensors = build_model(ws.models.CNN, (1, 96, 128), 2).state_dict()
    assert [int(name.partition(".")[0]) for name in tensors][::2] == [1, 3, 5, 7, 9, 11, 15]
    assert tensors["15.weight"].shape == (2, 64 * 12 * 16)


@pytest.mark.parametrize(("side", "scans"), [(16, 9), (32, 4), (128, 1)])
def test_the_rehearsal_takes_fewer_large_scans(side, scans, monkeypatch):
    monkeypatch.setattr(rehearsing, "_MOST_VALUES", 4 * 8 * 32 * 32)
    schema = Schema(columns=(LABEL,), image=(1, 8, side, side), pixels=Pixels(range=(0, 1)))
    offer = Offer(
        name="scans",
        summary="",
        version=1,
        patients=50,
        rows=50,
        columns=schema,
        policy=open_policy(),
    )
    researcher = Identity.generate("group@university.example", "Group", "researcher")
    sites = {e: Identity.generate(e, "Site", "site").card for e in ("a@a.example", "b@b.example")}
    study = ws.Study(name="scans", dataset="scans", label="label", model=Own, encryption=ws.Masks())
    planned = plan(study, dict.fromkeys(sites, offer), researcher, sites)
    parts = rehearsing._mock_parts(planned.manifest, planned.weights, offer)
    assert unpack(parts["rows"])["x"].shape == (scans, *schema.image)
