"""One site's round of a CNN without noise, against plain torch on all of the machine's cores.

Both train the same model for two epochs on the same number of images, with the same batches,
augmentation and optimiser, and take turns. The site's round is timed from a call's arrival until
its answer is recorded, so it includes the gate and the sandbox. Plain torch's is the loop alone,
in a warm process that already holds the rows.
"""

import argparse
import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import wardsum as ws
from benchmarks._one_site import timed_rounds
from wardsum.data.schema import Column, Schema
from wardsum.data.schema.mock import mock_table
from wardsum.learning.models import CNN
from wardsum.sandbox.choosing import own_sandbox
from wardsum.sandbox.limits import machine_threads

# A study without noise needs a cohort. These small sites answer after the one that is timed.
OTHER_SITES = (40, 41)


def add_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--images", type=int, default=1500)
    parser.add_argument("--side", type=int, default=64, help="of an image, in pixels")
    parser.add_argument("--rounds", type=int, default=5, help="after a first, which is given apart")
    parser.add_argument("--gpu", action="store_true", help="train on the GPU, on both sides")


def plain_round(x: Tensor, y: Tensor) -> float:
    start = time.perf_counter()
    model = CNN(tuple(x.shape[1:]), 2).to(x.device)
    optimiser = torch.optim.Adam(model.parameters(), lr=CNN.learning_rate, fused=True)
    for _ in range(CNN.epochs):
        for rows in torch.randperm(len(x)).split(CNN.batch_size):
            optimiser.zero_grad()
            loss = nn.functional.cross_entropy(model(model.augment(x[rows])), y[rows])
            loss.backward()
            optimiser.step()
    loss.item()  # A GPU may still be at work.
    return time.perf_counter() - start


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    torch.set_num_threads(machine_threads())
    shape, device = (1, arguments.side, arguments.side), "cuda" if arguments.gpu else "cpu"
    label = Column(name="label", kind="category", levels=("0", "1"))
    schema = Schema(columns=(label,), image=shape)
    tables = [mock_table(schema, rows) for rows in (arguments.images, *OTHER_SITES)]
    x = 2 * torch.rand(arguments.images, *shape, device=device) - 1
    y = torch.randint(2, (arguments.images,), device=device)
    study = {"model": CNN, "encryption": ws.Masks(), "rounds": 1 + arguments.rounds}
    with own_sandbox() as sandbox, tempfile.TemporaryDirectory() as folder:
        first, *later = (
            {"wardsum": ours, "plain_torch": plain_round(x, y)}
            for ours in timed_rounds(Path(folder), sandbox, tables, arguments.gpu, **study)
        )
    seconds = {name: statistics.median(turn[name] for turn in later) for name in first}
    ratio = statistics.median(turn["plain_torch"] / turn["wardsum"] for turn in later)
    seconds |= {f"{name}_first": value for name, value in first.items()}
    return {
        "threads": machine_threads(),
        "device": torch.cuda.get_device_name() if arguments.gpu else "cpu",
        "seconds": {name: round(value, 3) for name, value in seconds.items()},
        "ratios": {"vs_plain_torch": round(ratio, 2)},
    }
