"""Every method that a manifest may name."""

from typing import Annotated

from pydantic import BeforeValidator, SerializeAsAny

from wardsum.learning.methods.method import Method
from wardsum.registry import Registry

METHODS = Registry[Method](
    "wardsum.learning.methods",
    {
        "medians": "prepare.medians:Medians",
        "chained-equations": "prepare.chained_equations:ChainedEquations",
        "means": "prepare.means:Means",
        "scaling": "prepare.scaling:Scaling",
        "centring": "prepare.centring:Centring",
        "outcome-scaling": "prepare.outcome_scaling:OutcomeScaling",
        "time-scaling": "prepare.time_scaling:TimeScaling",
        "class-balance": "prepare.class_balance:ClassBalance",
        "pretraining": "train.pretraining:Pretraining",
        "training": "train.training:Training",
        "cohort-descent": "train.descent:CohortDescent",
        "calibration": "train.calibration:Calibration",
        "dp-sgd": "train.dp_sgd:PrivateTraining",
        "binning": "trees.binning:Binning",
        "boosting": "trees.greedy:GreedyBoosting",
        "private-boosting": "trees.private:PrivateBoosting",
        "forest": "trees.forest:Forest",
        "table-one": "statistics.table_one:TableOne",
        "linear-regression": "statistics.regression.generalised:LinearRegression",
        "logistic-regression": "statistics.regression.generalised:LogisticRegression",
        "poisson-regression": "statistics.regression.generalised:PoissonRegression",
        "survival": "statistics.survival.method:Survival",
        "first-regression": "statistics.first:FirstRegression",
        "evaluation": "evaluate.evaluation:Evaluation",
        "early-stopping": "evaluate.stopping:EarlyStopping",
        "saved": "evaluate.saved:Saved",
        "saved-regression": "evaluate.saved_regression:SavedRegression",
        "importance": "evaluate.importance:Importance",
    },
)

AnyMethod = Annotated[SerializeAsAny[Method], BeforeValidator(METHODS.parse)]
