"""Excel and OpenDocument workbooks, read as their owner sees them."""

from collections.abc import Collection
from decimal import Decimal
from pathlib import Path
from typing import TYPE_CHECKING

from wardsum.data.readers.formatting import Formatting, read_formatting
from wardsum.data.readers.sheet import (
    HEAD_ROWS,
    Heading,
    Sheet,
    build_sheet,
    columns_of,
    find_heading,
    text_of,
)
from wardsum.data.schema import Mapping, listed
from wardsum.data.schema.names import INEXACT
from wardsum.errors import WardsumError
from wardsum.text import counted, visible

if TYPE_CHECKING:
    from python_calamine import CalamineSheet

WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")


def read_workbook(
    path: Path, mapping: Mapping, expected: Collection[str], every_row: bool
) -> Sheet:
    from python_calamine import CalamineError, CalamineWorkbook

    origin, merges = visible(path.name), path.suffix.lower() != ".ods"
    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            sheets = {
                name: book.get_sheet_by_name(name, load_merged_cells=merges)
                for name in book.sheet_names
            }
        if not sheets:
            raise CalamineError("it has no sheet")
    except CalamineError as error:
        raise _unreadable(origin, error) from None
    name = _chosen(sheets, origin, mapping)
    values = sheets[name].to_python(skip_empty_area=False)
    width = len(values[0]) if values else 0
    try:
        formatting = read_formatting(path, name, len(values), width)
    except Exception as error:  # zip, XML and xlrd each fail in several ways on a damaged file
        raise _unreadable(origin, error) from None
    formats = formatting.formats if formatting else {}
    rows = [
        [_shown(value, formats.get((row, column))) for column, value in enumerate(cells)]
        for row, cells in enumerate(values)
    ]
    for (top, left), (bottom, _) in sheets[name].merged_cell_ranges if merges else ():
        for row in rows[top + 1 : bottom + 1]:  # a merged cell shows its value beside every row
            row[left : left + 1] = rows[top][left : left + 1]
    heading = find_heading(rows[:HEAD_ROWS], expected, origin, mapping)
    if len(sheets) > 1:
        heading.notes.append(f"Read only the sheet {listed([name])}.")
    choice = mapping.hidden_rows or ("read" if every_row else None)
    skipped = set() if choice == "read" else _hidden(rows, heading, formatting, origin, choice)
    if skipped:
        heading.notes.append(f"Skipped {counted(len(skipped), 'hidden row')}.")
    shown = [row for row in range(heading.start, len(rows)) if row not in skipped]
    texts = columns_of((rows[row] for row in shown), width, origin)
    lines = [row + 1 for row in shown]
    return build_sheet(origin, heading, texts, mapping, lines=lines, every_row=every_row)


def _unreadable(origin: str, error: Exception) -> WardsumError:
    return WardsumError(
        f"{origin} is not a readable workbook: {visible(str(error))}.",
        "Save it again from Excel, without a password or stray cells far from the table.",
    )


def _chosen(sheets: dict[str, "CalamineSheet"], origin: str, mapping: Mapping) -> str:
    sizes = {name: sheet.height * sheet.width for name, sheet in sheets.items()}
    large = [name for name in sizes if 4 * sizes[name] > max(sizes.values())] or list(sizes)[:1]
    name = mapping.sheet or large[0]
    if name not in sheets or (len(large) > 1 and not mapping.sheet):
        raise WardsumError(
            f"{origin} has the sheets {listed(sheets)}, and it is unclear which holds the table.",
            'Name it in a mapping file (sheet = "..."), or save that sheet alone.',
        )
    return name


def _shown(value: object, number_format: str | None) -> str:
    if isinstance(value, bool) or not isinstance(value, int | float):
        return text_of(value)
    if number_format == "%":  # in decimal, since 0.07 * 100 is not 7 in binary
        return text_of(float(Decimal(repr(value)) * 100)) + "%"
    if abs(value) >= INEXACT:  # a spreadsheet has kept only 15 of its digits
        return f"{value:.14e}"
    text = text_of(value)
    return text.zfill(len(number_format)) if number_format and text.isdigit() else text


def _hidden(
    rows: list[list[str]],
    heading: Heading,
    formatting: Formatting | None,
    origin: str,
    choice: str | None,
) -> set[int]:
    """A filter may have hidden the patients who did not consent, or only been left on."""
    if not formatting:
        raise WardsumError(
            f"{origin} is a binary workbook, in which hidden rows and percentages cannot be seen.",
            'Save it as .xlsx. If it has neither, give hidden_rows = "read" in a mapping file.',
        )
    hidden = {r for r in formatting.hidden if heading.start <= r < len(rows) and any(rows[r])}
    if hidden and not choice:
        raise WardsumError(
            f"{origin} hides {counted(len(hidden), 'row')}, the first being row {min(hidden) + 1}, "
            "so it is unclear which rows are meant.",
            'Clear the filter, or give hidden_rows = "skip" or "read" in a mapping file.',
        )
    return hidden
