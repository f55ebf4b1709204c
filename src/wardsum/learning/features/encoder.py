"""The public networks that this version knows, and the one that a study pins."""

import hashlib
import os
from pathlib import Path
from typing import Self

from pydantic import Field, model_validator

from wardsum.errors import WardsumError
from wardsum.learning.hub import fetched
from wardsum.record import Record

PATCH = 14  # pixels a side
_FOLDER = "WARDSUM_NETWORKS"


class Network(Record):
    """A DINOv2 vision transformer. `sha256` is that of its published file."""

    repository: str
    commit: str
    sha256: str
    width: int
    heads: int
    layers: int


# Saved models name these, so an entry may never change or go.
NETWORKS = {
    "dinov2-small": Network(
        repository="facebook/dinov2-small",
        commit="ed25f3a31f01632728cabb09d1542f84ab7b0056",
        sha256="ae1e99fcefd534ed978cdeb8326f08030c96e28b7a81ffcbc98a857c84d14be1",
        width=384,
        heads=6,
        layers=12,
    ),
}


class Architecture(Record):
    """What a run needs to know beside the weights."""

    heads: int
    layers: int
    size: int


class Encoder(Record):
    """It only names a known network, so a researcher gives a site no weights, code or address."""

    network: str = Field(max_length=100)
    sha256: str = Field(max_length=64)
    size: int = Field(ge=2 * PATCH, le=37 * PATCH, multiple_of=PATCH)
    layers: int = Field(ge=1)  # the first so many are run

    @classmethod
    def of(cls, network: str, size: int, layers: int) -> Self:
        if network not in NETWORKS:
            raise WardsumError(
                f"There is no public network {network!r}.", f"Choose from: {', '.join(NETWORKS)}."
            )
        return cls(network=network, sha256=NETWORKS[network].sha256, size=size, layers=layers)

    @model_validator(mode="after")
    def _is_known(self) -> Self:
        if self.network not in NETWORKS or self.sha256 != self.published.sha256:
            raise ValueError("the public network is not one that this version knows")
        if self.layers > self.published.layers:
            raise ValueError(f"{self.network} has {self.published.layers} layers")
        return self

    @property
    def published(self) -> Network:
        return NETWORKS[self.network]

    @property
    def width(self) -> int:
        return self.published.width

    @property
    def architecture(self) -> Architecture:
        return Architecture(heads=self.published.heads, layers=self.layers, size=self.size)

    def describe(self) -> str:
        return (
            f"layer {self.layers} of the frozen public network {self.published.repository} "
            f"(SHA-256 {self.sha256[:16]}…) at {self.size} pixels"
        )

    def weights(self) -> bytes:
        """From the operator's own folder if one is named, and otherwise from the Hub."""
        repository, commit = self.published.repository, self.published.commit
        folder, name = os.environ.get(_FOLDER), f"{self.network}.safetensors"
        path = Path(folder, name) if folder else fetched(repository, commit)
        remedy = f"It must be a copy of model.safetensors from {repository}, at commit {commit}."
        try:
            content = path.read_bytes()
        except OSError as error:
            raise WardsumError(f"Cannot read {path}: {error.strerror}.", remedy) from None
        if hashlib.sha256(content).hexdigest() != self.sha256:
            raise WardsumError(f"{path} does not hold the weights that the study pins.", remedy)
        return content
