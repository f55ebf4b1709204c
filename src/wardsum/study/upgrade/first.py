"""A manifest of format 1, and what it meant: its releases, its noise and its cost."""

import math
from itertools import pairwise
from typing import Annotated, Literal

from pydantic import ConfigDict, Field, JsonValue

from wardsum.privacy import accounting
from wardsum.record import Positive, Record
from wardsum.study.settings import Delta, Mechanism, Sharing
from wardsum.study.terms import Terms
from wardsum.text import counted

OUTDATED = (
    "it was submitted with Wardsum 0.1, whose studies cannot run under this version; resubmit it"
)
RESUBMIT = "Once every party has upgraded, run `wardsum researcher resubmit`."

Fields = dict[str, JsonValue]
Fraction = Annotated[float, Field(ge=0, le=1)]

_CONTENTS = {
    "analysis": "Counts and sums for the analysis",
    "imputation": "Sums from which missing values are filled in",
    "statistics": "Sums of the columns, for scaling",
    "pretrain": "Changes to the model's weights, learned without the outcome",
    "train": "Changes to the model's weights",
    "forest": "Counts of patients by outcome, from which a forest is grown",
    "evaluate": "Counts of right and wrong predictions for held-out patients",
}


class _Heading(Record):
    model_config = ConfigDict(extra="ignore")

    format: int | None = None
    kind: str = "study"


def is_first_format(content: bytes) -> bool:
    """Scripts are still of their first format, and need no help."""
    heading = _Heading.model_validate_json(content)
    return (heading.format, heading.kind) == (1, "study")


class FirstStage(Record):
    kind: Literal["analysis", "imputation", "statistics", "pretrain", "train", "forest", "evaluate"]
    rounds: int = Field(ge=1, le=100_000)
    retries: int = Field(ge=0, le=100_000)
    tensors: tuple[str, ...]
    layer: int
    full: bool
    bins: int
    unit: int
    clip: float
    multiplier: float


class FirstPrivacy(Record):
    method: Literal["dp-sgd", "update-noise"]
    mechanism: Mechanism
    sharing: Sharing
    delta: Delta
    sampling_rate: float
    local_steps: int
    learning_rate: Positive
    shard_seconds: float


class FirstForest(Record):
    features: int
    trees: int
    depth: int
    bins: int


class FirstManifest(Terms):
    """Whatever is carried over unread is checked as a part of the converted manifest."""

    format: Literal[1]
    kind: Literal["study"]
    researcher_key: str
    task: Fields
    min_sites: int
    sites_per_round: int
    patience: float

    analysis: Fields | None
    code: Fields | None
    graph: Fields | None
    tensors: Fields
    # For each fit, the split points of the patients that it held out.
    fits: tuple[tuple[Fraction, Fraction], ...] = Field(min_length=1, max_length=11)
    stages: tuple[FirstStage, ...] = Field(min_length=1, max_length=30)
    strategy: Fields
    scale: bool
    impute: Literal["mean", "median", "model"]
    forest: FirstForest | None
    labelled: float
    starting_digest: str | None
    site_figures: bool
    kept_out: str | None
    class_weights: Literal["balanced"] | tuple[float, ...] | None
    seed: int

    encryption: Literal["paillier", "masks", "ckks", "shares", "none"]
    modulus: str
    ckks_key: str
    auxiliaries: tuple[str, ...]
    update_bits: int | None
    privacy: FirstPrivacy | None

    @property
    def dp_sgd(self) -> FirstPrivacy | None:
        return self.privacy if self.privacy and self.privacy.method == "dp-sgd" else None

    @property
    def evaluated_fits(self) -> int:
        return sum(start < end for start, end in self.fits)

    @property
    def main_kind(self) -> str:
        """The kind of stage in which its rounds were counted."""
        kinds = [stage.kind for stage in self.stages]
        return next((kind for kind in ("train", "pretrain") if kind in kinds), kinds[0])

    @property
    def planned_releases(self) -> int:
        return sum(self._fits_of(stage) * stage.rounds for stage in self.stages)

    def what_leaves(self) -> list[str]:
        lines = []
        for kind in dict.fromkeys(stage.kind for stage in self.stages):
            stages = [stage for stage in self.stages if stage.kind == kind]
            rounds = sum(self._fits_of(stage) * stage.rounds for stage in stages)
            retries = sum(self._fits_of(stage) * stage.retries for stage in stages)
            again = f", and up to {counted(retries, 'repeat')} after faults" if retries else ""
            lines.append(f"{_CONTENTS[kind]}: {counted(rounds, 'time')}{again}.")
        if self.site_figures:
            lines.append("A site's own evaluation counts are shown apart only if its owner agrees.")
        return lines

    def epsilon(self, site: str) -> float | None:
        """A patient was either trained on or evaluated in each fit, never both."""
        if not (privacy := self.privacy):
            return None
        edges = sorted({0.0, 1.0, *(edge for span in self.fits for edge in span)})
        exposures = {
            tuple(
                self._event(stage, privacy)
                for held_out in sorted(start <= point < end for start, end in self.fits)
                for stage in self.stages
                if (stage.kind == "evaluate") == held_out
            )
            for point, _ in pairwise(edges)
        }
        factor = self.members[site].noise_factor
        return max(
            accounting.epsilon(accounting.scaled(events, factor), privacy.delta)
            for events in exposures
        )

    def evaluation_noise(self, classes: int) -> float:
        """The standard deviation on each count of one evaluation."""
        if not (privacy := self.privacy):
            return 0
        laplace, scored = privacy.mechanism == "laplace", classes if classes > 2 else 1
        by_row = 3 if laplace else math.sqrt(2 + 1 / scored)
        # Without a graph, each shard's counts were clipped as a whole.
        sensitivity = by_row if self.graph else 2 * self.stages[-1].clip
        variance = sum(member.noise_factor**2 for member in self.cohort) * (2 if laplace else 1)
        variance /= len(self.cohort) - 1 if privacy.sharing == "shared" else 1
        return self.stages[-1].multiplier * sensitivity * math.sqrt(variance)

    def _fits_of(self, stage: FirstStage) -> int:
        return self.evaluated_fits if stage.kind == "evaluate" else len(self.fits)

    def _event(self, stage: FirstStage, privacy: FirstPrivacy) -> accounting.Event:
        sampled = self.dp_sgd and stage.kind == "train"
        return accounting.Event(
            privacy.mechanism,
            stage.multiplier,
            (stage.rounds + stage.retries) * (privacy.local_steps if sampled else 1),
            privacy.sampling_rate if sampled else 1,
        )
