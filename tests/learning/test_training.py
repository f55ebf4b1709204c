import copy

import pytest
import torch
from torch import nn

from wardsum.learning.training import Data, Round, fit


def rows(count=20):
    torch.manual_seed(0)
    return Data(torch.randn(count, 3), torch.arange(count) % 2, ("a", "b"), torch.ones(2), None)


def test_momentum_gives_heavy_ball_steps():
    data, model = rows(), nn.Linear(3, 2, bias=False)
    weight, velocity = model.weight.detach().clone(), 0
    for _ in range(3):
        gradient = torch.func.grad(lambda w: nn.functional.cross_entropy(data.x @ w.T, data.y))
        velocity = 0.9 * velocity + gradient(weight)
        weight = weight - 0.1 * velocity
    fit(model, data, Round(1, 1), epochs=3, learning_rate=0.1, momentum=0.9)
    torch.testing.assert_close(model.weight, weight)


@pytest.mark.parametrize(
    ("options", "batches"), [({}, [8, 8, 4] * 2), ({"epochs": 1, "batch_size": 15}, [15, 5])]
)
def test_options_override_the_models_own(options, batches):
    model, seen = nn.Linear(3, 2), []
    model.epochs, model.batch_size = 2, 8
    model.register_forward_pre_hook(lambda _, given: seen.append(len(given[0])))
    fit(model, rows(), Round(1, 1), **options)
    assert seen == batches


def test_a_linear_model_of_your_own_learns_from_a_small_site_by_default():
    x, model = rows(64).x, nn.Linear(3, 2)
    data = Data(x, (x[:, 0] > x[:, 1]).long(), ("a", "b"), torch.ones(2), None)
    for number in range(1, 21):
        fit(model, data, Round(number, 20))
    assert nn.functional.cross_entropy(model(x), data.y) < 0.25


def test_annealing_halves_the_rate_halfway():
    data, plain = rows(), nn.Linear(3, 2)
    annealed = copy.deepcopy(plain)
    annealed.anneal = True
    fit(plain, data, Round(6, 10), learning_rate=0.05)
    fit(annealed, data, Round(6, 10), learning_rate=0.1)
    torch.testing.assert_close(annealed.weight, plain.weight)


def test_the_model_sees_augmented_batches():
    model = nn.Linear(3, 2)
    model.augment, before = torch.zeros_like, model.weight.detach().clone()
    fit(model, rows(), Round(1, 1))
    assert torch.equal(model.weight, before)


def test_batches_follow_the_model_to_its_device():
    model, seen = nn.Linear(3, 2, device="meta"), set()
    model.register_forward_pre_hook(lambda _, given: seen.add(given[0].device.type))
    fit(model, rows(), Round(1, 1), epochs=1, momentum=0)
    assert seen == {"meta"}
