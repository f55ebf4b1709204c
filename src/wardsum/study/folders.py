"""Files that another party named, and that are written to a disk under those names."""

from collections.abc import Collection
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import Field

MAX_FILES = 200

_PART = r"\w([\w .()+-]*[\w)])?"
_PATH_BYTES = 200
# Syft reads these as its own, in whichever folder they lie.
_SYFTS_OWN = ("syft.pub.yaml", "dataset.yaml", "private_metadata.yaml")

RelativePath = Annotated[str, Field(pattern=rf"^({_PART}/)*{_PART}$", max_length=_PATH_BYTES)]


def require_one_tree(paths: Collection[str], reserved: Collection[str] = ()) -> None:
    """For a validator. Case is ignored, as on Windows and macOS."""
    folded = {PurePosixPath(path.casefold()) for path in paths}
    if len(folded) < len(paths) or any(not folded.isdisjoint(path.parents) for path in folded):
        raise ValueError("two files have the same name")
    for path in folded:
        if path.parts[0] in reserved or not set(path.parts).isdisjoint(_SYFTS_OWN):
            raise ValueError(f"the name {path} is reserved")
        if len(str(path).encode()) > _PATH_BYTES:
            raise ValueError(f"a file's path takes over {_PATH_BYTES} bytes")
