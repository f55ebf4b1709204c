"""What every request says. A site reads it as untrusted input."""

import math
from typing import Annotated, Literal, Self

from pydantic import AwareDatetime, Field, model_validator

from wardsum.data.sizes import size_error
from wardsum.protocol.identity import Card, Email
from wardsum.record import Positive, Record
from wardsum.study.folders import MAX_FILES, RelativePath, require_one_tree
from wardsum.study.settings import MAX_SHARDS

MAX_SITES = 1000
MAX_SCRIPT_CHARACTERS = 1 << 20
_DEVIATIONS = 5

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
    def most_rows(self) -> int:
        """The most that a dataset of this declared size can hold."""
        return math.ceil(self.rows * size_error(self.version))

    @property
    def row_cap(self) -> int:
        """How many rows of one patient a study with noise uses."""
        return self.max_rows_per_patient or 1

    def sample_rows(self, rate: float) -> int:
        """The rows that a sample of patients stays under, but for a tiny chance."""
        rows, cap = self.most_rows, self.row_cap
        further_rows = max(rows - self.patients / size_error(self.version), 0)
        # The sum of the squares of each patient's rows is at most this.
        squares = rows + cap * further_rows if cap > 1 else rows
        deviation = math.sqrt(squares * rate * (1 - rate))
        return min(math.ceil(rate * rows + _DEVIATIONS * deviation) + cap, rows)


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
    source: str = Field(max_length=MAX_SCRIPT_CHARACTERS)
    entrypoint: RelativePath = "main.py"
    # The rest of a folder: modules, settings and other text.
    beside: dict[RelativePath, str] = Field(default_factory=dict, max_length=MAX_FILES)

    @model_validator(mode="after")
    def _is_one_folder(self) -> Self:
        require_one_tree([self.entrypoint, *self.beside], reserved=("outputs", "manifest.json"))
        if not self.entrypoint.endswith(".py"):
            raise ValueError("the entry point is not a .py file")
        if sum(map(len, self.files.values())) > MAX_SCRIPT_CHARACTERS:
            raise ValueError(f"the files hold over {MAX_SCRIPT_CHARACTERS:,} characters")
        return self

    @property
    def files(self) -> dict[str, str]:
        return {self.entrypoint: self.source, **self.beside}
