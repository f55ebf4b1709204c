"""Using a finished study's model on new patients. No input is kept, and no answer is stored."""

import csv
import io
import logging
import secrets
import threading
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from starlette.responses import Response

from wardsum.data.schema import Column, Mapping
from wardsum.datasite.console.masks import HeldMasks, colours_of
from wardsum.datasite.console.model_view import ModelView
from wardsum.datasite.console.requests import entry_of
from wardsum.datasite.console.uploads import uploaded_cases
from wardsum.datasite.site import Site
from wardsum.datasite.store.requests import Entry
from wardsum.errors import WardsumError
from wardsum.text import inert
from wardsum.web.pages import Page, PageError, Pages, Redirect, Reply, Visit, attachment

if TYPE_CHECKING:
    import pandas as pd

    from wardsum.data.cases import Cases

UPLOAD_BYTES = 64 << 20

_SHOWN_ROWS, _HELD_MINUTES = 200, 10

log = logging.getLogger("wardsum.console")

pages = Pages()
# Each login's latest answers, masks and pictures of them, by their token and name, for as long as
# they can be saved. In memory only.
_held: dict[tuple[Path, str], dict[tuple[str, str], bytes]] = {}


@pages.get("/diagnose")
def models(site: Site, visit: Visit) -> Reply:
    return Page("models.html", {"models": [_view(site, entry) for entry in site.models()]})


@pages.get("/diagnose/{study}")
def ask(site: Site, visit: Visit, study: str) -> Reply:
    return _page(site, visit, _model(site, study))


@pages.get("/diagnose/{study}/template")
def template(site: Site, visit: Visit, study: str) -> Reply:
    model, text = _model(site, study), io.StringIO()
    names = [column.name for column in model.columns]
    csv.writer(text).writerow(map(inert, dict.fromkeys(["patient_id", *names])))
    return Response(text.getvalue(), headers=attachment(f"patients-for-{model.entry.id}.csv"))


@pages.post("/diagnose/{study}/outcome")
def name_outcome(site: Site, visit: Visit, study: str) -> Reply:
    model = _model(site, study)
    try:
        site.name_outcome(model.entry.id, visit.text("name").strip())
    except WardsumError as error:
        return _page(site, visit, model, problem=error)
    return Redirect(f"/diagnose/{model.entry.id}", "The outcome's name is saved.")


@pages.post("/diagnose/{study}", UPLOAD_BYTES)
def diagnose(site: Site, visit: Visit, study: str) -> Reply:
    from wardsum.learning.answers import faults_in, remarks_on, to_csv

    model, as_csv = _model(site, study), visit.text("as") == "csv"
    masks = HeldMasks(_SHOWN_ROWS) if model.levels and not as_csv else None
    try:
        if visit.text("source") == "form":
            cases = _typed(visit, model)
            faults = {c.name: found[0] for c in model.fields if (found := faults_in(c, cases))}
            if faults:
                refusal = WardsumError("There is no answer.", "Correct the fields that are marked.")
                return _page(site, visit, model, problem=refusal, faults=faults)
        else:
            mapping, usual_id = _mapping(visit, model), model.layout.patient_id
            cases = uploaded_cases(site, visit, model.task, mapping, usual_id)
        answers = _answers(site, model, cases, masks)
    except WardsumError as error:
        return _page(site, visit, model, problem=error)
    site.audit.add(site.actor, "model used", model.entry.id, rows=len(answers))
    text = to_csv(answers)
    if as_csv:
        return _saved(model, text.encode())
    held = {"csv": text.encode()}
    if masks:
        held |= {f"picture of {name}": content for name, content in masks.pictures.items()}
        held["zip"] = masks.archive(text)
    results = {
        "answers": model.shown(answers.head(_SHOWN_ROWS)),
        "headings": model.headings(answers),
        "has_ids": bool(answers.attrs["id"]),
        "total": len(answers),
        "remarks": remarks_on(answers),
        "token": _hold(site, held),
        "colours": colours_of(model.levels),
        "minutes": _HELD_MINUTES,
    }
    return _page(site, visit, model, results=results)


@pages.get("/diagnose/{study}/answers/{token}")
def save(site: Site, visit: Visit, study: str, token: str) -> Reply:
    content = _still_held(site, token, "csv")
    return _saved(_model(site, study), content)


