"""What sites and researchers tell each other about a study, and in which slots."""

from collections.abc import Mapping
from functools import lru_cache
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from wardsum.data.schema import Schema
from wardsum.protocol.identity import Bytes32, Card, Signed
from wardsum.record import Record, explained
from wardsum.study.manifest import MAX_SITES, Count, DatasetName, Manifest, TensorSpec
from wardsum.study.policy import Policy
from wardsum.study.summations import starting_parameters
from wardsum.study.tensors import Tensors, byte_limit, prefixed

MAX_CATALOG_BYTES = 32 << 20
MAX_STATUS_BYTES = 1 << 20
MAX_OUTPUT_BYTES = 32 << 20

REQUEST, ACCEPTANCE = "study request", "study acceptance"

# All that a researcher learns of a run that went wrong.
Failure = Literal["crashed", "timed-out", "over-limit", "bad-output", "too-few-patients"]
RequestState = Literal[
    "pending", "accepted", "denied", "revoked", "cancelled", "expired", "ended", "done"
]
OPEN: tuple[RequestState, ...] = ("pending", "accepted")


class Offer(Record):
    """A published dataset. Mock rows derive from its schema."""

    name: DatasetName
    summary: str = Field(max_length=2000)
    version: int
    patients: Count
    rows: Count
    columns: Schema
    policy: Policy


class Catalog(Record):
    offers: tuple[Offer, ...]


class Acceptance(Record):
    digest: Bytes32
    key: Bytes32
    shares_figures: bool = False

    @staticmethod
    @lru_cache(4 * MAX_SITES)  # Every call carries the whole cohort's again.
    def read(signed: Signed, site: Card) -> "Acceptance":
        with explained(f"The acceptance of {site.email}", "Submit the study again."):
            return Acceptance.model_validate_json(signed.verified(site, ACCEPTANCE))


def sharing_figures(acceptances: Mapping[str, Acceptance]) -> set[str]:
    """The sites whose figures stand apart. None do if the total would expose a lone objector."""
    agreeing = {site for site, acceptance in acceptances.items() if acceptance.shares_figures}
    return set() if len(acceptances) - len(agreeing) == 1 else agreeing


class ReleaseId(Record):
    fit: int = Field(ge=0)
    stage: int = Field(ge=0)
    round: int = Field(ge=1)
    attempt: int = Field(ge=0)

    def sum_name(self, study: str) -> str:
        return f"{study}/{self.fit}-{self.stage}/{self.round}/{self.attempt}"


class Call(Record):
    """The header of a round's input. The weights, scaling and class weights follow it."""

    digest: Bytes32
    release: ReleaseId
    cohort: tuple[Signed, ...] = Field(max_length=MAX_SITES)
    limits: dict[str, Annotated[float, Field(ge=1, le=1e30)]] = {}


def call_tensors(manifest: Manifest) -> dict[str, TensorSpec]:
    inputs = TensorSpec(shape=(1,) if manifest.task.image else manifest.task.input_shape)
    weights = TensorSpec(shape=(len(manifest.task.classes),))
    extras = {"centre": inputs, "scale": inputs, "class_weights": weights}
    for name, value in starting_parameters(manifest).items():
        extras[name] = TensorSpec(shape=value.shape, dtype="float64")
    return prefixed("model", manifest.tensors) | extras


def starting_inputs(manifest: Manifest, weights: Tensors) -> Tensors:
    """A first call's tensors: nothing is scaled, imputed or learned yet."""
    specs, given = call_tensors(manifest), manifest.class_weights
    class_weights = given if isinstance(given, tuple) else [1] * len(manifest.task.classes)
    return prefixed("model", weights) | {
        "centre": np.zeros(specs["centre"].shape, np.float32),
        "scale": np.ones(specs["scale"].shape, np.float32),
        "class_weights": np.array(class_weights, np.float32),
        **starting_parameters(manifest),
    }


def call_byte_limit(manifest: Manifest) -> int:
    return 2 * byte_limit(call_tensors(manifest)) + 1024 * len(manifest.cohort)


class Refusal(Record):
    release: ReleaseId
    reason: str


class Status(Record):
    state: RequestState
    reason: str = ""
    acceptance: Signed | None = None
    failed: Refusal | None = None


class Closing(Record):
    """The researcher's last word. The final model, if any, is in the slot `model/<id>`."""

    outcome: Literal["done", "cancelled"]


class Outputs(Record):
    """The files that a one-off script wrote. Their names are untrusted, so each is a plain one."""

    format: Literal[1] = 1
    files: dict[Annotated[str, Field(pattern=r"^\w[\w .()+-]{0,99}$")], bytes] = Field(
        max_length=100
    )
