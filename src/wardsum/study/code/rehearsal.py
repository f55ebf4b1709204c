"""Running a study's code on mock rows, to find all that would go wrong at a site."""

import time
import traceback
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from wardsum.learning.hooks import Hooks
from wardsum.study.code.job import Job
from wardsum.study.code.loading import activation_problems
from wardsum.study.code.run import Named, Run, differing, seed_everything, some

_FIRST_ROUNDS, _SECONDS = 3, 2


def rehearse(job: Job, weights: Named, rows: Named, frame: bytes | memoryview) -> list[str]:
    problems: list[str] = []
    with _noting("Training", problems):
        for found in _rounds(job, weights, rows, frame):
            problems += found
    with _noting("Predicting", problems):
        problems += _output_problems(job, Run(job, weights), rows["x"])
        problems += _drawn_anew(job, weights, rows["x"])
    return list(dict.fromkeys(problems))


def _rounds(
    job: Job, weights: Named, rows: Named, frame: bytes | memoryview
) -> Iterator[list[str]]:
    """Each round runs afresh, as at a site, and then on the model that earlier rounds changed.

    All start from the same weights, and the rows alternate, so that even a running minimum shows.
    """
    state, kept = b"", None
    for number in _round_numbers(job.rounds):
        given = {**rows, "x": rows["x"] if number % 2 else -rows["x"]}
        fresh = Run(job, weights)
        before, state = state, _train(fresh, number, given, frame, state)
        yield fresh.problems
        if kept:
            kept.model.load_state_dict(weights)
            kept.model.zero_grad()
            changed = kept.changed_attributes
            _train(kept, number, given, frame, before)
            names = differing(fresh.attributes(), kept.attributes())
            if names or not _agree(fresh.model.state_dict(), kept.model.state_dict()):
                yield [
                    f"Training keeps {some(names or changed)} for a later round, but a model's "
                    "attributes start afresh in each. Keep it in round.state."
                ]
                return
            kept.changed_attributes = changed
        elif fresh.changed_attributes and not fresh.problems:
            kept = fresh


def _train(run: Run, number: int, rows: Named, frame: bytes | memoryview, state: bytes) -> bytes:
    seed_everything(number)
    return run.train(number, {name: tensor.clone() for name, tensor in rows.items()}, frame, state)


def _round_numbers(total: int) -> Iterator[int]:
    end = time.monotonic() + _SECONDS
    for number in range(1, total):
        if number > _FIRST_ROUNDS and time.monotonic() > end:
            break
        yield number
    yield total


def _agree(one: Named, other: Named) -> bool:
    return all(torch.allclose(one[name], other[name], equal_nan=True) for name in one)


def _output_problems(job: Job, run: Run, x: torch.Tensor) -> list[str]:
    assert job.outcome
    if isinstance(Hooks.of(run.model).forest, dict):
        return []
    for rows in (x, x[:1]):
        shape, wanted = tuple(run.outputs(rows).shape), (len(rows), job.outcome.answer_size)
        if shape[:2] != wanted:
            return [f"The model's output has shape {shape}, where {wanted} is needed."]
    return activation_problems(run.model, x[:2]) if job.outcome.gives_logits else []


def _drawn_anew(job: Job, weights: Named, x: torch.Tensor) -> list[str]:
    """Every site calls the factory with another seed, so only the state_dict is shared."""
    held = []
    for seed in (0, 1):
        run = Run(job.changed(seed=seed), weights)
        seed_everything(0)
        run.outputs(x[:2])  # Some layers derive an attribute from their weights as they run.
        held.append(run.attributes())
    if not (names := differing(*held)):
        return []
    return [
        f"The factory makes {some(names)} at random, so each site would have another. "
        "Keep a tensor with register_buffer, and layers in an nn.ModuleList."
    ]


@contextmanager
def _noting(activity: str, problems: list[str]) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        frames = traceback.extract_tb(error.__traceback__)
        own = [frame for frame in frames if frame.filename.startswith("<study>/")]
        place = f" in {own[-1].name}, at `{own[-1].line}`" if own else ""
        problems.append(f"{activity} fails on mock rows{place}: {type(error).__name__}: {error}")
