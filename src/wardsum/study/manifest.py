"""Everything that an owner approves of a study. Each part validates itself."""

from collections.abc import Iterator
from functools import cached_property
from itertools import pairwise
from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from wardsum.learning.methods.chain import Chain
from wardsum.learning.methods.method import Method, Rules, Setup
from wardsum.learning.methods.registry import AnyMethod
from wardsum.learning.methods.releases import Gradients, RowSums, Update
from wardsum.learning.methods.safeguards import safeguards
from wardsum.learning.methods.screening import Screening
from wardsum.learning.methods.statistics.derived_check import DerivedCheck, derived_checks
from wardsum.learning.task import Task
from wardsum.learning.tensors import TensorSpec
from wardsum.privacy.graph.spec import Graph
from wardsum.protocol.identity import Bytes32
from wardsum.record import Positive, Record
from wardsum.study.carriers import Carriage
from wardsum.study.code.source import Code
from wardsum.study.settings import Delta, Mechanism, Sharing
from wardsum.study.splits import Holdout, Split
from wardsum.study.starting import PUBLIC_CHECKPOINTS
from wardsum.study.terms import Count, Terms

_RESERVED_NAMES = {"model", "screening", "start"}


class Model(Record):
    """Submitted code, a traced graph of it, or both. Trees on a table have neither."""

    code: Code | None = None
    graph: Graph | None = None
    tensors: dict[Annotated[str, Field(max_length=300)], TensorSpec] = Field(max_length=10_000)
    outputs: int = Field(ge=1, le=2**27)  # for each row
    starting_digest: Bytes32
    # The starting tensors that come from a file, and not from the code and the seed; and the name
    # of that file's checkpoint, if it is a public one that sites know.
    supplied: tuple[Annotated[str, Field(max_length=300)], ...] = Field(
        default=(), max_length=10_000
    )
    checkpoint: str | None = Field(default=None, max_length=100)
    class_weights: tuple[Positive, ...] = ()

    @property
    def built_in(self) -> bool:
        """Its outputs are then its inputs, of which a method makes predictions."""
        return not (self.code or self.graph)

    @model_validator(mode="after")
    def _can_run(self) -> Self:
        if self.built_in and self.tensors:
            raise ValueError("a model with weights needs code or a graph")
        for spec in self.tensors.values():
            if spec.tied_to and self.tensors.get(spec.tied_to) != spec.changed(tied_to=None):
                raise ValueError("a tied tensor is unlike the one that it names")
        if not set(self.supplied) <= self.tensors.keys():
            raise ValueError("a starting tensor is not among the model's")
        if self.checkpoint not in (None, *PUBLIC_CHECKPOINTS):
            raise ValueError("the starting checkpoint is not one that this version knows")
        shapes = {name: tensor.shape for name, tensor in self.tensors.items()}
        if self.graph and not (self.graph.state | self.graph.trainable).items() <= shapes.items():
            raise ValueError("the graph does not fit the model's tensors")
        return self


def _graph_fits(graph: Graph, outputs: int, task: Task) -> bool:
    """It takes a whole row, or one slice of a scan with a mask, beside its neighbours."""
    shape, label = task.input_shape, task.outcome.example(0).shape[1:]
    declared = graph.input_shape, graph.label_shape, graph.classes
    if len(label) == 3 and len(graph.input_shape) == 3:
        neighbours = graph.input_shape[0] // shape[0] // 2
        one_slice = (shape[0] * (2 * neighbours + 1), *shape[2:])
        return declared == (one_slice, label[1:], outputs / shape[1])
    return declared == (shape, label, outputs)


class Attendance(Record):
    """How many sites a round needs and asks, and how many seconds it waits for the rest."""

    min_sites: Count
    sites_per_round: Count
    patience: Positive

    @model_validator(mode="after")
    def _asks_enough(self) -> Self:
        if self.min_sites > self.sites_per_round:
            raise ValueError("min_sites may not exceed sites_per_round or the number of sites")
        return self


class Noise(Record):
    """`multiplier` times the sensitivity, where a patient or the clip is `unit` steps of a grid."""

    multiplier: Positive = 1
    unit: int = Field(default=2**24, ge=1, le=2**30)


