"""One step of a plan, as the gate, round loop, planner, review, report and consoles know it."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, ClassVar, Literal, Protocol, Self

import numpy as np
from numpy.typing import NDArray
from pydantic import Field, PrivateAttr

from wardsum.learning.findings import Findings
from wardsum.learning.methods.groups import Groups
from wardsum.learning.methods.releases import Release, RowSums, Total
from wardsum.learning.task import Task
from wardsum.learning.tensors import Flags, Floats, Integers, Tensors, TensorSpec
from wardsum.record import Record, Setting

if TYPE_CHECKING:
    from wardsum.learning.formulas.predictor import Predictor
    from wardsum.learning.rows import Rows

# A method's own tensors; the model's, under "model/"; "class_weights"; and what screening found,
# as "small/" and the name of each of its `groups`.
State = Mapping[str, NDArray[Any]]
Part = Literal["training", "stopping", "held-out", "everyone"]


class Rules(Record):
    """Disclosure control: the strictest of the cohort's policies. With noise, only sites count."""

    min_cell: int = Field(default=0, ge=0, le=10**9)
    min_patients: int = Field(default=0, ge=0, le=10**9)
    min_sites: int = Field(default=0, ge=0, le=10**9)


@dataclass(frozen=True)
class Setup:
    """What a method may know of the rest of its study. All of it is public."""

    task: Task
    tensors: Mapping[str, TensorSpec] = field(default_factory=dict)  # the model's, if any
    has_code: bool = False
    built_in: bool = False  # It has a model, but one that a method grows: trees on a table.
    # The tensors that the model's traced graph trains, if it has such a graph.
    traced: tuple[str, ...] | None = None
    noised: bool = False
    rules: Rules = field(default_factory=Rules)
    sites: tuple[str, ...] = ()
    declared_rows: Mapping[str, int] = field(default_factory=dict)  # by site
    fits: int = 1
    evaluated_fits: int = 0  # the first so many
    seed: int = 0
    trains: bool = True  # or else it only judges a saved model


class Runner(Protocol):
    """A site's sandbox, ready for one round: it has the model, its weights and its limits."""

    # Tensors that stay at this site from round to round of one fit. A change is kept only once
    # that round's sum has been accepted. It is always empty with noise.
    memory: Tensors

    @property
    def site(self) -> str: ...

    def train(self, rows: "Rows", tensors: Sequence[str], **job: Any) -> Tensors:
        """These tensors, after submitted code has run. `job` holds further fields of its `Job`."""

    def train_corrected(
        self, rows: "Rows", tensors: Sequence[str], corrections: Tensors
    ) -> tuple[Tensors, Tensors]:
        """Train with these added to each gradient. Also the mean gradients, without them."""

    def outputs(self, rows: "Rows", reuse: bool = False) -> NDArray[Any]:
        """The model's, as earlier methods finish them. `reuse` keeps them for the next round."""

    def gradients(self, rows: "Rows") -> Integers:
        """The sum of each patient's clipped gradient."""

    def show_owner(self, sums: Floats) -> None:
        """This site's exact evaluation, from the outcome's finest scorer. It never leaves."""


