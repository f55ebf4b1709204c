"""A study's code with its model, and what a round of it changes that no upload carries."""

import random
import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from wardsum.data.rows.frames import frame_from_bytes
from wardsum.errors import WardsumError
from wardsum.learning.tensors import Tensors
from wardsum.learning.training import Data, Round, rows_at_once, summed_gradient
from wardsum.study.code import allowances, round_state
from wardsum.study.code.contents import fingerprint, parts
from wardsum.study.code.importing import Program, load_libraries
from wardsum.study.code.job import Job
from wardsum.study.code.loading import build_model, first_names, idle_counters, in_mode

Named = Mapping[str, Tensor]

_ROWS_AT_ONCE, _ROWS_COMPARED = 256, 16
_OF_EVERY_MODULE = {*vars(nn.Module())}


class Run:
    """Fresh globals and a fresh model, as every round has at a site."""

    def __init__(self, job: Job, weights: Named) -> None:
        assert job.code and job.outcome
        self._job, self._outcome, self._weights = job, job.outcome, weights
        if job.seed is not None:
            load_libraries(job.code)
        seed_everything(job.seed)
        self._program = Program(job.code)
        factory = getattr(self._program.main, job.code.model)
        self.model = build_model(factory, job.input_shape, job.outcome.outputs)
        if job.action != "build":
            self.model.load_state_dict(weights)
        if job.gpu:
            self.model.cuda()
        if job.proximal:
            allowances.pull_toward_start(self.model, job.proximal)
        allowances.allow_batches_of_one(self.model)
        self.changed_attributes: list[str] = []
        self.problems: list[str] = []

    def outputs(self, x: Tensor) -> Tensor:
        with torch.no_grad(), in_mode(self.model, training=False):
            batches = torch.split(x, rows_at_once(x, _ROWS_AT_ONCE))
            first = self._outcome.answers(self.model(batches[0]))
            if len(first) != len(batches[0]):  # The caller reports its shape.
                return first
            # Small answers, kept apart between the batches' large work, would pin all its memory.
            answers = first.new_empty(len(x), *first.shape[1:])
            answers[: len(first)], start = first, len(first)
            for rows in batches[1:]:
                own = self._outcome.answers(self.model(rows))
                answers[start : (start := start + len(rows))] = own.reshape(
                    len(rows), *first.shape[1:]
                )
            return answers

    def train(self, number: int, rows: Named, frame: bytes | memoryview, state: bytes) -> bytes:
        """Run one round, add to `problems`, and return the `round.state` that it leaves."""
        job, x = self._job, rows["x"]
        assert job.code
        round = Round(number, job.rounds, round_state.from_bytes(state, x.device))
        held, attributes = self._globals(), self.attributes()
        if job.action == "pretrain":
            self.model.pretrain(job.layer, x)  # type: ignore[operator]
        else:
            data = self._data(rows, frame)
            train = getattr(self._program.main, job.code.train)
            with warnings.catch_warnings():
                # torch would compare every output with every outcome, and learn only their mean.
                warnings.filterwarnings("error", "Using a target size")
                returned = train(self.model.train(), data, round)
            if isinstance(returned, nn.Module) and returned is not self.model:
                self.problems.append(
                    "The training function returns another model, which would be ignored. "
                    "End it with model.load_state_dict(other.state_dict())."
                )
        self.problems += [
            f"Training changes the global {name}, which starts afresh in each round. "
            "Keep it in round.state, or in a local variable."
            for name in differing(held, self._globals())
        ]
        self.problems += self._tensor_problems()
        self.changed_attributes = differing(attributes, self.attributes())
        if self.changed_attributes and len(x) and not self.problems:
            self.problems += self._prediction_problems(x[:_ROWS_COMPARED])
        return self._kept(round.state)

    def gradient(self, rows: Named, frame: bytes | memoryview) -> Tensors:
        """Of the loss summed over the rows, for the job's tensors."""
        return summed_gradient(self.model.train(), self._data(rows, frame), self._job.tensors)

    def attributes(self) -> dict[str, object]:
        """What the model's layers hold outside its state_dict."""
        found = {}
        own = {*map(id, [*self.model.modules(), *self.model.state_dict(keep_vars=True).values()])}
        for path, layer in self.model.named_modules():
            plain = {k: v for k, v in vars(layer).items() if k not in _OF_EVERY_MODULE}
            plain |= {name: getattr(layer, name) for name in layer._non_persistent_buffers_set}
            plain["__class__"] = type(layer)
            for name, weight in layer.named_parameters(recurse=False):
                plain[f"{name}.requires_grad"] = weight.requires_grad
            for name, value in plain.items():
                found[".".join(filter(None, ["model", path, name]))] = fingerprint(value, own)
        return found

    def _data(self, rows: Named, frame: bytes | memoryview) -> Data:
        classes, read_frame = self._outcome.classes, partial(frame_from_bytes, frame)
        return Data(rows["x"], rows["y"], classes, rows["class_weights"], read_frame, self._loss)

    def _loss(self, outputs: Tensor, y: Tensor, class_weights: Tensor) -> Tensor:
        return self._outcome.loss(self._outcome.shaped(outputs), y, class_weights)

    def _globals(self) -> dict[str, object]:
        return {
            f"{module}.{path}".lstrip("."): fingerprint(part)
            for module, namespace in self._program.modules.items()
            for name, value in list(vars(namespace).items())
            if not name.startswith("__")
            for path, part in parts(name, value)
        }

    def _tensor_problems(self) -> Iterator[str]:
        tensors, first = self.model.state_dict(), first_names(self.model)
        if odd := sorted(tensors.keys() ^ self._weights.keys()):
            yield f"Training adds or removes {some(odd)}. Make every layer in the model's factory."
            return
        carried = {first[name] for name in self._job.tensors} | idle_counters(self.model)
        parameters = dict(self.model.named_parameters())
        changed = [
            name
            for name, tensor in tensors.items()
            if first[name] == name and name not in carried
            if not _same(tensor, self._weights[name].to(tensor))
        ]
        if self._job.action == "pretrain" and changed:
            yield f"Pre-training changes {some(changed)}. List each in pretraining_plan."
            return
        if frozen := [name for name in changed if name in parameters]:
            yield (
                f"Training changes {some(frozen)}, but frozen parameters stay out of the upload. "
                "Leave requires_grad on in the model's factory, and turn it off while training."
            )
        if buffers := [name for name in changed if name not in parameters]:
            yield (
                f"Training changes {some(buffers)}, which cannot be averaged over sites. "
                "Use a float buffer, round.number or round.state."
            )

    def _prediction_problems(self, x: Tensor) -> list[str]:
        """An attribute may be scratch space, so long as the saved model does without it."""
        weights = {name: tensor.clone() for name, tensor in self.model.state_dict().items()}
        saved = Run(self._job, weights)
        seed_everything(0)
        wanted = self.outputs(x)
        self.model.load_state_dict(weights)  # Predicting may have moved a buffer.
        seed_everything(0)
        if torch.allclose(wanted, saved.outputs(x), rtol=1e-4, atol=1e-6, equal_nan=True):
            return []
        return [
            f"Training changes {some(self.changed_attributes)}, on which predictions depend, and "
            "attributes start afresh in each round. Use register_buffer for what the saved model "
            "needs, and round.state for the rest."
        ]

    def _kept(self, state: dict[Any, Any]) -> bytes:
        if state and not self._job.state_bytes:
            self.problems.append(
                "A study with noise has no round.state, which would carry patients from one "
                "shard's run to another's. Compute from round.number, or use a buffer."
            )
            return b""
        try:
            return round_state.to_bytes(state, self._job.state_bytes)
        except WardsumError as error:
            self.problems.append(f"{error.cause} {error.remedy}")
            return b""


@contextmanager
def seeded(seed: int) -> Iterator[None]:
    """The process's own random numbers go on afterwards as if nothing had happened."""
    python, numpy = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[]):
            seed_everything(seed)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)


def seed_everything(seed: int | None) -> None:
    if seed is not None:
        random.seed(seed)
        np.random.seed(seed)
        # torch.manual_seed spends a millisecond on noting the seed for devices that are absent.
        torch.default_generator.manual_seed(seed)
        if torch.backends.cuda.is_built():  # type: ignore[no-untyped-call]
            torch.cuda.manual_seed_all(seed)


def differing(before: Mapping[str, object], after: Mapping[str, object]) -> list[str]:
    return [name for name in {**before, **after} if before.get(name) != after.get(name)]


def _same(one: Tensor, other: Tensor) -> bool:
    return torch.equal(one, other) or fingerprint(one) == fingerprint(other)


def some(names: list[str]) -> str:
    return ", ".join(names[:3]) + (f" and {len(names) - 3} more" if names[3:] else "")
