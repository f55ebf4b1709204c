import copy

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as f

from tests.privacy.zoo import MODELS, Custom, around, autograd_sum, built, recurrent, rows
from wardsum.errors import WardsumError
from wardsum.privacy.gradients import PatientGradients
from wardsum.privacy.graph.run import predict
from wardsum.privacy.graph.spec import Graph
from wardsum.privacy.graph.trace import trace

WEIGHTS = torch.tensor([0.5, 2.0, 4.0])


def assert_matches_torch(model, shape, loss=None, reference=None):
    graph = Graph.model_validate_json(trace(model, shape, 3, loss).to_bytes())
    x, y = rows(5, shape)
    expected = torch.cat([model(row[None]) for row in x])
    torch.testing.assert_close(predict(graph, model.state_dict(), x), expected)
    patients = torch.arange(5)
    found = PatientGradients(graph).clipped_sum(model.state_dict(), x, y, patients, 16, 2**24)
    reference = reference or loss or f.cross_entropy
    wanted = autograd_sum(model, graph.trainable, x, y, patients, 16, reference)
    np.testing.assert_allclose(found / 2**20, wanted, atol=1e-5, rtol=1e-4)


@pytest.mark.parametrize("name", MODELS)
def test_a_graph_computes_what_its_model_does(name):
    assert_matches_torch(*built(name))


