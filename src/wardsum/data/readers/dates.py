"""Columns that a mapping derives from dates. The dates themselves go no further."""

import re
from collections.abc import Callable
from dataclasses import replace
from datetime import date, datetime, timedelta

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from wardsum.data.readers.cells import NO_NUMBER, Cells, Mask, among
from wardsum.data.schema.mapping import ColumnMapping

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

    def days_of(choice: str | date) -> Days:
        if isinstance(choice, date):
            return np.full(len(sources[0]), choice, dtype="datetime64[D]")
        return read[find(choice).name][0]

    def first_known(choices: tuple[str | date, ...]) -> Days:
        days = days_of(choices[-1])
        for earlier in map(days_of, reversed(choices[:-1])):
            days = np.where(np.isnat(earlier), days, earlier)
        return days

    if span := rule.days or rule.years:
        start, end = map(first_known, span.ends)
        values = (end - start) / np.timedelta64(1, "D") if rule.days else _whole_years(start, end)
        text = pa.array(values, from_pandas=True).cast(pa.int64()).cast(pa.large_string())
    else:
        known = ~np.isnat(first_known(rule.date_columns))
        text = pa.array(np.where(known, "yes", "no"), pa.large_string())
    unclear = np.zeros(len(text), dtype=bool)
    for cells in sources:
        unread = read[cells.name][1]
        text, unclear = pc.if_else(unread, cells.text, text), unclear | unread
    unit = "days" if rule.days else "years" if rule.years else ""
    blank = Cells(name, text.fill_null(""), sources[0].rows, sources[0].origin, ".", unit)
    return replace(blank, unclear_dates=unclear)


def _days(cells: Cells, form: str | None) -> tuple[Days, Mask]:
    """Each cell's day as it is written, whatever its time zone; and which cells are no date."""
    codes, texts = cells.words
    words = pc.replace_substring_regex(texts, _TIME_OF_DAY, "").dictionary_encode()
    days = np.array([_day(text, form) for text in words.dictionary.to_pylist()], "datetime64[D]")
    days = days[words.indices.to_numpy()]
    return days[codes], (np.isnat(days) & ~among(texts, NO_NUMBER))[codes]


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
