"""Reading the patients that a clinician uploads. The files are gone before any model runs."""

import re
import shutil
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from starlette.datastructures import UploadFile

from wardsum.data.schema import Mapping, repeated
from wardsum.data.scratch import scratch_in
from wardsum.datasite.site import Site
from wardsum.datasite.store.records import UPLOADS
from wardsum.errors import WardsumError
from wardsum.learning.task import Task
from wardsum.text import visible
from wardsum.web.pages import Visit

if TYPE_CHECKING:
    from wardsum.data.cases import Cases

_LONGEST_NAME = 255


def uploaded_cases(
    site: Site, visit: Visit, task: Task, mapping: Mapping | None, usual_id: str | None
) -> "Cases":
    """Each file goes by the name that the clinician knows, and never by its path here."""
    import numpy as np

    from wardsum.learning.answers import cases_of

    uploads = [u for u in visit.form.getlist("files") if isinstance(u, UploadFile) and u.filename]
    names = _names(uploads, several=bool(task.image))
    with tempfile.TemporaryDirectory(dir=site.records.folder(UPLOADS)) as scratch:
        for upload, stored in zip(uploads, names, strict=True):
            with Path(scratch, stored).open("wb") as file:
                shutil.copyfileobj(upload.file, file)

        def as_known(text: str) -> str:
            text = text.replace(f"{scratch}/", "").replace(scratch, "The upload")
            return re.sub("|".join(map(re.escape, names)), lambda m: visible(names[m[0]]), text)

        try:
            source = _scans(Path(scratch)) if task.image else Path(scratch, *names)
            with scratch_in(site.records.scratch):
                cases = cases_of(task, source, mapping, usual_id=usual_id)
        except WardsumError as error:
            raise WardsumError(as_known(error.cause), as_known(error.remedy)) from None
    table = replace(cases.table, notes=tuple(map(as_known, cases.table.notes)))
    if table.row_names is not None:
        table = replace(table, row_names=np.array([*map(as_known, table.row_names)], object))
        cases = replace(cases, row_faults=np.array([*map(as_known, cases.row_faults)], object))
    return replace(cases, table=table)


def _names(uploads: list[UploadFile], several: bool) -> dict[str, str]:
    """Each file's name, by the one that it is stored under. Only its ending is trusted."""
    given = [upload.filename or "" for upload in uploads]
    if not given or (len(given) > 1 and not several):
        raise WardsumError("Choose a file first.", "Give one table, or any number of scans.")
    if max(map(len, given)) > _LONGEST_NAME:
        raise WardsumError("A file's name is too long.", f"Use {_LONGEST_NAME} characters at most.")
    if twice := repeated(given):
        raise WardsumError(f"Two files are named {twice[0]}.", "Rename one of them.")
    # A small archive could unpack to gigabytes inside the site's own process.
    if any(name.lower().endswith(".npz") for name in given):
        raise WardsumError("The console does not read .npz files.", "Use `wardsum predict`.")
    endings = (re.findall(r"(?:\.[A-Za-z0-9]{1,10}){0,2}\Z", name)[0] for name in given)
    return {
        f"upload-{number:04}{ending}": name
        for number, (ending, name) in enumerate(zip(endings, given, strict=True))
    }


def _scans(folder: Path) -> Path:
    from wardsum.data.readers.pixels import is_image

    if others := [path.name for path in sorted(folder.iterdir()) if not is_image(path)]:
        raise WardsumError(f"{others[0]} is not a scan.", "Give PNG, JPEG, TIFF, DICOM or NIfTI.")
    return folder
