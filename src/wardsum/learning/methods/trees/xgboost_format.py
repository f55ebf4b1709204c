"""Boosted trees as a model file that XGBoost 2 and later load, with no need of Wardsum.

It takes the study's features in order and in their own units, and a level as its place in the
study's list. The format is described in XGBoost's doc/model.schema.
"""

import json
import re
from collections.abc import Iterator
from typing import Any

import numpy as np

from wardsum.errors import WardsumError
from wardsum.learning.methods.chain import Chain
from wardsum.learning.methods.method import State
from wardsum.learning.methods.trees.binning import Binning
from wardsum.learning.methods.trees.boosting import Boosting
from wardsum.learning.methods.trees.grid import MISSING
from wardsum.learning.methods.trees.splits import unpacked
from wardsum.learning.tensors import Flags, Floats

Fields = dict[str, Any]

_NO_PARENT, _FARTHEST = 2**31 - 1, float(np.finfo(np.float32).max)
_PARAMETERS = {
    "binary:logistic": {"reg_loss_param": {"scale_pos_weight": "1"}},
    "reg:squarederror": {"reg_loss_param": {"scale_pos_weight": "1"}},
}


def xgboost_model(chain: Chain, state: State) -> bytes:
    found = {kind: m for m in chain.methods for kind in (Binning, Boosting) if isinstance(m, kind)}
    binning, boosting = found.get(Binning), found.get(Boosting)
    if not (isinstance(binning, Binning) and isinstance(boosting, Boosting)):
        raise WardsumError("Only boosted trees have XGBoost's format.", "Export it with --onnx.")
    writer = _Writer(
        boosting, chain.view(boosting, state), binning.edges(chain.view(binning, state))
    )
    return json.dumps({"learner": writer.learner(), "version": [2, 1, 0]}).encode()


class _Writer:
    def __init__(self, boosting: Boosting, state: State, edges: dict[int, Floats]) -> None:
        self._ensemble, self._edges = boosting.ensemble(state), edges
        self._columns, self._objective = boosting.task.features, boosting.objective
        self._offset, self._scale = self._objective.affine(
            self._ensemble.base, boosting.unit(state)
        )

    def learner(self) -> Fields:
        name, scores = self._objective.name, self._objective.scores
        classes = scores if name == "multi:softprob" else 0
        trees = [own | {"id": number} for number, own in enumerate(self._trees())]
        levels = {column.name: column.levels for column in self._columns if column.levels}
        # XGBoost refuses these three signs in a name.
        names = [re.sub(r"[\[\]<]", "_", column.name) for column in self._columns]
        model = {
            "gbtree_model_param": {"num_parallel_tree": "1", "num_trees": str(len(trees))},
            "iteration_indptr": list(range(0, len(trees) + 1, scores)),
            "tree_info": [number % scores for number in range(len(trees))],
            "trees": trees,
        }
        softmax = {"softmax_multiclass_param": {"num_class": str(classes)}} if classes else {}
        return {
            "attributes": {"levels": json.dumps(levels)},
            "feature_names": names,
            "feature_types": ["c" if column.levels else "float" for column in self._columns],
            "gradient_booster": {"name": "gbtree", "model": model},
            "learner_model_param": {
                # Each objective's link turns it into 0. The first trees carry the true base.
                "base_score": {"binary:logistic": "0.5", "survival:cox": "1"}.get(name, "0"),
                "boost_from_average": "0",
                "num_class": str(classes),
                "num_feature": str(len(self._columns)),
                "num_target": str(1 if classes else scores),
            },
            "objective": {"name": name, **_PARAMETERS.get(name, {}), **softmax},
        }

    def _trees(self) -> Iterator[Fields]:
        for offset in self._offset:
            yield self._tree([{"parent": _NO_PARENT, "value": offset}])
        for tree in range(len(self._ensemble)):
            for values in (self._ensemble.leaf_values(tree) * self._scale).T:
                yield self._tree(list(self._nodes(tree, values)))

    def _nodes(self, tree: int, values: Floats) -> Iterator[Fields]:
        """Level by level, since XGBoost needs a right child to follow its sibling."""
        waiting = [(0, _NO_PARENT)]
        for place, (node, parent) in enumerate(waiting):
            node = self._first_split(tree, node)
            if node >= len(values) - 1:
                yield {"parent": parent, "value": values[node - len(values) + 1]}
            else:
                split = self._split(*self._question(tree, node))
                yield {"parent": parent, "left": len(waiting), **split}
                waiting += [(2 * node + 1, place), (2 * node + 2, place)]

    def _question(self, tree: int, node: int) -> tuple[int, Flags]:
        state, widths = self._ensemble.state, self._ensemble.widths
        column = int(state["feature"][tree, node])
        return column, unpacked(state["right"][tree, node], widths[column])

    def _first_split(self, tree: int, node: int) -> int:
        """A node that was not split sends everybody left."""
        while node < 2**self._ensemble.depth - 1 and not self._question(tree, node)[1].any():
            node = 2 * node + 1
        return node

    def _split(self, column: int, right: Flags) -> Fields:
        split = {"column": column, "missing_left": int(not right[MISSING])}
        if self._columns[column].levels:
            # XGBoost needs some level on the right, and the one after the last matches nothing.
            return split | {"levels": np.flatnonzero(right[1:]).tolist() or [len(right) - 1]}
        lowest = [-_FARTHEST, *self._edges[column], _FARTHEST]
        return split | {"value": lowest[int(np.append(right[1:], True).argmax())]}

    def _tree(self, nodes: list[Fields]) -> Fields:
        values = [float(node.get("value", 0)) for node in nodes]
        left = [node.get("left", -1) for node in nodes]
        sets = {place: node["levels"] for place, node in enumerate(nodes) if "levels" in node}
        sizes = [len(levels) for levels in sets.values()]
        # Patients' counts stay at the sites, so each node covers half of its parent's.
        covers = [1.0]
        for node in nodes[1:]:
            covers.append(covers[node["parent"]] / 2)
        return {
            "base_weights": values,
            "categories": [level for levels in sets.values() for level in levels],
            "categories_nodes": list(sets),
            "categories_segments": np.cumsum([0, *sizes])[:-1].tolist(),
            "categories_sizes": sizes,
            "default_left": [node.get("missing_left", 0) for node in nodes],
            "left_children": left,
            "loss_changes": [0.0] * len(nodes),
            "parents": [node["parent"] for node in nodes],
            "right_children": [child + 1 if child > 0 else -1 for child in left],
            "split_conditions": values,
            "split_indices": [node.get("column", 0) for node in nodes],
            "split_type": [int("levels" in node) for node in nodes],
            "sum_hessian": covers,
            "tree_param": {
                "num_deleted": "0",
                "num_feature": str(len(self._columns)),
                "num_nodes": str(len(nodes)),
                "size_leaf_vector": "1",
            },
        }
