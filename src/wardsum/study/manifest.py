"""Everything that an owner approves. A site reads it as untrusted input."""

import hashlib
import math
from functools import cache, cached_property
from typing import Annotated, Literal, Self

from pydantic import AwareDatetime, Field, TypeAdapter, model_validator

from wardsum.errors import WardsumError
from wardsum.learning.task import Task
from wardsum.privacy.graph.spec import Graph
from wardsum.protocol.identity import Bytes32, Card, Email, Signed
from wardsum.record import Record, explained
from wardsum.study.code.source import Code
from wardsum.study.settings import (
    MAX_SHARDS,
    Analysis,
    Delta,
    Imputation,
    Mechanism,
    Positive,
    Sharing,
    Strategy,
)

MAX_REQUEST_BYTES = 16 << 20
MAX_SITES = 1000
SHARES = 3

DatasetName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,63}$")]
Count = Annotated[int, Field(ge=1, le=10**9)]
Fraction = Annotated[float, Field(ge=0, le=1)]
StageKind = Literal[
    "analysis", "imputation", "statistics", "pretrain", "train", "forest", "evaluate"
]


class Party(Record):
    email: Email
    fingerprint: str = Field(max_length=100)

    def is_(self, card: Card | None) -> bool:
        return card is not None and (card.email, card.fingerprint) == (self.email, self.fingerprint)


class Member(Party):
    """A site, with the version and the declared size of its dataset."""

    version: int
    patients: Count
    rows: Count
    shards: int = Field(default=1, ge=1, le=MAX_SHARDS)
    noise_factor: Positive = 1


class TensorSpec(Record):
    shape: tuple[Annotated[int, Field(ge=0, le=2**31)], ...] = Field(max_length=8)
    dtype: Literal["float32", "float64", "int64", "bool"] = "float32"
    buffer: bool = False

    @property
    def size(self) -> int:
        return math.prod(self.shape)


class Stage(Record):
    """`rounds` releases of one kind, and at most `retries` more attempts at them."""

    kind: StageKind
    rounds: int = Field(ge=1, le=100_000)
    retries: int = Field(ge=0, le=100_000)
    tensors: tuple[str, ...] = ()
    layer: int = Field(default=0, ge=0)
    full: bool = True
    bins: int = Field(default=128, ge=2, le=256)
    # A patient's weight, or the clipping bound, is `unit` steps of the integer grid.
    unit: int = Field(default=2**30, ge=1, le=2**30)
    clip: Positive = 1
    multiplier: float = Field(default=0, ge=0, le=1e9)

    @property
    def trains(self) -> bool:
        return self.kind in ("pretrain", "train")


class Privacy(Record):
    method: Literal["dp-sgd", "update-noise"]
    mechanism: Mechanism = "gaussian"
    sharing: Sharing
    delta: Delta
    sampling_rate: float = Field(default=1, gt=0, le=1)
    local_steps: int = Field(default=1, ge=1, le=1000)
    learning_rate: Positive = 1
    shard_seconds: float = Field(default=1, ge=0.05, le=86_400)

    @property
    def norm(self) -> Literal[1, 2]:
        return 1 if self.mechanism == "laplace" else 2


class ForestSpec(Record):
    """A forest on the model's `features` outputs."""

    features: int = Field(ge=1, le=4096)
    trees: int = Field(ge=1, le=1000)
    depth: int = Field(ge=1, le=16)
    bins: int = Field(ge=2, le=256)


class Terms(Record):
    """What every request says: who asks whom, why, and for which dataset."""

    format: Literal[1] = 1
    name: str = Field(min_length=1, max_length=100)
    purpose: str = Field(max_length=4000)
    ethics_ref: str = Field(max_length=200)
    researcher: Party
    expires: AwareDatetime
    replaces: str | None = Field(default=None, pattern=r"^[0-9a-f]{16}$")
    dataset: DatasetName
    cohort: tuple[Member, ...] = Field(min_length=1, max_length=MAX_SITES)

    @property
    def members(self) -> dict[str, Member]:
        return {member.email: member for member in self.cohort}


