"""Which patients each fit of a study holds out."""

from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from wardsum.learning.tensors import Flags, Floats
from wardsum.protocol.identity import Email
from wardsum.record import Record

Span = tuple[float, float]


class _Split(Record):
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
        return 1 - (end - start)

    def held_out(self, split_points: Floats, fit: int, site: str) -> Flags:
        start, end = self.spans()[fit]
        return (start <= split_points) & (split_points < end)

    def trains(self, site: str) -> bool:
        return True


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

    def trains(self, site: str) -> bool:
        return site != self.site

    def describe(self) -> str:
        return f"{self.site} does not train; the model is judged on its patients alone."


Split = Annotated[Holdout | Folds | KeptOut, Field(discriminator="kind")]
