"""A study's report: one HTML file that needs nothing else."""

import base64
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import jinja2

from wardsum import charts
from wardsum.learning.diagnostics import Diagnosis, accuracy
from wardsum.learning.metrics import Metrics
from wardsum.researcher.reporting.results import Result
from wardsum.study import statement
from wardsum.study.layout import Layout
from wardsum.text import counted, visible

Table = tuple[str, Sequence[str], Sequence[Sequence[object]]]

_SQUARE: dict[str, Any] = {"xlim": (-0.02, 1.02), "ylim": (-0.02, 1.02)}


def render(result: Result) -> str:
    tables: list[Table] = []
    figures: dict[str, str] = {}
    notes: Sequence[str] = ()
    if findings := result.analysis:
        tables, notes = findings.tables(), findings.notes
        if curves := getattr(findings, "curves", ()):
            lines = {curve.group: (curve.times, curve.survival) for curve in curves}
            figures["Kaplan-Meier curves"] = charts.chart(
                lines, findings.time, "Survival", steps=True, ylim=(0, 1.02)
            )
    elif result.metrics:
        tables, figures = _evaluation(result, result.metrics)
    environment = jinja2.Environment(
        autoescape=True, finalize=lambda value: visible(str(value), lines=True)
    )
    template = environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))
    return template.render(
        study=result.manifest,
        id=result.id,
        tables=tables,
        notes=notes,
        figures={title: base64.b64encode(svg.encode()).decode() for title, svg in figures.items()},
        methods=methods(result),
        released=statement.what_leaves(result.manifest),
    )


def methods(result: Result) -> str:
    manifest, summary, privacy = result.manifest, result.summary(), result.manifest.privacy
    patients = sum(member.patients for member in manifest.cohort)
    sentences = [
        f"{counted(len(manifest.cohort), 'site')} took part, declaring about {patients:,} patients "
        "before any filter. No record left a site.",
        *statement.patients_and_columns(manifest),
    ]
    if not manifest.analysis:
        method = "DP-SGD" if manifest.uses_dp_sgd else type(manifest.strategy).__name__
        start, end = manifest.fits[0]
        if manifest.kept_out:
            judged = f"on the patients of {manifest.kept_out}, which took no part in training"
        elif manifest.fits[1:]:
            judged = f"by {len(manifest.fits) - 1}-fold cross-validation by patient"
        else:
            judged = f"on {end - start:.0%} of each site's patients, chosen by keyed hash"
        sentences += [
            f"A model of {counted(summary['parameters'], 'parameter')} was trained for "
            f"{counted(summary['rounds'], 'round')} with {method}.",
            *(
                []
                if manifest.task.image
                else [f"Missing numbers were imputed by {manifest.impute}."]
            ),
            *([_JUDGED.format(judged)] if result.metrics else []),
        ]
    sentences += statement.protection(manifest)
    if privacy:
        sentences.append(
            f"Everything released is together (ε = {result.epsilon:.3g}, δ = {privacy.delta:g})-"
            "differentially private for one patient added to or removed from one site."
        )
    return " ".join(sentences)


_JUDGED = (
    "It was evaluated {}. Figures derive from summed counts, with scores in fixed bins. Intervals "
    "are 95% credible intervals under a Jeffreys prior; they include any noise, and treat rows as "
    "independent."
)


def _evaluation(result: Result, metrics: Metrics) -> tuple[list[Table], dict[str, str]]:
    manifest, classes = result.manifest, result.manifest.task.classes
    layout = Layout(manifest, manifest.stages[-1])
    blocks = max(len(manifest.fits) - 1, 1) * (len(result.site_metrics) + 1)
    noise = layout.total_noise(list(manifest.cohort)) * blocks**0.5
    scored = range(len(classes)) if classes[2:] else [1]
    each = {classes[outcome]: Diagnosis(metrics, outcome, noise) for outcome in scored}
    estimates = {name: diagnosis.estimates() for name, diagnosis in each.items()}

    def overall(name: str, own: Metrics) -> list[object]:
        others = ("-" if v is None else f"{v:.3f}" for v in (own.balanced_accuracy, own.auc))
        return [name, f"{own.rows:,.0f}", accuracy(own, noise), *others]

    tables: list[Table] = [
        (
            "Held-out patients",
            [
                "",
                "Patients" if manifest.privacy else "Rows",
                "Accuracy (95% interval)",
                "Balanced accuracy",
                "AUC",
            ],
            [overall(*own) for own in {"All sites": metrics, **result.site_metrics}.items()],
        ),
        (
            "Each outcome against the rest, with 95% intervals",
            ["Outcome", *next(iter(estimates.values()))],
            [[name, *own.values()] for name, own in estimates.items()],
        ),
        (
            "Confusion matrix",
            ["True outcome", *(f"Predicted {name}" for name in classes)],
            [
                [name, *(f"{n:,.0f}" for n in row)]
                for name, row in zip(classes, metrics.confusion, strict=True)
            ],
        ),
    ]
    roc = {name: diagnosis.roc() for name, diagnosis in each.items()}
    precision = {name: diagnosis.precision_recall() for name, diagnosis in each.items()}
    calibration = {name: diagnosis.calibration() for name, diagnosis in each.items()}
    return tables, {
        "Learning curves": charts.learning_curve(result.history),
        "ROC curve": charts.chart(roc, "1 - specificity", "Sensitivity", diagonal=True, **_SQUARE),
        "Precision-recall curve": charts.chart(precision, "Recall", "Precision", **_SQUARE),
        "Calibration": charts.chart(
            calibration, "Predicted probability", "Observed share", diagonal=True, **_SQUARE
        ),
    }