FUNCTIONS = {
    **{
        layer.__name__: layer()
        for layer in (nn.ELU, nn.GELU, nn.Hardsigmoid, nn.Hardswish, nn.Hardtanh, nn.LeakyReLU)
    },
    **{
        layer.__name__: layer()
        for layer in (nn.LogSigmoid, nn.Mish, nn.PReLU, nn.ReLU6, nn.SELU, nn.Softplus, nn.Softsign)
    },
    "in place": lambda h: f.leaky_relu(h.mul_(2).sigmoid_() - 0.5, inplace=True),
    "arithmetic": lambda h: (1 - h) / (2 + h**2) + 2**h + (h * h + 1).rsqrt() + h.detach() // 0.3,
    "masks": lambda h: torch.where((h > 0) & ~(h > 0.5), h, -h).masked_fill(h < -1, 2),
    "slices": lambda h: torch.cat([h[:, 1::2], h[:, -1:], h[..., [0, -2]]], dim=-1),
    "chunks": lambda h: torch.stack(h.chunk(2, 1)[::-1], -1).flatten(1),
    "transposes": lambda h: h.view(2, 3).T.reshape(1, 2, 3).transpose(1, 2).reshape(1, 6),
    "products": lambda h: (h.T @ h).softmax(-1).sum(0)[None] + torch.einsum("bi,bj->bi", h, h),
    "moments": lambda h: (h - h.mean()) / h.std(1, keepdim=True) + h.var(unbiased=False),
    "norms": lambda h: f.normalize(h) + f.rms_norm(h, (6,)) + h.logsumexp(1),
    "extremes": lambda h: h - h.amax(1) + h.max(1).values + h.max() + h.min() * h.argmax(1),
    "padding": lambda h: f.pad(h[:, :3], (1, 2), value=0.5),
    "constants": lambda h: h + torch.arange(6.0).sin() + torch.zeros_like(h).add_(h),
    "detached": lambda h: h * h.detach(),
    "repeats": lambda h: h[:, :2].repeat(1, 3),
    "attention": lambda h: f.scaled_dot_product_attention(*[h.view(1, 3, 2)] * 3).view(1, 6),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_common_functions_are_translated(name):
    torch.manual_seed(0)
    assert_matches_torch(around(FUNCTIONS[name]), (6,))


RECURRENT = {
    "deep lstm": lambda: recurrent(nn.LSTM(2, 4, 2, bidirectional=True), 56),
    "projected lstm": lambda: recurrent(nn.LSTM(2, 4, bias=False, proj_size=3), 16),
    "gru": lambda: recurrent(nn.GRU(2, 4, 2, batch_first=True, bidirectional=True), 40),
    "gru without bias": lambda: recurrent(nn.GRU(2, 4, bias=False), 16),
    "tanh": lambda: recurrent(nn.RNN(2, 4), 16),
    "relu": lambda: recurrent(nn.RNN(2, 4, nonlinearity="relu"), 16),
    "learned start, each step a sequence": lambda: Custom(
        lambda m, x: m.a(x.view(3, 2, 1), m.start)[0][:, -1].mean(0, keepdim=True),
        a=nn.GRU(1, 3, batch_first=True),
        start=nn.Parameter(torch.randn(1, 3, 3)),
    ),
    "cells": lambda: Custom(
        lambda m, x: m.c(x[:, 2], m.b(x[:, 1], m.a(x[:, 0])[0])),
        a=nn.LSTMCell(2, 3),
        b=nn.GRUCell(2, 3),
        c=nn.RNNCell(2, 3),
    ),
}


@pytest.mark.filterwarnings("ignore:LSTM with projections")
@pytest.mark.parametrize("name", RECURRENT)
def test_recurrent_layers_give_autograds_gradients(name):
    torch.manual_seed(0)
    assert_matches_torch(RECURRENT[name](), (3, 2))


def test_dropout_between_recurrent_layers_is_traced():
    graph = trace(recurrent(nn.GRU(2, 4, 3, dropout=0.5), 24), (3, 2), 3)
    assert [getattr(node, "operation", "") for node in graph.training].count("dropout") == 2


def test_too_long_a_sequence_is_refused_with_a_remedy():
    with pytest.raises(WardsumError, match="shorten the sequence"):
        trace(recurrent(nn.LSTM(1, 1), 302), (300, 1), 3)


def hot(y):
    return f.one_hot(y, 3).float()


LOSSES = {
    "sum": nn.CrossEntropyLoss(WEIGHTS, reduction="sum", label_smoothing=0.2, ignore_index=1),
    "nll": lambda z, y: f.nll_loss(z.log_softmax(1), y),
    "soft": lambda z, y: f.cross_entropy(z, hot(y), WEIGHTS, label_smoothing=0.1),
    "indexed": lambda z, y: WEIGHTS[y] * f.cross_entropy(z, y, reduction="none"),
    "picked": lambda z, y: -z.log_softmax(1)[torch.arange(1), y].mean(),
    "focal": lambda z, y: -((1 - z.softmax(1)) ** 2 * z.log_softmax(1)).gather(1, y[:, None]),
    "logits": lambda z, y: f.binary_cross_entropy_with_logits(z, hot(y), pos_weight=WEIGHTS),
    "bce": lambda z, y: f.binary_cross_entropy(z.sigmoid(), hot(y)),
    "mse": lambda z, y: f.mse_loss(z, hot(y)) + f.l1_loss(z, hot(y)),
    "huber": lambda z, y: f.huber_loss(z, hot(y)) + f.smooth_l1_loss(z, hot(y)),
    "kl": lambda z, y: f.kl_div(z.log_softmax(1), hot(y), reduction="batchmean"),
}


@pytest.mark.parametrize("name", LOSSES)
def test_the_usual_losses_are_translated(name):
    assert_matches_torch(*built("logistic"), LOSSES[name])


def test_a_class_weight_survives_the_mean_over_one_row():
    summed = nn.CrossEntropyLoss(WEIGHTS, reduction="sum")
    assert_matches_torch(*built("logistic"), nn.CrossEntropyLoss(WEIGHTS), summed)


def test_the_graph_names_only_what_it_reads():
    model, shape = built("frozen")
    graph = trace(model, shape, 3)
    assert list(graph.trainable) == ["a.bias", "b.weight"]
    assert set(graph.state) == {"a.weight", "a.bias", "b.weight", "b.bias"}
    assert graph.operations == ["gather", "linear", "log_softmax", "neg", "reshape", "tanh"]


@pytest.mark.parametrize("layer", [nn.Dropout(0.25), nn.Dropout(0.25, True), nn.Dropout1d(0.25)])
def test_dropout_acts_in_training_alone(layer):
    model = Custom(lambda m, x: m.drop(m.a(x)[..., None])[..., 0], a=nn.Linear(1, 3), drop=layer)
    graph = trace(model, (1,), 3, lambda z, y: z.sum())
    x, patients = torch.ones(4000, 1), torch.arange(4000)
    total = PatientGradients(graph).clipped_sum(model.state_dict(), x, patients, patients, 4, 12)
    assert (total % 4 == 0).all()
    assert len(set(total[:3])) > 1
    np.testing.assert_allclose(total / 4 / 4000, 0.75, atol=0.045)
    torch.testing.assert_close(predict(graph, model.state_dict(), x), model.eval()(x))


def test_one_error_lists_every_problem_and_the_model_is_untouched():
    def forward(m, x):
        m.calls += 1
        m.last = m.last + x.mean()
        h = m.norm(m.a(x).view(1, 3, 2)).flatten(1)
        return m.b((h if h.sum() > 0 else -h).sort().values)

    model = Custom(forward, a=nn.Linear(6, 6), norm=nn.BatchNorm1d(3), b=nn.Linear(6, 3))
    model.register_buffer("calls", torch.zeros(()))
    model.register_buffer("last", torch.zeros(()))
    before = copy.deepcopy(model.eval().state_dict())
    with pytest.raises(WardsumError) as caught:
        trace(model, (6,), 3)
    for part in ("GroupNorm", "changes calls", "changes last", "torch.where", "sort cannot"):
        assert part in caught.value.cause
    torch.testing.assert_close(model.state_dict(), before)
    assert not model.training


def written_through_a_view(h):
    h[:, 0] = h[:, 1]
    return h


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda h: h * h.tolist()[0][0], "value in Python"),
        (lambda h: h * float(h.sum()), "value in Python"),
        (lambda h: h + h[h > 0].sum(), "depends on values"),
        (lambda h: h + torch.randn_like(h), "randn_like cannot be traced"),
        (lambda h: f.dropout(h), "training=self.training"),
        (written_through_a_view, "through a view"),
        (lambda h: h.view(5), "fails on one row"),
        (lambda h: h.expand(2, 6), r"logits of shape \(1, 3\)"),
    ],
)
def test_what_cannot_be_traced_is_named(function, message):
    with pytest.raises(WardsumError, match=message):
        trace(around(function), (6,), 3)
