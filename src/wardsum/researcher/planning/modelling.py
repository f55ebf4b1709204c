"""What a study's model contributes to the manifest. The researcher's own code runs here."""

import inspect
import math
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any, cast

import pandas as pd
import torch

from wardsum.data.rows.frames import frame_to_bytes
from wardsum.errors import WardsumError, refuse_all
from wardsum.learning.hooks import Hooks
from wardsum.learning.methods.chain import CLASS_WEIGHTS, as_targets
from wardsum.learning.models import Slicewise
from wardsum.learning.models.images import CNN, WORKING_SIDE
from wardsum.learning.models.inputs import image_shape
from wardsum.learning.models.probe import Probe
from wardsum.learning.outcomes.masks import Masked
from wardsum.learning.outcomes.outcome import Outcome
from wardsum.learning.task import Task
from wardsum.learning.tensors import Tensors, TensorSpec, digest_of, unpack
from wardsum.learning.training import fit, for_a_loss
from wardsum.privacy.graph.spec import Graph
from wardsum.privacy.graph.trace import Loss, trace
from wardsum.study.code.capture import capture
from wardsum.study.code.importing import Program
from wardsum.study.code.job import Job
from wardsum.study.code.loading import (
    activation_problems,
    build_model,
    first_names,
    in_mode,
    weights_of,
)
from wardsum.study.code.run import Run, seeded
from wardsum.study.code.source import Code
from wardsum.study.composition import is_left_to_us
from wardsum.study.definition import Study
from wardsum.study.manifest import Model
from wardsum.study.settings import DPSGD
from wardsum.study.starting import public_checkpoint

Factory = Callable[..., Any]

_PRELOADED = {"numpy", "pandas", "torch", "wardsum", *sys.stdlib_module_names}
_TIMED_VALUES = 1 << 24
_IMPORT_SECONDS = 8
_SLOW_IMPORT_SECONDS = {"monai": 24}  # It loads all of itself, and every library that it can use.


