"""What a study's model contributes to the manifest. The researcher's own code runs here."""

import sys
import time
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

import pandas as pd
import torch

from wardsum.errors import WardsumError
from wardsum.learning.hooks import Hooks
from wardsum.learning.task import Task
from wardsum.learning.tensors import Tensors, TensorSpec, digest_of, unpack
from wardsum.learning.training import Data, Round, fit
from wardsum.privacy.graph.spec import Graph
from wardsum.privacy.graph.trace import trace
from wardsum.study.code.capture import capture
from wardsum.study.code.job import imported_modules
from wardsum.study.code.loading import build_model, load_module, model_inputs, weights_of
from wardsum.study.code.source import Code
from wardsum.study.definition import Study
from wardsum.study.manifest import Model
from wardsum.study.settings import DPSGD

_PRELOADED = {"numpy", "pandas", "torch", "wardsum", *sys.stdlib_module_names}
_IMPORT_SECONDS = 8


@dataclass(frozen=True)
class BuiltModel:
    module: torch.nn.Module
    code: Code | None
    graph: Graph | None

    @classmethod
    def of(cls, study: Study, task: Task) -> "BuiltModel":
        if study.model is None:
            raise WardsumError("The study has nothing to run.", "Give it model= or analysis=.")
        dp_sgd = study.privacy if isinstance(study.privacy, DPSGD) else None
        loss = study.loss or (dp_sgd.loss if dp_sgd else None)
        if dp_sgd and study.train:
            raise WardsumError(
                "With DP-SGD the sites' own trainer runs, so train= would be ignored.",
                "Remove it and give loss= if you need one, or use ws.UpdateNoise, which takes any.",
            )
        if loss and not dp_sgd:
            raise WardsumError("Only DP-SGD takes loss=.", "Use the loss in a train= function.")
        code = None if dp_sgd else capture(study.model, study.train or fit)
        shape, classes = task.input_shape, task.outcome.outputs
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(study.seed)
            if code:
                module = build_model(load_module(code), code, shape, classes)
            else:
                module = study.model(model_inputs(shape), classes)
        if study.starting_weights:
            _start_from(module, study.starting_weights)
        if dp_sgd:
            return cls(module, None, trace(module, shape, classes, loss or _weighted(study)))
        return cls(module, code, _traced_if_possible(module, task) if study.privacy else None)

    @property
    def weights(self) -> Tensors:
        return {name: tensor.copy() for name, tensor in weights_of(self.module).items()}

    @property
    def tensors(self) -> dict[str, TensorSpec]:
        buffers = dict(self.module.named_buffers(remove_duplicate=False))
        return {
            name: TensorSpec.of(tensor, name in buffers)
            for name, tensor in weights_of(self.module).items()
        }

    @property
    def trained(self) -> tuple[str, ...]:
        """Frozen layers, and the running statistics in them, stay out of the upload."""
        if self.graph and not self.code:
            return tuple(self.graph.trainable)
        parameters = dict(self.module.named_parameters(remove_duplicate=False))

        def changes(name: str) -> bool:
            if name in parameters:
                return parameters[name].requires_grad
            layer = self.module.get_submodule(name.rpartition(".")[0])
            own = [parameter.requires_grad for parameter in layer.parameters(recurse=False)]
            return any(own) or not own

        floats = (name for name, spec in self.tensors.items() if spec.dtype == "float32")
        return tuple(filter(changes, floats))

    @cached_property
    def hooks(self) -> Hooks:
        return Hooks.of(self.module)

    def signed_as(self, study: Study, outputs: int) -> Model:
        """What the manifest says of it."""
        given = study.class_weights
        return Model(
            code=self.code,
            graph=self.graph,
            tensors=self.tensors,
            outputs=outputs,
            starting_digest=digest_of(weights_of(self.module)),
            class_weights=() if given is None or isinstance(given, str) else tuple(given),
        )

    def shard_seconds(self, task: Task, frame: pd.DataFrame) -> float:
        """A late shard counts as zero, so this leaves room for a slow, busy site.

        It is timed on as many made-up rows as `frame` has. The first of two runs only warms up.
        """
        assert self.code
        source, classes = load_module(self.code), task.outcome.outputs
        x, y = torch.randn(len(frame), *task.input_shape), torch.arange(len(frame)) % classes
        data = Data(x, y, task.classes, torch.ones(classes), frame.copy, task.outcome.loss)
        for _ in range(2):
            start = time.perf_counter()
            model = build_model(source, self.code, task.input_shape, classes)
            getattr(source, self.code.train)(model, data, Round(1, 1))
        seconds = 0.5 + 8 * (time.perf_counter() - start)
        packages = {name.partition(".")[0] for name in imported_modules(self.code.source)}
        return round(seconds + _IMPORT_SECONDS * bool(packages - _PRELOADED), 1)


def _weighted(study: Study) -> torch.nn.Module | None:
    if study.class_weights == "balanced":
        raise WardsumError(
            "DP-SGD fixes its loss before any class is counted, so it cannot balance classes.",
            "Give class_weights as numbers, such as [1, 4].",
        )
    if study.class_weights is None:
        return None
    return torch.nn.CrossEntropyLoss(torch.tensor(study.class_weights).float(), reduction="sum")


def _traced_if_possible(module: torch.nn.Module, task: Task) -> Graph | None:
    """A graph lets a site evaluate patient by patient, with far less noise than shard by shard."""
    try:
        return trace(module, task.input_shape, task.outcome.outputs)
    except WardsumError:
        return None


def _start_from(module: torch.nn.Module, path: Path) -> None:
    remedy = "Give a safetensors file with some or all of the model's state_dict."
    try:
        given = {name: torch.from_numpy(t) for name, t in unpack(path.read_bytes()).items()}
        unknown = module.load_state_dict(given, strict=False).unexpected_keys
    except (OSError, RuntimeError) as error:
        raise WardsumError(f"Cannot start from {path}: {error}", remedy) from None
    if unknown:
        raise WardsumError(f"{path} has {unknown[0]!r}, which the model lacks.", remedy)
