"""How the cohort's mean update moves the model."""

from typing import Annotated, Any, Literal

import numpy as np
from numpy.typing import NDArray
from pydantic import Field

from wardsum.learning.methods.chain import MODEL
from wardsum.learning.methods.method import Setup, State
from wardsum.learning.tensors import Tensors
from wardsum.record import Positive, Setting

_FIRST_DECAY, _SECOND_DECAY = 0.9, 0.99
SCAFFOLD_WITH_NOISE = "Scaffold keeps each site's gradients between rounds, which noise forbids"


class _Strategy(Setting):
    @property
    def proximal(self) -> float:
        """How strongly local training is pulled toward the round's weights."""
        return 0

    def moved(self, updates: Tensors, state: State, setup: Setup) -> Tensors:
        """The new weights, and whatever the strategy remembers."""
        changes: Tensors = {}
        for name, update in updates.items():
            # Buffers, such as BatchNorm's variance, are statistics: they are only ever averaged.
            step = (
                update if setup.tensors[name].buffer else self._step(name, update, state, changes)
            )
            spec, before = setup.tensors[name], state[f"{MODEL}/{name}"]
            after = before + (np.rint(step).astype(np.int64) if spec.is_counter else step)
            changes[f"{MODEL}/{name}"] = np.asarray(after, spec.dtype)
        return changes

    def _step(self, name: str, update: NDArray[Any], state: State, notes: Tensors) -> NDArray[Any]:
        return update


class FedAvg(_Strategy):
    """The mean of the sites' updates, weighted by their declared sizes."""

    kind: Literal["fedavg"] = "fedavg"


class FedProx(_Strategy):
    """FedAvg, with each gradient pulled toward the round's weights (Li et al., 2020).

    Args:
        mu: The strength of the pull. It keeps sites with unlike patients from drifting apart.
    """

    kind: Literal["fedprox"] = "fedprox"
    mu: Positive = 0.01

    @property
    def proximal(self) -> float:
        return self.mu


class FedAdam(_Strategy):
    """Adam on the mean update (Reddi et al., 2021, Algorithm 2).

    Args:
        learning_rate: About the most that a weight moves in one round.
        tau: Updates much smaller than this are damped.
    """

    kind: Literal["fedadam"] = "fedadam"
    learning_rate: Positive = 0.03
    tau: Positive = 1e-3

    def _step(self, name: str, update: NDArray[Any], state: State, notes: Tensors) -> NDArray[Any]:
        first, second = state.get(f"moments/{name}", (0, self.tau**2))
        first = _FIRST_DECAY * first + (1 - _FIRST_DECAY) * update
        second = _SECOND_DECAY * second + (1 - _SECOND_DECAY) * update**2
        notes[f"moments/{name}"] = np.stack([first, second]).astype(np.float32)
        return np.asarray(self.learning_rate * first / (np.sqrt(second) + self.tau))


class Scaffold(_Strategy):
    """FedAvg, with each site's gradients corrected toward the cohort's (Karimireddy et al., 2020).

    It keeps sites with unlike patients from drifting apart, under any training function. Each
    site also uploads its mean gradient, which doubles a round's bytes. It takes no noise.
    """

    kind: Literal["scaffold"] = "scaffold"


Strategy = Annotated[FedAvg | FedProx | FedAdam | Scaffold, Field(discriminator="kind")]