class OneOff(Terms):
    """A plain PySyft script. Its files leave a site only when the owner has released them."""

    kind: Literal["one-off"] = "one-off"
    source: str = Field(max_length=1 << 20)


class Manifest(Terms):
    kind: Literal["study"] = "study"
    researcher_key: Bytes32
    task: Task
    min_sites: Count
    sites_per_round: Count
    patience: Positive

    analysis: Analysis | None = None
    code: Code | None
    graph: Graph | None
    tensors: dict[Annotated[str, Field(max_length=300)], TensorSpec] = Field(max_length=10_000)
    # One model is fitted for each of these: it holds out the patients whose lot lies in it.
    fits: tuple[tuple[Fraction, Fraction], ...] = Field(min_length=1, max_length=11)
    stages: tuple[Stage, ...] = Field(min_length=1, max_length=30)
    strategy: Strategy
    scale: bool
    impute: Imputation = "mean"
    forest: ForestSpec | None = None
    labelled: float = Field(default=1, gt=0, le=1)
    starting_digest: Bytes32 | None = None
    site_figures: bool = False
    kept_out: Email | None = None
    class_weights: Literal["balanced"] | tuple[Positive, ...] | None
    seed: int = Field(ge=0, lt=2**32)

    encryption: Literal["paillier", "masks", "ckks", "shares", "none"]
    modulus: bytes = Field(default=b"", max_length=512)
    ckks_key: bytes = Field(default=b"", max_length=4 << 20)
    auxiliaries: tuple[Annotated[str, Field(max_length=300)], ...] = ()
    update_bits: Annotated[int, Field(ge=12, le=32)] | None = None
    privacy: Privacy | None

    @model_validator(mode="after")
    def _is_coherent(self) -> Self:
        if problems := [problem for holds, problem in self._rules() if not holds]:
            raise ValueError("; ".join(problems))
        return self

    def _rules(self) -> list[tuple[bool, str]]:
        privacy, n = self.privacy, int.from_bytes(self.modulus, "little")
        released = [stage.tensors for stage in self.stages if stage.trains]
        floats = {name for name, tensor in self.tensors.items() if tensor.dtype == "float32"}
        kinds = {stage.kind for stage in self.stages}
        fixed = self.min_sites == len(self.cohort)
        rules = [
            (len(self.members) == len(self.cohort), "a site is in the cohort twice"),
            (
                self.min_sites <= self.sites_per_round <= len(self.cohort),
                "min_sites may not exceed sites_per_round, nor that the number of sites",
            ),
            (
                all(names and len(set(names) & floats) == len(names) for names in released),
                "training must change at least one of the model's float tensors, each once",
            ),
            (
                (n % 2 == 1 and n.bit_length() in (2048, 3072, 4096) and self.modulus[-1] > 0)
                if self.encryption == "paillier" or (self.encryption == "shares" and self.modulus)
                else not self.modulus,
                "a Paillier key has 2048, 3072 or 4096 bits",
            ),
            (bool(self.ckks_key) == (self.encryption == "ckks"), "only CKKS has a CKKS key"),
            (
                len({*self.auxiliaries})
                == len(self.auxiliaries)
                == SHARES * (self.encryption == "shares"),
                f"shares, and only shares, go to {SHARES} auxiliary aggregators",
            ),
            (
                not self.update_bits or 2**self.update_bits >= 256 * len(self.cohort),
                "so many sites need more bits a value",
            ),
            (
                (self.code is None) == (self.uses_dp_sgd or bool(self.analysis)),
                "a study has code unless it is an analysis or uses DP-SGD",
            ),
            (
                kinds == {"analysis"} if self.analysis else "analysis" not in kinds,
                "an analysis has one kind of stage, which no other study has",
            ),
            (("forest" in kinds) == bool(self.forest), "a forest needs its stage and its settings"),
            (("imputation" in kinds) == (self.impute != "mean"), "imputation needs its stage"),
            (not (self.task.image and self.impute != "mean"), "images are not imputed"),
            (not (privacy and self.forest), "a forest cannot be grown with noise"),
            (not (privacy and self.labelled < 1), "a study with noise uses every label"),
            (fixed or not self.site_figures, "figures for each site need a fixed cohort"),
            (
                not self.kept_out
                or (self.kept_out in self.members and fixed and not privacy and not self.fits[1:]),
                "a site is kept out of a fixed cohort only, without noise or folds",
            ),
            (all(bool(s.multiplier) == bool(privacy) for s in self.stages), "noise is all or none"),
            (all(0 <= end - start < 1 for start, end in self.fits), "a fit must train on someone"),
            (not (self.scale and self.task.image), "images are not scaled"),
            (privacy is not None or self.graph is None, "only a study with noise has a graph"),
        ]
        if graph := self.graph:
            shapes = {name: tensor.shape for name, tensor in self.tensors.items()}
            rules.append(
                (
                    (tuple(graph.input_shape), graph.classes)
                    == (self.task.input_shape, len(self.task.classes))
                    and all(shapes.get(name) == tuple(s) for name, s in graph.state.items()),
                    "the graph does not fit the task and the tensors",
                )
            )
        if privacy and self.uses_dp_sgd:
            trainable = tuple(self.graph.trainable) if self.graph else ()
            rules += [
                (all(names == trainable for names in released), "DP-SGD trains the whole graph"),
                (privacy.mechanism == "gaussian", "DP-SGD takes Gaussian noise"),
            ]
        elif privacy:
            steps = (privacy.sampling_rate, privacy.local_steps)
            rules.append((steps == (1, 1), "only DP-SGD samples patients or takes local steps"))
        if privacy and privacy.sharing == "shared":
            rules += [
                (privacy.mechanism == "gaussian", "only Gaussian noise can be shared"),
                (self.encryption != "none", "shared noise needs encryption"),
                (self.min_sites >= 2, "shared noise needs at least two sites in every round"),
                (privacy.local_steps == 1, "shared noise allows only one step a round"),
                (len({m.noise_factor for m in self.cohort}) == 1, "shared noise has a single ε"),
            ]
        return rules

    @property
    def source(self) -> str:
        return self.code.source if self.code else ""

    @property
    def uses_dp_sgd(self) -> bool:
        return self.privacy is not None and self.privacy.method == "dp-sgd"

    @property
    def training(self) -> Stage:
        """The stage that a study's rounds are counted in."""
        return max(self.stages, key=lambda s: (s.kind == "train", s.trains, s.kind != "evaluate"))

    @property
    def outputs(self) -> int:
        return self.forest.features if self.forest else len(self.task.classes)

    @property
    def parameters(self) -> int:
        return sum(self.tensors[name].size for name in self.training.tensors)

    def training_share(self, fit: int) -> float:
        start, end = self.fits[fit]
        return 1 - (end - start)

    def stages_of(self, fit: int) -> dict[int, Stage]:
        """A fit that holds out nobody is not evaluated."""
        start, end = self.fits[fit]
        return {
            index: stage
            for index, stage in enumerate(self.stages)
            if stage.kind != "evaluate" or start < end
        }


@cache
def _any_terms() -> TypeAdapter[Manifest | OneOff]:
    return TypeAdapter(Annotated[Manifest | OneOff, Field(discriminator="kind")])


class Request(Record):
    """Terms with the exact bytes that the researcher signed."""

    signed: Signed
    terms: Manifest | OneOff

    @classmethod
    def read(cls, signed: Signed) -> Self:
        with explained("The request", "Both sides need the same version of Wardsum."):
            return cls(signed=signed, terms=_any_terms().validate_json(signed.body))

    @property
    def manifest(self) -> Manifest:
        if isinstance(self.terms, OneOff):
            raise WardsumError(f"{self.id} is a one-off request.", "Give the id of a study.")
        return self.terms

    @cached_property
    def digest(self) -> bytes:
        return hashlib.sha256(self.signed.body).digest()

    @property
    def id(self) -> str:
        return self.digest[:8].hex()
