"""Files that another party named, and that are written to a disk under those names."""

import re
from collections.abc import Collection
from pathlib import PurePosixPath
from typing import Annotated

from pydantic import Field

MAX_FILES = 200

_PART = r"\w([\w .()+-]*[\w)])?"
_PATH_BYTES = 200
# Syft reads these as its own, in whichever folder they lie.
_SYFTS_OWN = ("syft.pub.yaml", "dataset.yaml", "private_metadata.yaml")
# On Windows these are devices, in any folder and with any ending.
_DEVICE = re.compile(r"(con|prn|aux|nul|(com|lpt)[1-9]) *(\..*)?")

RelativePath = Annotated[str, Field(pattern=rf"^({_PART}/)*{_PART}$", max_length=_PATH_BYTES)]


def require_one_tree(paths: Collection[str], reserved: Collection[str] = ()) -> None:
    """For a validator. Case is ignored, and so are dots and spaces at the end, as on Windows."""
    folded = {PurePosixPath(path.casefold().rstrip(". ")) for path in paths}
    if len(folded) < len(paths) or any(not folded.isdisjoint(path.parents) for path in folded):
        raise ValueError("two files have the same name")
    for path in folded:
        if path.parts[0] in reserved:
            raise ValueError(f"the name {path} is reserved")
        for part in path.parts:
            if part in _SYFTS_OWN:
                raise ValueError(f"the name {part} is reserved for Syft's own files")
            if _DEVICE.fullmatch(part):
                raise ValueError(f"the name {part} is reserved for a device on Windows")
        if len(str(path).encode()) > _PATH_BYTES:
            raise ValueError(f"a file's path takes over {_PATH_BYTES} bytes")
