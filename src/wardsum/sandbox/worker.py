"""What the sandbox's server loads, and what each of its children runs."""

import pandas as pd
import torch

from wardsum.learning.models import RDBN
from wardsum.learning.training import Data, Round, fit
from wardsum.privacy import gradients
from wardsum.study.code.execution import work
from wardsum.study.code.job import Job

__all__ = ["warm_up", "work"]


def warm_up() -> None:
    """Load whatever torch loads lazily, so that no run pays for it."""
    x, y = torch.zeros(2, 2), torch.zeros(2, dtype=torch.int64)
    fit(RDBN(2, 2, width=2), Data(x, y, ("", ""), torch.ones(2), pd.DataFrame), Round(1, 1))
    Job.model_validate_json(Job(action="train").to_bytes())
    gradients.warm_up()
