"""A study as its researcher writes it."""

import sys
from collections.abc import Callable, Mapping, Sequence
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import Annotated, Any, Literal, Self, TypeVar, cast

from pydantic import Field, SerializeAsAny

from wardsum.data.schema import find_name
from wardsum.data.schema.condition import parse_label
from wardsum.errors import WardsumError
from wardsum.learning.formulas.expression import columns_in
from wardsum.learning.formulas.parsing import parse_expression
from wardsum.learning.methods.method import Method
from wardsum.learning.methods.train.strategies import Strategy
from wardsum.learning.methods.trees.settings import TableTrees
from wardsum.learning.outcomes.label import Label, texts_of
from wardsum.record import Setting
from wardsum.study.settings import CKKS, DPSGD, Encryption, Paillier, UpdateNoise

Function = TypeVar("Function", bound=Callable[..., Any])

# What an analysis can use. Every other setting is for training a model.
_OF_ANY_STUDY = {
    *("name", "purpose", "ethics_ref", "days", "seed", "analysis"),
    *("dataset", "label", "features", "where", "derived"),
    *("sites", "min_sites", "sites_per_round", "patience"),
    *("encryption", "privacy"),
    *("privacy.epsilon", "privacy.delta", "privacy.noise", "privacy.mechanism"),
}
# Written out, these defaults still ask for something to be done.
_ACTIVE_DEFAULTS = {"scale", "impute", "holdout"}
_OF_JUDGING = {"threshold", "subgroups", "importance", "site_figures"}


def training_function(function: Function) -> Function:
    """Mark a study's `train=` function, and check its form. Owners read its source.

    Example:
        >>> @ws.training_function
        ... def train(model, data, round):
        ...     ws.fit(model, data, round, epochs=2)

    Args:
        function: It takes `(model, data, round)` and changes `model` in place. `model` is the
            `torch.nn.Module` with the round's weights, `data` is a `ws.Data` of one site's
            training rows, and `round` is a `ws.Round`.

    Returns:
        The same function.

    Raises:
        WardsumError: If it takes other arguments.
    """
    import inspect

    try:
        inspect.signature(function).bind("model", "data", "round")
    except TypeError:
        raise WardsumError(
            f"The training function {getattr(function, '__name__', '')} takes other arguments.",
            "Write it as `def train(model, data, round)`.",
        ) from None
    return function


class Validation(Setting):
    """Judge a saved model on a study's patients, and change nothing in it.

    Args:
        model: A folder that `--save` or `result.save` wrote.
    """

    model: Path

    def named_columns(self) -> list[str]:
        return []


