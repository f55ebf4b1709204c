import math

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as f

from tests.privacy.zoo import MODELS, Custom, around, autograd_sum, built, rows
from wardsum.errors import WardsumError
from wardsum.privacy.clipping import rounding_slack
from wardsum.privacy.gradients import PADDING, PatientGradients
from wardsum.privacy.graph import backward, run
from wardsum.privacy.graph.backward import RowGradients
from wardsum.privacy.graph.run import CHUNK_ROWS, padded, predict, steady_arithmetic
from wardsum.privacy.graph.spec import Call
from wardsum.privacy.graph.specimen import specimen
from wardsum.privacy.graph.trace import trace

STEPS = 2**24
PATHS = ("residual", "cnn")
WEIGHTED = nn.CrossEntropyLoss(torch.tensor([0.5, 2.0, 4.0]), reduction="sum")


@pytest.fixture(params=[0, math.inf], ids=["by patient", "by chunk"])
def either_way(request, monkeypatch):
    monkeypatch.setattr("wardsum.privacy.gradients._FEW_WEIGHTS", request.param)


def summer(model, shape, loss=None):
    gradients, state = PatientGradients(trace(model, shape, 3, loss)), model.state_dict()

    def clipped_sum(x, y, patients, clip=1.0, steps=STEPS):
        return gradients.clipped_sum(state, x, y, patients, clip, steps)

    return clipped_sum


def shuffled_patients(*counts):
    patients = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts)) * 7
    return patients[torch.randperm(len(patients), generator=torch.Generator().manual_seed(0))]


def assert_matches_autograd(name, patients, clip, loss=f.cross_entropy):
    model, shape = built(name)
    x, y = rows(len(patients), shape)
    found = summer(model, shape, loss)(x, y, patients, clip) * clip / STEPS
    names = trace(model, shape, 3).trainable
    # In float32, a near tie in a pooling window can go either way.
    wanted = autograd_sum(model.double(), names, x.double(), y, patients, clip, loss)
    np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=2e-6 * np.abs(wanted).max() + 1e-6)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.usefixtures("either_way")
def test_each_patients_mean_gradient_is_clipped(name):
    assert_matches_autograd(name, shuffled_patients(1, 1, 1, 2, 3, 5), 0.1, WEIGHTED)


@pytest.mark.parametrize("name", PATHS)
@pytest.mark.parametrize("clip", [0.01, 2.0])
@pytest.mark.usefixtures("either_way")
def test_patients_may_span_chunks(name, clip):
    counts = (*[1] * (CHUNK_ROWS + 1), 2 * CHUNK_ROWS + 3, 40, 40, CHUNK_ROWS)
    assert_matches_autograd(name, shuffled_patients(*counts), clip)


@pytest.mark.parametrize(
    ("name", "general"),
    [
        ("rdbn", set()),
        ("mlp", set()),
        ("tied", {"0.weight"}),
        ("twice", {"a.weight", "a.bias"}),
        ("positions", {"a.weight", "a.bias"}),
        ("penalised", {"a.weight"}),
        ("embedding", {"a.weight"}),
    ],
)
def test_only_a_linear_layer_used_once_takes_one_pass(name, general):
    graph = trace(*built(name), 3)
    assert graph.trainable.keys() - RowGradients(graph).one_pass.keys() == general


@pytest.mark.parametrize("name", PATHS)
@pytest.mark.parametrize("filler", [0, 1e30, math.nan])
def test_padding_adds_exactly_nothing(name, filler):
    model, shape = built(name)
    clipped_sum = summer(model, shape)
    patients = torch.cat([shuffled_patients(1, 1, 1, 4), torch.full((70,), PADDING)])
    x, y = rows(len(patients), shape)
    x[7:] = filler
    expected = clipped_sum(x[:7], y[:7], patients[:7])
    assert expected.any()
    np.testing.assert_array_equal(clipped_sum(x, y, patients), expected)
    assert not clipped_sum(x[7:], y[7:], patients[7:]).any()
    assert not clipped_sum(x[:0], y[:0], patients[:0]).any()


