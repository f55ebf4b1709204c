"""The researcher gets the cohort's exact sum, and no single site's part."""

import numpy as np
import pytest
import torch

import wardsum as ws
from tests.ward import Ward, add_patients, patients


def unchanged(model, data, round):
    pass


@pytest.mark.parametrize("count", [1, 2])
def test_the_researchers_keys_open_no_part_of_the_cohort(ward, count):
    study = ward.approved(train=unchanged, model=ws.models.MLP, encryption=ws.Paillier()).ready()
    body = study.call()
    payloads = [study.gate(site).release(body) for site in ward.sites]
    assert not study.opened(payloads, body, ward.sites)[:-1].any()
    part = study.opened(payloads[:count], body, ward.sites[:count]) / 2**27
    assert part.std() == pytest.approx(3**-0.5, rel=0.05)


def test_sending_sites_different_calls_yields_garbage(ward):
    study = ward.approved(train=unchanged, model=ws.models.MLP).ready()
    body, other = study.call(), study.call(attempt=1)
    payloads = [
        study.gate(site).release(b) for site, b in zip(ward.sites, [body, body, other], strict=True)
    ]
    assert study.opened(payloads, body, ward.sites).std() > 2**25


@pytest.mark.parametrize("size", [1e-4, 1, 1e3])
@pytest.mark.parametrize("encryption", [ws.Paillier(), ws.Masks(), ws.CKKS()])
def test_the_mean_is_fedavg_weighted_by_declared_size(ward, encryption, size):
    def train(model, data, round):
        with torch.no_grad():
            model.bias += size * data.x[:, 1].max()

    tables = [patients(count, 10 + count) for count in (20, 50, 100)]
    for site, rows in zip(ward.sites, tables, strict=True):
        add_patients(site, rows, "uneven")
    study = ward.approved(dataset="uneven", train=train, rounds=1, holdout=0, encryption=encryption)
    updates = [size * rows["marker"].max() / 5 for rows in tables]
    step = 3 * (16 if size < 16 else 4096) / 2**27
    expected = np.average(updates, weights=[20, 50, 100])
    assert study.run().model.weights["bias"] == pytest.approx(expected, abs=step, rel=1e-6)


def test_an_overflowing_site_spoils_the_tensor_rather_than_drop_out_of_it(ward):
    def train(model, data, round):
        model.weight.data += 1e3

    study = ward.approved(train=train).ready()
    body = study.call()
    values = study.opened([study.gate(site).release(body) for site in ward.sites], body, ward.sites)
    assert list(values[-3:]) == [3, 0, 3]
    assert np.abs(values[:10]).min() > 100


@pytest.mark.parametrize(("agreeing", "shown"), [(0, 0), (1, 1), (2, 0), (3, 0), (4, 4)])
def test_a_sites_figures_show_only_if_it_agrees(tmp_path, site_sandbox, agreeing, shown):
    ward = Ward(tmp_path, site_sandbox, sites=4)
    study = ward.submit(site_figures=True, rounds=1, holdout=0.5)
    for number, site in enumerate(ward.sites):
        site.approve(study.id, share_figures=number < agreeing)
    result = study.run()
    assert list(result.site_metrics) == [site.email for site in ward.sites[:shown]]
    assert (sum(m.rows for m in result.site_metrics.values()) == result.metrics.rows) == (
        shown == 4
    )


def test_a_site_kept_out_is_judged_and_does_not_train(tmp_path, site_sandbox):
    def train(model, data, round):
        model.bias.data += len(data) / 60

    ward = Ward(tmp_path, site_sandbox, sites=4)
    result = ward.approved(train=train, rounds=1, kept_out=ward.site.email).run()
    assert result.metrics.rows == 60
    assert result.model.weights["bias"] == pytest.approx(1)


def test_a_server_optimiser_only_averages_batchnorm_statistics(ward):
    def model(inputs, classes):
        return torch.nn.Sequential(torch.nn.BatchNorm1d(inputs), torch.nn.Linear(inputs, classes))

    def train(model, data, round):
        model[0].running_var.fill_(0.01)
        model[1].bias.data += 1

    study = ward.approved(model=model, train=train, strategy=ws.FedAdam(learning_rate=5), rounds=1)
    weights = study.run().model.weights
    assert weights["0.running_var"] == pytest.approx(0.01, abs=1e-5)
    assert weights["1.bias"] - study.plan.weights["1.bias"] == pytest.approx(4.95, abs=0.01)


def test_fedprox_holds_an_update_near_the_start(ward):
    def moved(strategy):
        return np.linalg.norm(
            ward.approved(strategy=strategy, rounds=1).run().model.weights["weight"]
        )

    assert moved(ws.FedProx(mu=100)) < moved(ws.FedAvg()) / 3


def test_frozen_layers_stay_out_of_the_upload(ward):
    def model(inputs, classes):
        frozen = torch.nn.Linear(inputs, inputs).requires_grad_(False)
        return torch.nn.Sequential(frozen, torch.nn.Linear(inputs, classes))

    assert ward.plan(model=model).manifest.main.tensors == ("1.weight", "1.bias")
