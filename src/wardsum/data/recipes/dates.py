"""Dates as exports write them, some only to the month or year."""

from typing import Any

import pandas as pd

from wardsum.data.schema import listed
from wardsum.errors import WardsumError

OLDEST = 90  # older patients are few enough to be recognised


def first_days(texts: "pd.Series[Any]") -> "pd.Series[Any]":
    """The day as written, in the hospital's own time; a month or year counts from its start."""
    dates = texts.astype("str").str.replace(r"[T ].*", "", regex=True)
    return _parsed(dates).astype("datetime64[s]")


def last_days(texts: "pd.Series[Any]") -> "pd.Series[Any]":
    """The last day that each text can mean."""
    days, lengths = first_days(texts), texts.astype("str").str.len()
    for length, end in ((len("2024"), pd.offsets.YearEnd), (len("2024-01"), pd.offsets.MonthEnd)):
        days = days.mask(lengths == length, days + end(0))
    return days


def instants(texts: "pd.Series[Any]") -> "pd.Series[Any]":
    """In one time zone, to put records in order."""
    return _parsed(texts.astype("str").str.replace(r"(:\d\d):60", r"\1:59", regex=True))


def _parsed(texts: "pd.Series[Any]") -> "pd.Series[Any]":
    try:
        return pd.to_datetime(texts, format="ISO8601", utc=True).dt.tz_localize(None)
    except ValueError:
        raise WardsumError(
            f"The dates in {listed([texts.name])} are not written like 2024-01-31.",
            "Give the files as they were exported; a spreadsheet rewrites dates when it saves.",
        ) from None


def age_in_years(born: "pd.Series[Any]", then: "pd.Series[Any]") -> "pd.Series[Any]":
    early = then.dt.month * 100 + then.dt.day < born.dt.month * 100 + born.dt.day
    years: pd.Series[Any] = then.dt.year - born.dt.year - early
    return years.clip(lower=0)
