"""The protection that a researcher chooses for a study."""

from collections.abc import Callable
from typing import Annotated, Any, Literal

from pydantic import Field

from wardsum.record import Positive, Setting

Delta = Annotated[float, Field(ge=0, le=0.01)]
Sharing = Literal["local", "shared"]
Mechanism = Literal["gaussian", "laplace"]

MAX_SHARDS = 256


class Paillier(Setting):
    """Masked updates, packed into Paillier ciphertexts.

    Args:
        bits: The size of the key. A larger one is slower, and sends no more bytes.
    """

    bits: Literal[2048, 3072, 4096] = 2048


class Masks(Setting):
    """Masked updates alone: half the bytes and far less time, for large models."""


class CKKS(Setting):
    """Masked updates, in CKKS ciphertexts on TenSEAL (paper 3). It needs the `ckks` extra.

    Args:
        bits: For each value of an update without noise. Fewer make a coarser grid, and more
            values fit in a ciphertext.
    """

    bits: Annotated[int, Field(ge=12, le=32)] | None = None


class Shares(Setting):
    """Masked updates, split over three auxiliary aggregators (paper 2).

    Args:
        encryption: `ws.Paillier()` also encrypts each share.
    """

    encryption: Paillier | None = None


Encryption = Paillier | Masks | CKKS | Shares | None


class DPSGD(Setting):
    """The site's own trainer clips each patient's gradient and adds Gaussian noise.

    Args:
        epsilon: The cost of everything that the study releases, or a dict of each site's own.
        delta: The chance that the bound of `epsilon` fails.
        noise: "local" has each site add all of it. "shared" divides it among the sites, so that
            the sum is more exact. By default it is shared wherever that is valid.
        clip: The bound on one patient's gradient.
        sampling_rate: Each patient's chance to be in a step. By default everyone is, up to
            about 4,096 patients.
        learning_rate: By default it follows from the noise.
        local_steps: Steps at a site in each round. More than one needs local noise.
        loss: `loss(outputs, y)` for one row. By default it is cross-entropy.
    """

    epsilon: Positive | dict[str, Positive]
    delta: Delta = 1e-5
    noise: Sharing | None = None
    clip: Positive = 1.0
    sampling_rate: Annotated[float, Field(gt=0, le=1)] | None = None
    learning_rate: Positive | None = None
    local_steps: int = Field(default=1, ge=1, le=1000)
    loss: Callable[..., Any] | None = Field(default=None, exclude=True)


class UpdateNoise(Setting):
    """Any training function runs on each shard of patients; the site clips and noises the sum.

    Args:
        epsilon: The cost of everything that the study releases, or a dict of each site's own.
        delta: The chance that the bound of `epsilon` fails: 1e-5, or 0 for Laplace noise.
        clip: The bound on one shard's update.
        mechanism: "gaussian", or "laplace", which clips the L1 norm.
        noise: "local" has each site add all of it, and "shared" divides Gaussian noise among them.
        shards: How many groups a site's patients fall into: one for every 8, and at most 64.
        shard_seconds: How long each shard takes, whatever the code does. By default it is
            measured on mock rows.
    """

    epsilon: Positive | dict[str, Positive]
    delta: Delta | None = None
    clip: Positive = 1.0
    mechanism: Mechanism = "gaussian"
    noise: Sharing = "local"
    shards: Annotated[int, Field(ge=1, le=MAX_SHARDS)] | None = None
    shard_seconds: Annotated[float, Field(ge=0.05, le=86_400)] | None = None
