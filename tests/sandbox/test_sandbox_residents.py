import threading
import time

import numpy as np
import psutil
import pytest

from wardsum.data.schema import Column
from wardsum.learning.outcomes.classes import Classes
from wardsum.learning.tensors import pack, unpack
from wardsum.sandbox import Limits, Sandbox, residents, supervisor
from wardsum.sandbox.wire import Kind, message
from wardsum.study.code.job import Job
from wardsum.study.code.source import Code

LIMITS = Limits(60, 2**30, 2**20)


@pytest.fixture(scope="module")
def sandbox(can_confine, workers):
    with Sandbox("staying_worker", import_paths=[workers]) as sandbox:
        yield sandbox


def run(sandbox, series, source="", limits=LIMITS, **options):
    code = f"import os\nresult = os.getpid()\n{source}"
    return sandbox.run({"source": code.encode()}, limits, series=series, **options)


def process(*arguments, **options):
    return int(run(*arguments, **options).output)


def eventually(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


def test_only_runs_of_one_series_share_a_child(sandbox):
    one, other = object(), object()
    children = [process(sandbox, series) for series in (one, other, None, None, one, other)]
    assert children[:2] == children[4:]
    assert len(set(children)) == 4


def test_each_run_has_its_own_input_output_and_log(sandbox):
    series = object()
    for text in ("a long first answer", "short", "other"):
        outcome = run(sandbox, series, f"print({text!r}); result = b{text!r}")
        assert (outcome.output.decode(), outcome.log) == (text, f"{text}\n")


@pytest.mark.parametrize("source", ["os.leave = 1", "open('note', 'w').close()", "1 / 0"])
def test_a_child_that_is_no_longer_as_new_is_ended(sandbox, source):
    first = process(sandbox, series := object())
    run(sandbox, series, source)
    assert process(sandbox, series) != first


def test_a_run_does_not_fail_for_what_befell_its_used_child(sandbox):
    once = "assert not hasattr(os, 'mark'); os.mark = 1"
    first = process(sandbox, series := object(), once)
    second = process(sandbox, series, once)
    assert second != first
    psutil.Process(second).kill()
    assert process(sandbox, series) != second


@pytest.mark.parametrize(
    "change",
    [{"limits": Limits(60, 2**29, 2**20)}, {"source": "#" * 2**15}],
    ids=["limits", "size"],
)
def test_a_run_that_does_not_fit_the_child_gets_another(sandbox, change):
    assert process(sandbox, series := object()) != process(sandbox, series, **change)


@pytest.mark.parametrize(("series", "sealed_after"), [(None, None), ("shards", [])])
def test_a_child_cannot_make_itself_stay(sandbox, series, sealed_after):
    claim = f"import os; os.mark = 1; os.write(3, {message(Kind.STAYING)!r}); os.read(3, 1)"
    asking = "import os; result = hasattr(os, 'mark')"
    for source, answer in [(claim, b""), (asking, b"False")]:
        parts = {"source": source.encode()}
        assert sandbox.run(parts, LIMITS, series=series, sealed_after=sealed_after).output == answer


def test_a_waiting_child_is_stopped_and_ends_with_its_study(sandbox):
    child = psutil.Process(process(sandbox.until(stop := threading.Event()), object()))
    eventually(lambda: child.status() == psutil.STATUS_STOPPED)
    stop.set()
    eventually(lambda: not child.is_running())


def test_a_series_that_is_ended_gives_up_its_child(sandbox):
    first = process(sandbox, series := object())
    sandbox.end_series(series)
    assert process(sandbox, series) != first


def test_a_child_stays_only_so_long_and_only_if_there_is_room(sandbox, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(supervisor, "STAY_SECONDS", 0.2)
        child = process(sandbox, object())
    eventually(lambda: not psutil.pid_exists(child))
    monkeypatch.setattr(residents, "_ROOM_BYTES", 2**20)
    assert process(sandbox, series := object()) != process(sandbox, series)


def test_a_later_run_is_confined_and_limited_like_the_first(sandbox, tmp_path):
    (secret := tmp_path / "secret").write_text("a record")
    for source, failure in [(f"open({str(secret)!r})", "crashed"), ("bytes(2**31)", "over-limit")]:
        process(sandbox, series := object())
        assert run(sandbox, series, source).failure == failure


STUDY = """
import os, warnings
import torch
import wardsum as ws
from torch import nn

def model(inputs, outputs):
    return nn.Sequential(ws.models.Linear(inputs, 2), nn.ReLU(), nn.Linear(2, outputs))

def train(model, data, round):
    seen = {}
    ws.fit(model, data, round, momentum=0.9)
    print(os.getpid(), seen)
"""
# Each reads something that it then changes, outside the code's own globals.
TRACES = [
    "getattr(torch, 'mark', 0); torch.mark = 1",
    "ws.models.Linear.learning_rate; ws.models.Linear.learning_rate /= 2",
    "nn.functional.relu.__name__; nn.functional.relu = nn.functional.silu",
    "type(model[1]).forward.__name__; type(model[1]).forward = lambda self, x: x",
    "torch.get_default_dtype(); torch.set_default_dtype(torch.float64)",
    "os.getenv('MARK'); os.environ.update(MARK='1')",
    "len(warnings.filters); warnings.simplefilter('ignore')",
    "float(torch.tensor(1e-38) / 4); torch.set_flush_denormal(True)",
    "0; import pandas as p; seen = p.get_option('max_colwidth'); p.set_option('max_colwidth', 9)",
    # After this, torch refuses to say what the precision is.
    "0; torch.backends.cuda.matmul.fp32_precision = 'tf32'",
]


def two_rounds(sandbox, statements, shared=(True, True)):
    """Each one's process, what it saw, and its weights."""
    job = Job(
        action="build",
        code=Code(source=STUDY.format(statements), model="model", train="train"),
        input_shape=(3,),
        outcome=Classes(column=Column(name="y", kind="category", levels=("a", "b"))),
        seed=1,
    )
    rows = {"x": np.eye(3, dtype="f"), "y": np.array([0, 1, 1]), "class_weights": np.ones(2, "f")}
    parts = {"weights": pack({}), "rows": pack(rows)}
    parts["weights"] = sandbox.run(parts | {"job": job.to_bytes()}, LIMITS).output
    parts["job"] = job.changed(action="train", tensors=tuple(unpack(parts["weights"]))).to_bytes()
    sandbox._servers.current.residents.clear()  # Other tests' children may fill the room.
    series = object()
    outcomes = [sandbox.run(parts, LIMITS, series=series if each else None) for each in shared]
    assert all(outcome.output for outcome in outcomes), outcomes
    return zip(*((*each.log.split(maxsplit=1), each.output) for each in outcomes), strict=True)


def test_ordinary_rounds_share_a_process_and_start_afresh(can_confine, site_sandbox):
    assert all(first == second for first, second in two_rounds(site_sandbox, "torch.rand(1)"))


@pytest.mark.parametrize("statements", TRACES)
def test_a_round_never_sees_what_the_last_one_did_to_a_library(
    can_confine, site_sandbox, statements
):
    _, seen, weights = two_rounds(site_sandbox, statements)
    assert seen[0] == seen[1]
    assert weights[0] == weights[1]


def test_a_library_that_draws_as_it_loads_leaves_the_seed_alone(can_confine, site_sandbox):
    drawing = "0; import random, rich.style; seen = random.random()"
    _, seen, _ = two_rounds(site_sandbox, drawing, shared=(True, False))
    assert seen[0] == seen[1]
