"""Sites on a machine with a GPU. Everything here is skipped on any other."""

import numpy as np
import pytest
import torch

import wardsum as ws

pytestmark = [pytest.mark.slow, pytest.mark.skipif(not torch.cuda.is_available(), reason="No GPU")]


def train(model, data, round):
    print("on", data.x.device.type, next(model.parameters()).device.type)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    if round.state:
        optimiser.load_state_dict(round.state["optimiser"])
    for _ in range(5):
        optimiser.zero_grad()
        data.loss(model(data.x), data.y, data.class_weights).backward()
        optimiser.step()
    round.state["optimiser"] = optimiser.state_dict()


def trained(ward, use_gpu, **changes):
    for site in ward.sites:
        site.set_policy(site.policy().changed(use_gpu=use_gpu))
    study = ward.approved(**changes)
    study.run()
    state = study.loop.checkpoint.course.state
    weights = [tensor.ravel() for name, tensor in state.items() if name.startswith("model/")]
    return np.concatenate(weights), ward.site.journal(study.id).read()


@pytest.mark.parametrize("strategy", [ws.FedAvg(), ws.FedProx(), ws.Scaffold()])
def test_submitted_code_reaches_the_weights_that_it_does_on_the_processor(ward, strategy):
    changes = {"train": train, "strategy": strategy, "holdout": 0}
    on_gpu, log = trained(ward, True, **changes)
    on_processor, other_log = trained(ward, False, **changes)
    assert "on cuda cuda" in log
    assert "on cpu cpu" in other_log
    np.testing.assert_allclose(on_gpu, on_processor, atol=1e-4)


@pytest.mark.parametrize("model", [ws.models.Logistic, ws.models.RDBN, ws.models.Autoencoder])
def test_a_built_in_model_trains(ward, model):
    weights, _ = trained(ward, True, model=model, rounds=1)
    assert np.isfinite(weights).all()


def test_a_study_with_noise_runs_beside_a_gpu(ward):
    weights, _ = trained(ward, True, privacy=ws.DPSGD(epsilon=1))
    assert np.isfinite(weights).all()