class Privacy(Record):
    mechanism: Mechanism = "gaussian"
    sharing: Sharing
    delta: Delta
    noise: dict[str, Noise] = Field(max_length=30)  # by method's name
    shard_seconds: float = Field(default=1, ge=0.05, le=86_400)

    @model_validator(mode="after")
    def _can_be_shared(self) -> Self:
        if self.sharing == "shared" and self.mechanism != "gaussian":
            raise ValueError("only Gaussian noise can be shared")
        return self

    @property
    def norm(self) -> Literal[1, 2]:
        return 1 if self.mechanism == "laplace" else 2


class Manifest(Terms):
    format: Literal[2] = 2
    kind: Literal["study"] = "study"
    researcher_key: Bytes32
    task: Task
    attendance: Attendance
    split: Split = Holdout()
    model: Model | None = None
    methods: tuple[AnyMethod, ...] = Field(min_length=1, max_length=30)
    carriage: Carriage
    privacy: Privacy | None = None
    rules: Rules = Field(default_factory=Rules)
    seed: int = Field(ge=0, lt=2**32)

    @cached_property
    def chain(self) -> Chain:
        """Its methods, ready for use, after the screening that all of them share."""
        model = self.model
        setup = Setup(
            task=self.task,
            tensors=model.tensors if model else {},
            has_code=bool(model and model.code),
            built_in=bool(model and model.built_in),
            traced=tuple(model.graph.trainable) if model and model.graph else None,
            noised=bool(self.privacy),
            rules=self.rules,
            sites=tuple(self.members),
            declared_rows={member.email: member.rows for member in self.cohort},
            fits=self.split.fits,
            evaluated_fits=self.split.evaluated_fits,
            seed=self.seed,
            trains=not self.validates,
        )
        own = [method.within(setup) for method in self.methods]
        methods = (*derived_checks(setup, own), *safeguards(setup), *own)
        given = model.class_weights if model else ()
        class_weights = given or (1,) * len(self.task.classes)
        return Chain(setup, (Screening.of(setup, methods, self.split), *methods), class_weights)

    @property
    def screening(self) -> Screening:
        screening = self.chain.methods[0]
        assert isinstance(screening, Screening)
        return screening

    @property
    def steps(self) -> tuple[Method, ...]:
        """The methods that it lists, and their safeguards, ready for use."""
        return self.chain.methods[1:]

    @property
    def main(self) -> Method:
        """The method in which a study's rounds are counted: the last to move weights, if any."""
        training = [method for method in self.steps if method.reads == "training"]
        moving = [method for method in training if not isinstance(method.release(), RowSums)]
        return (moving or training or [method for method in self.steps if method.rounds][:1])[-1]

    @property
    def validates(self) -> bool:
        return self.split.kind == "everyone"

    @property
    def fixed_cohort(self) -> bool:
        """Only then do sites follow the sums, verify them, and keep some from the researcher."""
        return self.attendance.min_sites == len(self.cohort)

    @property
    def asks_for_figures(self) -> bool:
        return any(method.release().by_site for method in self.steps)

    @property
    def source(self) -> str:
        return "\n".join(self.files.values())

    @property
    def files(self) -> dict[str, str]:
        """All the code that would run, by path."""
        return self.model.code.listing if self.model and self.model.code else {}

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        # In turn, since each may rely on the one before.
        for check in (self._parts_fit, self._methods_fit, self._order_fits, self._noise_fits):
            if problems := list(check()):
                raise ValueError("; ".join(dict.fromkeys(problems)))
        return self

    def _parts_fit(self) -> Iterator[str]:
        sites, model = len(self.cohort), self.model
        if len(self.members) != sites:
            yield "a site is in the cohort twice"
        if self.attendance.sites_per_round > sites:
            yield "sites_per_round may not exceed the number of sites"
        if 2 ** self.carriage.update_bits(sites) < 256 * sites:
            yield "so many sites need more bits a value"
        if self.split.kind == "kept-out" and not (
            self.split.site in self.members and self.fixed_cohort and not self.privacy
        ):
            yield "a site is kept out of its own fixed cohort only, and without noise"
        if self.split.kind == "site-folds" and self.split.sites != tuple(self.members):
            yield "every site of the cohort is held out in turn, or none"
        if self.split.kind == "site-folds" and (self.privacy or not self.fixed_cohort):
            yield "sites are held out in turn only in a fixed cohort, and without noise"
        if self.split.stopping and (self.privacy or not self.fixed_cohort):
            yield "early stopping needs a fixed cohort, and no noise: each look would cost ε"
        if not self.fixed_cohort and any(isinstance(step, DerivedCheck) for step in self.steps):
            yield "derived columns need a fixed cohort, in which sites can check them, or noise"
        if self.task.outcome.kind == "mask" and not model:
            yield "masks are the label of a model; an analysis can take the column marked"
        if self.split.evaluated_fits and not (model or self.validates):
            yield "only a study with a model holds patients out"
        if self.task.encoder and (not model or model.built_in):
            yield "only a trained layer reads a public network's features"
        if model and len(model.class_weights) not in (0, len(self.task.classes)):
            yield f"there must be one class weight for each of {self.task.classes}"
        if model and model.graph and not _graph_fits(model.graph, model.outputs, self.task):
            yield "the graph does not fit the task and the model's outputs"
        names = [method.name for method in self.steps]
        if len(set(names) - _RESERVED_NAMES) != len(names):
            yield "each method needs a name of its own"

    def _methods_fit(self) -> Iterator[str]:
        if problems := [problem for method in self.steps for problem in method.problems()]:
            yield from problems
            return
        first, *later = listed = self.steps[-len(self.methods) :]
        if self.validates:
            if not first.opens_validation(later):
                yield "a validation has a saved model's steps, and then only judges it"
                return
        elif self.task.saved_encoding:
            yield "only a validation may encode columns as a saved model does"
        elif first.reads != "training":
            yield "a plan needs rounds on the training patients before any on the held-out ones"
        if self.model and self.model.built_in and not any(m.makes_trees(listed) for m in listed):
            yield "a model without code is trees on binned columns"
        if not (self.model or len(self.methods) == 1):
            yield "a study without a model has one method, since two could be subtracted"
        summed = [method.kind for method in self.steps if not isinstance(method.release(), Update)]
        if len(set(summed)) != len(summed):
            yield "a method that sums rows may not repeat, since two could be subtracted"
        if any(m.reads == "held-out" for m in self.steps) != bool(self.split.evaluated_fits):
            yield "patients are held out if, and only if, a method reads them"
        stopping = [method for method in self.steps if method.reads == "stopping"]
        if bool(stopping) != bool(self.split.stopping):
            yield "patients are kept apart for stopping if, and only if, a method reads them"
        if stopping and not (
            isinstance(self.main.release(), Update)
            and (self.main, stopping[0]) in pairwise(self.steps)
            and stopping[0].rounds == self.main.rounds
        ):
            yield "early stopping follows each round of a model whose weights are trained"
        if self.split.needs_consent and not self.asks_for_figures:
            yield "a study that holds each site out in turn must ask for each site's figures"
        if self.asks_for_figures and not self.fixed_cohort:
            yield "figures for each site need a fixed cohort"

    def _order_fits(self) -> Iterator[str]:
        if self.validates:
            return
        if any(method.is_analysis == bool(self.model) for method in self.methods):
            yield "an analysis is a study by itself, and any other method needs a model"
        if any(first.judges and not then.judges for first, then in pairwise(self.methods)):
            yield "nothing may change a model once it has been judged"
        main = [m for m in self.steps if not (m.judges or m.is_preliminary)]
        if sum(not isinstance(method.release(), RowSums) for method in main) > 1:
            yield "one method trains on the outcome, since two could be subtracted"

    def _noise_fits(self) -> Iterator[str]:
        if not (privacy := self.privacy):
            if self.model and self.model.graph and not self.validates:
                yield "only a study with noise has a graph"
            return
        releases = [method.release() for method in self.steps]
        gradients = [release for release in releases if isinstance(release, Gradients)]
        if privacy.noise.keys() != {method.name for method in self.steps if method.rounds}:
            yield "noise is all or none"
        if self.rules.min_cell or self.rules.min_patients:
            yield "with noise, a rule on small cells would itself leak"
        if gradients and privacy.mechanism != "gaussian":
            yield "DP-SGD takes Gaussian noise"
        if privacy.sharing == "local":
            return
        if not self.carriage.hides_sites:
            yield "shared noise needs encryption"
        if self.attendance.min_sites < 2:
            yield "shared noise needs at least two sites in every round"
        if any(release.steps > 1 for release in gradients):
            yield "shared noise allows only one step a round"
        if len({member.noise_factor for member in self.cohort}) > 1:
            yield "shared noise has a single ε"
