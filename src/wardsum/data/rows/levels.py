"""The levels that a site does not publish, for a study that lists them.

A table's frame has only the schema's levels, so nothing that is handed the frame can learn of a
rare value. The true text of each row under `other` is kept beside it.
"""

from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa

from wardsum.data.readers.cells import places_among
from wardsum.data.rows.frames import typed
from wardsum.data.schema import Column


def relevelled(
    public: pd.Categorical, unlisted: pd.Categorical | None, own: Column, wanted: Column
) -> Any:
    """A row's level depends on that row and on the two public lists alone."""
    places = {level: place for place, level in enumerate(wanted.levels)}
    other = places.get(wanted.other or "", -1)
    by_level = [places.get(level, other) for level in public.categories]
    codes = np.array([*by_level, -1])[public.codes]
    if unlisted is not None:
        # A level that the site publishes took its rows when the file was read.
        added = [level for level in wanted.levels if level not in own.levels]
        texts = pa.array(unlisted.categories.tolist(), pa.large_string())
        by_text = np.array([*(places[level] for level in added), -1])[places_among(texts, added)]
        found = np.append(by_text, -1)[unlisted.codes]
        codes = np.where(found < 0, codes, found)
    return typed(wanted.levels, codes)