@pages.get("/diagnose/{study}/masks/{token}")
def save_masks(site: Site, visit: Visit, study: str, token: str) -> Reply:
    content = _still_held(site, token, "zip")
    return _saved(_model(site, study), content, "zip")


@pages.get("/diagnose/{study}/masks/{token}/{mask}")
def picture(site: Site, visit: Visit, study: str, token: str, mask: str) -> Reply:
    return Response(_still_held(site, token, f"picture of {mask}"), media_type="image/png")


def _still_held(site: Site, token: str, name: str) -> bytes:
    if (content := _held.get((site.home, site.actor), {}).get((token, name))) is None:
        raise PageError(404, "These answers are no longer held.", "Diagnose the patients again.")
    return content


def _model(site: Site, study: str) -> ModelView:
    if (entry := entry_of(site, study)) not in site.models():
        raise PageError(404, "This request has no model here.", "Choose a finished study.")
    return _view(site, entry)


def _view(site: Site, entry: Entry) -> ModelView:
    return ModelView(entry, site.inbox.request(entry.id).manifest.task, site.layout(entry.id))


def _page(
    site: Site,
    visit: Visit,
    model: ModelView,
    problem: WardsumError | None = None,
    faults: dict[str, str] | None = None,
    results: dict[str, object] | None = None,
) -> Page:
    shown = {
        "model": model,
        "figures": site.journal(model.entry.id).figures(),
        "typed": visit.text,
        "megabytes": UPLOAD_BYTES >> 20,
        "faults": faults or {},
        "results": results,
    }
    return Page("diagnose.html", shown, problem)


def _mapping(visit: Visit, model: ModelView) -> Mapping | None:
    """Units are never guessed: converted twice, or not at all, they give another answer."""
    chosen = visit.text("layout")
    if model.layout.converts and chosen not in ("template", "export"):
        raise WardsumError(
            "This hospital's own export has other units than the model.",
            "Say how the file is laid out, and choose it again.",
        )
    return None if chosen == "template" else model.layout.mapping


def _typed(visit: Visit, model: ModelView) -> "Cases":
    """The form is in the schema's own names and units, so the site's mapping does not apply."""
    import numpy as np
    import pandas as pd

    from wardsum.learning.answers import cases_of

    values = {c.name: _value(c, visit.text(f"field-{n}")) for n, c in enumerate(model.fields)}
    if not any(values.values()):
        raise WardsumError("The form is empty.", "Fill in what is known of the patient.")
    cases = cases_of(model.task, pd.DataFrame(values, index=[1]), Mapping(decimal="."))
    patient = visit.text("patient").strip()
    return replace(cases, ids=np.array([patient], object), id_column="id" if patient else None)


def _value(column: Column, typed: str) -> str:
    """A level is sent by its place, since the page may have had to spell out its characters."""
    levels = {str(place): level for place, level in enumerate(column.levels)}
    return levels.get(typed, "") if levels else typed.strip()


def _answers(
    site: Site, model: ModelView, cases: "Cases", masks: HeldMasks | None
) -> "pd.DataFrame":
    from wardsum.sandbox.predicting import ModelError

    try:
        return site.diagnose(model.entry.id, cases, masks=masks)
    except WardsumError as error:  # Its text can hold paths, tracebacks and a patient's values.
        kind = error.failure if isinstance(error, ModelError) else type(error).__name__
        log.warning("%s: the model could not be run: %s", model.entry.id, kind)
        raise WardsumError(
            "The model could not be run.",
            "Ask the site's operator, to whom `wardsum predict` shows the cause.",
        ) from None


def _hold(site: Site, parts: dict[str, bytes]) -> str:
    token = secrets.token_hex(16)
    _held.get((site.home, site.actor), {}).clear()
    latest = _held[site.home, site.actor] = {(token, name): part for name, part in parts.items()}
    timer = threading.Timer(60 * _HELD_MINUTES, latest.clear)
    timer.daemon = True
    timer.start()
    return token


def _saved(model: ModelView, content: bytes, ending: str = "csv") -> Response:
    return Response(content, headers=attachment(f"for-research-only-{model.entry.id}.{ending}"))
