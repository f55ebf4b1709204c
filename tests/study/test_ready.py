"""A review spares the owner the code only if that holds nothing but Wardsum's own names."""

from functools import partial

import pytest

import wardsum as ws
from wardsum.study.code.capture import capture
from wardsum.study.code.ready import ready_model

PROBE = capture(partial(ws.models.Probe, size=28), ws.fit)


@pytest.mark.parametrize("name", ["Probe", "Logistic", "CNN", "UNet", "VAEForest"])
def test_a_ready_model_is_known(name):
    assert ready_model(capture(getattr(ws.models, name), ws.fit)) == name


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("28", "print(1)"),
        ("28", "{[]}"),
        ("28)", "28); import os"),
        ("28)", "28) # \rimport os"),
        ("28)", "28"),
        ("size=28", "**{'size': 28}"),
        ("size=28", "print"),
        ("partial(Probe", "partial(eval"),
        ("partial(", "exec("),
        ("build_model =", "fit = build_model ="),
        ("import fit", "import simulate as fit"),
        ("import Probe", "import MLP as Probe"),
        ("Probe", "save_pretrained"),
        ("from wardsum.", "from .wardsum."),
        ("wardsum.learning.models", "elsewhere"),
    ],
)
def test_any_other_text_is_the_researchers(old, new):
    assert ready_model(PROBE) == "Probe"
    assert ready_model(PROBE.changed(source=PROBE.source.replace(old, new))) is None


@pytest.mark.parametrize(
    "changes", [{"files": {"wardsum.py": "fit = 1"}}, {"train": "partial"}, {"model": "fit"}]
)
def test_other_files_or_entries_are_the_researchers(changes):
    assert ready_model(PROBE.changed(**changes)) is None


def own_training(model, data, round):
    ws.fit(model, data, round)


def test_the_review_says_whose_code_runs(ward):
    def whose(**settings):
        return ward.site.review(ward.submit(**settings).id).answers.get("Whose code runs")

    assert "just names Wardsum's Logistic and fit" in whose()[0]
    assert whose(train=own_training)[0].startswith("The researcher's")
    assert whose(privacy=ws.DPSGD(epsilon=1)) is None
