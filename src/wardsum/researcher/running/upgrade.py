"""A checkpoint that Wardsum 0.1 wrote, as today's records."""

from dataclasses import dataclass
from typing import Self

from pydantic import ConfigDict

from wardsum.learning.findings import Findings
from wardsum.learning.methods.statistics.table_one import TableOne
from wardsum.learning.tensors import Tensors, pack
from wardsum.record import Record
from wardsum.researcher.running.checkpoint import Checkpoint
from wardsum.researcher.running.progress import Progress, Step
from wardsum.study.request import StudyRequest
from wardsum.study.upgrade.findings import first_evaluation
from wardsum.study.upgrade.first import FirstManifest
from wardsum.study.upgrade.state import converted_state, final_model
from wardsum.study.upgrade.table_one import first_table_one

_FIGURES = {"accuracy", "balanced_accuracy", "auc"}


class _FirstStep(Step):
    accuracy: float | None
    balanced_accuracy: float | None
    auc: float | None

    def converted(self) -> Step:
        figures = self.model_dump(include=_FIGURES) if self.kind == "evaluate" else {}
        return Step.model_validate(self.model_dump(exclude=_FIGURES) | {"figures": figures})


class _FirstProgress(Record):
    """The rest of it served only to carry on."""

    model_config = ConfigDict(extra="ignore")

    history: tuple[_FirstStep, ...]


def converted_progress(header: bytes) -> Progress:
    history = _FirstProgress.model_validate_json(header).history
    return Progress(history=tuple(step.converted() for step in history), place=len(history))


@dataclass(frozen=True)
class OutdatedCheckpoint(Checkpoint):
    first: FirstManifest
    first_tensors: Tensors

    @classmethod
    def read(
        cls, request: StudyRequest, first: FirstManifest, header: bytes, tensors: Tensors
    ) -> Self:
        state = converted_state(request.manifest, tensors)
        return cls(request, converted_progress(header), state, first, tensors)

    def findings(self) -> tuple[Findings, ...]:
        """0.1 disclosed sums where today's methods disclose figures."""
        first, manifest, kept = self.first, self.request.manifest, self.first_tensors
        if isinstance(table := manifest.main, TableOne):
            noise = float(kept["analysis/noise"][0])
            return (first_table_one(manifest.task, table.by, kept["analysis/sums"], noise),)
        return (*super().findings(), *filter(None, [first_evaluation(first, manifest, kept)]))

    def closing(self) -> bytes:
        """As 0.1 sent it, so that sites read one form whichever version posted it."""
        return pack(final_model(self.first_tensors))