class Method(Setting, ABC):
    """Signed in the manifest. It can be used once `within` has given it its study.

    Without noise, the sums of a method that releases `RowSums` are opened only by the sites. Each
    absorbs them, and the researcher gets what `disclose` returns. With noise, and for an `Update`,
    the researcher absorbs them too.
    """

    # A method that reads held-out patients is spread through the rounds of the one before it,
    # discloses after each of its rounds, and keeps its state from fit to fit. One that reads
    # the patients kept apart for stopping is spread likewise, but starts each fit afresh.
    reads: ClassVar[Part] = "training"
    # An analysis is a whole study, and guards its own groups. Any other is a step around a model.
    is_analysis: ClassVar[bool] = False
    # Whether it may move a model's weights in a plan where another method does too.
    is_preliminary: ClassVar[bool] = False
    # Its share of the privacy budget: of ε² under Gaussian noise, and of ε under Laplace.
    budget_share: ClassVar[float] = 0.9
    # Whether its sums protect small cells at one site alone, when `rows.site_min_cell` asks.
    protects_one_site: ClassVar[bool] = False
    # Whether it finds for itself the derived columns that single patients out.
    checks_leverage: ClassVar[bool] = False
    # Whether it takes a label of a few whole numbers as a quantity, and not as classes.
    needs_number: ClassVar[bool] = False
    # Whether its `outputs` make predictions of features.
    predicts: ClassVar[bool] = False

    # For each row, what numbering and counting patients takes in any study.
    LEAST_WORKING_BYTES: ClassVar[int] = 64

    kind: str
    name: str = Field(pattern=r"^[a-z][a-z0-9-]{0,39}$")  # prefixes its state
    rounds: int = Field(ge=1, le=100_000)  # the most that it needs

    _setup: Setup = PrivateAttr()

    def within(self, setup: Setup) -> Self:
        bound = self.changed()
        bound._setup = setup
        return bound

    @property
    def setup(self) -> Setup:
        return self._setup

    @property
    def task(self) -> Task:
        return self._setup.task

    @property
    def judges(self) -> bool:
        """Whether it looks at the model as training goes on."""
        return self.reads in ("stopping", "held-out")

    # Planning and review

    def named_columns(self) -> list[str]:
        """Columns that its settings name, which the study must therefore read."""
        return []

    def reads_features(self) -> bool:
        """If not, a study that lists no features reads only the columns that it names."""
        return True

    def share_used(self) -> float:
        """Of the patients whom it reads, if it `uses` only a random part of them."""
        return 1

    def working_bytes(self) -> int:
        """The most memory that it holds for each row that it reads. Review goes by this.

        Fields of `Rows` do not count, and nor does work on one batch at a time. The default for an
        analysis allows two copies of every column.
        """
        if self.judges:
            return self.task.outcome.scoring_bytes
        return 128 + 16 * len(self.task.columns) if self.is_analysis else 0

    def reads_outputs(self) -> bool:
        """Whether it asks the runner for the model's outputs."""
        return self.judges

    def problems(self) -> list[str]:
        """Why it cannot run in this study. It may also raise a WardsumError."""
        return []

    def opens_validation(self, later: Sequence["Method"]) -> bool:
        """Whether it brings a saved model, which these later methods only judge."""
        return False

    def makes_trees(self, plan: Sequence["Method"]) -> bool:
        """Whether, in this plan, it leads to a model that needs no code."""
        return False

    @abstractmethod
    def describe(self) -> str:
        """What it releases, as the owner reads it: a phrase with no full stop."""

    def warnings(self) -> list[str]:
        """Risks of its own, in a study without noise."""
        return []

    @abstractmethod
    def release(self) -> Release: ...

    def tuned(self, noise: float, patients: float) -> Self:
        """With the settings that suit the noise on its total, and so many declared patients."""
        return self

    # At a site

    def uses(self, rows: "Rows") -> Flags:
        """The rows that it really rests on, which screening counts."""
        return np.ones(len(rows), bool)

    def groups(self) -> dict[str, Groups]:
        """The sets of patients that it rests on, among the rows that it `uses`."""
        return {}

    def backlog(self, rows: "Rows", state: State) -> int:
        """0 for a usual round. With noise, each other number gets a deadline of its own.

        It goes by the states that the site was sent, and never by the records.
        """
        return 0

    @abstractmethod
    def measure(self, rows: "Rows", state: State, runner: Runner) -> NDArray[Any]:
        """Only the gate calls it. Where a cohort may change, the state may hold any values."""

    # Wherever the sum is opened

    def start(self) -> Tensors:
        """Its public state: what is sent, disclosed and saved always has these names and shapes."""
        return {}

    @abstractmethod
    def absorb(self, total: Total, state: State) -> Tensors:
        """The tensors that change. Names that `start` lacks are working notes, which never travel.

        Each site calls it, so whatever steers a later round must agree across processors.
        """

    def finished(self, state: State) -> bool:
        """Whether further rounds would add nothing."""
        return False

    def disclose(self, state: State) -> Tensors:
        """What may leave, among the names of `start`. The rest go back to their starting values.

        The default discloses nothing.
        """
        return {}

    # From its disclosed state

    def concluded(self, state: State) -> Tensors:
        """What changes for the researcher and the sites alike, each time that it has disclosed."""
        return {}

    def ends_training(self, state: State) -> bool:
        """Whether this fit skips its further rounds, and those of the study's main method."""
        return False

    def obstacle(self, state: State) -> str | None:
        """Why what screening found leaves the study nothing to do."""
        return None

    def keeps(self, rows: "Rows", state: State) -> Flags:
        """The training rows that later methods may use."""
        return np.ones(len(rows), bool)

    def inputs(self, x: NDArray[np.float32], state: State) -> NDArray[np.float32]:
        """Rows as later methods and the model take them. Each row is treated alone."""
        return x

    def targets(self, y: NDArray[Any], state: State) -> NDArray[Any]:
        """The outcome as a model is trained on it. Methods see it in its own units."""
        return y

    def outputs(self, outputs: NDArray[Any], state: State) -> NDArray[Any]:
        """The model's outputs as later methods and `predict` take them."""
        return outputs

    def exported_inputs(self, x: Any, state: State) -> Any:
        """`inputs`, of a `Traced` array. Override it if `inputs` counts or assigns to rows."""
        return self.inputs(x, state)

    def exported_outputs(self, outputs: Any, state: State) -> Any:
        """Likewise, `outputs`."""
        return self.outputs(outputs, state)

    def predictor(self, state: State) -> "Predictor | None":
        """What it fitted, if that predicts with no model's code."""
        return None

    def result(self, state: State) -> Findings | None:
        return None

    def sentence(self) -> str:
        """For a report's paragraph on methods."""
        return ""


class Safeguard(Method):
    """It has no rounds: it only acts on what screening found of its `groups`."""

    protects_one_site = True

    rounds: Literal[0] = 0

    def may_drop_rows(self) -> bool:
        """Whether a study can go on with fewer rows, because it `keeps` only some."""
        return False

    def describe(self) -> str:
        return "nothing"

    def release(self) -> RowSums:
        return RowSums(0)

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Integers:
        return np.zeros(0, np.int64)

    def absorb(self, total: Total, state: State) -> Tensors:
        return {}
