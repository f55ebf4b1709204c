"""Options of `simulate` that its study or its other options leave no use for."""

from collections.abc import Mapping
from pathlib import Path

from wardsum.errors import WardsumError, refuse_all
from wardsum.learning.task import Task
from wardsum.study.definition import Study


def refuse_unused(reasons: Mapping[str, object]) -> None:
    """By option: why it would be ignored, or else something false."""
    problems = [f"{option} would be ignored: {why}" for option, why in reasons.items() if why]
    refuse_all(
        "The simulation cannot be run:", problems, "docs/simulation.md explains each option."
    )


def check_extras(study: Study, task: Task, baselines: bool, audit: bool, plot: Path | None) -> None:
    """Before anything runs, since these come last."""
    no_model = study.analysis and "an analysis trains no model"
    no_figures = not (study.holdout or study.folds or study.kept_out) and "no patient is held out"
    by_site = study.kept_out or isinstance(study.folds, str)
    whole_sites = by_site and "the study holds out whole sites, and a baseline has only one"
    refuse_unused(
        {
            "--baselines": baselines and (no_model or no_figures or whole_sites),
            "--audit": audit and (no_model or (not task.classes and "it attacks a classifier")),
            "--plot": plot and (no_model or no_figures),
        }
    )
    if plot and Path(plot).suffix.lower() != ".svg":
        raise WardsumError(f"The plot is an SVG file, and {plot} is not.", "End its name in .svg.")
