"""Telling identifiers, row numbers and dates from measurements."""

import re

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from wardsum.data.distinct import count_distinct
from wardsum.data.readers.cells import (
    MISSING,
    ROUNDED,
    Cells,
    Floats,
    Mask,
    among,
    is_fractional,
    matches,
    tidy,
)
from wardsum.data.rows.texts import Texts, as_pandas, contiguous, joined, texts_by_batch
from wardsum.data.rows.words import words_of
from wardsum.errors import WardsumError

_PERSON = r"(patient|pat|pt|subject|subj|person|participant|member|record|case|encounter|nhs)"
_NUMBER = r"(id|identifier|no|nr|nbr|num|number|key|code)"
_PATIENT = rf"^(id|pid|mrn|patient|subject|{_PERSON} ?{_NUMBER}|(.* )?{_PERSON} ?(id|nbr))$"
_FILED = r"(id|study|sample|specimen|chart|account|registration|medical record|insurance)"
# Stored row digests leave these columns out, so a further name belongs in _BY_MORE_NAMES.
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
_SOMEONE = r"(patient|pat|pt|subject|subj|person|participant|member|donor|client|individual|mother)"
_ONE_PERSON = (
    rf"^(.* )?({_SOMEONE} ?(id|ids|identifier|nbr|uid|uuid|guid|hash|pseudonym)|mrn|ssn|empi|pid"
    r"|(u ?)?subj ?id|pseudonym|pseudo ?id|ptid|medical record (no|nr|num|number))"
    r"( ?\d| hash(ed)?)?$"
    rf"|^({_SOMEONE}|nhs|chi|hospital) ?(no|nr|num|number|key)$|^{_SOMEONE}( code)?$"
    rf"|^id ?(of )?{_SOMEONE}$|^(patient|subject|full) ?name$"
)
_OTHERS = r"(consultant|surgeon|physician|doctor|clinician|gp|nurse|kin|mother|father|guardian)"
_BY_MORE_NAMES = {
    "an identifier": _ONE_PERSON
    + r"|\b(initials|(first|last|sur|fore|patient) ?name|redcap survey)\b"
    + rf"|\b{_OTHERS}( s)? ?name$|^name of {_OTHERS}$|^next of kin$",
    "a date": r"\b(dttm|dtm|dtc|born)$|^[a-z]{2,7}dtc$|^(brth|birth|death|dth|rand|trt[se])dtm?$"
    r"|^(admit|disch|death|chart)time$|[a-z]{3}(?<!candi)(?<!vali)(?<!exu)(?<!transu)date$",
}
_ROLE = (
    rf"({_OTHERS}|operator|an(a)?esthetist|\w+ologist|\w*therapist|\w+iatri(st|cian)|obstetrician"
    r"|midwife|registrar|attending|practitioner|pharmacist|\w+ographer|technician|provider"
    r"|prescriber|referrer|investigator|assessor|examiner|interviewer|reviewer|rater|author"
    r"|assistant|carer|caregiver|nok|emergency contact|user ?name)"
)
_DONE_BY = (
    r"(entered|recorded|created|updated|modified|completed|collected|signed|checked|verified"
    r"|reviewed|approved|authori[sz]ed|reported|requested|ordered|prescribed|referred|admitted"
    r"|discharged|assessed|examined|performed|operated|consented|seen|done|taken) ?by"
)
_WHO = rf"\b({_ROLE}s?|{_DONE_BY})( in charge| on call| name)?( ?\d)?$"
# As in "grade of surgeon". An insurance provider is no person.
_NOT_WHO = r"\b(grade|type|sex|gender|special(i)?ty|seniority|role) of\b|\binsurance\b"
_PLAIN_ANSWERS = ("yes", "no", "y", "n", "true", "false", "unknown", *MISSING)
_PERSON_PREFIX = r"(?i)^(p|pt|pat|patient|subj|subject|participant|id|case|mrn)[-_ #]?\d+$"
_HASH = r"(?i)^[0-9a-f]{8}-?([0-9a-f]{4}-?){1,}[0-9a-f]{4,}$"
_NAME_OR_ADDRESS = (
    r"^(Dr|Prof|Professor|Mr|Mrs|Ms|Miss)\.? \p{Lu}"  # MR and MS are diagnoses
    r"|\b\d+\pL?,? (\pL+ ){1,3}(?i:road|rd|street|avenue|ave|lane|boulevard|blvd)\b"
    r"|^[A-Z]{1,2}\d[A-Z\d]? \d[A-Z]{2}$"  # a British postcode
    r"|\w@[\w-]+\.\pL{2}"
)
_CLINICAL = r"\b(icd\d*|dx|diag\w*|drug|atc|drg|proc\w*|topography|morphology|concept|code|type)\b"
_MANY_IDS = 10
_ENOUGH_TO_TELL = 20
_SPREADSHEET_DAYS = (32_874, 51_136)  # 1990 to 2040


