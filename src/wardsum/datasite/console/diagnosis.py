"""Using a finished study's model on new patients. Neither inputs nor answers are kept."""

import csv
import re
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from starlette.datastructures import UploadFile
from starlette.responses import Response

from wardsum.data.schema import Column, repeated
from wardsum.datasite.console.requests import entry_of
from wardsum.datasite.site import Site
from wardsum.datasite.store.requests import Entry
from wardsum.errors import WardsumError
from wardsum.learning.task import Task
from wardsum.text import inert
from wardsum.web.pages import Page, PageError, Pages, Reply, Visit, attachment

if TYPE_CHECKING:
    import pandas as pd

    from wardsum.data.table import Table

UPLOAD_BYTES = 64 << 20

_SHOWN_ROWS, _FORM_FIELDS = 200, 200
_UPLOADS = "uploads"

pages = Pages()


def discard_leftovers(site: Site) -> None:
    """Only a crash in the middle of reading leaves any."""
    shutil.rmtree(site.home / _UPLOADS, ignore_errors=True)


@pages.get("/diagnose")
def models(site: Site, visit: Visit) -> Reply:
    return Page("models.html", {"entries": site.models()})


@pages.get("/diagnose/{study}")
def ask(site: Site, visit: Visit, study: str) -> Reply:
    return _page(site, visit, *_model(site, study))


@pages.post("/diagnose/{study}", UPLOAD_BYTES)
def diagnose(site: Site, visit: Visit, study: str) -> Reply:
    entry, task = _model(site, study)
    try:
        table = _read(site, visit, entry, task)
        answers = site.diagnose(entry.id, table)
    except WardsumError as error:
        return _page(site, visit, entry, task, problem=error)
    site.audit.add(site.actor, "model used", entry.id, rows=len(answers))
    if visit.text("as") == "csv":
        return Response(_csv(answers), headers=attachment(f"for-research-only-{entry.id}.csv"))
    return _page(site, visit, entry, task, answers, table.notes)


def _model(site: Site, study: str) -> tuple[Entry, Task]:
    if (entry := entry_of(site, study)) not in site.models():
        raise PageError(404, "This request has no model here.", "Choose a finished study.")
    return entry, site.inbox.request(entry.id).manifest.task


def _page(
    site: Site,
    visit: Visit,
    entry: Entry,
    task: Task,
    answers: "pd.DataFrame | None" = None,
    notes: Sequence[str] = (),
    problem: WardsumError | None = None,
) -> Page:
    shown = {
        "entry": entry,
        "task": task,
        "figures": site.journal(entry.id).figures(),
        "fields": _fields(task),
        "typed": visit.text,
        "megabytes": UPLOAD_BYTES >> 20,
        "total": 0 if answers is None else len(answers),
        "answers": []
        if answers is None
        else answers.head(_SHOWN_ROWS).astype(object).to_numpy(object, na_value="").tolist(),
        "notes": notes,
    }
    return Page("diagnose.html", shown, problem)


def _fields(task: Task) -> tuple[Column, ...]:
    fields = (*task.features, *task.where_columns)
    return () if task.image or len(fields) > _FORM_FIELDS else fields


def _read(site: Site, visit: Visit, entry: Entry, task: Task) -> "Table":
    """The readers need files, which are gone again before the model runs."""
    from wardsum.learning.encoding import load_for_prediction

    with tempfile.TemporaryDirectory(dir=site.records.folder(_UPLOADS)) as scratch:
        folder = Path(scratch, "upload")
        folder.mkdir()
        if visit.text("source") == "form":
            # The form is in the schema's own names and units, so no mapping applies.
            return load_for_prediction(task, _written(visit, _fields(task), folder))
        dataset = site.datasets.find(entry.dataset)
        source = _saved(visit, folder, several=bool(task.image))
        return load_for_prediction(task, source, dataset.reading.mapping if dataset else None)


def _written(visit: Visit, fields: Sequence[Column], folder: Path) -> Path:
    values = [_value(column, visit.text(f"field-{place}")) for place, column in enumerate(fields)]
    if not any(values):
        raise WardsumError("The form is empty.", "Fill in what is known of the patient.")
    with (path := folder / "form.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, quoting=csv.QUOTE_ALL).writerows([[c.name for c in fields], values])
    return path


def _value(column: Column, typed: str) -> str:
    """A level is sent by its place, since the page may have had to spell out its characters."""
    levels = {str(place): level for place, level in enumerate(column.levels)}
    return levels.get(typed, "") if levels else typed.strip()


def _saved(visit: Visit, folder: Path, several: bool) -> Path:
    uploads = [u for u in visit.form.getlist("files") if isinstance(u, UploadFile) and u.filename]
    # A file's name is the browser's word, so only its plain characters are kept.
    names = [re.sub(r"^\W|[^\w .()+-]", "_", (u.filename or "")[-60:]) for u in uploads]
    if not uploads or (len(uploads) > 1 and not several):
        raise WardsumError("Choose a file first.", "Give one table, or any number of scans.")
    if twice := repeated(names):
        raise WardsumError(f"Two files are named {twice[0]}.", "Rename one of them.")
    # A small archive could unpack to gigabytes inside the site's own process.
    if any(name.lower().endswith(".npz") for name in names):
        raise WardsumError("The console does not read .npz files.", "Use `wardsum predict`.")
    for upload, name in zip(uploads, names, strict=True):
        with (folder / name).open("wb") as file:
            shutil.copyfileobj(upload.file, file)
    if not several:
        return folder / names[0]
    from wardsum.data.readers.pixels import is_image

    if others := [name for name in names if not is_image(folder / name)]:
        raise WardsumError(f"{others[0]} is not a scan.", "Give PNG, JPEG, TIFF, DICOM or NIfTI.")
    return folder


def _csv(answers: "pd.DataFrame") -> str:
    safe = answers.map(lambda cell: inert(cell) if isinstance(cell, str) else cell)
    return safe.rename(columns=inert).to_csv(index=False, float_format="%.6g")
