"""A study's tables, and each as a CSV file."""

import csv
import io
import re
from pathlib import Path

from wardsum.errors import WardsumError
from wardsum.files import write_durably
from wardsum.learning.findings import TextTable, text_table
from wardsum.researcher.reporting.results import Result
from wardsum.text import counted, inert


def tables_of(result: Result) -> dict[str, TextTable]:
    """By the name of each one's CSV file."""
    cohort = result.manifest.cohort
    declared = f"about {sum(member.patients for member in cohort):,}"
    flow = {f"Declared by {counted(len(cohort), 'site')}": declared}
    for found in result.findings:
        flow |= found.flow()
    whole = text_table("Patient flow", ["", "Count"], flow.items())
    own = (table for found in result.findings for table in found.tables())
    # Findings may have their part of the flow as a table too, for the terminal.
    tables = [whole, *(table for table in own if not table[2] or table[2] != whole[2][1:])]
    return {f"{number}-{_slug(table[0])}.csv": table for number, table in enumerate(tables, 1)}


def _slug(title: str) -> str:
    return "-".join(re.findall("[a-z0-9]+", title.lower())[:6])[:60]


def as_csv(table: TextTable) -> bytes:
    """With the mark by which a spreadsheet knows UTF-8. No cell is a formula there."""
    _, headings, rows = table
    text = io.StringIO()
    csv.writer(text).writerows(map(inert, row) for row in [headings, *rows])
    return text.getvalue().encode("utf-8-sig")


def write_tables(result: Result, folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
        for name, table in tables_of(result).items():
            write_durably(folder / name, as_csv(table))
    except OSError as error:
        raise WardsumError(
            f"Cannot write to {folder}: {error.strerror}.", "Give a folder that you can write."
        ) from None
