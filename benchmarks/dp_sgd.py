"""A DP-SGD step, and a site's whole round, against the fastest of Opacus's modes.

A step has 64 rows, and includes noise and Adam. It is timed in processor time. A round is one step
on all of a site's 1,500 patients, timed by the clock. Wardsum's goes through a real gate, with its
sandbox, padding, deadline and record. Opacus's is the step alone, in its best size of pieces.

Both sides use one thread and the same optimiser. Wardsum's noise is secure. Opacus's secure mode
needs torchcsprng, which no longer installs, so its "secure" figures are a lower bound: that mode's
sampler, which adds four draws to hide the low bits, on torch's ordinary generator.
"""

import argparse
import copy
import math
import statistics
import tempfile
import time
import warnings
from collections.abc import Callable, Collection
from pathlib import Path
from typing import Any

import torch
from opacus import PrivacyEngine
from threadpoolctl import threadpool_limits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

import wardsum as ws
from benchmarks._one_site import timed_rounds
from wardsum.data.schema import Column, Schema
from wardsum.data.schema.mock import mock_table
from wardsum.learning.models import CNN, RDBN
from wardsum.privacy import noise
from wardsum.privacy.clipping import rounding_slack
from wardsum.privacy.gradients import PatientGradients
from wardsum.privacy.graph.trace import trace
from wardsum.sandbox import Sandbox
from wardsum.sandbox.choosing import own_sandbox

BATCH, CLIP, MULTIPLIER, STEPS = 64, 1.0, 1.0, 2**20
MODES = ("hooks", "functorch", "ew", "ghost")
# The secure sampler adds the same work to every mode, so only the contenders are timed with it.
SECURE_MODES = {"ew_secure": "ew", "ghost_secure": "ghost"}

PATIENTS, PIECES, ROUNDS = 1500, (64, 256), 5

Step = Callable[[Tensor, Tensor], None]


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--repeats", type=int, default=3, help="turns that each side takes")


def adam(model: nn.Module) -> torch.optim.Optimizer:
    return torch.optim.Adam([p for p in model.parameters() if p.requires_grad], fused=True)


def wardsum_step(model: nn.Module, shape: tuple[int, ...], classes: int) -> Step:
    graph = trace(model, shape, classes)
    gradients, state, optimiser = PatientGradients(graph), model.state_dict(), adam(model)
    sizes = [math.prod(shape) for shape in graph.trainable.values()]
    flat = torch.zeros(sum(sizes))
    for name, part in zip(graph.trainable, flat.split(sizes), strict=True):
        model.get_parameter(name).grad = part.view(graph.trainable[name])
    sigma = MULTIPLIER * (STEPS + rounding_slack(len(flat)))

    def step(x: Tensor, y: Tensor) -> None:
        total = gradients.clipped_sum(state, x, y, torch.arange(len(x)), CLIP, STEPS)
        total += noise.gaussian(sigma, len(total))
        flat.copy_(torch.from_numpy(total)).mul_(CLIP / STEPS / BATCH)
        optimiser.step()

    return step


def opacus_step(model: nn.Module, mode: str, *, secure: bool = False, piece: int = 0) -> Step:
    criterion: Any = nn.CrossEntropyLoss()
    private = PrivacyEngine().make_private(
        module=model,
        optimizer=adam(model),
        criterion=criterion,
        data_loader=DataLoader(TensorDataset(torch.zeros(10 * BATCH)), batch_size=BATCH),
        noise_multiplier=MULTIPLIER,
        max_grad_norm=CLIP,
        poisson_sampling=False,
        grad_sample_mode=mode,
    )
    module, optimiser = private[:2]
    optimiser.secure_mode = secure
    if mode == "ghost":
        criterion = private[2]

    def step(x: Tensor, y: Tensor) -> None:
        pieces = list(zip(x.split(piece), y.split(piece), strict=True)) if piece else [(x, y)]
        for number, (rows, labels) in enumerate(pieces, 1):
            # As Opacus's BatchMemoryManager does, so that noise is added once.
            optimiser.signal_skip_step(number < len(pieces))
            optimiser.zero_grad(set_to_none=True)
            criterion(module(rows), labels).backward()
            optimiser.step()

    return step


def milliseconds(step: Step, batches: list[tuple[Tensor, Tensor]]) -> float:
    start = time.process_time()
    for x, y in batches:
        step(x, y)
    return 1000 * (time.process_time() - start) / len(batches)


