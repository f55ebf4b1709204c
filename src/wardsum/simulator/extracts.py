"""The user's files, of which each simulated site registers its own rows as a real one would."""

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

import numpy as np

from wardsum.data.readers.assembly import Assembly
from wardsum.data.readers.drafting import draft_schema
from wardsum.data.readers.sheet import Sheet
from wardsum.data.schema import Column
from wardsum.data.scratch import chosen_rows
from wardsum.data.table import Table, assembled, concatenated
from wardsum.learning.tensors import Flags


@dataclass(frozen=True)
class Extracts:
    """Files that came without a schema, and the options of `add-dataset` for them."""

    assemblies: Sequence[Assembly]
    patient_id: str | None
    drop: Collection[str]
    keep: Collection[str]

    def registered(self, rows: Flags, agreed: Collection[Column], without: str | None) -> Table:
        """These rows of all the files, under the schema that their site alone would draft.

        The `agreed` columns are declared instead, and the column `without` is left out.
        """
        ends = np.cumsum([whole.sheet.length for whole in self.assemblies])
        own = [
            Assembly(_part(whole.sheet, chosen), None, whole.mapping, self.patient_id, self.drop)
            for whole, chosen in zip(self.assemblies, np.split(rows, ends[:-1]), strict=True)
            if chosen.any()
        ]
        drafted = draft_schema(own, self.keep)
        columns = drafted.by_name() | {column.name: column for column in agreed}
        kept = tuple(column for name, column in columns.items() if name != without)
        schema = drafted.changed(columns=kept)
        return concatenated([assembled(part, schema, declared=False) for part in own])


def _part(sheet: Sheet, chosen: Flags) -> Sheet:
    places = np.flatnonzero(chosen)
    return replace(
        sheet,
        columns={name: cells.take(places) for name, cells in sheet.columns.items()},
        length=len(places),
        notes=[],
        images=None if sheet.images is None else chosen_rows(sheet.images, chosen),
        masks=None if sheet.masks is None else chosen_rows(sheet.masks, chosen),
        depths=None if sheet.depths is None else sheet.depths[places],
        geometries=None,
        image_digests=None if sheet.image_digests is None else sheet.image_digests[places],
        held_out=None if sheet.held_out is None else sheet.held_out[places],
        row_names=sheet.row_names and [sheet.row_names[place] for place in places],
    )
