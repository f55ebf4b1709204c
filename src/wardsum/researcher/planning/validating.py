"""What a saved model contributes to the manifest of its validation. None of its code runs here."""

from collections.abc import Iterator
from dataclasses import dataclass

from wardsum.data.schema import listed
from wardsum.errors import WardsumError
from wardsum.learning.methods.chain import MODEL
from wardsum.learning.methods.evaluate.saved import Saved
from wardsum.learning.methods.evaluate.saved_regression import SavedRegression
from wardsum.learning.methods.method import Method
from wardsum.learning.methods.statistics.regression.fit import Fit
from wardsum.learning.methods.statistics.regression.generalised import GeneralisedLinear
from wardsum.learning.outcomes.masks import Masked
from wardsum.learning.outcomes.outcome import Outcome
from wardsum.learning.outcomes.survival import TimeUntil
from wardsum.learning.task import Task
from wardsum.learning.tensors import digest_of, pack
from wardsum.study.definition import Study
from wardsum.study.manifest import Model
from wardsum.study.trained import TrainedModel


@dataclass(frozen=True)
class SavedModel:
    trained: TrainedModel

    @property
    def _task(self) -> Task:
        return self.trained.task if self._is_cox else self.trained.manifest.task

    @property
    def _is_cox(self) -> bool:
        predictor = self.trained.predictor
        return bool(predictor and predictor.scale == "log hazard")

    def reading_its_columns(self, study: Study) -> Study:
        names = [column.name for column in self._task.features]
        if study.features is not None and list(study.features) != names:
            raise WardsumError(
                "A validation reads the saved model's features.", "Remove features=."
            )
        own = {column.name: column.formula for column in self._task.derived}
        derived = {**own, **(study.derived or {})}
        if redefined := [name for name in own if name in names and derived[name] != own[name]]:
            raise WardsumError(
                f"The saved model derives {listed(redefined)} otherwise.",
                "Remove it from derived=.",
            )
        return study.changed(features=names or None, derived=derived)

    def task_at(self, offered: Task) -> Task:
        """The study's patients and outcome, with the columns encoded as the model knows them."""
        encoding = {"features", "image", "pixels", "encoder", "beyond_bounds"}
        kept = {name: value for name, value in self._task if name in encoding}
        return offered.changed(**kept, outcome=self._outcome_at(offered), saved_encoding=True)

    def _outcome_at(self, offered: Task) -> Outcome:
        if self._is_cox and not isinstance(offered.outcome, TimeUntil):
            raise WardsumError(
                "A Cox model is judged on the time to an event.",
                'Give label=ws.TimeToEvent(time="...", event="...").',
            )
        if self._is_cox:
            return offered.outcome
        own = self._task.outcome
        outcome = (offered if own.classes else offered.with_number_outcome()).outcome
        same_kind = (outcome.kind, outcome.outputs) == (own.kind, own.outputs)
        # A comparison is false and then true. Names that both have must be in the same places.
        renamed = len(own.classes) == 2 and {*own.classes}.isdisjoint(outcome.classes)
        if isinstance(own, Masked) and isinstance(outcome, Masked):
            outcome = own  # Each site checks that it has no other levels.
        elif (
            outcome.column.name == own.column.name
            and {*outcome.classes} == {*own.classes}
            and "mask" not in (own.kind, outcome.kind)
        ):
            outcome = own if own.classes else outcome
        elif not (same_kind and (renamed or outcome.classes == own.classes)):
            raise WardsumError(
                f"The model predicts {own.describe()}, and the label is {outcome.describe()}.",
                "Give a label with the same kind of outcome and the same classes.",
            )
        if threshold := own.model_dump().get("threshold"):
            return outcome.with_threshold(threshold)
        return outcome

    def model(self, noised: bool) -> Model | None:
        if not (model := self.trained.manifest.model):
            return None
        return model.changed(
            graph=model.graph if noised or not model.code else None,
            starting_digest=digest_of(self.trained.weights),
            supplied=tuple(model.tensors),
            checkpoint=None,
        )

    def methods(self, offered: Task, judging: list[Method]) -> tuple[Method, ...]:
        saved = self._steps().changed(remarks=tuple(self._remarks(offered)))
        if self.trained.manifest.model:
            return saved, *judging
        regression = saved.methods[0]
        if not (isinstance(regression, GeneralisedLinear) or self._is_cox):
            raise WardsumError(
                "The saved study has nothing that a validation can judge.",
                "Give a trained model, or a logistic, linear, Poisson or Cox regression.",
            )
        if problem := self._problem():
            raise WardsumError(f"The saved regression has no estimates: {problem}", "Fit it again.")
        if len(judging) > 1:
            raise WardsumError("Importance is for a trained model.", "Remove importance=.")
        settings = {**dict(judging[0]), "kind": "saved-regression"}
        return (SavedRegression(**settings, saved=saved, made_for=self._made_for()),)

    def _made_for(self) -> Task | None:
        manifest = self.trained.manifest
        if isinstance(earlier := manifest.methods[0], SavedRegression):
            return earlier.made_for
        return manifest.task if self._is_cox else None

    def _problem(self) -> str | None:
        manifest = self.trained.manifest
        found = manifest.main.result(manifest.chain.view(manifest.main, self.trained.state))
        return found.problem if isinstance(found, Fit) else None

    def _steps(self) -> Saved:
        manifest = self.trained.manifest
        if isinstance(earlier := manifest.methods[0], Saved | SavedRegression):
            return earlier if isinstance(earlier, Saved) else earlier.saved
        judging = (f"{MODEL}/", *(f"{method.name}/" for method in manifest.steps if method.judges))
        return Saved(
            methods=tuple(method for method in manifest.methods if not method.judges),
            rules=manifest.rules,
            noised=bool(manifest.privacy),
            traced=manifest.chain.setup.traced,
            state=pack({k: v for k, v in self.trained.state.items() if not k.startswith(judging)}),
            sites=tuple(manifest.members),
        )

    def _remarks(self, offered: Task) -> Iterator[str]:
        pairs = list(zip(self._task.features, offered.features, strict=True))
        unknown = [
            f"{new.name}={x}" for own, new in pairs for x in new.levels if x not in own.levels
        ]
        if unknown:
            yield f"The model does not know {listed(unknown, 40)}, which count as other or missing."
        wider = [
            own.name
            for own, new in pairs
            if own.bounds
            and new.bounds
            and (new.bounds[0] < own.bounds[0] or new.bounds[1] > own.bounds[1])
        ]
        if wider:
            yield f"The sites allow values of {listed(wider, 40)} beyond the model's own bounds."
        if self._task.where and self._task.where != offered.where:
            yield f"The model was made for {self._task.describe_rows()}."
        if offered.outcome.describe() != self._task.outcome.describe() and not self._is_cox:
            yield f"The model was made to predict {self._task.outcome.describe()}."