def _words(name: str) -> str:
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name))).lower()


def identifying_name(name: str) -> str | None:
    """What a column holds, if its name alone says that it is no measurement."""
    words, rules = _words(name), (*_BY_NAME.items(), *_BY_MORE_NAMES.items())
    return next((what for what, pattern in rules if re.search(pattern, words)), None)


def is_described_as_identifier(cells: Cells) -> bool:
    """As `v3` labelled "Surname" is."""
    return identifying_name(_short_description(cells)) == "an identifier"


def _short_description(cells: Cells) -> str:
    """A longer label may only mention an address, a telephone or a doctor."""
    return cells.description if len(cells.description.split()) <= 3 else ""


def says_who(cells: Cells, name: str) -> bool:
    """Text under a role, such as `surgeon`: nothing else tells a bare surname from a diagnosis."""
    headings = map(_words, (name, _short_description(cells)))
    is_role = any(re.search(_WHO, words) and not re.search(_NOT_WHO, words) for words in headings)
    return is_role and not among(cells.words.texts, _PLAIN_ANSWERS).all()


def names_and_addresses(cells: Cells) -> Mask:
    """Which of its words are one. Many patients may share a doctor, or a care home."""
    return matches(cells.words.texts, _NAME_OR_ADDRESS)


def is_left_out_of_digests(name: str) -> bool:
    return any(re.search(pattern, _words(name)) for pattern in _BY_NAME.values())


def holds_patient_ids(name: str) -> bool:
    return bool(re.search(_PATIENT, _words(name))) or names_one_person(name)


def names_one_person(name: str) -> bool:
    """Unlike `id` or `record_id`, which may number visits."""
    return bool(re.search(_ONE_PERSON, _words(name)))


def labels_individuals(cells: Cells) -> bool:
    """Many values with a few rows each, under a name like `donor_id` or written like TRIAL-007."""
    words = _words(cells.name)
    if re.search(_CLINICAL, words):
        return False
    named = bool(re.search(r"\b(id|uid|identifier)$", words))
    if not named and not cells.numbers.strays.any():
        return False
    texts = cells.words.texts
    known = ~among(texts, MISSING)
    rows = cells.words.counts()[known]
    if len(rows) < _MANY_IDS or 4 * rows.max() > rows.sum():
        return False
    sample = texts.take(np.flatnonzero(known)[:1000])
    if named or matches(sample, _PERSON_PREFIX).mean() > 0.9 or matches(sample, _HASH).mean() > 0.9:
        return True
    if cells.word_is_date.any():
        return False
    # One shape with a letter and a long number, or three parts as in 01-701-1015.
    serial = sample.filter(matches(sample, r"^\pL.*\d{3}|^\d+-\d+-\d{3,}$"))
    shapes = pc.replace_substring_regex(serial, r"\d+", "0").value_counts().field("counts")
    return bool(len(serial) and shapes.to_numpy().max() > 0.9 * len(sample))


def repeats(cells: Cells) -> bool:
    """Whether two rows have one id. Empty cells are no id."""
    codes, texts = cells.words
    ids = words_of(texts_by_batch(normalised_ids, texts)).codes[
        codes[~among(texts, MISSING)[codes]]
    ]
    return count_distinct(ids) < len(ids)