def compare(
    model: nn.Module, shape: tuple[int, ...], classes: int, sizes: list[int], repeats: int
) -> dict[str, float]:
    batches = [(torch.randn(size, *shape), torch.randint(classes, (size,))) for size in sizes]
    steps = {"wardsum": wardsum_step(copy.deepcopy(model), shape, classes)}
    steps |= {mode: opacus_step(copy.deepcopy(model), mode) for mode in MODES}
    steps |= {
        name: opacus_step(copy.deepcopy(model), mode, secure=True)
        for name, mode in SECURE_MODES.items()
    }
    for step in steps.values():
        milliseconds(step, batches)
    turns = [
        {name: milliseconds(step, batches) for name, step in steps.items()} for _ in range(repeats)
    ]
    return {name: round(statistics.median(turn[name] for turn in turns), 2) for name in steps}


def compare_rounds(
    factory: Callable[..., nn.Module],
    shape: tuple[int, ...],
    classes: int,
    mode: str,
    sandbox: Sandbox,
) -> dict[str, float]:
    label = Column(name="label", kind="category", levels=tuple(map(str, range(classes))))
    if len(shape) == 1:
        inputs = (Column(name=f"x{n}", kind="number", bounds=(-1, 1)) for n in range(shape[0]))
        schema = Schema(columns=(*inputs, label))
    else:
        schema = Schema(columns=(label,), image=shape)
    x, y = torch.randn(PATIENTS, *shape), torch.randint(classes, (PATIENTS,))
    inputs = shape[0] if len(shape) == 1 else shape
    model = factory(inputs, classes)
    getattr(model, "before_dp_sgd", lambda: None)()  # As a study does. The RDBN drops its dropout.
    steps = {
        f"{mode}_by_{piece}": opacus_step(copy.deepcopy(model), mode, piece=piece)
        for piece in (*PIECES, PATIENTS)
    }

    def seconds(step: Step) -> float:
        start = time.perf_counter()
        step(x, y)
        return time.perf_counter() - start

    with tempfile.TemporaryDirectory() as folder:
        table = mock_table(schema, PATIENTS)
        study = {"model": factory, "privacy": ws.DPSGD(epsilon=1), "rounds": 1 + ROUNDS}
        first, *later = (
            {"wardsum": ours} | {name: seconds(step) for name, step in steps.items()}
            for ours in timed_rounds(Path(folder), sandbox, [table], encryption=None, **study)
        )
    times = {name: statistics.median(turn[name] for turn in later) for name in first}
    times["wardsum_first"] = first["wardsum"]  # It also times the step on blank rows.
    return {name: round(1000 * value, 1) for name, value in times.items()}


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    torch.set_num_threads(1)
    threadpool_limits(1)
    torch.manual_seed(0)
    warnings.simplefilter("ignore")
    fixed = [BATCH] * 8
    sampled = torch.poisson(torch.full((8,), float(BATCH))).long().tolist()
    rdbn, cnn = (RDBN(34, 6), (34,), 6), (CNN((1, 28, 28), 2), (1, 28, 28), 2)
    cases = {
        "rdbn": compare(*rdbn, fixed, arguments.repeats),
        "rdbn_poisson": compare(*rdbn, sampled, arguments.repeats),
        "cnn": compare(*cnn, fixed, arguments.repeats),
        "cnn_poisson": compare(*cnn, sampled, arguments.repeats),
    }

    def ratios(rivals: Collection[str]) -> dict[str, float]:
        return {case: _ratio(times, rivals) for case, times in cases.items()}

    with own_sandbox() as sandbox:
        rounds = {
            f"round_{case}": compare_rounds(
                type(model), shape, classes, min(MODES, key=cases[case].get), sandbox
            )
            for case, (model, shape, classes) in {"rdbn": rdbn, "cnn": cnn}.items()
        }
    of_rounds = {
        case: _ratio(times, times.keys() - {"wardsum", "wardsum_first"})
        for case, times in rounds.items()
    }
    return {
        "milliseconds": cases | rounds,
        "ratios": ratios(MODES) | of_rounds,
        "secure_ratios": ratios(SECURE_MODES),
    }


def _ratio(times: dict[str, float], rivals: Collection[str]) -> float:
    return round(min(times[name] for name in rivals) / times["wardsum"], 2)
