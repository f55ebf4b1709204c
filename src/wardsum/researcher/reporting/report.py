"""A study's report: one HTML file that needs nothing else."""

import base64
from pathlib import Path

import jinja2

from wardsum.charts import chart
from wardsum.researcher.reporting.paragraph import methods_paragraph
from wardsum.researcher.reporting.results import Result
from wardsum.researcher.reporting.tables import as_csv, tables_of
from wardsum.text import visible


def render(result: Result) -> str:
    environment = jinja2.Environment(
        autoescape=True, finalize=lambda value: visible(str(value), lines=True)
    )
    template = environment.from_string(Path(__file__).with_name("report.html").read_text("utf-8"))
    return template.render(
        study=result.manifest,
        id=result.id,
        tables=[(name, _base64(as_csv(own)), *own) for name, own in tables_of(result).items()],
        notes=result.notes,
        figures={k: _base64(chart(plot).encode()) for k, plot in result.plots().items()},
        methods=methods_paragraph(result),
        released=result.request.what_leaves(),
        protection=result.request.protection(),
    )


def _base64(content: bytes) -> str:
    return base64.b64encode(content).decode()
