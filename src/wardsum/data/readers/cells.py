"""One column of a file as it was typed, and the numbers and words in it.

A column may be larger than memory. So its texts are worked on in batches, and what outlasts the
work on one column is `kept`.
"""

import re
import unicodedata
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from wardsum.data.rows.texts import contiguous, texts_by_batch
from wardsum.data.rows.words import Words, words_of
from wardsum.data.schema import listed
from wardsum.data.scratch import by_batch, kept
from wardsum.text import visible

Mask = NDArray[np.bool_]
Floats = NDArray[np.float64]

# "None" and "unknown" are answers in a category, and gaps only among numbers.
MISSING = ("", "?", "na", "n/a", "nan", "null", "<na>", "#n/a", "#div/0!", "#value!", "#ref!")
NO_NUMBER = (*MISSING, "none", "unknown", "missing", "-", "--", ".", "#num!", "#name?", "#null!")
_COMMON_GAPS = pa.array([form(word) for word in NO_NUMBER for form in (str, str.upper, str.title)])

DOUBTFUL = "?"
ROUNDED = r"^\d[.,]\d+[eE]\+\d\d$"  # as a spreadsheet writes a long id or code

_EXPONENT = r"([eE][-+]?\d+)?$"
_NUMBER = {
    ".": r"^[-+]?((\d+|[1-9]\d{0,2}([, ']\d{3})+)(\.\d*)?|\.\d+)" + _EXPONENT,
    ",": r"^[-+]?((\d+|[1-9]\d{0,2}([. ']\d{3})+)(,\d*)?|,\d+)" + _EXPONENT,
}
_UNCLEAR = {None: ",", DOUBTFUL: "[.,]"}
_MONTH = "(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_DATE = (
    r"(?i)^(\d{4}[-/.]\d\d?[-/.]\d\d?|\d\d?[-/.]\d\d?[-/.](\d\d|\d{4})|\d{4}-\d\d|\d\d?:\d\d(:\d\d)?"
    rf"|(\d\d?[-./ ]+)?{_MONTH}[-.,/ ]+(\d\d?,? )?\d{{2,4}}|\d\d?{_MONTH}(\d\d|\d{{4}})(:\d.*)?"
    r"|\d\d?/\d{4}|\d{4}年\d\d?月\d\d?日)([t ]\d.*)?$"
)


def tidy(text: str) -> str:
    """Without stray spacing, control characters, or the quote that guards a spreadsheet."""
    text = re.sub(r"\x1b\[[\d;]*m|[\x00-\x08\x0e-\x1b\x7f\ufeff\u200b]", "", text)
    return re.sub(r"^'(?=[-=+@])", "", " ".join(unicodedata.normalize("NFC", text).split()))


def matches(texts: pa.Array, pattern: str) -> Mask:
    return _mask(pc.match_substring_regex(texts, pattern))


def among(texts: pa.Array, words: Sequence[str]) -> Mask:
    lowered = pc.utf8_lower(pa.array(words, pa.string()))
    return by_batch(lambda part: _mask(pc.is_in(pc.utf8_lower(part), lowered)), texts)


def substituted(texts: pa.Array, pattern: str, replacement: str) -> pa.ChunkedArray:
    return texts_by_batch(
        lambda part: pc.replace_substring_regex(part, pattern, replacement), texts
    )


def either(chosen: Mask, then: pa.Array | str | None, otherwise: pa.Array) -> pa.ChunkedArray:
    if then is None or isinstance(then, str):
        return texts_by_batch(lambda flags, rest: pc.if_else(flags, then, rest), chosen, otherwise)
    return texts_by_batch(pc.if_else, chosen, then, otherwise)


def folded(texts: pa.Array) -> pa.Array:
    """The same for "Yes", "yes." and their full-width forms, which are one level."""
    lowered = pc.utf8_lower(pc.utf8_normalize(texts, "NFKC"))
    return pc.replace_substring_regex(lowered, r"(\pL)\.$", r"\1")


def places_among(texts: pa.Array, levels: Sequence[str]) -> NDArray[np.intp]:
    """Each text's place among the levels, or -1. An exact spelling wins over one that is alike."""
    spelled = pa.array(map(tidy, levels), texts.type)
    alike = _without_point_zero(folded(spelled))

    def places(part: pa.Array) -> NDArray[np.intp]:
        loosely = pc.index_in(_without_point_zero(folded(part)), alike)
        found = pc.coalesce(pc.index_in(part, spelled), loosely)
        return np.array(found.fill_null(-1).to_numpy(), dtype=np.intp)

    return by_batch(places, texts)


