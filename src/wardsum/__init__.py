"""Hospitals train one model together, and each enforces the privacy of its own records."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from wardsum.connection import connect as connect
    from wardsum.datasite.site import Site as Site
    from wardsum.demo.launch import launch as launch
    from wardsum.errors import WardsumError as WardsumError
    from wardsum.learning import models as models
    from wardsum.learning.methods.statistics.regression.generalised import (
        LinearRegression as LinearRegression,
    )
    from wardsum.learning.methods.statistics.regression.generalised import (
        LogisticRegression as LogisticRegression,
    )
    from wardsum.learning.methods.statistics.regression.generalised import (
        PoissonRegression as PoissonRegression,
    )
    from wardsum.learning.methods.statistics.regression.propensity import Propensity as Propensity
    from wardsum.learning.methods.statistics.survival.method import Survival as Survival
    from wardsum.learning.methods.statistics.table_one import TableOne as TableOne
    from wardsum.learning.methods.train.strategies import FedAdam as FedAdam
    from wardsum.learning.methods.train.strategies import FedAvg as FedAvg
    from wardsum.learning.methods.train.strategies import FedProx as FedProx
    from wardsum.learning.methods.train.strategies import Scaffold as Scaffold
    from wardsum.learning.outcomes.label import Quantity as Quantity
    from wardsum.learning.outcomes.label import Segmentation as Segmentation
    from wardsum.learning.outcomes.label import TimeToEvent as TimeToEvent
    from wardsum.learning.training import Data as Data
    from wardsum.learning.training import Round as Round
    from wardsum.learning.training import fit as fit
    from wardsum.pysyft.owner import login_do as login_do
    from wardsum.pysyft.scientist import login_ds as login_ds
    from wardsum.simulator.simulate import simulate as simulate
    from wardsum.study.definition import Study as Study
    from wardsum.study.definition import Validation as Validation
    from wardsum.study.definition import training_function as training_function
    from wardsum.study.settings import CKKS as CKKS
    from wardsum.study.settings import DPSGD as DPSGD
    from wardsum.study.settings import Masks as Masks
    from wardsum.study.settings import Paillier as Paillier
    from wardsum.study.settings import Shares as Shares
    from wardsum.study.settings import UpdateNoise as UpdateNoise
    from wardsum.study.trained import TrainedModel as TrainedModel

# Loaded on first use, so that neither the aggregator nor `--help` imports torch.
_HOMES = {
    "simulator.simulate": ["simulate"],
    "datasite.site": ["Site"],
    "errors": ["WardsumError"],
    "learning.training": ["Data", "Round", "fit"],
    "connection": ["connect"],
    "demo.launch": ["launch"],
    "pysyft.owner": ["login_do"],
    "pysyft.scientist": ["login_ds"],
    "study.definition": ["Study", "Validation", "training_function"],
    "study.settings": [
        "CKKS",
        "Shares",
        "DPSGD",
        "Masks",
        "Paillier",
        "UpdateNoise",
    ],
    "learning.methods.statistics.regression.generalised": [
        "LinearRegression",
        "LogisticRegression",
        "PoissonRegression",
    ],
    "learning.methods.statistics.regression.propensity": ["Propensity"],
    "learning.methods.statistics.survival.method": ["Survival"],
    "learning.methods.statistics.table_one": ["TableOne"],
    "learning.methods.train.strategies": ["FedAdam", "FedAvg", "FedProx", "Scaffold"],
    "learning.outcomes.label": ["Quantity", "Segmentation", "TimeToEvent"],
    "study.trained": ["TrainedModel"],
}
__all__ = ["models", *(name for names in _HOMES.values() for name in names)]


def __getattr__(name: str) -> Any:
    if name == "models":
        return import_module("wardsum.learning.models")
    for home, names in _HOMES.items():
        if name in names:
            return getattr(import_module(f"wardsum.{home}"), name)
    raise AttributeError(f"module 'wardsum' has no attribute {name!r}")
