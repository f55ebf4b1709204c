"""Reading the versioned TOML files that owners write."""

import tomllib
from pathlib import Path
from typing import Any

from wardsum.errors import WardsumError

VERSION = 1
_MAX_FILE_BYTES = 8 << 20


def read_toml(path: Path, what: str, page: str = "data") -> dict[str, Any]:
    try:
        if path.stat().st_size > _MAX_FILE_BYTES:
            raise ValueError(f"it is larger than {_MAX_FILE_BYTES >> 20} MB")
        fields = tomllib.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise WardsumError(
            f"Cannot read the {what} {path}: {error}.",
            f"Give a TOML file saved as UTF-8; docs/{page}.md shows the format.",
        ) from None
    if (version := fields.pop("version", None)) != VERSION:
        raise WardsumError(
            f"The {what} {path} has {'no version' if version is None else f'version {version!r}'}.",
            f"This Wardsum reads files whose first line is `version = {VERSION}`.",
        )
    return fields
