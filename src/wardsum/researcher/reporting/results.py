"""What came of a study, and the folder in which a researcher keeps it."""

import statistics
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, Self

from wardsum.displayed import html
from wardsum.errors import WardsumError
from wardsum.files import write_durably
from wardsum.learning.findings import Findings, Metrics, Plot
from wardsum.researcher.running.checkpoint import Checkpoint
from wardsum.researcher.running.progress import Step
from wardsum.study.manifest import Manifest
from wardsum.study.request import StudyRequest
from wardsum.study.trained import TrainedModel
from wardsum.text import counted, visible


@dataclass(frozen=True, repr=False)
class Result:
    """What `run` returns.

    Attributes:
        model: The trained model, with `predict` and `weights`.
        history: Each release, with its time and size; an evaluation also has its `figures`.
        findings: What each method found, as `tables()`, `plots()` and `notes`.
        metrics: On held-out patients, or None if there were none.
        site_metrics: The same for each site whose owner agreed.
        epsilon: The cost at the site with the loosest budget, or None without noise.
        simulated: In a simulation, how it chose the held-out patients.
    """

    request: StudyRequest
    model: TrainedModel
    history: tuple[Step, ...]
    findings: tuple[Findings, ...]
    metrics: Metrics | None
    site_metrics: dict[str, Metrics]
    epsilon: float | None
    simulated: Literal["drawn", "own-split"] | None = None

    @classmethod
    def of(cls, checkpoint: Checkpoint) -> Self:
        request, state = checkpoint.request, checkpoint.course.public_state
        manifest, findings = request.manifest, checkpoint.findings()
        judged = next((found for found in findings if found.metrics()), Findings())
        loosest = min(manifest.cohort, key=lambda member: member.noise_factor)
        return cls(
            request=request,
            model=TrainedModel(manifest, state),
            history=checkpoint.progress.history,
            findings=findings,
            metrics=judged.metrics(),
            site_metrics=judged.site_metrics(),
            epsilon=request.epsilon(loosest.email),
        )

    @property
    def id(self) -> str:
        return self.request.id

    @property
    def manifest(self) -> Manifest:
        return self.model.manifest

    @property
    def analysis(self) -> Any:
        """An analysis's findings, with `.tables()` and `.notes`; None for a trained model."""
        return None if self.manifest.model or not self.findings else self.findings[0]

    @property
    def notes(self) -> list[str]:
        own = [note for found in self.findings for note in found.notes]
        return [*own, *self.request.limits_on_rows()]

    @property
    def titles(self) -> dict[str, str]:
        """Of the outcome's headline figures."""
        return self.manifest.task.outcome.metrics_type.titles

    def figures(self, metrics: Metrics | None) -> dict[str, float | None]:
        kind = self.manifest.task.outcome.metrics_type
        return metrics.figures() if metrics else dict.fromkeys(kind.all_titles())

    def learning_curve(self) -> Plot | None:
        """With folds, each point is pooled over them."""
        steps = [step for step in self.history if step.figures]
        steps = [step for step in steps if step.fit == steps[-1].fit]
        rounds = [step.after_round for step in steps]
        lines = {
            title: (rounds, [step.figures.get(name) for step in steps])
            for name, title in self.titles.items()
        }
        return Plot(lines, "Round", "On held-out patients") if steps else None

    def plots(self) -> dict[str, Plot]:
        """By title: the learning curves, then each method's own."""
        plots = {"Learning curves": curve} if (curve := self.learning_curve()) else {}
        for found in self.findings:
            plots |= found.plots()
        return plots

    def summary(self) -> dict[str, Any]:
        """The headline figures, as `--json` prints them."""
        manifest, main = self.manifest, self.request.main_stage
        rounds = [s for s in self.history if (s.kind, s.part) == (main.method.name, "sums")]
        return {
            "id": self.id,
            "name": manifest.name,
            **self.figures(self.metrics),
            **(manifest.task.outcome.summary(self.metrics) if self.metrics else {}),
            "epsilon": self.epsilon,
            "delta": self.request.delta,
            "encryption": manifest.carriage.kind,
            "rounds": len(rounds) // manifest.split.fits,
            "parameters": self.request.parameters,
            "upload_bytes_per_site": rounds[0].upload_bytes
            if rounds
            else self.request.upload_bytes,
            "seconds_per_round": statistics.fmean([step.seconds for step in rounds] or [0]),
            "cohort": list(manifest.members),
            "site_figures": {site: own.figures() for site, own in self.site_metrics.items()},
            **{key: value for found in self.findings for key, value in found.summary().items()},
            "notes": self.notes,
            **({"analysis": self.analysis.model_dump(mode="json")} if self.analysis else {}),
        }

    def save(self, folder: Path | str) -> None:
        """Write the model, and a card that describes it, into `folder`."""
        try:
            self.model.save(folder)
            write_durably(Path(folder, "model-card.txt"), self._card().encode())
        except OSError as error:
            raise WardsumError(
                f"Cannot save to {folder}: {error.strerror}.", "Give a folder that you can write."
            ) from None

    def _card(self) -> str:
        manifest, request = self.manifest, self.request
        measured = ["None were evaluated."]
        if metrics := self.metrics:
            known = [name for name, value in metrics.figures().items() if value is not None]
            measured = [f"{name}: {metrics.text(name)}" for name in known] or ["All are withheld."]
        budget = [f"ε = {self.epsilon:.3g}, δ = {request.delta:g}."] if manifest.privacy else []
        sections = {
            f"{manifest.name} (study {self.id})": [
                manifest.purpose,
                "For research only. It has not been validated for clinical use.",
                *self.notes,
            ],
            "Data": [
                f"{counted(len(manifest.cohort), 'site')}: {', '.join(manifest.members)}.",
                *request.patients_and_columns(),
            ],
            "Held-out patients": measured,
            "What left each site": request.what_leaves(),
            "Protection": [*request.protection(), *budget],
        }
        blocks = ("\n  ".join([title, *filter(None, lines)]) for title, lines in sections.items())
        return visible("\n\n".join(blocks) + "\n", lines=True)

    def __repr__(self) -> str:
        if self.analysis:
            notes = (visible(note) for note in self.notes)
            return "\n\n".join([*self.analysis.text_tables(), *notes])
        figures = self.figures(self.metrics)
        return f"<Result of {self.manifest.name!r}: {figures}, ε = {self.epsilon}>"

    def _repr_html_(self) -> str:
        return html("result", self)
