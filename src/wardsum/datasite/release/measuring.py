"""Having a method measure a site's rows. What comes of it is still private: it is for the gate."""

from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

from numpy.typing import NDArray

from wardsum.data.distinct import count_distinct
from wardsum.datasite.release.features import with_features
from wardsum.datasite.release.pacing import Part
from wardsum.datasite.release.refusals import Refused, RunFailed
from wardsum.datasite.release.runs import RoundRunner, Runs
from wardsum.learning.methods.chain import MODEL
from wardsum.learning.methods.method import Method
from wardsum.learning.rows import Rows
from wardsum.learning.tensors import LatestDigest, Tensors
from wardsum.study.messages import ReleaseId
from wardsum.study.stages import Stage


class Measurer:
    """One study's rows at one site."""

    def __init__(self, rows: Rows, runs: Runs) -> None:
        self.runs = runs
        self._manifest, self._site, self._loaded = runs.manifest, runs.member.email, rows
        # The latest rows of each kind that a method read, and what they were prepared from.
        self._prepared: dict[str, tuple[object, Rows]] = {}
        self._digest = LatestDigest()
        self._own_flags: Tensors | None = None
        # For the owner alone: how many shards gave nothing.
        self.failed_shards = 0

    @cached_property
    def _rows(self) -> Rows:
        return with_features(self._loaded, self.runs)

    def begin(
        self, release: ReleaseId, stage: Stage, state: Tensors, memory: Tensors
    ) -> "Measurement":
        return Measurement(self, stage, RoundRunner(self.runs, release, stage, state, dict(memory)))

    def rows_for(self, release: ReleaseId, stage: Stage, state: Tensors) -> Rows:
        """Those that the method reads in this fit, as the methods before it have prepared them."""
        chain, method, least = self._manifest.chain, stage.method, self._site_min_cell()
        own = {k: state[k] for k in chain.specs if not k.startswith(f"{MODEL}/")}
        earlier = tuple(f"{other.name}/" for other in chain.before(method))
        prepared_by = self._digest.of(
            {k: tensor for k, tensor in own.items() if k.startswith(earlier)}
        )
        key = release.fit, method.name, least, prepared_by
        if self._prepared.get(method.reads, [None])[0] != key:
            # Screening comes first and once, so what it read is not needed again either.
            for outdated in (method.reads, "everyone"):
                self._prepared.pop(outdated, None)
            prepare = partial(self._prepare, fit=release.fit, stage=stage, state=state)
            rows = self.runs.pacer.run(
                Part("preparing the rows", (release.fit, release.stage)),
                partial(prepare, self._rows),
                lambda blank: partial(prepare, blank.rows),
            )
            self._prepared[method.reads] = key, rows
        rows = self._prepared[method.reads][1]
        if self._stands_alone():
            self._require_own_rules(rows, method, state)
        return rows

    def _prepare(self, rows: Rows, fit: int, stage: Stage, state: Tensors) -> Rows:
        chain, method, least = self._manifest.chain, stage.method, self._site_min_cell()
        rows = rows.take(self._manifest.split.part(method.reads, rows, fit, self._site))
        if method.reads == "training":
            rows = rows.take(chain.keeps(rows, state, method))
        task, noised = self._manifest.task, bool(self._manifest.privacy)
        x = rows.mapped("x", lambda x: chain.inputs(x, state, method))
        y = rows.mapped("y", task.outcome.within_bounds) if noised else rows.by_batch("y")
        rows = rows.changed(x=x, y=y, unit=stage.unit, noised=noised, site_min_cell=least)
        if not (noised and self._manifest.model):
            return rows
        # Work on all the rows must fall in this slot, and not in a step's tight one or in none.
        rows = rows.changed(
            x=rows.by_batch("x") if task.image and not task.encoder else rows.x, y=rows.y
        )
        rows.by_patient  # noqa: B018
        return rows

    def _stands_alone(self) -> bool:
        """Whether it cannot count on the cohort's screening. With noise, a rule would leak."""
        alone = self.runs.policy().small_cells == "site" or not self._manifest.fixed_cohort
        return alone and not self._manifest.privacy

    def _site_min_cell(self) -> int:
        return max(self.runs.policy().min_cell, 1) if self._stands_alone() else 0

    def _require_own_rules(self, rows: Rows, method: Method, state: Tensors) -> None:
        screening = self._manifest.screening
        if not self._manifest.fixed_cohort:
            patients = count_distinct(rows.patients[method.uses(rows)])
            if method.reads == "training" and patients < self.runs.policy().min_patients:
                raise RunFailed("too-few-patients")
        elif method is not screening:
            self._own_flags = self._own_flags or screening.flags_at(self._rows, self._site)
            heeded = self._manifest.chain.view(screening, state)
            if any((own & ~heeded[name]).any() for name, own in self._own_flags.items()):
                raise Refused("The screening did not apply this site's own rules.")


@dataclass(frozen=True)
class Measurement:
    """One release. `runner` holds its state."""

    measurer: Measurer
    stage: Stage
    runner: RoundRunner

    @property
    def memory(self) -> Tensors:
        return {} if self.stage.manifest.privacy else self.runner.memory

    def disclosed(self) -> Tensors:
        return self.stage.manifest.chain.disclosed(self.stage.method, self.runner.state)

    def is_needless(self) -> bool:
        return self.stage.method.finished(self._view)

    def backlog(self) -> int:
        return self.stage.method.backlog(self.rows(), self._view)

    def whole(self) -> NDArray[Any]:
        return self.of(self.rows())

    def rows(self) -> Rows:
        return self.measurer.rows_for(self.runner.release, self.stage, self.runner.state)

    def of(self, rows: Rows) -> NDArray[Any]:
        return self.stage.method.measure(rows, self._view, self.runner)

    @property
    def _view(self) -> Tensors:
        return self.stage.manifest.chain.view(self.stage.method, self.runner.state)
