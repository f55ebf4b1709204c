"""The history of requests, and one study's approvals, curves, rounds, report and model."""

import io
import tempfile
import zipfile
from pathlib import Path

from starlette.responses import Response

from wardsum import charts
from wardsum.errors import WardsumError
from wardsum.researcher.dashboard.overviews import overviews
from wardsum.researcher.dashboard.runs import Runs
from wardsum.researcher.reporting import report
from wardsum.researcher.reporting.results import Result
from wardsum.researcher.running.store import Stored
from wardsum.web.pages import Page, PageError, Pages, Redirect, Reply, Visit, attachment

_STUDIES, _ROUNDS = 10, 25
# A chart is styled from within, and may do nothing else.
_CHART_POLICY = {"content-security-policy": "default-src 'none'; style-src 'unsafe-inline'"}

pages = Pages()


@pages.get("/")
def history(runs: Runs, visit: Visit) -> Reply:
    number = visit.number("page")
    remaining = Stored.all(runs.researcher.party.home)[number * _STUDIES :]
    studies = remaining[:_STUDIES]
    shown = {
        "listing": (studies, number, len(remaining) > _STUDIES),
        "overviews": overviews(runs.researcher, studies),
    }
    return Page("studies.html", shown)


@pages.get("/studies/{study}")
def follow(runs: Runs, visit: Visit, study: str) -> Reply:
    stored, number = _stored(runs, study), visit.number("page")
    terms, run = stored.request.terms, runs.latest(stored.id)
    running = bool(run and run.thread.is_alive())
    overview = overviews(runs.researcher, [stored]).get(stored.id)
    outcome = stored.standing().outcome
    result = runs.researcher.result(stored.id) if stored.request.is_study else None
    steps = result.history[::-1][number * _ROUNDS :] if result else ()
    shown = {
        "id": stored.id,
        "terms": terms,
        "overview": overview,
        "outcome": outcome,
        "run": run,
        "running": running,
        "result": result,
        "findings": result.findings if result and outcome == "done" else (),
        "listing": (steps[:_ROUNDS], number, len(steps) > _ROUNDS),
    }
    return Page("study.html", shown)


@pages.post("/studies/{study}/run")
def start(runs: Runs, visit: Visit, study: str) -> Reply:
    runs.start(study := _stored(runs, study).id)
    return Redirect(f"/studies/{study}")


@pages.post("/studies/{study}/stop")
def stop(runs: Runs, visit: Visit, study: str) -> Reply:
    runs.stop(study := _stored(runs, study).id)
    return Redirect(f"/studies/{study}")


@pages.post("/studies/{study}/cancel")
def cancel(runs: Runs, visit: Visit, study: str) -> Reply:
    runs.stop(study := _stored(runs, study).id)
    runs.researcher.cancel(study)
    return Redirect(f"/studies/{study}", "The study is cancelled.")


@pages.get("/studies/{study}/curve.svg")
def curve(runs: Runs, visit: Visit, study: str) -> Reply:
    if not (plot := runs.researcher.result(_stored(runs, study).id).learning_curve()):
        raise PageError(404, "Nothing has been evaluated yet.", "Run the study first.")
    return Response(charts.chart(plot), 200, _CHART_POLICY, "image/svg+xml")


@pages.get("/studies/{study}/report")
def download_report(runs: Runs, visit: Visit, study: str) -> Reply:
    result = _finished(runs, study)
    return Response(report.render(result), headers=attachment(f"report-{result.id}.html"))


@pages.get("/studies/{study}/model")
def download_model(runs: Runs, visit: Visit, study: str) -> Reply:
    result, archive = _finished(runs, study), io.BytesIO()
    with (
        tempfile.TemporaryDirectory(dir=runs.researcher.party.home, prefix=".partial-") as folder,
        zipfile.ZipFile(archive, "w") as zipped,
    ):
        result.save(folder)
        for path in sorted(Path(folder).iterdir()):
            zipped.write(path, f"model-{result.id}/{path.name}")
    return Response(archive.getvalue(), headers=attachment(f"model-{result.id}.zip"))


def _stored(runs: Runs, study: str) -> Stored:
    try:
        return Stored.find(runs.researcher.party.home, study)
    except WardsumError:
        raise PageError(404, "There is no such study.", "Choose one from the list.") from None


def _finished(runs: Runs, study: str) -> Result:
    if (stored := _stored(runs, study)).standing().outcome != "done":
        raise PageError(409, "The study has not finished.", "Run it first.")
    return runs.researcher.result(stored.id)
