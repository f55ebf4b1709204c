"""Checking that the starting weights are what the owner was told: not chosen by the researcher."""

import numpy as np

from wardsum.datasite.release.refusals import Refused
from wardsum.datasite.release.runs import RoundRunner
from wardsum.learning.methods.chain import MODEL
from wardsum.learning.tensors import under
from wardsum.study.starting import public_checkpoint


def require_honest_start(runner: RoundRunner) -> None:
    """With noise, ε holds for any weights, so there is nothing to check."""
    manifest, weights = runner.runs.manifest, under(MODEL, runner.state)
    if not (model := manifest.model) or not model.code or manifest.privacy:
        return
    if model.checkpoint and model.checkpoint != public_checkpoint(model.supplied, weights):
        raise Refused(f"The starting weights are not those of {model.checkpoint}.")
    built = runner.built_weights()
    for name in weights.keys() - set(model.supplied):
        # Processors round differently, most of all in 16 bits.
        if not np.allclose(weights[name], built[name], rtol=1e-2, atol=1e-5):
            raise Refused(
                "The starting weights do not follow from the approved code and seed. If the model "
                "loads any, give them as starting_weights."
            )