def names_codes(name: str) -> bool:
    """Numbers under such a name stand for things, and are not amounts."""
    systems = r"icd ?\d*( cm)?|snomed( ct)?|drg|cpt|ndc|rxnorm|rxcui"
    pattern = rf"\b(id|nbr|(code|{systems})( ?\d+)?)$|^((dx|diag) ?\d+|label)$"
    return bool(re.search(pattern, _words(name)))


def _whole(values: Floats) -> Floats | None:
    if is_fractional(values).any():
        return None
    values = values[~np.isnan(values)]
    return values if len(values) >= _ENOUGH_TO_TELL else None


def counts_rows(cells: Cells) -> bool:
    """Whole numbers that rise down the file, or that nearly fill their range once each."""
    if 5 <= len(cells) < _ENOUGH_TO_TELL:  # a short file must count exactly
        steps = cells.numbers.values - np.arange(len(cells))
        return bool((steps == 0).all() or (steps == 1).all())
    if (values := _whole(cells.numbers.values)) is None or len(values) < 0.95 * len(cells):
        return False
    if np.ptp(values) < 0.9 * len(values):
        return False
    dense = np.ptp(values) < 1.25 * len(values) and count_distinct(values) >= 0.98 * len(values)
    return bool(dense or (values[1:] > values[:-1]).all())


def identifying_numbers(cells: Cells, name: str) -> str | None:
    # SAS and Stata count days from 1960. A small "DT" is a deceleration time.
    if re.search(r"\bdt$|^dt ", _words(name)) and (np.abs(cells.numbers.values) > 2_000).any():
        return "a date"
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
    if long and count_distinct(values) >= 0.98 * len(values):
        return "an identifier"
    return None


def normalise_patient_ids(ids: list[str]) -> list[str]:
    """Spelled as in `Table.patient_ids`, for comparing a list such as the opt-outs."""
    return list(normalised_ids(pa.array(map(tidy, ids), pa.string())).to_pylist())


def normalised_ids(texts: pa.Array) -> pa.Array:
    # A spreadsheet turns 007 into 7, and pandas into 7.0: all three are one patient.
    lowered = pc.utf8_lower(texts)
    if not matches(lowered, r"^0|\.0*$").any():  # Looking is much quicker than replacing.
        return lowered
    return pc.replace_substring_regex(lowered, r"^0*(\d+?)(\.0*)?$", r"\1")


def patient_ids(cells: Cells) -> Texts:
    codes, texts = cells.words
    if (blank := among(texts, MISSING)[codes]).any():
        raise WardsumError(
            f"A patient id is missing in {cells.first(blank)}.",
            "Privacy is kept for each patient, so fill in the id or remove the row.",
        )
    if (rounded := matches(texts, ROUNDED)[codes]).any():
        raise WardsumError(
            f"A spreadsheet has rounded the patient id in {cells.first(rounded)}.",
            "Export the table again with that column formatted as text.",
        )
    grouped = matches(texts, r"^[1-9]\d{0,2}([,'\x{2019} ]\d{3})+$")
    # Some countries write their ids as 123 456 789. Beside 123456789, it is a spreadsheet's doing.
    if (in_threes := matches(texts, r"^\d{3}( \d{3}){2,}$")).any():
        ungrouped = texts_by_batch(lambda part: pc.replace_substring(part, " ", ""), texts)
        both = words_of(joined([texts, ungrouped])).codes
        grouped &= ~in_threes | (both[len(texts) :] <= both[: len(texts)].max())
    if matches(texts, r"^[1-9]\d{0,2}\.(\d\d[1-9]|\d[1-9]0|[1-9]00)$").any():
        grouped |= matches(texts, r"^\d+\.000$")  # beside 4.001, 4.000 is not patient 4
    if grouped.any():
        raise WardsumError(
            f"A spreadsheet has put a thousands mark in the id in {cells.first(grouped[codes])}.",
            "Export the table again with that column formatted as text.",
        )
    return as_pandas(contiguous(cells.words.spelled(texts_by_batch(normalised_ids, texts))))
