"""What the sandbox's server loads, and what each of its children runs."""

from collections.abc import Callable

import pandas as pd
import torch

from wardsum.data.schema import Column
from wardsum.learning.models import RDBN
from wardsum.learning.outcomes.classes import Classes
from wardsum.learning.outcomes.registry import OUTCOMES
from wardsum.learning.training import Data, Round, fit
from wardsum.privacy import gradients
from wardsum.study.code.execution import Parts, work
from wardsum.study.code.job import Job
from wardsum.study.code.traces import Surroundings

__all__ = ["warm_up", "watch", "work"]


def watch(parts: Parts) -> Callable[[], bool]:
    code = Job.model_validate_json(bytes(parts["job"])).code
    assert code
    return Surroundings(code).are_unchanged


def warm_up() -> None:
    """Load whatever torch loads lazily, so that no run pays for it."""
    OUTCOMES.all()
    column = Column(name="y", kind="category", levels=("a", "b"))
    sent = Job(action="train", outcome=Classes(column=column)).to_bytes()
    outcome = Job.model_validate_json(sent).outcome
    assert outcome
    x, y = torch.zeros(2, 2), torch.zeros(2, dtype=torch.int64)
    data = Data(x, y, outcome.classes, torch.ones(2), pd.DataFrame, outcome.loss)
    fit(RDBN(2, 2, width=2), data, Round(1, 1))
    gradients.warm_up()