@pytest.mark.parametrize("name", PATHS)
def test_padding_takes_the_same_operations_as_patients(name):
    model, shape = built(name)
    clipped_sum, (x, y) = summer(model, shape), rows(70, shape)

    def operations(real):
        patients = torch.arange(70).masked_fill(torch.arange(70) >= real, PADDING)
        with torch.profiler.profile(record_shapes=True) as profile:
            clipped_sum(x, y, patients)
        # Only the table of patients' numbers, which is flat, may differ in size.
        return [
            (event.name, event.input_shapes)
            for event in profile.events()
            if any(len(shape) > 1 for shape in event.input_shapes)
        ]

    assert operations(0) == operations(30) == operations(70) != []


@pytest.mark.parametrize("name", PATHS)
@pytest.mark.parametrize("own_rows", [1, 3, CHUNK_ROWS + 1])
@pytest.mark.parametrize("poison", [math.nan, math.inf])
@pytest.mark.usefixtures("either_way")
def test_a_non_finite_gradient_zeroes_that_patient_alone(name, own_rows, poison):
    model, shape = built(name)
    clipped_sum = summer(model, shape)
    patients = shuffled_patients(own_rows, 1, 1, 2, 4)
    x, y = rows(len(patients), shape)
    x[(patients == 0).nonzero()[0]] = poison
    others = patients != 0
    expected = clipped_sum(x[others], y[others], patients[others])
    assert expected.any()
    np.testing.assert_allclose(clipped_sum(x, y, patients), expected, atol=1)


@pytest.mark.parametrize("name", PATHS)
@pytest.mark.parametrize("counts", [[], [1, 1], [2, 3]])
@pytest.mark.usefixtures("either_way")
def test_no_sum_keeps_what_its_memory_held(name, counts, monkeypatch):
    model, shape = built(name)
    patients = torch.arange(len(counts)).repeat_interleave(torch.tensor(counts, dtype=torch.int64))
    clipped_sum, (x, y) = summer(model, shape), rows(len(patients), shape)
    expected, empty = clipped_sum(x, y, patients), torch.empty
    monkeypatch.setattr(torch, "empty", lambda *size, **kind: empty(*size, **kind).fill_(math.nan))
    np.testing.assert_array_equal(clipped_sum(x, y, patients), expected)
    assert expected.any() == bool(counts)


MIXERS = {
    "centred": lambda h: h - 0.5 * h.mean(0),
    "largest": lambda h: h * h.amax(0),
    "first row": lambda h: h + h[:1],
    "attention": lambda h: (h @ h.T).softmax(-1) @ h,
    "counted": lambda h: h * len(h),
}


@pytest.mark.parametrize("name", MIXERS)
def test_a_model_that_mixes_rows_sees_only_its_own(name):
    torch.manual_seed(0)
    model, (x, y), patients = around(MIXERS[name]), rows(9, (6,)), torch.arange(9)
    assert not torch.allclose(model(x)[1:2], model(x[1:2]))
    clipped_sum = summer(model, (6,))
    alone = sum(clipped_sum(x[row], y[row], patients[row]) for row in patients.split(1))
    np.testing.assert_allclose(clipped_sum(x, y, patients), alone, atol=5)
    graph, state = trace(model, (6,), 3), model.state_dict()
    assert predict(graph, state, x)[1:].equal(predict(graph, state, x[1:]))


def last_bits_loss(logits, y):
    magnified = logits.detach() * 2**22
    return (logits * (magnified - magnified.floor() - 0.5)).sum()


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("own_rows", [1, 70])
def test_one_patient_moves_the_sum_by_the_sensitivity_at_most(name, own_rows):
    """Other patients change place in their chunks, and this loss magnifies any rounding."""
    model, shape = built(name)
    clipped_sum = summer(model, shape, last_bits_loss)
    patients = shuffled_patients(own_rows, *[1] * 70, 3, 5)
    x, y = rows(len(patients), shape)
    others = patients != 0
    x[~others] *= 1000
    moved = clipped_sum(x, y, patients, 0.01) - clipped_sum(
        x[others], y[others], patients[others], 0.01
    )
    assert np.linalg.norm(moved) <= STEPS + rounding_slack(len(moved))


