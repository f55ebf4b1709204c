"""Which terms a model may have: those that add something about enough patients."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from wardsum.learning.methods.method import Rules, State
from wardsum.learning.methods.statistics import leverage, linear_algebra
from wardsum.learning.methods.statistics.procedure import Advance, Status, Step, Sum, Sums
from wardsum.learning.methods.statistics.regression.design import Role
from wardsum.learning.methods.statistics.regression.model import Model
from wardsum.learning.methods.statistics.regression.sample import Block, Sample
from wardsum.learning.tensors import Flags, Floats, Tensors

PATIENTS_A_TERM = 10


@dataclass
class Basis(Step):
    """The first round takes the terms' products. Each later one finds the first term that rests on
    a few patients, and leaves it out just as if it repeated the others for everyone.
    """

    model: Model
    rules: Rules

    def __post_init__(self) -> None:
        self.rounds = 2 + min(self.model.width, 50)
        self._places = self.model.places + self.model.checked
        self._root = self.model.key("basis")

    def sums(self) -> dict[str, Sum]:
        width = len(self._places)
        return {
            "products": Sum((linear_algebra.triangle_size(width),)),
            "tallies": Sum((leverage.TALLIES, width)),
        }

    def start(self) -> Tensors:
        return {
            self._root: np.zeros((len(self._places),) * 2),
            self.model.key("roles"): np.zeros(self.model.width),
        }

    def measure(self, sample: Sample, state: State) -> Sums:
        root, blocks = state[self._root], self._blocks(sample.under(state))
        if not root.any():
            products = sum((x @ x.T for _, x in blocks), np.zeros_like(root))
            return {"products": linear_algebra.triangle(products)}
        terms = [self.model.design.terms[place] for place in self._places]
        stored = np.array([len(t) == 1 and t[0][0].is_stored for t in terms])
        each = (leverage.tallies(root @ x, block.starts, stored) for block, x in blocks)
        return {"tallies": sum(each, np.zeros((leverage.TALLIES, len(root))))}

    def absorb(self, sums: Sums, state: State) -> Advance:
        model, root = self.model, state[self._root]
        if not root.any():
            roles = model.design.roles(state["small"] > 0)[model.places]
            vetoed = state.get(model.key("vetoed"), False) & (roles == Role.FITTED)
            roles[vetoed] = Role.REPEATS
            return self._whitened(linear_algebra.square(sums["products"]), roles, state)
        few = np.flatnonzero(leverage.rests_on_few(sums["tallies"], self.rules.min_cell))
        if not len(few):
            return Advance()
        if not 0 < few[0] < model.width:
            return Advance(failure=Status.NO_FIT)
        roles = state[model.key("roles")].copy()
        roles[few[0]] = Role.REPEATS
        advance = self._whitened(state[model.key("products")], roles, state)
        dropped = state.get(model.key("few"), False) | (np.arange(model.width) == few[0])
        return replace(advance, changes=advance.changes | {model.key("few"): dropped})

    def _whitened(self, products: Floats, roles: Floats, state: State) -> Advance:
        model = self.model
        wanted: Flags = np.append(roles == Role.FITTED, np.ones(len(model.checked), bool))
        wanted[0] = not model.within
        root = linear_algebra.whitening(products, wanted)
        terms, checked = np.split(linear_algebra.kept(root), [model.width])
        roles = np.where(wanted[: model.width] & ~terms, Role.REPEATS, roles)
        changes = {self._root: root, model.key("roles"): roles, model.key("products"): products}
        has_rules = self.rules.min_cell > 1
        if has_rules and PATIENTS_A_TERM * model.fitted(changes).sum() > state["census/used"][1]:
            return Advance(failure=Status.FEW_PATIENTS)
        if not checked.all():
            return Advance(failure=Status.NO_FIT)
        return Advance(changes, again=has_rules and bool(root.any()))

    def _blocks(self, sample: Sample) -> Iterator[tuple[Block, Floats]]:
        """Where each site has its own baseline, only differences within a site count."""
        if not self.model.within:
            yield from ((block, block.lines(self._places)) for block in sample.blocks())
        elif self.model.likelihood.tells_within(sample):
            totals = np.sum([block.x[self._places].sum(1) for block in sample.blocks()], axis=0)
            for block in sample.blocks():
                yield block, block.x[self._places] - totals[:, None] / sample.size
