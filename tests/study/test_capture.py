from functools import partial

import pytest
import torch
from torch import nn

import wardsum as ws
from wardsum.errors import WardsumError
from wardsum.study.code.capture import capture
from wardsum.study.code.loading import build_model, load_module

WIDTH = 7
SECRET = "a token that the code never uses"
SHARED_TENSOR = torch.zeros(1)


def block(inputs):
    return nn.Linear(inputs, WIDTH)


class Network(nn.Module):
    def __init__(self, inputs, classes, scale=1):
        super().__init__()
        self.first, self.scale = block(inputs), scale


@pytest.mark.parametrize(
    "factory",
    [
        Network,
        partial(Network, scale=2),
        lambda inputs, classes: Network(inputs, classes),
    ],
)
def test_the_source_holds_what_the_model_reaches_and_no_more(factory):
    code = capture(factory, ws.fit)
    model = build_model(load_module(code), code, (3,), 2)
    assert model.first.weight.shape == (WIDTH, 3)
    assert model.scale == factory(3, 2).scale
    assert SECRET not in code.source


def test_an_object_that_cannot_travel_is_named():
    def train(model, data, round):
        return SHARED_TENSOR

    with pytest.raises(WardsumError, match="SHARED_TENSOR"):
        capture(Network, train)


def test_a_training_function_needs_its_three_arguments():
    with pytest.raises(WardsumError, match="model, data, round"):
        ws.training_function(lambda model: None)
