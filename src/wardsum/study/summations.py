"""The methods that a manifest runs on summed counts, and how they shape a model's rows."""

import math
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import NDArray

from wardsum.learning.scaling import standardise
from wardsum.learning.summation import Summation
from wardsum.study import settings
from wardsum.study.manifest import Manifest, StageKind
from wardsum.study.tensors import Tensors, prefixed, under

if TYPE_CHECKING:
    from wardsum.learning.analyses.logistic import LogisticRegression
    from wardsum.learning.analyses.survival import Survival
    from wardsum.learning.analyses.table_one import TableOne
    from wardsum.learning.forest import Forest
    from wardsum.learning.imputation import Medians, Regression
    from wardsum.learning.task import Task


def analysis_for(
    task: "Task", analysis: settings.Analysis
) -> "TableOne | LogisticRegression | Survival":
    from wardsum.learning.analyses import logistic, survival, table_one

    if isinstance(analysis, settings.TableOne):
        return table_one.TableOne(task, analysis.by)
    if isinstance(analysis, settings.Survival):
        return survival.Survival(task, analysis.time, analysis.by)
    return logistic.LogisticRegression(task)


def imputer_for(task: "Task", method: settings.Imputation) -> "Medians | Regression":
    from wardsum.learning.imputation import Medians, Regression

    return (Medians if method == "median" else Regression)(math.prod(task.input_shape))


def _forest(manifest: Manifest) -> "Forest":
    from wardsum.learning.forest import Forest

    spec, classes = manifest.forest, len(manifest.task.classes)
    assert spec
    return Forest(spec.features, classes, spec.trees, spec.depth, spec.bins, manifest.seed)


def summations(manifest: Manifest) -> dict[StageKind, Summation]:
    found: dict[StageKind, Summation] = {}
    if manifest.analysis:
        found["analysis"] = analysis_for(manifest.task, manifest.analysis)
    if manifest.impute != "mean":
        found["imputation"] = imputer_for(manifest.task, manifest.impute)
    if manifest.forest:
        found["forest"] = _forest(manifest)
    return found


def starting_parameters(manifest: Manifest) -> Tensors:
    return {
        name: np.asarray(value, np.float64)
        for kind, summation in summations(manifest).items()
        for name, value in prefixed(kind, summation.start()).items()
    }


def model_input(manifest: Manifest, x: NDArray[np.float32], inputs: Tensors) -> NDArray[np.float32]:
    """Encoded rows as a model takes them: alike in training, evaluation and prediction."""
    if manifest.impute != "mean":
        x = imputer_for(manifest.task, manifest.impute).fill(x, under("imputation", inputs))
    return standardise(x, inputs["centre"], inputs["scale"])


def class_logits(manifest: Manifest, outputs: NDArray[Any], inputs: Tensors) -> NDArray[Any]:
    return (
        _forest(manifest).logits(outputs, under("forest", inputs)) if manifest.forest else outputs
    )
