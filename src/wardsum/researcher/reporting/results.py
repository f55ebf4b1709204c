"""What came of a study, and the folder in which a researcher keeps it."""

import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from wardsum.errors import WardsumError
from wardsum.files import write_durably
from wardsum.learning.metrics import Metrics
from wardsum.researcher.running.progress import Progress, Step
from wardsum.researcher.running.state import State
from wardsum.study import cost, statement
from wardsum.study.manifest import Manifest, Request
from wardsum.study.summations import analysis_for
from wardsum.study.tensors import under
from wardsum.study.trained import TrainedModel
from wardsum.text import counted, visible

FIGURES = ("accuracy", "balanced_accuracy", "auc")


@dataclass(frozen=True, repr=False)
class Result:
    id: str
    model: TrainedModel
    history: tuple[Step, ...]
    metrics: Metrics | None
    site_metrics: dict[str, Metrics]
    epsilon: float | None

    @classmethod
    def of(cls, request: Request, progress: Progress, state: State) -> Self:
        manifest = request.manifest
        apart = {site: state.metrics(site) for site in manifest.members}
        loosest = min(manifest.cohort, key=lambda member: member.noise_factor)
        return cls(
            id=request.id,
            model=TrainedModel(manifest, state.inputs()),
            history=progress.history,
            metrics=state.metrics(),
            site_metrics={site: metrics for site, metrics in apart.items() if metrics},
            epsilon=cost.epsilon(manifest, loosest.email),
        )

    @property
    def manifest(self) -> Manifest:
        return self.model.manifest

    @property
    def analysis(self) -> Any:
        """An analysis's findings, with `.tables()` and `.notes`; None for a trained model."""
        if self.manifest.analysis is None:
            return None
        method = analysis_for(self.manifest.task, self.manifest.analysis)
        return method.result(under("analysis", self.model.inputs))

    def summary(self) -> dict[str, Any]:
        manifest = self.manifest
        rounds = [step for step in self.history if step.kind == manifest.training.kind]
        findings = self.analysis
        return {
            "id": self.id,
            "name": manifest.name,
            **figures(self.metrics),
            "epsilon": self.epsilon,
            "delta": manifest.privacy and manifest.privacy.delta,
            "encryption": manifest.encryption,
            "rounds": len(rounds) // len(manifest.fits),
            "parameters": manifest.parameters,
            "upload_bytes_per_site": statement.upload_bytes(manifest),
            "seconds_per_round": statistics.fmean([step.seconds for step in rounds] or [0]),
            "cohort": list(manifest.members),
            "site_figures": {site: figures(own) for site, own in self.site_metrics.items()},
            **({"analysis": findings.model_dump(mode="json")} if findings else {}),
        }

    def save(self, folder: Path | str) -> None:
        try:
            self.model.save(folder)
            write_durably(Path(folder, "model-card.txt"), self._card().encode())
        except OSError as error:
            raise WardsumError(
                f"Cannot save to {folder}: {error.strerror}.", "Give a folder that you can write."
            ) from None

    def _card(self) -> str:
        manifest, privacy = self.manifest, self.manifest.privacy
        measured = [
            f"{name}: {v:.3f}" for name, v in figures(self.metrics).items() if v is not None
        ]
        budget = [f"ε = {self.epsilon:.3g}, δ = {privacy.delta:g}."] if privacy else []
        sections = {
            f"{manifest.name} (study {self.id})": [
                manifest.purpose,
                "For research only. It has not been validated for clinical use.",
            ],
            "Data": [
                f"{counted(len(manifest.cohort), 'site')}: {', '.join(manifest.members)}.",
                *statement.patients_and_columns(manifest),
            ],
            "Held-out patients": measured or ["None were evaluated."],
            "What left each site": statement.what_leaves(manifest),
            "Protection": [*statement.protection(manifest), *budget],
        }
        blocks = ("\n  ".join([title, *filter(None, lines)]) for title, lines in sections.items())
        return visible("\n\n".join(blocks) + "\n", lines=True)

    def __repr__(self) -> str:
        return f"<Result of {self.manifest.name!r}: {figures(self.metrics)}, ε = {self.epsilon}>"


def figures(metrics: Metrics | None) -> dict[str, float | None]:
    return {name: getattr(metrics, name, None) for name in FIGURES}
