"""Ordinary PyTorch at real sites, and what is refused before an owner is asked."""

from contextlib import nullcontext
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as f

import wardsum as ws
from tests.ward import Ward
from wardsum.errors import WardsumError
from wardsum.researcher.reporting.report import render
from wardsum.study.code import round_state
from wardsum.study.definition import load_study


@pytest.fixture(scope="module")
def ward(tmp_path_factory, site_sandbox):
    return Ward(tmp_path_factory.mktemp("ward"), site_sandbox, size=90)


def rehearsed(ward, **changes):
    return ward.submit(rehearse_in=lambda: nullcontext(ward.sandbox), **changes)


def trained(ward, **changes):
    submitted = rehearsed(ward, **{"evaluations": 1, **changes})
    for site in submitted.sites:
        site.approve(submitted.id)
    return submitted.run()


def refusal(ward, **changes):
    with pytest.raises(WardsumError) as error:
        rehearsed(ward, **changes)
    return str(error.value)


def quickly(model, data, round):
    ws.fit(model, data, round, learning_rate=0.1)


def by_binary_cross_entropy(model, data, round):
    optimizer = torch.optim.SGD(model.parameters(), lr=2)
    f.binary_cross_entropy_with_logits(model(data.x)[:, 0], data.y.float()).backward()
    optimizer.step()


def with_workers_and_one_row_over(model, data, round):
    pairs = torch.utils.data.TensorDataset(data.x, data.y)
    optimizer = torch.optim.Adam(model.parameters(), lr=0.2)
    options = {"num_workers": 2, "persistent_workers": True, "prefetch_factor": 4}
    for x, y in [*torch.utils.data.DataLoader(pairs, len(data) - 1, **options)] * 5:
        optimizer.zero_grad()
        f.cross_entropy(model(x), y).backward()
        optimizer.step()


@dataclass
class Settings:
    rate: float = 0.0


SETTINGS = Settings(0.1)


class Late(nn.Linear):
    learning_rate = 1e-9


Late.learning_rate = 0.1


class WithScratch(nn.Linear):
    penalty = 0

    def forward(self, x):
        self.penalty = self.weight.square().sum()
        return super().forward(x)


def normalised(inputs, outputs):
    return nn.Sequential(nn.BatchNorm1d(inputs), nn.Linear(inputs, outputs))


ORDINARY = {
    "one logit": (lambda i, o: nn.Linear(i, 1), by_binary_cross_entropy),
    "one flat logit": (lambda i, o: nn.Sequential(nn.Linear(i, 1), nn.Flatten(0)), quickly),
    "lazy": (lambda i, o: nn.Sequential(nn.LazyBatchNorm1d(), nn.LazyLinear(o)), quickly),
    "bfloat16": (lambda i, o: nn.Linear(i, o, dtype=torch.bfloat16), quickly),
    "workers and a batch of one": (normalised, with_workers_and_one_row_over),
    "dataclass": (nn.Linear, lambda m, d, r: ws.fit(m, d, r, learning_rate=SETTINGS.rate)),
    "spectral norm": (lambda i, o: nn.utils.spectral_norm(nn.Linear(i, o)), quickly),
    "late attribute": (Late, None),
    "scratch attribute": (WithScratch, quickly),
}


@pytest.mark.parametrize("case", ORDINARY)
def test_ordinary_pytorch_learns(ward, case):
    model, train = ORDINARY[case]
    assert trained(ward, model=model, train=train, scale=True).metrics.auc > 0.85


@pytest.mark.parametrize(("rows", "size", "sizes"), [(65, 32, [32, 33]), (1, 4, [1]), (0, 4, [])])
def test_a_row_left_over_joins_the_last_batch(rows, size, sizes):
    data = ws.Data(torch.zeros(rows, 1), torch.arange(rows), (), torch.ones(2), None, None)
    batches = [y.tolist() for _, y in data.batches(size)]
    assert list(map(len, batches)) == sizes
    assert sorted(row for batch in batches for row in batch) == list(range(rows))


