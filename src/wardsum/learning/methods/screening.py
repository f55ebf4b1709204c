"""Before a study without noise begins: which of its groups hold too few of the cohort's patients.

Each site counts patients, capped at the rule. Only the sites open the sum, and only a flag for
each group leaves. A group is small if it is so in any fit. Where a safeguard may leave patients
out, a second round counts again without them.
"""

from collections.abc import Iterator, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Protocol, Self

import numpy as np
from pydantic import PrivateAttr

from wardsum.learning.methods.chain import SCREENING
from wardsum.learning.methods.groups import Groups, Partition
from wardsum.learning.methods.method import Method, Part, Runner, Safeguard, Setup, State
from wardsum.learning.methods.releases import RowSums, Total, Update
from wardsum.learning.tensors import Flags, Integers, Tensors, prefixed, under

if TYPE_CHECKING:
    from wardsum.learning.rows import Rows

TOO_FEW = "too-few"
_EVERYONE = Partition(1, lambda rows: np.zeros(len(rows), np.int64))


class _Split(Protocol):
    def screened(self, part: Part, rows: "Rows", fit: int, site: str) -> Flags: ...


class Screening(Method):
    """It is part of every manifest, so no researcher can leave it out."""

    reads = "everyone"
    protects_one_site = True

    kind: Literal["screening"] = "screening"
    name: str = SCREENING
    rounds: Literal[1, 2] = 1

    _methods: Sequence[Method] = PrivateAttr()
    _split: _Split = PrivateAttr()

    @classmethod
    def of(cls, setup: Setup, methods: Sequence[Method], split: _Split) -> Self:
        drops = any(isinstance(method, Safeguard) and method.may_drop_rows() for method in methods)
        screening = cls(rounds=2 if drops else 1).within(setup)
        screening._methods, screening._split = methods, split
        return screening

    def describe(self) -> str:
        return (
            f"which levels and groups hold fewer than {self.setup.rules.min_cell} of all the "
            "sites' patients, without saying whether they hold any"
        )

    def release(self) -> RowSums:
        """The counts, and then a veto on each flag from sites that protect their cells alone."""
        counts = sum(
            groups.size * len(self._fits(method))
            for method in self._methods
            for groups, _ in self._groups[method.name].values()
        )
        return RowSums(counts + sum(flags.size for flags in self.start().values()))

    def measure(self, rows: "Rows", state: State, runner: Runner) -> Integers:
        counts = self._counts(rows, runner.site, state)
        vetoes = self.start()
        if rows.site_min_cell:
            vetoes = self._flags(counts)
            counts = counts * (counts >= rows.site_min_cell)
        return np.concatenate([counts, *vetoes.values()]).astype(np.int64) * rows.unit

    def start(self) -> Tensors:
        return {
            f"{method}/{name}": np.zeros_like(groups.small(np.zeros(groups.size, np.int64), 0))
            for method, own in self._groups.items()
            for name, (groups, _) in own.items()
        }

    def absorb(self, total: Total, state: State) -> Tensors:
        sums = total.values.round().astype(np.int64)
        flags = self._flags(sums)
        start = len(sums) - sum(own.size for own in flags.values())
        for name, own in flags.items():
            own |= (sums[start : start + own.size] > 0) | state[name]
            start += own.size
        return flags

    def disclose(self, state: State) -> Tensors:
        """If the study cannot go on, that is all that is said."""
        stops = bool(self.shortages(state))
        return {n: state[n] for n in self.start() if not stops or n.endswith(f"/{TOO_FEW}")}

    def shortages(self, state: State) -> list[Method]:
        """The methods that would rest on too few patients."""
        return [method for method in self._methods if state[f"{method.name}/{TOO_FEW}"][0]]

    def obstacle(self, state: State) -> str | None:
        if not (short := self.shortages(state)):
            return None
        rules, method = self.setup.rules, max(short, key=lambda method: method.rounds > 0)
        floor = max(rules.min_patients, rules.min_cell)
        return f"its {method.name} step would rest on fewer than {floor} {method.reads} patients"

    def flags_at(self, rows: "Rows", site: str) -> Tensors:
        """What is small among one site's own patients."""
        return self._flags(self._counts(rows, site, self.start()))

    @cached_property
    def _groups(self) -> dict[str, dict[str, tuple[Groups, int]]]:
        """For each method, its groups and the fewest patients that each may hold."""
        rules = self.setup.rules
        floor = {TOO_FEW: (_EVERYONE, max(rules.min_patients, rules.min_cell))}
        return {
            method.name: floor | {k: (v, rules.min_cell) for k, v in method.groups().items()}
            for method in self._methods
        }

    def _fits(self, method: Method) -> range:
        return range(self.setup.evaluated_fits if method.reads == "held-out" else self.setup.fits)

    def _counts(self, rows: "Rows", site: str, found: State) -> Integers:
        return np.concatenate(list(self._each_count(rows, site, found)))

    def _each_count(self, rows: "Rows", site: str, found: State) -> Iterator[Integers]:
        kept = np.ones(len(rows), bool)
        for method in self._methods:
            uses = self._uses(method, rows) & (kept | (method.reads != "training"))
            if isinstance(method, Safeguard) and method.may_drop_rows():
                kept = kept & method.keeps(rows, prefixed("small", under(method.name, found)))
            for fit in self._fits(method):
                used = rows.take(uses & self._split.screened(method.reads, rows, fit, site))
                for groups, least in self._groups[method.name].values():
                    yield groups.count(used).clip(max=least)

    def _uses(self, method: Method, rows: "Rows") -> Flags:
        """A safeguard protects the model's updates, so it counts only the rows that they use."""
        uses = method.uses(rows)
        if isinstance(method, Safeguard):
            for other in self._methods:
                if isinstance(other.release(), Update):
                    uses = uses & other.uses(rows)
        return uses

    def _flags(self, counts: Integers) -> Tensors:
        flags, start = self.start(), 0
        for method in self._methods:
            for _ in self._fits(method):
                for name, (groups, least) in self._groups[method.name].items():
                    own = counts[start : start + groups.size]
                    flags[f"{method.name}/{name}"] |= groups.small(own, least)
                    start += groups.size
        return flags