@dataclass(frozen=True)
class BuiltModel:
    task: Task  # with the public network that the model asks for, if any
    module: torch.nn.Module
    code: Code | None
    graph: Graph | None
    supplied: tuple[str, ...]  # the tensors that a file set

    @classmethod
    def of(cls, study: Study, task: Task) -> "BuiltModel":
        if not callable(study.model):
            raise WardsumError("The study has nothing to run.", "Give it model= or analysis=.")
        if study.class_weights is not None and not task.classes:
            raise WardsumError("This outcome has no classes to weight.", "Remove class_weights=.")
        dp_sgd = study.privacy if isinstance(study.privacy, DPSGD) else None
        loss = study.loss or (dp_sgd.loss if dp_sgd else None)
        if dp_sgd and study.train:
            raise WardsumError(
                "With DP-SGD the sites' own trainer runs, so train= would be ignored.",
                "Remove it and give loss= if you need one, or use ws.UpdateNoise, which takes any.",
            )
        if loss and not dp_sgd:
            raise WardsumError("Only DP-SGD takes loss=.", "Use the loss in a train= function.")
        factory = _at_working_size(study.model, task)
        code = None if dp_sgd else capture(factory, study.train or fit)
        module = _built(study, factory, task, code)
        if (probed := _as_probed(task, module)).encoder:
            task, module = probed, _built(study, factory, probed, code)
        supplied = _start_from(module, study.starting_weights) if study.starting_weights else ()
        if dp_sgd:
            if is_left_to_us(study, task):
                Hooks.of(module).before_dp_sgd()
            graph = _traced(module, task, loss or _weighted(study, task))
            if task.outcome.gives_logits:
                found = activation_problems(module, torch.zeros(1, *task.input_shape))
                refuse_all("The model cannot be trained:", found, "See docs/training-code.md.")
            return cls(task, module, None, graph, supplied)
        traced = _traced_if_possible(module, task) if study.privacy else None
        return cls(task, module, code, traced, supplied)

    @property
    def weights(self) -> Tensors:
        return {name: tensor.copy() for name, tensor in weights_of(self.module).items()}

    @property
    def tensors(self) -> dict[str, TensorSpec]:
        buffers = dict(self.module.named_buffers(remove_duplicate=False))
        first = first_names(self.module)
        return {
            name: TensorSpec.of(tensor, first[name] in buffers).changed(
                tied_to=None if first[name] == name else first[name]
            )
            for name, tensor in weights_of(self.module).items()
        }

    def trained(self, noised: bool) -> tuple[str, ...]:
        """Frozen parameters stay out of the upload, as do buffers of a layer kept from training."""
        if self.graph and not self.code:
            return tuple(self.graph.trainable)
        parameters = dict(self.module.named_parameters(remove_duplicate=False))

        def changes(name: str, spec: TensorSpec) -> bool:
            if spec.tied_to or not (spec.dtype == "float32" or (spec.is_counter and not noised)):
                return False
            if name in parameters:
                return parameters[name].requires_grad
            return self.module.get_submodule(name.rpartition(".")[0]).training

        with in_mode(self.module, training=True):
            return tuple(name for name, spec in self.tensors.items() if changes(name, spec))

    @property
    def trains_buffers(self) -> bool:
        return any(self.tensors[name].buffer for name in self.trained(noised=False))

    @cached_property
    def hooks(self) -> Hooks:
        return Hooks.of(self.module)

    def signed_as(self, study: Study, outputs: int) -> Model:
        """What the manifest says of it."""
        given, weights = study.class_weights, weights_of(self.module)
        return Model(
            code=self.code,
            graph=self.graph,
            tensors=self.tensors,
            outputs=outputs,
            starting_digest=digest_of(weights),
            supplied=self.supplied,
            checkpoint=public_checkpoint(self.supplied, weights),
            class_weights=() if given is None or isinstance(given, str) else tuple(given),
        )

    def shard_seconds(self, task: Task, frame: pd.DataFrame) -> float:
        """A late shard counts as zero, so this leaves room for a slow, busy site.

        It is processor time, which this machine's load leaves alone, on as many made-up rows as
        `frame` has, or reckoned from fewer large ones. The first of two runs only warms up.
        """
        assert self.code
        wanted, frame = len(frame), frame[: max(_TIMED_VALUES // math.prod(task.input_shape), 2)]
        job = Job(
            action="train", code=self.code, input_shape=task.input_shape, outcome=task.outcome
        )
        x, y = torch.randn(len(frame), *task.input_shape), _example(task.outcome, len(frame))
        rows = {"x": x, "y": y, CLASS_WEIGHTS: torch.ones(len(task.classes))}
        for _ in range(2):
            start = time.process_time()
            with suppress(Exception):  # The rehearsal reports it, with any other problem.
                Run(job, self.module.state_dict()).train(1, rows, frame_to_bytes(frame), b"")
        seconds = 0.5 + 8 * (time.process_time() - start) * wanted / len(frame)
        packages = {name.partition(".")[0] for name in self.code.imports}
        imports = (
            _SLOW_IMPORT_SECONDS.get(name, _IMPORT_SECONDS) for name in packages - _PRELOADED
        )
        return round(seconds + max(imports, default=0), 1)


def _at_working_size(factory: Factory, task: Task) -> Factory:
    """The size goes into the study's code. A default would also change models that are saved."""
    given = partial(factory)  # which merges with one that is there
    is_cnn = inspect.getattr_static(given.func, "__init__", None) is CNN.__init__
    if not is_cnn or "size" in given.keywords or max((task.image or (0,))[-2:]) <= WORKING_SIDE:
        return factory
    return partial(given, size=WORKING_SIDE)


def _built(study: Study, factory: Factory, task: Task, code: Code | None) -> torch.nn.Module:
    with seeded(study.seed):
        factory = getattr(Program(code).main, code.model) if code else factory
        try:
            module = build_model(factory, task.input_shape, task.outcome.outputs)
            weights_of(module)
        except WardsumError:
            raise
        except Exception as error:
            raise WardsumError(
                f"The model cannot be built: {type(error).__name__}: {error}",
                "Give model= a class or function that takes (inputs, outputs).",
            ) from error
    _require_suitable(module, task)
    return module


def _as_probed(task: Task, module: torch.nn.Module) -> Task:
    if not (probe := next((m for m in module.modules() if isinstance(m, Probe)), None)):
        return task
    channels, _, _ = image_shape(task.image or task.input_shape[0], probe)
    if channels not in (1, 3):
        raise WardsumError(f"Probe cannot take {channels} channels.", "Use grey or RGB images.")
    return task.changed(encoder=probe.encoder)


def _require_suitable(module: torch.nn.Module, task: Task) -> None:
    """A ready model has no rehearsal, which would find this out."""
    name, segments = type(module).__name__, isinstance(module, Slicewise)
    is_ready = type(module).__module__.startswith("wardsum.learning.models")
    if is_ready and segments and not isinstance(task.outcome, Masked):
        raise WardsumError(f"{name} predicts masks.", "Give label=ws.Segmentation(), or use CNN.")
    if is_ready and not segments and isinstance(task.outcome, Masked):
        raise WardsumError(f"{name} cannot predict masks.", "Use UNet, or a model of your own.")


def _traced(module: torch.nn.Module, task: Task, loss: Loss | None = None) -> Graph:
    outcome, shape = task.outcome, task.input_shape
    if (
        isinstance(outcome, Masked)
        and len(shape) == 4
        and type(module).forward is Slicewise.forward
    ):
        channels = shape[0] * (2 * cast(Slicewise, module).neighbours + 1)
        outcome, shape = outcome.of_a_slice(), (channels, *shape[2:])
    loss = loss or (lambda outputs, y: outcome.row_loss(outcome.shaped(outputs), y))
    return trace(
        module, shape, outcome.answer_size, loss, outcome.answers, for_a_loss(_example(outcome, 1))
    )


def _example(outcome: Outcome, rows: int) -> torch.Tensor:
    return torch.from_numpy(as_targets(outcome.example(rows)))


def _weighted(study: Study, task: Task) -> Loss | None:
    if study.class_weights == "balanced":
        raise WardsumError(
            "DP-SGD fixes its loss before any class is counted, so it cannot balance classes.",
            "Give class_weights as numbers, such as [1, 4].",
        )
    if study.class_weights is None:
        return None
    loss = torch.nn.CrossEntropyLoss(torch.tensor(study.class_weights).float(), reduction="sum")
    return lambda outputs, y: loss(task.outcome.shaped(outputs), y)


def _traced_if_possible(module: torch.nn.Module, task: Task) -> Graph | None:
    """A graph lets a site evaluate patient by patient, with far less noise than shard by shard."""
    try:
        return _traced(module, task)
    except WardsumError:
        return None


def _start_from(module: torch.nn.Module, path: Path) -> tuple[str, ...]:
    """Returns every name of the tensors that it set."""
    remedy = "Give a safetensors file with some or all of the model's state_dict."
    try:
        given = {name: torch.from_numpy(t) for name, t in unpack(path.read_bytes()).items()}
        unknown = module.load_state_dict(given, strict=False).unexpected_keys
    except (OSError, RuntimeError) as error:
        raise WardsumError(f"Cannot start from {path}: {error}", remedy) from None
    if unknown:
        raise WardsumError(f"{path} has {unknown[0]!r}, which the model lacks.", remedy)
    first = first_names(module)
    changed = {first[name] for name in given}
    return tuple(name for name in first if first[name] in changed)
