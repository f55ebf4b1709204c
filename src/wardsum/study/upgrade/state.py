"""The tensors of format 1, as today's methods keep them.

Whoever changes a method's public state converts the old one here. tests/upgrade holds the results
to what Wardsum 0.1 showed.
"""

import math

import numpy as np

from wardsum.learning.methods.chain import SCREENING
from wardsum.learning.tensors import Tensors, pack, prefixed, under, unpack
from wardsum.study.manifest import Manifest
from wardsum.study.upgrade.first import FirstManifest

_RENAMED = {"centre": "statistics/centre", "scale": "statistics/scale"}
# What keeps its starting value where format 1 has none. Nothing was screened, and a saved model
# had no evaluation.
_ADDED = (f"{SCREENING}/", "evaluate/")
# A researcher's checkpoint had these beside the model.
_RESEARCHERS_OWN = ("start/", "counts/", "moments/")


def converted_state(manifest: Manifest, tensors: Tensors) -> Tensors:
    """The public state. `tensors` are untrusted: a saved model's, a closing's or a checkpoint's."""
    chain = manifest.chain
    state = {name: tensor for name, tensor in chain.start({}).items() if name.startswith(_ADDED)}
    state |= {_RENAMED.get(name, name): tensor for name, tensor in tensors.items()}
    return unpack(pack({k: v for k, v in state.items() if k in chain.specs}), chain.specs)


def converted_evaluation(first: FirstManifest, manifest: Manifest, tensors: Tensors) -> Tensors:
    """From a checkpoint's latest counts of each fit: everyone's, and those of some sites apart."""
    blocks = ["all", *(first.members if first.site_figures else ())]
    counts = [under(f"counts/{block}", tensors) for block in blocks]
    if not counts[0]:
        return {}
    sums = np.zeros((first.evaluated_fits, len(blocks), len(counts[0]["0"])))
    for block, by_fit in enumerate(counts):
        for fit, own in by_fit.items():
            sums[int(fit), block] = own
    shown = np.array([bool(by_fit) for by_fit in counts], float)
    noise = first.evaluation_noise(len(manifest.task.classes))
    noise *= math.sqrt(first.evaluated_fits * shown.sum())
    return prefixed("evaluate", {"sums": sums, "shown": shown, "noise": np.array([noise])})


def final_model(tensors: Tensors) -> Tensors:
    """The part of a checkpoint that its sites received at the end."""
    return {k: v for k, v in tensors.items() if not k.startswith(_RESEARCHERS_OWN)}
