"""What sites and researchers tell each other about a study, and in which slots."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from wardsum.data.schema import Schema
from wardsum.protocol.identity import Bytes32, Signed
from wardsum.record import Record
from wardsum.study.folders import MAX_FILES, RelativePath, require_one_tree
from wardsum.study.policy import Policy
from wardsum.study.terms import MAX_SITES, Count, DatasetName

MAX_CATALOG_BYTES = 32 << 20
MAX_STATUS_BYTES = 1 << 20
MAX_OUTPUT_BYTES = 32 << 20

SUM = "sum"  # The name of the tensor in which a sum is relayed.

# All that a researcher learns of a run that went wrong.
Failure = Literal["crashed", "timed-out", "over-limit", "bad-output", "too-few-patients"]
RequestState = Literal[
    "pending", "accepted", "denied", "revoked", "cancelled", "expired", "ended", "done"
]
OPEN: tuple[RequestState, ...] = ("pending", "accepted")


class OwnMock(Record):
    """Mock files that an owner made, and what else Syft shows of a dataset."""

    format: Literal[1] = 1
    files: dict[RelativePath, bytes] = Field(min_length=1, max_length=MAX_FILES)
    readme: RelativePath | None = None  # one of the files
    tags: tuple[Annotated[str, Field(max_length=100)], ...] = Field(default=(), max_length=50)
    location: str | None = Field(default=None, max_length=200)

    @model_validator(mode="after")
    def _is_one_folder(self) -> Self:
        require_one_tree(self.files)
        if self.readme and self.readme not in self.files:
            raise ValueError("the README is not among the files")
        return self

    @property
    def data(self) -> dict[str, bytes]:
        return {name: content for name, content in self.files.items() if name != self.readme}


class Offer(Record):
    """A published dataset. Unless its owner made mock files, mock rows derive from its schema."""

    name: DatasetName
    summary: str = Field(max_length=2000)
    version: int
    patients: Count
    rows: Count
    # What ε and the minimum sizes protect. Without patient ids, each row counts as a patient.
    unit: Literal["patient", "row"] = "row"
    own_split: bool | None = None  # whether the dataset marks test rows; None if not recorded
    columns: Schema
    policy: Policy
    # Such a dataset is files, or a table whose schema is not published.
    # Its columns and sizes then say nothing.
    scripts_only: bool = False
    own_mock: OwnMock | None = None

    @property
    def max_rows_per_patient(self) -> int | None:
        return self.policy.max_rows_per_patient if self.unit == "patient" else None

    def __repr__(self) -> str:
        size = f"about {self.patients:,} {self.unit}s, {len(self.columns.columns)} columns"
        held = "for scripts only" if self.scripts_only else size
        return f"<Offer of {self.name}, version {self.version}: {held}>"


class Catalog(Record):
    offers: tuple[Offer, ...]


class ReleaseId(Record):
    fit: int = Field(ge=0, le=10**6)
    stage: int = Field(ge=0, le=10**6)
    round: int = Field(ge=1, le=10**6)
    attempt: int = Field(ge=0, le=10**6)

    def sum_name(self, study: str) -> str:
        return f"{study}/{self.fit}-{self.stage}/{self.round}/{self.attempt}"


class Relay(Record):
    """What a researcher passes on to the cohort. Tensors follow it.

    Where sites follow the sums, those are the starting weights until a sum has been opened, and
    from then on the latest sum. Where the cohort may change, they are the whole public state.
    """

    digest: Bytes32
    cohort: tuple[Signed, ...] = Field(max_length=MAX_SITES)
    # The hash of the call whose sum follows.
    answers: Bytes32 | None = None


class Call(Relay):
    """It asks for one release."""

    release: ReleaseId
    limits: dict[str, Annotated[float, Field(ge=1, le=1e30)]] = {}


class Unanswered(Record):
    release: ReleaseId
    reason: str
    already_past: bool = False  # The site has gone further than the call.


class Status(Record):
    state: RequestState
    reason: str = ""
    acceptance: Signed | None = None
    failed: Unanswered | None = None
    was_approved: bool = Field(default=False, exclude_if=lambda was: not was)  # before it closed


class Closing(Record):
    """The researcher's last word. The slot `model/<id>` then holds the last `Relay`."""

    outcome: Literal["done", "cancelled"]


class Outputs(Record):
    """The files that a one-off script wrote. Their names are untrusted, so each is a plain one."""

    format: Literal[1] = 1
    files: dict[Annotated[str, Field(pattern=r"^\w[\w .()+-]{0,99}$")], bytes] = Field(
        max_length=100
    )


class NewOutputs(Outputs):
    """As they arrive from a script or a site. What 0.1.0 kept under a reserved name still opens."""

    @model_validator(mode="after")
    def _is_one_folder(self) -> Self:
        require_one_tree(self.files)
        return self
