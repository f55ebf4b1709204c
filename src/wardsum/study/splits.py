"""Which patients each fit of a study holds out."""

from typing import TYPE_CHECKING, Annotated, Literal

import numpy as np
from pydantic import Field

from wardsum.learning.methods.method import Part
from wardsum.learning.tensors import Flags, Floats
from wardsum.protocol.identity import Email
from wardsum.record import Record

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

Span = tuple[float, float]


class _Split(Record):
    # The share of each fit's other patients who are kept apart for early stopping.
    stopping: float = Field(default=0, ge=0, le=0.5)

    def spans(self) -> list[Span]:
        """For each fit, the split points of the patients that it holds out at every site."""
        return [(0, 0)]

    @property
    def fits(self) -> int:
        return len(self.spans())

    @property
    def evaluated_fits(self) -> int:
        """The first so many fits hold somebody out."""
        return sum(start < end for start, end in self.spans())

    def training_share(self, fit: int) -> float:
        start, end = self.spans()[fit]
        return (1 - (end - start)) * (1 - self.stopping)

    def held_out(self, split_points: Floats, fit: int, site: str) -> Flags:
        start, end = self.spans()[fit]
        return (start <= split_points) & (split_points < end)

    def part(self, part: Part, rows: "Rows", fit: int, site: str) -> Flags:
        if part == "everyone":
            return np.ones(len(rows), bool)
        held_out = self.held_out(rows.split_points, fit, site)
        stopping = (rows.random_bits >> 24 & 0xFF) < self.stopping * 256
        return held_out if part == "held-out" else ~held_out & (stopping == (part == "stopping"))

    def screened(self, part: Part, rows: "Rows", fit: int, site: str) -> Flags:
        """The rows whose groups must be large enough for a method that reads this part."""
        return self.part(part, rows, fit, site)

    def trains(self, site: str, fit: int = 0) -> bool:
        return True

    @property
    def needs_consent(self) -> bool:
        """Whether every owner must agree that the site's own figures are seen."""
        return False

    def describe_stopping(self) -> list[str]:
        if not self.stopping:
            return []
        return [f"{100 * self.stopping:.3g}% of the rest are kept apart to decide when to stop."]


class Holdout(_Split):
    kind: Literal["holdout"] = "holdout"
    share: float = Field(default=0, ge=0, lt=1)

    def spans(self) -> list[Span]:
        return [(0, self.share)]

    def describe(self) -> str:
        if not self.share:
            return "No patient is held out."
        return f"{100 * self.share:.3g}% of each site's patients are held out to judge the model."


class Folds(_Split):
    kind: Literal["folds"] = "folds"
    count: int = Field(ge=2, le=10)

    def spans(self) -> list[Span]:
        """After the folds, a last fit on everyone gives the model that is kept."""
        return [*((n / self.count, (n + 1) / self.count) for n in range(self.count)), (0, 0)]

    def describe(self) -> str:
        return (
            f"Each site's patients fall into {self.count} folds. The model is fitted without each "
            "in turn and judged on it, and then fitted on everyone."
        )


class KeptOut(_Split):
    kind: Literal["kept-out"] = "kept-out"
    site: Email

    @property
    def evaluated_fits(self) -> int:
        return 1

    def held_out(self, split_points: Floats, fit: int, site: str) -> Flags:
        return np.full(len(split_points), site == self.site)

    def trains(self, site: str, fit: int = 0) -> bool:
        return site != self.site

    def describe(self) -> str:
        return f"{self.site} does not train; the model is judged on its patients alone."


class SiteFolds(_Split):
    kind: Literal["site-folds"] = "site-folds"
    sites: tuple[Email, ...]

    def spans(self) -> list[Span]:
        return [(0, 0)] * (len(self.sites) + 1)

    @property
    def evaluated_fits(self) -> int:
        return len(self.sites)

    def held_out(self, split_points: Floats, fit: int, site: str) -> Flags:
        return np.full(len(split_points), not self.trains(site, fit))

    def screened(self, part: Part, rows: "Rows", fit: int, site: str) -> Flags:
        """The fits with and without a site differ by that site, so it must suffice by itself."""
        if part != "training" or fit == len(self.sites):
            return super().screened(part, rows, fit, site)
        return self.part(part, rows, len(self.sites), site) & (not self.trains(site, fit))

    def trains(self, site: str, fit: int = 0) -> bool:
        return site not in self.sites[fit : fit + 1]

    @property
    def needs_consent(self) -> bool:
        return True

    def describe(self) -> str:
        return (
            "The model is fitted without each site in turn and judged on that site's patients, and "
            "then fitted on everyone."
        )


class Everyone(_Split):
    """For a validation, which trains on nobody."""

    kind: Literal["everyone"] = "everyone"

    def spans(self) -> list[Span]:
        return [(0, 1)]

    def describe(self) -> str:
        return "Nothing is trained: a model that the researcher brings is judged on every patient."


Split = Annotated[Holdout | Folds | KeptOut | SiteFolds | Everyone, Field(discriminator="kind")]
