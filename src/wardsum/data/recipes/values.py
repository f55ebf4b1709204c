"""Results of tests, which come as text with a unit and perhaps a sign such as `<`."""

from typing import Any

import pandas as pd

from wardsum.data.schema.kinds import CENSORED


def numbers(values: "pd.Series[Any]") -> "pd.Series[Any]":
    """Of `<5`, the limit."""
    return pd.to_numeric(values.str.replace(CENSORED, "", regex=True), errors="coerce")


def scaled(values: "pd.Series[Any]", factors: "pd.Series[Any]") -> "pd.Series[Any]":
    signs = values.str.extract(f"({CENSORED})")[0].fillna("")
    products = (numbers(values) * factors).map("{:.12g}".format, na_action="ignore").astype("str")
    return values.where(factors == 1, signs + products)


def units(records: pd.DataFrame) -> "pd.Series[Any]":
    """A number without a unit takes that of the others, if they have only one."""
    stated = records["unit"].dropna().unique()
    bare = records["unit"].isna() & numbers(records["value"]).notna()
    return records["unit"].mask(bare, stated[0] if len(stated) == 1 else "").fillna("")
