"""The choices that a researcher writes in a study."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Annotated, Any, Literal

from pydantic import Field

from wardsum.record import Record, explained

Positive = Annotated[float, Field(gt=0, le=1e9)]
Delta = Annotated[float, Field(ge=0, le=0.01)]
Sharing = Literal["local", "shared"]
Mechanism = Literal["gaussian", "laplace"]

MAX_SHARDS = 256


class Setting(Record):
    if not TYPE_CHECKING:

        def __init__(self, /, **fields: Any) -> None:
            with explained(f"ws.{type(self).__name__}", "docs/studies.md lists its settings."):
                super().__init__(**fields)

        # Only a direct call gets this wording; parsing a message reports its own errors.
        __init__.__pydantic_base_init__ = True


class Paillier(Setting):
    """Masked updates, packed into Paillier ciphertexts."""

    bits: Literal[2048, 3072, 4096] = 2048


class Masks(Setting):
    """Masked updates alone: half the bytes and far less time, for large models."""


class CKKS(Setting):
    """Masked updates, in CKKS ciphertexts on TenSEAL (paper 3)."""

    # Bits a value. Fewer make a coarser grid, and more values fit in a ciphertext.
    bits: Annotated[int, Field(ge=12, le=32)] | None = None


class Shares(Setting):
    """Masked updates, split over three auxiliary aggregators (paper 2)."""

    encryption: Paillier | None = None


Encryption = Paillier | Masks | CKKS | Shares | None


class DPSGD(Setting):
    """The site's own trainer clips each patient's gradient and adds Gaussian noise."""

    epsilon: Positive | dict[str, Positive]
    delta: Delta = 1e-5
    noise: Sharing | None = None
    clip: Positive = 1.0
    sampling_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    learning_rate: Positive | None = None
    local_steps: int = Field(default=1, ge=1, le=1000)
    loss: Callable[..., Any] | None = Field(default=None, exclude=True)


class UpdateNoise(Setting):
    """Any training function runs on each shard of patients; the site clips and noises the sum."""

    epsilon: Positive | dict[str, Positive]
    delta: Delta | None = None
    clip: Positive = 1.0
    mechanism: Mechanism = "gaussian"
    noise: Sharing = "local"
    shards: Annotated[int, Field(ge=1, le=MAX_SHARDS)] | None = None
    shard_seconds: Annotated[float, Field(ge=0.05, le=86_400)] | None = None


class FedAvg(Setting):
    """The mean of the sites' updates, weighted by their declared sizes."""

    kind: Literal["fedavg"] = "fedavg"


class FedProx(Setting):
    """FedAvg, with each gradient pulled toward the round's weights (Li et al., 2020)."""

    kind: Literal["fedprox"] = "fedprox"
    mu: Positive = 0.01


class FedAdam(Setting):
    """Adam on the mean update (Reddi et al., 2021)."""

    kind: Literal["fedadam"] = "fedadam"
    learning_rate: Positive = 0.03
    tau: Positive = 1e-3


class TableOne(Setting):
    """Exclusion counts, and each column's distribution overall and `by` a column's levels."""

    kind: Literal["table-one"] = "table-one"
    by: str | None = None


class LogisticRegression(Setting):
    """Odds ratios with confidence intervals, as on the pooled rows."""

    kind: Literal["logistic-regression"] = "logistic-regression"


class Survival(Setting):
    """Kaplan-Meier curves and a Cox model stratified by site. The study's label is the event."""

    kind: Literal["survival"] = "survival"
    time: str
    by: str | None = None


Strategy = Annotated[FedAvg | FedProx | FedAdam, Field(discriminator="kind")]
Analysis = Annotated[TableOne | LogisticRegression | Survival, Field(discriminator="kind")]
Imputation = Literal["mean", "median", "model"]
