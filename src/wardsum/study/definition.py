"""A study as its researcher writes it."""

import runpy
import sys
from collections.abc import Callable, Sequence
from contextlib import redirect_stdout
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

from pydantic import Field

from wardsum.errors import WardsumError
from wardsum.study.settings import (
    DPSGD,
    Analysis,
    Encryption,
    FedAvg,
    Imputation,
    Paillier,
    Setting,
    Strategy,
    UpdateNoise,
)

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
    """docs/studies.md explains each field."""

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

    analysis: Analysis | None = None
    model: Callable[..., Any] | None = None
    train: Callable[..., Any] | None = None
    loss: Callable[..., Any] | None = None
    rounds: Annotated[int, Field(ge=1)] | None = None
    pretraining_rounds: Annotated[int, Field(ge=0)] | None = None
    strategy: Strategy = FedAvg()
    class_weights: Literal["balanced"] | Sequence[float] | None = None
    scale: bool = True
    impute: Imputation = "mean"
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
        read = (getattr(self.analysis, field, None) for field in ("time", "by"))
        return list(dict.fromkeys([*(self.features or ()), *filter(None, read)]))

    def changed(self, **fields: Any) -> "Study":
        """A copy with other values for these fields."""
        return Study(**{**dict(self), **fields})


def load_study(path: Path) -> Study:
    """Run the researcher's own file and take the study that it defines."""
    if not path.is_file() or path.suffix != ".py":
        raise WardsumError(f"{path} is not a Python file.", "Give the file that defines the study.")
    sys.path.insert(0, str(path.resolve().parent))
    with redirect_stdout(sys.stderr):
        names = runpy.run_path(str(path.resolve()))
    studies = [value for value in names.values() if isinstance(value, Study)]
    if isinstance(named := names.get("study"), Study):
        return named
    if len(studies) != 1:
        raise WardsumError(
            f"{path} defines {len(studies)} studies.", "Name one of them: `study = ws.Study(...)`."
        )
    return studies[0]
