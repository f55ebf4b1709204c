"""The settings that a study gives and its plan would not use. Each is refused with the reason."""

from collections.abc import Collection, Iterator

from wardsum.learning.methods.train.descent import CohortDescent
from wardsum.learning.methods.train.dp_sgd import PrivateTraining
from wardsum.learning.methods.train.pretraining import Pretraining
from wardsum.learning.methods.train.training import Training
from wardsum.study.definition import Study
from wardsum.study.manifest import Manifest
from wardsum.study.settings import CKKS, DPSGD

_OF_EVALUATION = ("evaluations", "site_figures", "subgroups", "threshold", "importance")
_OF_GRADIENT_DESCENT = ("train", "strategy")
_OF_NETWORKS = (
    *("loss", "impute", "labelled", "starting_weights", "pretraining_rounds"),
    *("privacy.clip", "privacy.loss", "privacy.learning_rate", "privacy.sampling_rate"),
    *("privacy.local_steps", "privacy.shards", "privacy.shard_seconds"),
)


def unused_settings(study: Study, manifest: Manifest) -> list[str]:
    given = study.given()
    unused = [*_in_any_study(study, manifest)]
    if study.analysis:
        unused.append((study.training_settings(), "an analysis trains no model"))
    else:
        unused += [*_in_training(study, manifest), *_in_evaluation(study, manifest)]
    reasons = {name: why for names, why in reversed(unused) for name in names}
    return [f"{name} would be ignored: {reasons[name]}" for name in given if name in reasons]


Unused = Iterator[tuple[Collection[str], str]]


def _in_any_study(study: Study, manifest: Manifest) -> Unused:
    if manifest.fixed_cohort:
        yield ["patience"], "a study waits for every site, unless min_sites is fewer than them"
    if isinstance(study.encryption, CKKS) and study.privacy:
        yield ["encryption.bits"], "noise sets the grid of what a site sends"


def _in_training(study: Study, manifest: Manifest) -> Unused:
    if manifest.task.image:
        yield ["scale", "impute"], "it is for a table's columns, and this study reads images"
    if isinstance(study.privacy, DPSGD):
        if study.strategy and study.strategy.proximal:
            yield ["strategy"], "FedProx pulls on a training function, and DP-SGD runs none"
        if study.loss or study.privacy.loss:
            yield ["class_weights"], "the study's own loss decides what each class weighs"
        if study.loss:
            yield ["privacy.loss"], "the study also gives loss="
    pretraining = [step for step in manifest.steps if isinstance(step, Pretraining)]
    if study.pretraining_rounds and not pretraining:
        lacking = "DP-SGD" if isinstance(study.privacy, DPSGD) else "this model"
        yield ["pretraining_rounds"], f"{lacking} has no pre-training"
    elif pretraining and pretraining[0].rounds != study.pretraining_rounds:
        yield ["pretraining_rounds"], "this model only pre-trains, so rounds= has set them"
    if not any(
        isinstance(step, Training | CohortDescent | PrivateTraining) for step in manifest.steps
    ):
        yield _OF_GRADIENT_DESCENT, "this model's trees are grown from sums, and not trained"
    if any(step.kind == "forest" for step in manifest.steps):
        yield ["class_weights"], "a forest counts every patient alike"
    if study.trees:
        yield _OF_NETWORKS, "the sites' own code grows these trees from the columns as they are"


def _in_evaluation(study: Study, manifest: Manifest) -> Unused:
    if study.folds:
        yield ["holdout"], "folds hold out every patient in turn"
    if study.kept_out:
        yield ["holdout"], "the site that is kept out is the only one evaluated"
    points = [step.rounds for step in manifest.steps if step.reads == "held-out"]
    if not points:
        yield _OF_EVALUATION, "no patient is held out"
    elif (study.evaluations or 0) > max(points):
        yield ["evaluations"], f"this study's rounds allow at most {max(points)}"
