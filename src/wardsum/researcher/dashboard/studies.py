"""The history of requests, and one study's approvals, curves, rounds, report and model."""

import io
import tempfile
import zipfile
from collections.abc import Mapping
from pathlib import Path

from starlette.responses import Response

from wardsum import charts
from wardsum.errors import WardsumError
from wardsum.learning.findings import Plot
from wardsum.researcher.dashboard.overviews import online, overviews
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
    studies, fresh = overviews(runs.researcher, remaining[:_STUDIES])
    shown = {"listing": (studies, number, len(remaining) > _STUDIES), "fresh": fresh}
    return Page("studies.html", shown)


@pages.get("/studies/{study}")
def follow(runs: Runs, visit: Visit, study: str) -> Reply:
    stored, number = _stored(runs, study), visit.number("page")
    run, ([overview], fresh) = runs.latest(stored.id), overviews(runs.researcher, [stored])
    standing = stored.standing()
    result = runs.researcher.result(stored.id) if stored.request.is_study else None
    steps = result.history[::-1][number * _ROUNDS :] if result else ()
    shown = {
        "id": stored.id,
        "terms": stored.request.terms,
        "overview": overview,
        "fresh": fresh,
        "online": None if standing.outcome or not fresh else online(runs.researcher),
        "standing": standing,
        "run": run if run and run.thread.is_alive() else None,
        "running": stored.is_running(),
        "result": result,
        "plots": list(_plots(stored, result)) if result else [],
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


@pages.get("/studies/{study}/plot.svg")
def plot(runs: Runs, visit: Visit, study: str) -> Reply:
    stored = _stored(runs, study)
    plots = list(_plots(stored, runs.researcher.result(stored.id)).values())
    if (number := visit.number("number")) >= len(plots):
        raise PageError(404, "The study has no such plot.", "Run it first.")
    return Response(charts.chart(plots[number]), 200, _CHART_POLICY, "image/svg+xml")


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


def _plots(stored: Stored, result: Result) -> Mapping[str, Plot]:
    """A method's own plots are of its final result."""
    if stored.standing().outcome == "done":
        return result.plots()
    return {"Learning curves": curve} if (curve := result.learning_curve()) else {}


def _finished(runs: Runs, study: str) -> Result:
    if (stored := _stored(runs, study)).standing().outcome != "done":
        raise PageError(409, "The study has not finished.", "Run it first.")
    return runs.researcher.result(stored.id)
