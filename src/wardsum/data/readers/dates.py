"""Columns that a mapping derives from dates. The dates themselves go no further."""

import re
from collections.abc import Callable
from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from wardsum.data.readers.cells import NO_NUMBER, Cells, Mask, among, substituted
from wardsum.data.rows.texts import texts_by_batch
from wardsum.data.rows.words import words_of
from wardsum.data.schema.mapping import ColumnMapping
from wardsum.data.scratch import kept

Days = NDArray[np.datetime64]

_TIME_OF_DAY = r"(?i)[t :]\d\d?:\d\d(:\d\d([.,]\d+)?)? ?([ap]m)? ?(z|utc|[-+]\d\d(:?\d\d)?)?$"
_UNMISTAKABLE = ("%Y-%m-%d", "%Y/%m/%d", "%d%b%Y", "%d-%b-%Y", "%d %b %Y", "%d %B %Y", "%b %d, %Y")
_DAY_ZERO = {"sas": date(1960, 1, 1), "stata": date(1960, 1, 1), "excel": date(1899, 12, 30)}


def derived(
    name: str, rule: ColumnMapping, form: str | None, find: Callable[[str], Cells]
) -> Cells:
    """A cell that is no date comes through as it was typed, so that it is refused by its row."""
    sources = [find(source) for source in rule.date_columns]
    read = {cells.name: _days(cells, form) for cells in sources}
    names = {source: cells.name for source, cells in zip(rule.date_columns, sources, strict=True)}

    def text_of(rows: range) -> pa.Array:
        part = slice(rows.start, rows.stop)

        def days_of(choice: str | date) -> Days:
            if isinstance(choice, date):
                return np.full(len(rows), choice, dtype="datetime64[D]")
            return read[names[choice]][0][part]

        def first_known(choices: tuple[str | date, ...]) -> Days:
            days = days_of(choices[-1])
            for earlier in map(days_of, reversed(choices[:-1])):
                days = np.where(np.isnat(earlier), days, earlier)
            return days

        if span := rule.days or rule.years:
            start, end = map(first_known, span.ends)
            count = (
                (end - start) / np.timedelta64(1, "D") if rule.days else _whole_years(start, end)
            )
            text = pa.array(count, from_pandas=True).cast(pa.int64()).cast(pa.large_string())
        else:
            known = ~np.isnat(first_known(rule.date_columns))
            text = pa.array(np.where(known, "yes", "no"), pa.large_string())
        for cells in sources:
            text = pc.if_else(read[cells.name][1][part], cells.text[part], text)
        return text.fill_null("")

    text = texts_by_batch(text_of, range(len(sources[0])))
    unclear = kept(np.logical_or.reduce([unread for _, unread in read.values()]))
    unit = "days" if rule.days else "years" if rule.years else ""
    return Cells(name, text, sources[0].rows, sources[0].origin, ".", unit, unclear_dates=unclear)


def _days(cells: Cells, form: str | None) -> tuple[Days, Mask]:
    """Each cell's day as it is written, whatever its time zone; and which cells are no date."""
    texts, spread = cells.words.texts, cells.words.spread
    dates = words_of(substituted(texts, _TIME_OF_DAY, ""))
    days = dates.spread(np.array([_day(d, form) for d in dates.texts.to_pylist()], "datetime64[D]"))
    return spread(days), spread(np.isnat(days) & ~among(texts, NO_NUMBER))


def _day(text: str, form: str | None) -> date | None:
    if form in _DAY_ZERO and re.fullmatch(r"-?\d{1,5}(\.\d+)?", text):
        return _DAY_ZERO[form] + timedelta(days=float(text) // 1)
    for pattern in (form, *_UNMISTAKABLE) if form else _UNMISTAKABLE:
        try:
            return datetime.strptime(text, pattern).date()
        except ValueError:
            continue
    return None


def _whole_years(start: Days, end: Days) -> NDArray[np.float64]:
    first, last = (pd.DatetimeIndex(days.astype("datetime64[s]")) for days in (start, end))
    early = last.month * 100 + last.day < first.month * 100 + first.day
    return np.asarray(last.year - first.year - early, dtype=np.float64)
