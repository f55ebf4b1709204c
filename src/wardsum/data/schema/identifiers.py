"""Telling identifiers, row numbers and dates from measurements."""

import re

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from wardsum.data.readers.cells import MISSING, Cells, Floats, among, matches, tidy
from wardsum.errors import WardsumError

_PERSON = r"(patient|pat|pt|subject|subj|person|participant|member|record|case|encounter|nhs)"
_NUMBER = r"(id|identifier|no|nr|nbr|num|number|key|code)"
_PATIENT = rf"^(id|pid|mrn|patient|subject|{_PERSON} ?{_NUMBER}|(.* )?{_PERSON} ?(id|nbr))$"
_FILED = r"(id|study|sample|specimen|chart|account|registration|medical record|insurance)"
_BY_NAME = {
    "a row number": r"^(unnamed( \d+)?|row|(row|line|serial|s|sl) ?(id|no|nr|num|number)|index"
    r"( level \d+)?|idx|nr|)$",
    "an identifier": _PATIENT
    + r"|\b(mrn|ssn|uuid|guid|passport|accession|e ?mail|(tele)?phone|address|zip ?(code)?"
    r"|post(al)? ?code|surname|latitude|longitude)\b|^(lat|lon|first|middle|last|maiden)$"
    rf"|^({_FILED}|hospital)( code)? ?(no|nr|num|number)$"
    rf"|^({_FILED}|visit|hadm|admission|(icu ?)?stay|episode) ?id$"
    rf"|^((first|middle|last|full|given|family|maiden|{_PERSON}) ?)?name$",
    "a date": r"\b(dob|dod|(birth|death)? ?date|datetime|timestamp|birthday)$|^date\b",
}
_ENOUGH_TO_TELL = 20
_SPREADSHEET_DAYS = (32_874, 51_136)  # 1990 to 2040


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def identifying_name(name: str) -> str | None:
    """What a column holds, if its name alone says that it is no measurement."""
    words = _words(name)
    return next((what for what, pattern in _BY_NAME.items() if re.search(pattern, words)), None)


def holds_patient_ids(name: str) -> bool:
    return bool(re.search(_PATIENT, _words(name)))


def names_codes(name: str) -> bool:
    """Numbers under such a name stand for things, and are not amounts."""
    return bool(re.search(r"\b(id|code|nbr|icd ?\d*)$|^label$", _words(name)))


def _whole(values: Floats) -> Floats | None:
    values = values[~np.isnan(values)]
    return values if len(values) >= _ENOUGH_TO_TELL and (values == values.round()).all() else None


def counts_rows(cells: Cells) -> bool:
    """Whole numbers that rise down the file, or that nearly fill their range once each."""
    if 5 <= len(cells) < _ENOUGH_TO_TELL:  # a short file must count exactly
        steps = cells.numbers.values - np.arange(len(cells))
        return bool((steps == 0).all() or (steps == 1).all())
    if (values := _whole(cells.numbers.values)) is None or len(values) < 0.95 * len(cells):
        return False
    if np.ptp(values) < 0.9 * len(values):
        return False
    dense = np.ptp(values) < 1.25 * len(values) and len(pd.unique(values)) >= 0.98 * len(values)
    return bool(dense or (np.diff(values) > 0).all())


def identifying_numbers(cells: Cells) -> str | None:
    if counts_rows(cells):
        return "a row number"
    if (values := _whole(cells.numbers.values)) is None:
        return None
    low, high = values.min(), values.max()
    if _SPREADSHEET_DAYS[0] <= low < high <= _SPREADSHEET_DAYS[1] and (values % 10).any():
        return "a date, as a spreadsheet's day number"
    if low >= 1900_01_01 and high <= 2100_12_31 and (values % 10_000 <= 12_31).all():
        return "a date"
    long = (low >= 1e6 and high < 10 * low) or (high >= 1e9 and high < 5 * np.median(values))
    if long and len(pd.unique(values)) >= 0.98 * len(values):
        return "an identifier"
    return None


def normalise_patient_ids(ids: list[str]) -> list[str]:
    """Spelled as in `Table.patient_ids`, for comparing a list such as the opt-outs."""
    return list(_normalised(pa.array(map(tidy, ids), pa.string())).to_pylist())


def _normalised(texts: pa.Array) -> pa.Array:
    # A spreadsheet turns 007 into 7, and pandas into 7.0: all three are one patient.
    return pc.replace_substring_regex(pc.utf8_lower(texts), r"^0*(\d+?)(\.0*)?$", r"\1")


def patient_ids(cells: Cells) -> NDArray[np.object_]:
    codes, texts = cells.words
    if (blank := among(texts, MISSING)[codes]).any():
        raise WardsumError(
            f"A patient id is missing in {cells.first(blank)}.",
            "Privacy is kept for each patient, so fill in the id or remove the row.",
        )
    if (rounded := matches(texts, r"^\d[.,]\d+[eE]\+\d+$")[codes]).any():
        raise WardsumError(
            f"A spreadsheet has rounded the patient id in {cells.first(rounded)}.",
            "Export the table again with that column formatted as text.",
        )
    return np.asarray(_normalised(texts).to_numpy(zero_copy_only=False), dtype=object)[codes]
