"""Choosing the reader for whatever a user names as data."""

import re
from collections.abc import Collection
from pathlib import Path

from wardsum.data.readers import read_file, read_query
from wardsum.data.schema import ImageShape, Mapping
from wardsum.data.sheet import Sheet


def read_source(
    source: Path | str,
    mapping: Mapping,
    expected: Collection[str] = (),
    *,
    image: ImageShape | None = None,
    labels: Path | None = None,
    query: str | None = None,
    recipe: str | None = None,
) -> Sheet:
    if re.match(r"[\w+]+://", str(source)):
        return read_query(str(source), query, mapping)
    return read_file(Path(source), mapping, expected)
