"""The methods that a study's settings ask for, in order."""

import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from wardsum.errors import WardsumError
from wardsum.learning.hooks import Hooks
from wardsum.learning.methods.evaluate.evaluation import Evaluation
from wardsum.learning.methods.evaluate.importance import Importance
from wardsum.learning.methods.evaluate.stopping import EarlyStopping
from wardsum.learning.methods.method import Method
from wardsum.learning.methods.prepare.centring import Centring
from wardsum.learning.methods.prepare.chained_equations import ChainedEquations
from wardsum.learning.methods.prepare.class_balance import ClassBalance
from wardsum.learning.methods.prepare.means import Means
from wardsum.learning.methods.prepare.medians import Medians
from wardsum.learning.methods.prepare.outcome_scaling import OutcomeScaling
from wardsum.learning.methods.prepare.scaling import Scaling
from wardsum.learning.methods.prepare.time_scaling import TimeScaling
from wardsum.learning.methods.train.calibration import Calibration
from wardsum.learning.methods.train.descent import CohortDescent
from wardsum.learning.methods.train.dp_sgd import PrivateTraining
from wardsum.learning.methods.train.pretraining import Pretraining
from wardsum.learning.methods.train.strategies import FedAvg
from wardsum.learning.methods.train.training import Training
from wardsum.learning.methods.trees.forest import Forest
from wardsum.learning.methods.trees.settings import Circumstances
from wardsum.learning.outcomes.number import Number
from wardsum.learning.outcomes.survival import TimeUntil
from wardsum.learning.task import Task
from wardsum.study.definition import Study
from wardsum.study.settings import CKKS, DPSGD, UpdateNoise

_DP_SGD_ROUNDS, _UPDATE_NOISE_ROUNDS = 30, 10
_LARGEST_BATCH, _ENOUGH_FOR_FINE_BINS = 4096, 4000
_CURVE_POINTS, _NOISED_BINS = 10, 16
# With fewer rounds, local steps get further. With fewer bits, small gradients round to nothing.
_FEWEST_DESCENT_ROUNDS, _FEWEST_DESCENT_BITS = 10, 24
_ENOUGH_TO_CALIBRATE = 700  # patients for each class, at ε = 1 and in one fit
_SURVIVAL_PENALTY = 10  # times the usual one; chosen on the training rows of TCGA-BRCA
_MEASURED_DISTANCE = 1 / 16  # A scaled number or a log hazard spreads less than log odds.
_IMPUTERS = {"median": Medians, "model": ChainedEquations}


def is_left_to_us(study: Study, task: Task) -> bool:
    """Whether it is a study of a table, or of features, that says nothing of how weights move."""
    from wardsum.learning.training import fit

    privacy = study.privacy
    paced = isinstance(privacy, DPSGD) and (privacy.learning_rate or privacy.local_steps > 1)
    takes_pixels = task.image and not task.encoder
    return study.train in (None, fit) and not (study.strategy or paced or takes_pixels)