def _without_point_zero(texts: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(texts, r"^(-?\d+)[.,]0$", r"\1")  # as pandas writes 1


def _mask(flags: pa.Array) -> Mask:
    return np.asarray(flags.fill_null(False).to_numpy(zero_copy_only=False), dtype=bool)


def _rewritten(texts: pa.Array, pattern: str, rewrite: Any) -> pa.Array:
    """Python sees only the few texts that match."""

    def rewritten(part: pa.Array, chosen: Mask) -> pa.Array:
        changed = [rewrite(text) for text in part.filter(chosen).to_pylist()]
        return pc.replace_with_mask(part, pa.array(chosen), pa.array(changed, part.type))

    chosen = matches(texts, pattern)
    return contiguous(texts_by_batch(rewritten, texts, chosen)) if chosen.any() else texts


def decimal_marks(texts: pa.Array) -> set[str]:
    """The decimal marks that these texts prove: 1,5 proves a comma, and 1,500 nothing."""
    point, comma = (matches(texts, _NUMBER[mark]) for mark in ".,")
    return {mark for mark, only in ((".", point & ~comma), (",", comma & ~point)) if only.any()}


class Numbers(NamedTuple):
    values: Floats  # NaN where the cell is empty or a stray
    strays: Mask  # cells that hold something other than a number
    ambiguous: Mask | None = None  # cells like 1,234 where nothing tells the decimal mark


@dataclass
class Cells:
    name: str
    text: pa.Array | pa.ChunkedArray  # trimmed, with "" for an empty cell
    rows: NDArray[Any]  # each cell's line in its file, or its label in a DataFrame's index
    origin: str
    decimal: str | None = None  # what the rest of the file uses; DOUBTFUL if it may be either
    unit: str = ""  # these two only where the source states them
    description: str = ""
    labels: dict[str, str] = field(default_factory=dict)  # a statistics package's, by code
    unclear_dates: Mask | None = None  # in a column derived from dates

    def __len__(self) -> int:
        return len(self.text)

    def take(self, places: NDArray[np.intp]) -> "Cells":
        return replace(
            self, text=texts_by_batch(contiguous(self.text).take, places), rows=self.rows[places]
        )

    def first(self, chosen: Mask) -> str:
        """The first chosen cell, in words for the file's owner."""
        index = int(chosen.argmax())
        more = f" (and {chosen.sum() - 1:,} more)" if chosen.sum() > 1 else ""
        value = listed([self.text[index].as_py()[:60]])
        row = visible(str(self.rows[index]))
        return f"{self.origin}, row {row}, column {listed([self.name])}: {value}{more}"

    @cached_property
    def words(self) -> Words:
        codes, texts = words_of(self.text)
        return Words(codes, _rewritten(texts, r"[^ -~]|  |^'", tidy))

    @cached_property
    def numbers(self) -> Numbers:
        if self.decimal in (".", None):
            with suppress(pa.ArrowInvalid):
                _plain_numbers(self.text[:200])  # Arrow is slow to fail on a whole column
                values = by_batch(_plain_numbers, self.text)
                if (endless := kept(np.isinf(values))).any():
                    values = kept(np.where(endless, np.nan, values))
                return Numbers(values, endless)
        texts = _rewritten(self.words.texts, r"^[^a-zA-Z]*[^ -~][^a-zA-Z]*$", _in_ascii)
        marks = decimal_marks(texts)
        mark = marks.pop() if len(marks) == 1 else self.decimal
        values = by_batch(lambda part: _marked_numbers(part, mark), texts)
        valid, spread = ~np.isnan(values), self.words.spread
        return Numbers(
            spread(values),
            spread(~valid & ~among(texts, NO_NUMBER)),
            spread(valid & matches(texts, _UNCLEAR[mark])) if mark in _UNCLEAR else None,
        )

    @cached_property
    def word_numbers(self) -> Floats:
        """The number that each of `words` spells, if any."""
        values = np.full(len(self.words.texts), np.nan)
        values[self.words.codes] = self.numbers.values
        return kept(values)

    @cached_property
    def word_is_date(self) -> Mask:
        return kept(matches(self.words.texts, _DATE))

    def levels(self) -> pa.Array:
        """Each of `words` as a level: null if missing, 1.0 as 1 and TRUE as true.

        A code is never read as a number, which would merge 250.1 with 250.10, and long codes.
        """
        fractional = is_fractional(self.word_numbers).any()

        def levels_of(texts: pa.Array, numbers: Floats) -> pa.Array:
            levels = _without_point_zero(texts)
            if not fractional:
                whole = pc.replace_substring_regex(texts, r"^(-?\d+)[.,]0(0|000+)?$", r"\1")
                levels = pc.if_else(~np.isnan(numbers), whole, levels)
            elif self.decimal == ",":
                levels = pc.replace_substring_regex(levels, r"^(-?\d+),(\d+)$", r"\1.\2")
            levels = pc.if_else(among(texts, ["true", "false"]), pc.utf8_lower(texts), levels)
            return pc.if_else(among(texts, MISSING), None, levels)

        return contiguous(texts_by_batch(levels_of, self.words.texts, self.word_numbers))


def is_fractional(values: Floats) -> Mask:
    return by_batch(lambda part: np.floor(part) < part, values)


def _marked_numbers(texts: pa.Array, mark: str | None) -> Floats:
    """NaN unless a text is a finite number with this decimal mark."""
    digits = pc.if_else(matches(texts, _NUMBER["," if mark == "," else "."]), texts, None)
    digits = pc.replace_substring_regex(digits, "[. ']" if mark == "," else "[, ']", "")
    values = _plain_numbers(pc.replace_substring(digits, ",", "."))
    return np.where(np.isfinite(values), values, np.nan)


def _plain_numbers(texts: pa.Array) -> Floats:
    numbers = pc.if_else(pc.is_in(texts, _COMMON_GAPS), None, texts).cast(pa.float64())
    return np.asarray(numbers.to_numpy(zero_copy_only=False))


def _in_ascii(text: str) -> str:
    if re.search("[\u00b2\u00b3\u00b9\u2070-\u209f]", text):  # 10³ must not become 103
        return text
    return unicodedata.normalize("NFKC", text).replace("\u2212", "-").replace("\u2019", "'")