@pytest.mark.usefixtures("either_way")
def test_a_patients_sum_rounds_alike_wherever_a_chunk_ends():
    """Huge gradients that cancel leave a remainder that depends on the order of adding."""
    clipped_sum = summer(nn.Linear(1, 3), (1,), lambda logits, y: logits.sum())
    own = torch.tensor([1, 1e30, 2, -1e30, 4, 1e30, 8, -1e30, 16, 32])

    def beside(others):
        x, y = torch.cat([torch.zeros(others), own])[:, None], torch.zeros(others + 10).long()
        patients = (torch.arange(len(x)) >= others).long()
        return clipped_sum(x, y, patients, 100)[:3].tolist()

    alone = beside(0)
    assert all(beside(others) == alone for others in range(CHUNK_ROWS - 10, CHUNK_ROWS + 1))
    assert any(alone)


def test_a_small_model_takes_as_many_operations_however_rows_are_grouped():
    model, shape = built("logistic")
    clipped_sum, (x, y) = summer(model, shape), rows(240, shape)

    def products(own_rows):
        with torch.profiler.profile() as profile:
            clipped_sum(x, y, torch.arange(240) // own_rows)
        return sum(event.name == "aten::addmv_" for event in profile.events())

    assert 0 < products(2) == products(3) == products(40) < 20


def assert_same_at_any_place(gradients, state, x, y):
    with steady_arithmetic():
        before, after = gradients(state, x, y), gradients(state, x[3:], y[3:])
    for first, second in zip(before, after, strict=True):
        assert first.left[3:].equal(second.left)
        assert first.right is None or first.right[3:].equal(second.right)


@pytest.mark.parametrize(
    ("width", "usual_rows", "size"), [(5, 0, 64), (5, 1000, 128), (2**12, 0, 32), (2**12, 1000, 64)]
)
def test_a_rows_gradient_is_the_same_to_the_bit_at_any_place(width, usual_rows, size):
    """This uses every operation, in every size of chunk."""
    graph = specimen()
    spare = Call(operation="expand", inputs=(1,), options={"size": (width, 16)})
    *nodes, last = (
        node.model_copy(update={"options": {"p": 0.0}}) if "'dropout'" in repr(node) else node
        for node in graph.training
    )
    gradients = RowGradients(
        graph.model_copy(update={"training": (*nodes, spare, last)}), usual_rows
    )
    assert gradients.size == size
    torch.manual_seed(0)
    state = {name: torch.rand(shape) + 0.5 for name, shape in graph.state.items()}
    x, y = rows(gradients.size, graph.input_shape)
    assert_same_at_any_place(gradients, state, x.abs(), y)


@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("usual_rows", [0, 1000])
def test_a_models_gradients_are_the_same_at_any_place(name, usual_rows):
    model, shape = built(name)
    gradients = RowGradients(trace(model, shape, 3), usual_rows)
    assert_same_at_any_place(gradients, model.state_dict(), *rows(gradients.size, shape))


@pytest.mark.parametrize("shared_image", [False, True])
@pytest.mark.parametrize(
    ("side", "outputs", "groups"), [(1, 3, 1), (1, 7, 7), (3, 3, 1), (3, 7, 7)]
)
def test_small_convolutions_are_the_same_at_any_place(shared_image, side, outputs, groups):
    def forward(m, x):
        return (m.a(image if shared_image else x)[:, :3] * x[:, :3]).sum((2, 3))

    torch.manual_seed(0)
    shape = (7, 13, 13)
    layer = nn.Conv2d(7, outputs, side, padding=side // 2, groups=groups)
    image, model = torch.randn(1, *shape), Custom(forward, a=layer)
    gradients = RowGradients(trace(model, shape, 3))
    assert_same_at_any_place(gradients, model.state_dict(), *rows(gradients.size, shape))


@pytest.mark.parametrize("training", [True, False])
def test_rows_take_their_places_at_random(training, monkeypatch):
    model, shape = built("logistic")
    graph, orders = trace(model, shape, 3), []
    x, y = rows(CHUNK_ROWS, shape)

    def watched(chunk, size):
        if chunk.shape == x.shape:
            orders.append(tuple(chunk[:, 0].tolist()))
        return padded(chunk, size)

    monkeypatch.setattr(backward if training else run, "padded", watched)
    for _ in range(2):
        torch.manual_seed(0)
        if training:
            summer(model, shape)(x, y, torch.arange(len(x)))
        else:
            predict(graph, model.state_dict(), x)
    assert orders[0] != orders[1]
    assert sorted(orders[0]) == sorted(orders[1])


def test_heavy_rows_run_one_at_a_time():
    def forward(m, x):
        return m.a(x) * x[:, :1].expand(1, 2**20).amax()

    model, patients = Custom(forward, a=nn.Linear(6, 3)), shuffled_patients(1, 3)
    assert RowGradients(trace(model, (6,), 3)).size == 1
    x, y = rows(4, (6,))
    wanted = autograd_sum(model, ["a.weight", "a.bias"], x, y, patients, 1)
    np.testing.assert_allclose(summer(model, (6,))(x, y, patients) / STEPS, wanted, atol=1e-5)


def test_the_sensitivity_counts_rounding():
    model = Custom(
        lambda m, x: (m.w * x).sum(1, True).expand(1, 3), w=nn.Parameter(torch.ones(100))
    )
    clipped_sum = summer(model, (100,), lambda z, y: z[0, 0])
    # In steps, each coordinate goes from 0.49 to 1.59, and rounds from 0 to 2.
    x, patients = torch.tensor([[0.49 / 11], [5.0]]).expand(2, 100), torch.arange(2)
    sums = [clipped_sum(x[:n], patients[:n], patients[:n], steps=11) for n in (1, 2)]
    assert 11 + 8 < np.linalg.norm(sums[1] - sums[0]) <= 11 + rounding_slack(100)


def test_indices_out_of_range_are_clamped():
    model = Custom(lambda m, x: m.a(x.long()).sum(1), a=nn.Embedding(4, 3))
    clipped_sum, patients = summer(model, (2,)), torch.arange(2)
    wild = clipped_sum(torch.tensor([[-5, 1e30], [math.nan, 2]]), torch.tensor([9, -1]), patients)
    tame = clipped_sum(torch.tensor([[0.0, 3], [0, 2]]), torch.tensor([2, 0]), patients)
    np.testing.assert_array_equal(wild, tame)


@pytest.mark.unseeded
def test_no_seed_reaches_dropout():
    model = nn.Sequential(nn.Dropout(), nn.Linear(6, 3))
    clipped_sum, (x, y) = summer(model, (6,)), rows(20, (6,))

    def seeded():
        torch.manual_seed(0)
        np.random.seed(0)
        return clipped_sum(x, y, torch.arange(20))

    assert (seeded() != seeded()).any()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"clip": math.nan}, "Cannot clip"),
        ({"steps": STEPS + 1}, "Cannot clip"),
        ({"x": torch.ones(2, 5)}, "takes rows of shape"),
        ({"y": torch.ones(3)}, "Give each row a label"),
        ({"state": {"weight": torch.ones(3, 5)}}, r"(?s)'weight' must .*'bias' must"),
    ],
)
def test_bad_arguments_are_refused(change, message):
    model, shape = built("logistic")
    x, y = rows(2, shape)
    good = {"state": model.state_dict(), "x": x, "y": y, "patients": y, "clip": 1, "steps": 1}
    with pytest.raises(WardsumError, match=message):
        PatientGradients(trace(model, shape, 3)).clipped_sum(**good | change)
