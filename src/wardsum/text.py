"""Showing other people's text so that what is read is what is there."""

import re
import unicodedata
from collections.abc import Iterable, Sequence

# These are letters or marks to Unicode, yet they take no visible shape.
_BLANK = frozenset("\u034f\u115f\u1160\u17b4\u17b5\u2800\u3164\uffa0")
# These belong to ordinary writing: spaces that take room, and the joiners that shape Arabic and
# Indic letters and emoji.
_ORDINARY = re.compile(
    r"([\xa0\u2002\u2003\u2007\u2009\u202f\u3000]"
    r"|(?<=[\u0620-\u0dff\u2600-\u27bf\U0001f300-\U0001faff])[\u200c\u200d\ufe0f])"
)


def visible(text: str, *, lines: bool = False) -> str:
    """Spell out control, bidirectional and invisible characters; `lines` keeps breaks and tabs."""
    parts = _ORDINARY.split(text.replace("\r\n", "\n") if lines else text)
    parts[::2] = [exact(part, lines=lines) for part in parts[::2]]
    return "".join(parts)


def exact(text: str, *, lines: bool = False) -> str:
    """For code, where even a no-break space must not pass for another character."""
    kept = "\n\t" if lines else ""
    return "".join(
        character if character in kept or _shows(character) else ascii(character)[1:-1]
        for character in text
    )


def indented(text: str) -> str:
    """For a terminal, where no further line of someone's words may pass for one of ours."""
    return visible(text, lines=True).replace("\n", "\n    | ")


def _shows(character: str) -> bool:
    return (
        character.isprintable()
        and character not in _BLANK
        and (character.isascii() or "VARIATION SELECTOR" not in unicodedata.name(character, ""))
    )


def inert(text: str) -> str:
    """Visible, and never a formula in a spreadsheet."""
    is_formula = text.lstrip().startswith(("=", "+", "-", "@")) and not re.fullmatch(
        r"[-+][\d.]+", text
    )
    return "'" * is_formula + visible(text)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def aligned(headings: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [list(headings), *([visible(str(cell)) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