class Counting(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.norm, self.out = nn.BatchNorm1d(inputs), nn.Linear(inputs, outputs)
        self.norm.requires_grad_(False)
        self.register_buffer("steps", torch.tensor(0, dtype=torch.int32))

    def forward(self, x):
        self.steps += self.training
        return self.out(self.norm(x))


def test_counters_and_a_frozen_layers_statistics_are_carried(ward):
    def train(model, data, round):
        ws.fit(model, data, round, epochs=20, batch_size=1000)

    weights = trained(ward, model=Counting, train=train).model.weights
    assert weights["steps"] == weights["norm.num_batches_tracked"] == 40
    assert abs(weights["norm.running_var"] - 1).min() > 0.01


class Tied(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.one, self.two = nn.Linear(inputs, outputs), nn.Linear(inputs, outputs)
        self.two.weight = self.one.weight

    def forward(self, x):
        return self.one(x) + self.two(x.tanh())


@pytest.mark.parametrize("privacy", [None, ws.DPSGD(epsilon=0.5)], ids=["plain", "noised"])
def test_tied_weights_are_saved_trained_under_every_name(ward, privacy):
    start = ward.plan(model=Tied, privacy=privacy).weights["one.weight"]
    weights = trained(ward, model=Tied, privacy=privacy).model.weights
    np.testing.assert_array_equal(weights["one.weight"], weights["two.weight"])
    assert abs(weights["two.weight"] - start).max() > 1e-3


class Recurrent(nn.Module):
    def __init__(self, inputs, outputs):
        super().__init__()
        self.rnn, self.out = nn.LSTM(1, 4, batch_first=True), nn.LazyLinear(1)

    def forward(self, x):
        return self.out(self.rnn(x.unsqueeze(-1))[0][:, -1])


@pytest.mark.parametrize("model", [Recurrent, ORDINARY["bfloat16"][0]], ids=["lstm", "bfloat16"])
@pytest.mark.slow
def test_dp_sgd_trains_them_too(ward, model):
    changes = {"model": model, "privacy": ws.DPSGD(epsilon=0.5)}
    start, result = ward.plan(**changes).weights, trained(ward, **changes)
    assert all((start[name] != tensor).any() for name, tensor in result.model.weights.items())


class Showing(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.register_buffer("shown", torch.zeros(()))
        self.register_buffer("mask", torch.ones(2, dtype=torch.bool))
        self.frozen = nn.Parameter(torch.zeros(1), requires_grad=False)
        self.calls, self.best, self.shift = torch.zeros(()), 1e9, 0

    def forward(self, x):
        return super().forward(x) + self.shift


def adding_up(model, data, round):
    round.state["total"] = round.state.get("total", 0) + 10**round.number
    model.shown.fill_(round.state["total"])


@pytest.mark.slow
def test_round_state_lasts_through_restarts_and_repeats_and_starts_afresh_in_each_fit(ward):
    # The ward opens each gate anew, and these updates outgrow their range, so rounds repeat.
    result = trained(ward, model=Showing, train=adding_up, rounds=3, folds=2)
    assert result.model.weights["shown"] == pytest.approx(1110, abs=0.1)


def test_round_state_holds_an_optimizer_exactly():
    model = nn.Linear(2, 2).bfloat16()
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(2).bfloat16()).sum().backward()
    optimizer.step()
    state = {"adam": optimizer.state_dict(), 3: (np.arange(2), float("inf"), None, "a")}
    content = round_state.to_bytes(state, 10_000)
    assert repr(round_state.from_bytes(content, torch.device("cpu"))) == repr(state)
    with pytest.raises(WardsumError, match="may keep 100"):
        round_state.to_bytes(state, 100)


RATES = {"rate": 0.1}


def many_faults(model, data, round):
    RATES["rate"] /= 10
    Showing.seen = True
    model.mask[0] = False
    model.frozen += 1
    round.state["model"] = model


def test_every_problem_is_listed_at_once_with_the_policies_own(ward):
    said = refusal(ward, model=Showing, train=many_faults, days=3000)
    expected = "RATES", "Showing.seen", "changes mask", "changes frozen", "keep a Showing", "days"
    assert [word for word in expected if word not in said] == []
    assert "Keep it in round.state" in said


def counting_calls(model, data, round):
    model.calls += 1


def keeping_the_best(model, data, round):
    model.best = min(model.best, data.x[0, 0].item())


def keeping_an_optimizer(model, data, round):
    if not hasattr(model, "optimizer"):
        model.optimizer = torch.optim.Adam(model.parameters())
    model(data.x).sum().backward()
    model.optimizer.step()


def slowing_down_later(model, data, round):
    if round.number == 4:
        model.learning_rate = 1e-5


def freezing_once(model, data, round):
    if round.number == 1:
        model.bias.requires_grad_(False)


def thawing_by_the_round(model, data, round):
    model.bias.requires_grad_(round.number > 1)
    quickly(model, data, round)


def shifting(model, data, round):
    model.shift = data.x[0, 0]


def failing(model, data, round):
    return 1 / (round.total - round.number)


class Projecting(nn.Linear):
    def __init__(self, inputs, outputs):
        super().__init__(inputs, outputs)
        self.projection = torch.randn(inputs, inputs)

    def forward(self, x):
        return super().forward(x @ self.projection)


REFUSED = {
    "makes model.projection at random": {"model": Projecting},
    "model.calls for a later round": {"train": counting_calls},
    "model.best for a later round": {"train": keeping_the_best},
    "model.optimizer for a later round": {"train": keeping_an_optimizer},
    "model.learning_rate for a later round": {"train": slowing_down_later, "rounds": 6},
    "model.shift, on which predictions depend": {"train": shifting},
    "bias.requires_grad for a later round": {"train": freezing_once},
    "returns another model": {"train": lambda model, data, round: nn.Linear(1, 1)},
    "at `return 1 / (round.total - round.number)`": {"train": failing, "rounds": 50},
    "noise has no round.state": {"train": adding_up, "privacy": ws.UpdateNoise(epsilon=1)},
    "changes steps": {"model": Counting, "privacy": ws.UpdateNoise(epsilon=1)},
    "Return logits": {"model": lambda i, o: nn.Sequential(nn.Linear(i, 1), nn.Sigmoid())},
    "where (129, 2) is needed": {"model": lambda i, o: nn.Linear(i, 3)},
}


@pytest.mark.parametrize("words", REFUSED)
def test_what_a_round_would_lose_is_refused(ward, words):
    assert words in refusal(ward, **{"model": Showing, "rounds": 3, **REFUSED[words]})


def test_what_is_set_anew_in_each_round_is_allowed(ward):
    assert rehearsed(ward, model=Showing, train=thawing_by_the_round, rounds=3)


def test_a_site_fails_a_round_whose_change_the_rehearsal_could_not_see(ward):
    def train(model, data, round):
        model.frozen += len(data) < 100

    with pytest.raises(Exception, match="crashed"):
        trained(ward, model=Showing, train=train)


def test_each_file_is_shown_filed_and_reported_as_a_file(ward, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "rates").mkdir()
    (tmp_path / "rates/größe.py").write_text("def rate():\n    return 0.125\n", encoding="utf-8")
    (tmp_path / "study.py").write_text(
        "import wardsum as ws\n"
        "class Net(ws.models.Logistic):\n"
        "    epochs = 1\n"
        "def train(model, data, round):\n"
        "    from rates.größe import rate\n"
        "    ws.fit(model, data, round, learning_rate=rate())\n"
        "study = ws.Study(name='files', dataset='clinic', label='ill', model=Net, train=train)\n",
        encoding="utf-8",
    )
    study = load_study(tmp_path / "study.py")
    result = trained(ward, model=study.model, train=study.train, name="files")
    (entry,) = [entry for entry in ward.site.inbox.entries() if entry.name == "files"]
    text = ward.site.review(entry.id).text()
    assert "Code in main.py\n" in text and "Code in rates/größe.py\n  | def rate():" in text
    (filed,) = ward.site.home.rglob(f"{entry.id}/code/rates/größe.py")
    assert filed.read_text() == result.manifest.files["rates/größe.py"]
    assert "rates/größe.py</summary><pre>def rate()" in render(result)