@dataclass(frozen=True)
class Composition:
    """For a study with a model. `trained` are the tensors that a round of training uploads."""

    study: Study
    task: Task
    hooks: Hooks
    trained: tuple[str, ...]
    patients: int
    evaluates: bool
    shard_size: float = 1  # the most patients that a site declares for each of its shards
    has_graph: bool = False
    has_buffers: bool = False  # among `trained`

    @property
    def has_forest(self) -> bool:
        return isinstance(self.hooks.forest, dict)

    @property
    def outputs(self) -> int:
        """How many numbers the model gives for a row."""
        if self.study.trees:
            return len(self.task.features)
        return int(self.hooks.latent) if self.has_forest else self.task.outcome.answer_size

    def methods(self) -> tuple[Method, ...]:
        if trees := self.study.trees:
            if self.task.image:
                raise WardsumError(
                    f"{type(trees).__name__} takes a table's columns, and this dataset has images.",
                    "Use a model for images (docs/models.md), or list columns in features=.",
                )
            binning, main = trees.methods(self._circumstances())
            balance = [ClassBalance()] if self.study.class_weights == "balanced" else []
            return (*balance, binning, main, *(self.judging(1) if self.evaluates else ()))
        main = self._forest() if self.has_forest else self._training()
        evaluation = self.judging(1 if self.has_forest else main.rounds) if self.evaluates else []
        patience = self.study.early_stopping
        stopping = [EarlyStopping(rounds=main.rounds, patience=patience)] if patience else []
        after = stopping or self._calibration()
        return (*self._preparation(), *self._pretraining(), main, *after, *evaluation)

    def _circumstances(self) -> Circumstances:
        study = self.study
        epsilon = study.privacy.epsilon if study.privacy else None
        return Circumstances(
            columns=len(self.task.features),
            patients=self.patients,
            epsilon=min(epsilon.values(), default=1) if isinstance(epsilon, dict) else epsilon,
            trees=study.rounds,
            early_stopping=study.early_stopping,
        )

    @property
    def _clip(self) -> float:
        return self.study.privacy.clip if self.study.privacy else 1

    def _preparation(self) -> Iterator[Method]:
        study = self.study
        if study.impute in _IMPUTERS:
            yield _IMPUTERS[study.impute]()
        has_numbers = not self.task.image and any(column.bounds for column in self.task.features)
        if study.impute == "mean" and has_numbers and not study.scale:
            yield Means()
        if study.impute == "midpoint" and study.scale:
            raise WardsumError(
                "Scaling sets a missing number to its mean.", 'Give scale=False with "midpoint".'
            )
        if study.scale and not self.task.image:
            yield Scaling()
        if self.task.encoder:
            yield Centring()
        if study.scale and isinstance(self.task.outcome, Number):
            yield OutcomeScaling()
        if isinstance(study.privacy, DPSGD) and isinstance(self.task.outcome, TimeUntil):
            yield TimeScaling()
        if study.class_weights == "balanced":
            yield ClassBalance()

    def _pretraining(self) -> Iterator[Method]:
        study, rounds = self.study, self.study.pretraining_rounds
        if self.has_forest and study.rounds:
            rounds = study.rounds
        elif rounds is None:
            rounds = 0 if study.privacy else self.hooks.pretraining_rounds
        if not rounds or isinstance(study.privacy, DPSGD):
            return
        for step, tensors in enumerate(self.hooks.pretraining_plan()):
            yield Pretraining(
                name=f"pretrain-{step + 1}",
                rounds=rounds,
                step=step,
                tensors=tuple(tensors),
                clip=self._clip,
            )

    def _training(self) -> Method:
        study, privacy = self.study, self.study.privacy
        if isinstance(privacy, DPSGD):
            if study.labelled < 1:
                raise WardsumError("A study with noise uses every label.", "Remove labelled=.")
            training = PrivateTraining(
                rounds=study.rounds or _DP_SGD_ROUNDS,
                strategy=study.strategy or FedAvg(),
                clip=privacy.clip,
                sampling_rate=privacy.sampling_rate or min(1, _LARGEST_BATCH / self.patients),
                local_steps=privacy.local_steps,
                learning_rate=privacy.learning_rate,
            )
            if (self.task.classes or self.task.encoder) and is_left_to_us(study, self.task):
                is_measured = isinstance(self.task.outcome, Number | TimeUntil)
                distance = self.hooks.private_distance * (_MEASURED_DISTANCE if is_measured else 1)
                return training.changed(anneal=True, distance=distance)
            return training
        if descent := self._descent():
            return descent
        return Training(
            rounds=study.rounds or (_UPDATE_NOISE_ROUNDS if privacy else self.hooks.rounds),
            tensors=self.trained,
            strategy=study.strategy or FedAvg(),
            labelled=study.labelled,
            clip=self._clip,
        )

    def _descent(self) -> Method | None:
        study, hooks, encryption = self.study, self.hooks, self.study.encryption
        if study.privacy or self.has_buffers or not is_left_to_us(study, self.task):
            return None
        if not hooks.cohort_descent:
            return None
        settings: dict[str, Any] = {"rounds": hooks.rounds, **hooks.cohort_descent}
        if study.rounds or "rounds" in hooks.model_fields_set:
            settings["rounds"] = study.rounds or hooks.rounds
        if isinstance(self.task.outcome, TimeUntil):
            settings["penalty"] = settings.get("penalty", 0) * _SURVIVAL_PENALTY
        bits = encryption.bits if isinstance(encryption, CKKS) else None
        if settings["rounds"] < _FEWEST_DESCENT_ROUNDS or (bits and bits < _FEWEST_DESCENT_BITS):
            return None
        return CohortDescent(tensors=self.trained, labelled=study.labelled, **settings)

    def _calibration(self) -> Iterator[Method]:
        """A loss or class weights of the researcher's own shift the probabilities on purpose."""
        study, classes = self.study, len(self.task.classes)
        own_loss = study.loss or (isinstance(study.privacy, DPSGD) and study.privacy.loss)
        if own_loss or study.class_weights or not is_left_to_us(study, self.task):
            return
        if not (study.privacy and classes and self.has_graph) or self.has_forest:
            return
        given, fits = study.privacy.epsilon, study.folds if isinstance(study.folds, int) else 1
        epsilon = min(given.values(), default=0) if isinstance(given, dict) else given
        if self.patients * epsilon / math.sqrt(fits) >= _ENOUGH_TO_CALIBRATE * classes:
            yield Calibration()

    def _forest(self) -> Method:
        settings = {"rounds" if k == "depth" else k: v for k, v in self.hooks.forest.items()}
        return Forest(features=self.outputs, labelled=self.study.labelled, **settings)

    def judging(self, most_points: int) -> list[Method]:
        return [self._evaluation(most_points), *([Importance()] if self.study.importance else [])]

    def _evaluation(self, most_points: int) -> Method:
        study = self.study
        usual = 1 if study.privacy or study.folds else _CURVE_POINTS
        points = min(study.evaluations or usual, most_points)
        by_site = study.site_figures or study.folds == "sites"
        evaluation = Evaluation(rounds=points, by_site=by_site, subgroups=tuple(study.subgroups))
        if not study.privacy:
            return evaluation
        share = 1 / study.folds if isinstance(study.folds, int) else study.holdout
        expected = self.shard_size * (1 if study.analysis else share)
        is_laplace = isinstance(study.privacy, UpdateNoise) and study.privacy.mechanism == "laplace"
        return evaluation.changed(
            bins=_NOISED_BINS * (2 if self.patients >= _ENOUGH_FOR_FINE_BINS else 1),
            shard_patients=max(expected + 2 * math.sqrt(expected), 1),
            norm=1 if is_laplace else 2,
        )
