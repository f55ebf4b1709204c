"""What every request says. A site reads it as untrusted input."""

from typing import Annotated, Literal

from pydantic import AwareDatetime, Field

from wardsum.protocol.identity import Card, Email
from wardsum.record import Positive, Record
from wardsum.study.settings import MAX_SHARDS

MAX_SITES = 1000

DatasetName = Annotated[str, Field(pattern=r"^[a-z0-9][a-z0-9_-]{0,63}$")]
Count = Annotated[int, Field(ge=1, le=10**9)]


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
    max_rows_per_patient: Count | None = None  # None where each row counts as a patient
    own_split: bool | None = None  # whether the dataset marks test rows; None if not recorded

    @property
    def row_cap(self) -> int:
        """How many rows of one patient a study with noise uses."""
        return self.max_rows_per_patient or 1


class Terms(Record):
    """Who asks whom, why, and for which dataset."""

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


class Script(Terms):
    """A plain PySyft script. Its files leave a site only when the owner has released them."""

    format: Literal[1] = 1
    kind: Literal["one-off"] = "one-off"
    source: str = Field(max_length=1 << 20)

    @property
    def files(self) -> dict[str, str]:
        return {"main.py": self.source}
