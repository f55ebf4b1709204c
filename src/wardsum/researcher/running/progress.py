"""Where a study has got to. With its tensors, this is the checkpoint."""

from typing import Literal

from wardsum.protocol.identity import Signed
from wardsum.record import Record
from wardsum.study.manifest import Manifest


class Step(Record):
    """One finished release. An evaluation also has its figures."""

    fit: int
    kind: str
    round: int
    sites: int
    upload_bytes: int
    seconds: float
    after_round: int = 0
    accuracy: float | None = None
    balanced_accuracy: float | None = None
    auc: float | None = None


class Progress(Record):
    format: Literal[1] = 1
    history: tuple[Step, ...] = ()
    attempt: int = 0
    # The current attempt's cohort. Once sites may have seen it, it must not change.
    cohort: tuple[Signed, ...] = ()
    lost: tuple[str, ...] = ()
    limits: dict[str, float] = {}
    retries: dict[str, int] = {}


def schedule(manifest: Manifest) -> list[tuple[int, int, int]]:
    """Each release as (fit, stage, round), with evaluations spread evenly through training."""
    steps: list[tuple[float, int, int, int]] = []
    for fit in range(len(manifest.fits)):
        stages = manifest.stages_of(fit)
        training = max(index for index, stage in stages.items() if stage.kind != "evaluate")
        for index, stage in stages.items():
            for number in range(1, stage.rounds + 1):
                place = training if stage.kind == "evaluate" else index
                steps.append((place + number / stage.rounds, fit, index, number))
    return [step[1:] for step in sorted(steps, key=lambda step: (step[1], step[0], step[2]))]