class Study(Setting):
    """What to compute, on which patients, and how the sites protect it.

    Give either `model`, to train one, or `analysis`. `study.changed(rounds=50)` gives a copy.
    A setting that the study would not use is refused when it is tried, simulated or submitted.

    Example:
        >>> ws.Study(name="risk", dataset="heart", label="num > 0", model=ws.models.Logistic)

    Args:
        name: What owners see in their inbox.
        purpose: Why you ask, in your own words.
        ethics_ref: Your ethics approval.
        dataset: The name under which the sites have published it.
        label: The outcome: a column, or a comparison such as "num > 0"; a list of those, each
            a yes or a no; `ws.TimeToEvent(time=..., event=...)`; or `ws.Segmentation()`.
        features: The columns that are read. By default, all the others.
        where: A filter on rows, such as "age >= 18 and sex == 'F'".
        derived: New columns that work wherever a column does, each from a formula, such as
            `{"log_bili": "log(bilirubin)", "early": "died == 1 and days <= 30"}`.
        sites: Their addresses. By default, all that offer the dataset.
        min_sites: Go on without silent sites, as long as this many answer.
        sites_per_round: Draw this many sites for each round.
        patience: Seconds before a study with `min_sites` goes on without a site.
        analysis: Such as `ws.TableOne()`, `ws.LogisticRegression()` or `ws.Survival(time=...)`.
        model: A callable `(inputs, classes)` that returns a `torch.nn.Module`, or trees such as
            `ws.models.BoostedTrees`.
        train: A function `(model, data, round)` that changes the model. By default, `ws.fit`.
        loss: For DP-SGD, `loss(outputs, y)` of one row.
        rounds: Of training. By default the model's own, or 20.
        pretraining_rounds: For each step of the model's pre-training, if it has any.
        strategy: How the mean update moves the model: `ws.FedAvg()`, `ws.FedProx()`,
            `ws.FedAdam()` or `ws.Scaffold()`. By default a ready table model descends the sites'
            summed gradient, and anything else uses FedAvg.
        class_weights: "balanced", or one number for each class.
        scale: Whether a table's inputs are standardised by the cohort's means and spreads.
        impute: What replaces a missing number: "mean", "median", "model", or the "midpoint" of
            its bounds.
        labelled: The share of patients whose labels training may use.
        starting_weights: A safetensors file with some or all of the model's `state_dict`.
        seed: Fixes starting weights and local shuffling, never noise.
        holdout: The share of patients on whom the model is judged.
        folds: Cross-validate instead, or with "sites" hold out each site in turn. A last fit on
            everyone then gives the model.
        evaluations: Points on the learning curve: 10, or 1 with noise or folds.
        site_figures: Also ask for each site's own figures, which its owner may refuse.
        kept_out: A site that does not train, and is the only one evaluated.
        threshold: Of two classes, predict the second above this probability. By default, a half.
        subgroups: Columns, for each level of which the model is also judged.
        importance: Also measure how much the model loses when each feature is shuffled.
        early_stopping: Stop after this many rounds without a gain, on patients kept apart for it.
        encryption: `ws.Paillier()`, `ws.Masks()`, `ws.CKKS()`, `ws.Shares()`, or None with
            local noise.
        privacy: `ws.DPSGD(epsilon=...)` or `ws.UpdateNoise(epsilon=...)`. By default, no noise.
        days: Until the request expires.
    """

    name: str
    purpose: str = ""
    ethics_ref: str = ""

    dataset: str
    label: Label
    features: Sequence[str] | None = None
    where: str | None = None
    derived: Mapping[str, str] = {}
    sites: Sequence[str] | None = None
    min_sites: int | None = None
    sites_per_round: int | None = None
    patience: float = 600

    analysis: SerializeAsAny[Method] | Validation | None = None
    model: Callable[..., Any] | SerializeAsAny[TableTrees] | None = None
    train: Callable[..., Any] | None = None
    loss: Callable[..., Any] | None = None
    rounds: Annotated[int, Field(ge=1)] | None = None
    pretraining_rounds: Annotated[int, Field(ge=0)] | None = None
    strategy: Strategy | None = None
    class_weights: Literal["balanced"] | Sequence[float] | None = None
    scale: bool = True
    impute: Literal["mean", "median", "model", "midpoint"] = "mean"
    labelled: float = Field(default=1, gt=0, le=1)
    starting_weights: Path | None = None
    seed: int = Field(default=0, ge=0, lt=2**32)

    holdout: float = Field(default=0.2, ge=0, lt=1)
    folds: Annotated[int, Field(ge=2, le=10)] | Literal["sites"] | None = None
    evaluations: Annotated[int, Field(ge=1)] | None = None
    site_figures: bool = False
    kept_out: str | None = None
    threshold: Annotated[float, Field(gt=0, lt=1)] | None = None
    subgroups: Sequence[str] = ()
    importance: bool = False
    early_stopping: Annotated[int, Field(ge=1)] | None = None

    encryption: Encryption = Paillier()
    privacy: DPSGD | UpdateNoise | None = None
    days: float = Field(default=30, gt=0, le=3650)

    @property
    def trees(self) -> TableTrees | None:
        """Its model, if that is trees: as settings, as their class, or as a partial of it."""
        if isinstance(self.model, TableTrees):
            return self.model
        kind = self.model.func if isinstance(self.model, partial) else self.model
        if self.model and isinstance(kind, type) and issubclass(kind, TableTrees):
            return cast(TableTrees, self.model())
        return None

    @property
    def named_columns(self) -> list[str]:
        """Its features, if it lists them, and the columns that its analysis reads."""
        read = self.analysis.named_columns() if self.analysis else []
        return list(dict.fromkeys([*(self.features or ()), *read]))

    def changed(self, **fields: Any) -> Self:
        """A copy with other settings.

        `analysis=` takes the place of a model and of all its training settings. `folds=`,
        `kept_out=` and `holdout=` each take the place of the others.
        """
        kept = {name: getattr(self, name) for name in self.model_fields_set}
        if fields.get("analysis"):
            for name in self.training_settings():
                owner, _, option = name.partition(".")
                if option:
                    default = type(kept[owner]).model_fields[option].default
                    kept[owner] = kept[owner].changed(**{option: default})
                else:
                    del kept[name]
        if fields.get("folds") or fields.get("kept_out") or "holdout" in fields:
            kept = {k: v for k, v in kept.items() if k not in ("folds", "kept_out", "holdout")}
        return type(self)(**kept | fields)

    def given(self) -> list[str]:
        """The settings that ask for something, with a part's own as in "privacy.clip"."""
        written = self.model_fields_set & _ACTIVE_DEFAULTS
        names = [name for name in type(self).model_fields if name in {*written, *_unusual(self)}]
        if self.privacy:
            names += [f"privacy.{name}" for name in _unusual(self.privacy)]
        if isinstance(self.encryption, CKKS):
            names += [f"encryption.{name}" for name in _unusual(self.encryption)]
        return names

    def training_settings(self) -> list[str]:
        """Those that are given, and that only a study with a model can use."""
        usable = _OF_ANY_STUDY | (_OF_JUDGING if isinstance(self.analysis, Validation) else set())
        return [name for name in self.given() if name not in usable]

    def stored_columns(self, label: Label) -> list[str]:
        """The dataset's own columns that it names, or that its derived columns read."""
        formulas = map(parse_expression, self.derived.values())
        read = [name for formula in formulas for name in columns_in(formula)]
        names = [*texts_of(label), *self.named_columns, *self.subgroups, *read]
        return [name for name in names if not self._derives(name)]

    def _derives(self, name: str) -> bool:
        return bool(self.derived and find_name(parse_label(name, self.derived)[0], self.derived))

    def described(self, by: str | None = None) -> "Study":
        """A Table 1 of the same patients and columns."""
        from wardsum.learning.methods.statistics.table_one import TableOne

        return self.changed(name=f"{self.name[:90]}-table-1", analysis=TableOne(by=by))


def _unusual(setting: Setting) -> list[str]:
    fields = type(setting).model_fields.items()
    return [name for name, field in fields if getattr(setting, name) != field.default]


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
