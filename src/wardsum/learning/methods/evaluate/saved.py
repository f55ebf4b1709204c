"""The steps around a saved model, such as its scaling, applied just as they were learned."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from wardsum.learning.findings import Findings
from wardsum.learning.methods.chain import MODEL, Chain
from wardsum.learning.methods.evaluate.evaluation import Evaluation
from wardsum.learning.methods.evaluate.importance import Importance
from wardsum.learning.methods.method import Method, Part, Rules, Safeguard, State
from wardsum.learning.methods.registry import AnyMethod
from wardsum.learning.methods.safeguards import safeguards
from wardsum.learning.methods.screening import Screening
from wardsum.learning.tensors import Flags, Tensors, require_specs, unpack

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows


class _Nobody:
    """The screening is not run again. It is there for the shapes of its flags."""

    def screened(self, part: Part, rows: "Rows", fit: int, site: str) -> Flags:
        return np.zeros(len(rows), bool)


class Saved(Safeguard):
    """It has no rounds, so nothing of it is estimated again. Only an evaluation follows it."""

    reads = "held-out"

    kind: Literal["saved"] = "saved"
    name: str = "saved"
    # Of the study that made the model: its methods, what they knew of it, and their state.
    methods: tuple[AnyMethod, ...] = Field(max_length=30)
    rules: Rules
    noised: bool
    traced: tuple[str, ...] | None
    sites: tuple[str, ...]
    state: bytes
    remarks: tuple[str, ...] = ()

    @cached_property
    def _chain(self) -> Chain:
        known = {name: getattr(self, name) for name in ("rules", "noised", "traced", "sites")}
        setup = replace(self.setup, trains=True, **known)
        steps = (*safeguards(setup), *(method.within(setup) for method in self.methods))
        return Chain(
            setup, (Screening.of(setup, steps, _Nobody()), *steps), (1,) * len(self.task.classes)
        )

    @cached_property
    def _state(self) -> Tensors:
        return unpack(self.state)

    def problems(self) -> list[str]:
        if self.setup.trains or any(method.reads != "training" for method in self.methods):
            return ["a saved model's steps belong in a validation, and only those that made it"]
        if problems := [problem for step in self._chain.methods[1:] for problem in step.problems()]:
            return problems
        needed = {k: v for k, v in self._chain.specs.items() if not k.startswith(f"{MODEL}/")}
        require_specs({name: self._state[name] for name in needed.keys() & self._state}, needed)
        return []

    def opens_validation(self, later: Sequence[Method]) -> bool:
        return list(map(type, later)) in ([Evaluation], [Evaluation, Importance])

    def makes_trees(self, plan: Sequence[Method]) -> bool:
        return any(method.makes_trees(self.methods) for method in self.methods)

    def last_step(self) -> tuple[Method, State]:
        step = self._chain.methods[-1]
        return step, self._chain.view(step, self._state)

    def inputs(self, x: NDArray[np.float32], state: State) -> NDArray[np.float32]:
        return self._chain.inputs(x, self._state)

    def outputs(self, outputs: NDArray[Any], state: State) -> NDArray[Any]:
        return self._chain.outputs(outputs, self._state)

    def exported_inputs(self, x: Any, state: State) -> Any:
        for step in self._chain.methods:
            x = step.exported_inputs(x, self._chain.view(step, self._state))
        return x

    def exported_outputs(self, outputs: Any, state: State) -> Any:
        for step in self._chain.methods:
            outputs = step.exported_outputs(outputs, self._chain.view(step, self._state))
        return outputs

    def result(self, state: State) -> Findings | None:
        return Findings(notes=self.remarks) if self.remarks else None

    def sentence(self) -> str:
        return (
            "An existing model was applied to all eligible patients with its weights, scaling and "
            "imputation unchanged."
        )
