"""REDCap exports, which spread one record over a row for each event and repeated form."""

import re
from dataclasses import replace

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from wardsum.data.readers.cells import MISSING, Cells, Mask, among, either
from wardsum.data.readers.sheet import Sheet
from wardsum.data.schema import Mapping, find_name, listed
from wardsum.data.scratch import kept
from wardsum.errors import WardsumError

Places = NDArray[np.intp]

# As a raw export names them, and as one with labels does.
_EVENT = ("redcap_event_name", "Event Name")
_INSTRUMENT = ("redcap_repeat_instrument", "Repeat Instrument")
_INSTANCE = ("redcap_repeat_instance", "Repeat Instance")
_ACCESS_GROUP = ("redcap_data_access_group", "Data Access Group")
_FORM_STATUS = re.compile(r"\w+_complete|Complete\?.*")
_STATUSES = ("incomplete", "unverified", "complete")  # 0, 1 and 2 in a raw export


def as_redcap(sheet: Sheet, mapping: Mapping) -> Sheet:
    """Any other sheet comes back as it is."""
    if bookkeeping := _bookkeeping(sheet):
        sheet = replace(sheet, bookkeeping=bookkeeping)
    return _joined_by_record(sheet, mapping)


def _bookkeeping(sheet: Sheet) -> frozenset[str]:
    statuses = [name for name, cells in sheet.columns.items() if _is_form_status(cells)]
    group = _column(sheet, _ACCESS_GROUP)
    # A project without events, repeats or groups exports no column named after REDCap.
    is_export = group or _column(sheet, (*_EVENT, *_INSTRUMENT, "record_id")) or len(statuses) > 1
    return frozenset([*statuses, *([group.name] if group else [])] if is_export else [])


def _is_form_status(cells: Cells) -> bool:
    """A question such as `chemo_complete` has 1 for yes, and no 2."""
    if not _FORM_STATUS.fullmatch(cells.name):
        return False
    numbers = cells.word_numbers
    is_status = np.isin(numbers, (0, 1, 2)) | among(cells.words.texts, (*_STATUSES, *MISSING))
    return bool(is_status.all()) and (2 in numbers or 1 not in numbers)


def _joined_by_record(sheet: Sheet, mapping: Mapping) -> Sheet:
    event, instrument, instance = (_column(sheet, n) for n in (_EVENT, _INSTRUMENT, _INSTANCE))
    if not (instrument and instance) and not find_name(_EVENT[0], sheet.columns):
        return sheet
    markers = [cells.name for cells in (event, instrument, instance) if cells]
    names = list(sheet.columns)
    if (first_marker := min(map(names.index, markers))) == 0:
        raise WardsumError(
            f"{sheet.origin} looks like a REDCap export, but has no record id before "
            f"{listed(names[:1])}.",
            "Export it again with the record id.",
        )
    record = sheet.columns[names[first_marker - 1]]
    # A row without a record stands alone, and is refused later as having no patient id.
    records = pd.factorize(np.where(_filled(record), _codes(record), -1 - np.arange(len(record))))[
        0
    ]
    turns = np.nan_to_num(instance.numbers.values) if instance else np.zeros(sheet.length)
    events = _codes(event) if event else np.zeros(sheet.length, np.intp)
    order = np.lexsort((turns, _event_order(events, records), records))
    fields = {name: cells for name, cells in sheet.columns.items() if name not in markers}
    varying = [name for name, cells in fields.items() if _varies(cells, records)]
    if varying and not mapping.repeats:
        raise WardsumError(
            f"In {sheet.origin}, a REDCap record has several values of {listed(varying)}.",
            'Give repeats = "first" or "last" in a mapping file for one row a record, '
            'or "each" for one row a repeat.',
        )
    order = order[::-1] if mapping.repeats == "last" else order
    rows = np.unique(records, return_index=True)[1]
    own: list[str] = []  # the columns that each repeat has for itself
    if varying and mapping.repeats == "each":
        forms = _codes(instrument) if instrument else np.zeros(sheet.length, np.intp)
        repeating = np.logical_or.reduce([_filled(fields[name]) for name in varying])
        if len(np.unique(forms[repeating])) > 1:
            raise WardsumError(
                f"In {sheet.origin}, {listed(varying)} repeat in different instruments, "
                "so their rows cannot be paired.",
                'Export one repeating instrument, or give repeats = "first" or "last".',
            )
        occasions = forms * (events.max() + 1) + events
        repeating = np.isin(occasions, occasions[repeating])
        rows = np.union1d(
            np.flatnonzero(repeating), rows[~np.isin(records[rows], records[repeating])]
        )
        own = [
            name
            for name, cells in fields.items()
            if name in varying or _is_asked_again(_filled(cells) & repeating, turns, events)
        ]
        own += markers
    columns = {
        name: cells.take(rows) if name in own else _spread(cells, records, order, rows)
        for name, cells in sheet.columns.items()
        if name in own or name in fields
    }
    notes = [*sheet.notes, f"Joined the REDCap rows of each {listed([record.name])}."]
    return replace(sheet, columns=columns, length=len(rows), notes=notes, patient_id=record.name)


def _column(sheet: Sheet, spellings: tuple[str, ...]) -> Cells | None:
    found = (find_name(name, sheet.columns) for name in spellings)
    return next((sheet.columns[name] for name in found if name), None)


def _codes(cells: Cells) -> Places:
    return cells.words.codes.astype(np.intp)


def _filled(cells: Cells) -> Mask:
    return ~among(cells.words.texts, MISSING)[cells.words.codes]


def _event_order(events: Places, records: Places) -> Places:
    """REDCap writes a record's events in the order of time, and its repeated forms after them."""
    firsts = pd.Series(np.arange(len(events))).groupby([records, events]).transform("min")
    return firsts.to_numpy(dtype=np.intp)


def _varies(cells: Cells, records: Places) -> bool:
    filled = _filled(cells)
    pairs = pd.unique(records[filled] * len(cells) + _codes(cells)[filled])
    return len(pairs) > len(pd.unique(records[filled]))


def _is_asked_again(filled: Mask, turns: NDArray[np.float64], events: Places) -> bool:
    return bool(turns[filled].any()) or len(np.unique(events[filled])) > 1


def _spread(cells: Cells, records: Places, order: Places, rows: Places) -> Cells:
    """Each of `rows` gets its record's first filled cell in `order`."""
    filled = order[_filled(cells)[order]]
    holders, firsts = np.unique(records[filled], return_index=True)
    places = np.full(records.max() + 1, -1)
    places[holders] = filled[firsts]
    chosen = places[records[rows]]
    text = either(chosen < 0, "", cells.take(np.maximum(chosen, 0)).text)
    return replace(cells, text=text, rows=kept(cells.rows[rows]))
