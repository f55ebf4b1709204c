"""The tensors of format 1, as today's methods keep them.

Whoever changes a method's public state converts the old one here. tests/upgrade holds the results
to what Wardsum 0.1 showed.
"""

import numpy as np

from wardsum.learning.methods.chain import SCREENING
from wardsum.learning.methods.trees.forest import Forest
from wardsum.learning.methods.trees.splits import packed
from wardsum.learning.tensors import Tensors, pack, unpack
from wardsum.study.manifest import Manifest

_RENAMED = {"centre": "statistics/centre", "scale": "statistics/scale"}
# What keeps its starting value where format 1 has none. Nothing was screened, and a saved model
# had no evaluation.
_ADDED = (f"{SCREENING}/", "evaluate/")
# A researcher's checkpoint had these beside the model.
_RESEARCHERS_OWN = ("start/", "counts/", "moments/")


def converted_state(manifest: Manifest, tensors: Tensors) -> Tensors:
    """The public state. `tensors` are untrusted: a saved model's, a closing's or a checkpoint's."""
    chain = manifest.chain
    # A Table 1 is shown from its old sums, by `first_table_one`.
    added = (*_ADDED, *(f"{m.name}/" for m in manifest.methods if m.kind == "table-one"))
    state = {name: tensor for name, tensor in chain.start({}).items() if name.startswith(added)}
    state |= {_RENAMED.get(name, name): tensor for name, tensor in tensors.items()}
    for method in manifest.steps:
        if isinstance(method, Forest) and f"{method.name}/threshold" in state:
            # A threshold was the last bin on the left, and there was no bin for missing values.
            last_left = state[f"{method.name}/threshold"][..., None] + 1
            state[f"{method.name}/right"] = packed(np.arange(method.bins + 1) > last_left)
    return unpack(pack({k: v for k, v in state.items() if k in chain.specs}), chain.specs)


def final_model(tensors: Tensors) -> Tensors:
    """The part of a checkpoint that its sites received at the end."""
    return {k: v for k, v in tensors.items() if not k.startswith(_RESEARCHERS_OWN)}
