"""A study as its researcher writes it."""

import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field, SerializeAsAny

from wardsum.errors import WardsumError
from wardsum.learning.methods.method import Method
from wardsum.learning.methods.train.strategies import FedAvg, Strategy
from wardsum.record import Setting
from wardsum.study.settings import DPSGD, Encryption, Paillier, UpdateNoise

Function = TypeVar("Function", bound=Callable[..., Any])


def training_function(function: Function) -> Function:
    """Mark `function(model, data, round)`, which changes `model` in place, and check its form."""
    import inspect

    try:
        inspect.signature(function).bind("model", "data", "round")
    except TypeError:
        raise WardsumError(
            f"The training function {getattr(function, '__name__', '')} takes other arguments.",
            "Write it as `def train(model, data, round)`.",
        ) from None
    return function


class Study(Setting):
    """What to compute, on which patients, and how the sites protect it.

    Give either `model`, to train one, or `analysis`. `study.changed(rounds=50)` gives a copy.

    Example:
        >>> ws.Study(name="risk", dataset="heart", label="num > 0", model=ws.models.Logistic)

    Args:
        name: What owners see in their inbox.
        purpose: Why you ask, in your own words.
        ethics_ref: Your ethics approval.
        dataset: The name under which the sites have published it.
        label: The outcome: a column, or a comparison such as "num > 0".
        features: The columns that are read. By default, all the others.
        where: A filter on rows, such as "age >= 18 and sex == 'F'".
        sites: Their addresses. By default, all that offer the dataset.
        min_sites: Go on without silent sites, as long as this many answer.
        sites_per_round: Draw this many sites for each round.
        patience: Seconds before a study with `min_sites` goes on without a site.
        analysis: Such as `ws.TableOne()`, `ws.LogisticRegression()` or `ws.Survival(time=...)`.
        model: A callable `(inputs, classes)` that returns a `torch.nn.Module`.
        train: A function `(model, data, round)` that changes the model. By default, `ws.fit`.
        loss: For DP-SGD, `loss(outputs, y)` of one row.
        rounds: Of training. By default the model's own, or 20.
        pretraining_rounds: For each step of the model's pre-training, if it has any.
        strategy: How the mean update moves the model: `ws.FedAvg()`, `ws.FedProx()` or
            `ws.FedAdam()`.
        class_weights: "balanced", or one number for each class.
        scale: Whether a table's inputs are standardised by the cohort's means and spreads.
        impute: What replaces a missing number: "mean", "median" or "model".
        labelled: The share of patients whose labels training may use.
        starting_weights: A safetensors file with some or all of the model's `state_dict`.
        seed: Fixes starting weights and local shuffling, never noise.
        holdout: The share of patients on whom the model is judged.
        folds: Cross-validate instead. A last fit on everyone then gives the model.
        evaluations: Points on the learning curve: 10, or 1 with noise or folds.
        site_figures: Also ask for each site's own figures, which its owner may refuse.
        kept_out: A site that does not train, and is the only one evaluated.
        encryption: `ws.Paillier()`, `ws.Masks()`, `ws.CKKS()`, `ws.Shares()`, or None with
            local noise.
        privacy: `ws.DPSGD(epsilon=...)` or `ws.UpdateNoise(epsilon=...)`. By default, no noise.
        days: Until the request expires.
    """

    name: str
    purpose: str = ""
    ethics_ref: str = ""

    dataset: str
    label: str
    features: Sequence[str] | None = None
    where: str | None = None
    sites: Sequence[str] | None = None
    min_sites: int | None = None
    sites_per_round: int | None = None
    patience: float = 600

    analysis: SerializeAsAny[Method] | None = None
    model: Callable[..., Any] | None = None
    train: Callable[..., Any] | None = None
    loss: Callable[..., Any] | None = None
    rounds: Annotated[int, Field(ge=1)] | None = None
    pretraining_rounds: Annotated[int, Field(ge=0)] | None = None
    strategy: Strategy = FedAvg()
    class_weights: Literal["balanced"] | Sequence[float] | None = None
    scale: bool = True
    impute: Literal["mean", "median", "model"] = "mean"
    labelled: float = Field(default=1, gt=0, le=1)
    starting_weights: Path | None = None
    seed: int = Field(default=0, ge=0, lt=2**32)

    holdout: float = Field(default=0.2, ge=0, lt=1)
    folds: Annotated[int, Field(ge=2, le=10)] | None = None
    evaluations: Annotated[int, Field(ge=1)] | None = None
    site_figures: bool = False
    kept_out: str | None = None

    encryption: Encryption = Paillier()
    privacy: DPSGD | UpdateNoise | None = None
    days: float = Field(default=30, gt=0, le=3650)

    @property
    def named_columns(self) -> list[str]:
        """Its features, if it lists them, and the columns that its analysis reads."""
        read = self.analysis.named_columns() if self.analysis else []
        return list(dict.fromkeys([*(self.features or ()), *read]))

    def described(self, by: str | None = None) -> "Study":
        """A Table 1 of the same patients and columns."""
        from wardsum.learning.methods.statistics.table_one import TableOne

        return self.changed(name=f"{self.name[:90]}-table-1", analysis=TableOne(by=by), folds=None)


def load_study(path: Path) -> Study:
    """Run the researcher's own file and take the study that it defines."""
    if not path.is_file() or path.suffix != ".py":
        raise WardsumError(f"{path} is not a Python file.", "Give the file that defines the study.")
    sys.path.insert(0, str(path.resolve().parent))
    # The module stays registered, since that is how a class's source is found.
    script = ModuleType(f"<{path.resolve()}>")
    script.__file__, sys.modules[script.__name__] = str(path.resolve()), script
    names = vars(script)
    with redirect_stdout(sys.stderr):
        exec(compile(path.read_bytes(), script.__file__, "exec", dont_inherit=True), names)
    studies = [value for value in names.values() if isinstance(value, Study)]
    if isinstance(named := names.get("study"), Study):
        return named
    if len(studies) != 1:
        raise WardsumError(
            f"{path} defines {len(studies)} studies.", "Name one of them: `study = ws.Study(...)`."
        )
    return studies[0]
