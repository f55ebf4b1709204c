"""An owner's uploads, as files that last for one block. No text of a form becomes a path."""

import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from starlette.datastructures import UploadFile

from wardsum.datasite.site import Site
from wardsum.datasite.store.records import UPLOADS
from wardsum.errors import WardsumError
from wardsum.web.pages import Visit

_NAME_BYTES = 255


class Received:
    def __init__(self, visit: Visit, scratch: Path) -> None:
        self._form, self._scratch = visit.form, scratch

    def optional(self, field: str) -> Path | None:
        """The field's one file, or the folder of its several."""
        given = [u for u in self._form.getlist(field) if isinstance(u, UploadFile) and u.filename]
        (folder := self._scratch / field / "upload").mkdir(parents=True)
        paths = [_store(upload, folder) for upload in given]
        return folder if len(paths) > 1 else next(iter(paths), None)

    def required(self, field: str) -> Path:
        if path := self.optional(field):
            return path
        raise WardsumError("Choose a file first.", "Nothing was changed.")


@contextmanager
def received(site: Site, visit: Visit) -> Iterator[Received]:
    """An error names each file as its owner does."""
    with tempfile.TemporaryDirectory(dir=site.records.folder(UPLOADS)) as scratch:
        try:
            yield Received(visit, Path(scratch))
        except WardsumError as error:
            ours = re.compile(rf"{re.escape(scratch)}/\w+/(upload/)?")
            raise WardsumError(ours.sub("", error.cause), ours.sub("", error.remedy)) from None


def _store(upload: UploadFile, folder: Path) -> Path:
    """Recipes and labels find files by name, so a name is kept as it is, or refused."""
    name = upload.filename or ""
    plain = name.isprintable() and not re.search(r"^\.|[/\\]", name)
    if not plain or len(name.encode()) > _NAME_BYTES:
        raise WardsumError(f"{name[:100]!r} is not a plain file name.", "Rename the file.")
    # A small archive could unpack to gigabytes inside the site's own process.
    if name.lower().endswith(".npz"):
        raise WardsumError(
            "The console does not read .npz files.", "Use `wardsum site add-dataset`."
        )
    if (path := folder / name).exists():
        raise WardsumError(f"Two files are named {name}.", "Rename one of them.")
    with path.open("wb") as file:
        shutil.copyfileobj(upload.file, file)
    return path
