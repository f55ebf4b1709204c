"""Ordinary training code works confined."""

from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest

TRAINING = """
    import torch
    from torch import nn
    torch.set_num_threads(4)
    assert (torch.ones(400, 400) @ torch.ones(400, 400)).sqrt().mean() == 20
    model = nn.Sequential(
        nn.Conv2d(1, 8, 3), nn.GroupNorm(2, 8), nn.ReLU(), nn.Flatten(), nn.Linear(8 * 36, 2)
    )
    x = torch.randn(64, 1, 8, 8)
    y = (x.mean((1, 2, 3)) > 0).long()
    loss = lambda: nn.functional.cross_entropy(model(x), y).item()
    before = loss()
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.003)
    rows = torch.utils.data.TensorDataset(x, y)
    for _ in range(20):
        for inputs, labels in torch.utils.data.DataLoader(rows, batch_size=32, shuffle=True):
            optimizer.zero_grad()
            nn.functional.cross_entropy(model(inputs), labels).backward()
            optimizer.step()
    gradients = torch.func.vmap(torch.func.grad(lambda row: (row**2).sum()))(x)
    result = loss() < before and torch.allclose(gradients, 2 * x)
"""


@pytest.fixture(
    params=["with_torch", pytest.param("torch_under_seccomp_alone", marks=pytest.mark.slow)]
)
def any_host(request):
    return request.getfixturevalue(request.param)


@pytest.mark.parametrize(("sealed_after", "threads"), [(None, 1), (None, 3), ([], 3)])
def test_torch_trains_without_complaint(any_host, sealed_after, threads):
    outcome = any_host(TRAINING, sealed_after=sealed_after, limits={"threads": threads})
    assert (outcome.output, outcome.log) == (b"True", ""), outcome.log


@pytest.mark.parametrize(("sealed_after", "used"), [(None, "[3, 3, 2]"), ([], "[1, 1, 1]")])
def test_torch_has_the_threads_granted_and_no_more(any_host, sealed_after, used):
    source = """
        import torch
        result = [torch.get_num_threads()]
        for count in (64, 2):
            torch.set_num_threads(count)
            result.append(torch.get_num_threads())
    """
    assert any_host.result(source, sealed_after=sealed_after, limits={"threads": 3}) == used


def test_a_result_does_not_depend_on_what_runs_beside_it(with_torch):
    source = """
        import torch
        torch.manual_seed(0)
        layer, x = torch.nn.Conv2d(3, 8, 3), torch.randn(32, 3, 32, 32)
        layer(x).square().sum().backward()
        result = layer.weight.grad.numpy().tobytes().hex()
    """
    run = partial(with_torch.result, limits={"threads": 4})
    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(run, [source] * 4)) == {run(source)}


def test_many_threads_fit_beside_a_small_memory_limit(with_torch):
    source = "import torch; x = torch.ones(2000, 500); result = (x @ x.T).sum().item() > 0"
    assert with_torch.result(source, limits={"threads": 64, "memory_bytes": 2**27}) == "True"


@pytest.mark.parametrize("sealed_after", [None, []])
def test_a_data_loaders_workers_run_inside_the_process(with_torch, sealed_after):
    source = """
        from torch.utils.data import DataLoader
        loader = DataLoader(range(6), 3, False, None, None, 4, persistent_workers=True, timeout=9)
        result = [batch.tolist() for batch in loader]
    """
    assert with_torch.result(source, sealed_after=sealed_after) == "[[0, 1, 2], [3, 4, 5]]"


@pytest.mark.slow
def test_every_bundled_image_network_is_built_without_landlock(torch_under_seccomp_alone):
    pytest.importorskip("transformers")
    source = """
        import torch
        from wardsum.learning.models import vision
        for network in vision.ImageNetModel.__subclasses__():
            network((3, 32, 32), 2).eval()(torch.zeros(1, 3, 32, 32))
    """
    torch_under_seccomp_alone.result(source)


SCIENCE = """
    import numpy, pandas, scipy.stats, sklearn.cluster, sklearn.ensemble, sklearn.linear_model
    x = numpy.random.default_rng(0).normal(size=(80, 3))
    y = x[:, 0] > 0
    frame = pandas.DataFrame(x).assign(y=y)
    assert frame.groupby('y').mean().shape == (2, 3)
    assert scipy.stats.ttest_1samp(x[:, 0], 5).pvalue < 0.01
    assert numpy.linalg.svd(x)[1].shape == numpy.fft.fft(x[0]).shape
    assert len(set(sklearn.cluster.KMeans(2).fit_predict(x))) == 2
    models = sklearn.linear_model.LogisticRegression(), sklearn.ensemble.RandomForestClassifier(5)
    result = all(model.fit(x, y).score(x, y) > 0.9 for model in models)
"""


@pytest.mark.parametrize(
    "sealed_after",
    [None, ["scipy.stats", "sklearn.cluster", "sklearn.ensemble", "sklearn.linear_model"]],
)
def test_scientific_libraries_load_on_demand(any_host, sealed_after):
    outcome = any_host(SCIENCE, sealed_after=sealed_after)
    assert (outcome.output, outcome.log) == (b"True", ""), outcome.log


@pytest.mark.parametrize(
    "call",
    [
        "repr(torch.ones(2))",
        "torch.save(torch.ones(2), io.BytesIO())",
        "repr(frame), frame.to_dict(), frame.to_csv(), frame.describe()",
        "pandas.crosstab(frame.age, frame.sex), frame.sex.str.upper()",
        "numpy.polynomial.Polynomial([1]), numpy.char.upper('a')",
        "ws.training_function, ws.Data, ws.Round, ws.fit, ws.models",
    ],
)
def test_everyday_calls_need_no_file_when_sealed(with_torch, call):
    setting = """
        import io, numpy, pandas, torch, wardsum as ws
        frame = pandas.DataFrame({'age': [50, 60], 'sex': ['f', 'm']})
    """
    with_torch.result(f"{setting}    {call}", sealed_after=[])


def test_syft_finds_the_rows(with_torch):
    source = """
        import pathlib, pandas, syft
        from wardsum.syftbox.scratch import offer_rows
        offer_rows(pathlib.Path.cwd(), 'a@example.org', 'heart', pandas.DataFrame({'age': [50]}))
        result = pandas.read_csv(syft.resolve_dataset_file_path('heart')).age.tolist()
    """
    assert with_torch.result(source) == "[50]"


def test_checkpoints_work(with_torch):
    source = """
        import tempfile, torch
        with tempfile.NamedTemporaryFile() as file:
            torch.save(torch.ones(3), file.name)
            result = torch.load(file.name).sum().item()
    """
    assert with_torch.result(source) == "3.0"


@pytest.mark.parametrize("draw", ["numpy.random.rand()", "torch.rand(4).tolist()"])
def test_each_child_is_reseeded(with_torch, draw):
    source = f"import numpy, torch; result = {draw}"
    assert with_torch.result(source) != with_torch.result(source)


def test_torch_out_of_memory_is_over_the_limit(with_torch):
    assert with_torch("import torch; torch.empty(2**30)").failure == "over-limit"
