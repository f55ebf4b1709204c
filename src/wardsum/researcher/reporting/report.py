"""A study's report: one HTML file that needs nothing else."""

import base64
from pathlib import Path

import jinja2

from wardsum.charts import chart
from wardsum.researcher.reporting.results import Result
from wardsum.text import counted, visible


def render(result: Result) -> str:
    curve = result.learning_curve()
    plots = {"Learning curves": curve} if curve else {}
    for found in result.findings:
        plots |= found.plots()
    environment = jinja2.Environment(
        autoescape=True, finalize=lambda value: visible(str(value), lines=True)
    )
    template = environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))
    return template.render(
        study=result.manifest,
        id=result.id,
        tables=[table for found in result.findings for table in found.tables()],
        notes=result.notes,
        figures={k: base64.b64encode(chart(plot).encode()).decode() for k, plot in plots.items()},
        methods=methods(result),
        released=result.request.what_leaves(),
    )


def methods(result: Result) -> str:
    manifest, request = result.manifest, result.request
    patients = sum(member.patients for member in manifest.cohort)
    sentences = [
        f"{counted(len(manifest.cohort), 'site')} took part, declaring about {patients:,} patients "
        "before any filter. No record left a site.",
        *request.patients_and_columns(),
        *dict.fromkeys(filter(None, (method.sentence() for method in manifest.steps))),
        *request.protection(),
    ]
    if manifest.privacy:
        sentences.append(
            f"Everything released is together (ε = {result.epsilon:.3g}, δ = {request.delta:g})-"
            "differentially private for one patient added to or removed from one site."
        )
    return " ".join(sentences)
