"""What a worksheet shows beyond its values: hidden rows, percentages and leading zeros."""

import os
import posixpath
import re
import zipfile
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from xml.etree import ElementTree

_BUILT_IN_FORMATS = {"9": "0%", "10": "0.00%"}
_LITERAL = re.compile(r'"[^"]*"|[\\_*].|\[[^]]*\]')  # a quoted % multiplies nothing
_TABLE = "{urn:oasis:names:tc:opendocument:xmlns:table:1.0}"
_OFFICE = "{urn:oasis:names:tc:opendocument:xmlns:office:1.0}"


@dataclass
class Formatting:
    """Rows and columns count from 0. A cell's format is "%", or as many zeros as it has digits."""

    hidden: set[int] = field(default_factory=set)
    formats: dict[tuple[int, int], str] = field(default_factory=dict)


def read_formatting(path: Path, sheet: str, height: int, width: int) -> Formatting | None:
    """None for .xlsb, whose formatting no library reads."""
    match path.suffix.lower():
        case ".xlsb":
            return None
        case ".xls" if not zipfile.is_zipfile(path):
            return _of_xls(path, sheet)
    with zipfile.ZipFile(path) as archive:
        if "content.xml" in archive.namelist():
            return _of_ods(archive, sheet, height, width)
        return _of_xlsx(archive, sheet)


def _essence(number_format: str) -> str:
    if "%" in _LITERAL.sub("", number_format):
        return "%"
    return number_format if re.fullmatch("0{3,20}", number_format) else ""


def _of_xls(path: Path, name: str) -> Formatting:
    import xlrd

    with (
        Path(os.devnull).open("w") as log,
        xlrd.open_workbook(path, log, formatting_info=True, on_demand=True) as book,
    ):
        sheet = book.sheet_by_name(name)
        styles = [_essence(book.format_map[style.format_key].format_str) for style in book.xf_list]
        return Formatting(
            {row for row, info in sheet.rowinfo_map.items() if info.hidden},
            {
                (row, column): style
                for row in range(sheet.nrows)
                for column in range(sheet.row_len(row))
                if (style := styles[sheet.cell_xf_index(row, column)])
            },
        )


def _of_xlsx(archive: zipfile.ZipFile, name: str) -> Formatting:
    """Streamed, since openpyxl shows hidden rows only once it holds every cell in memory."""
    members = {member.lower().replace("\\", "/"): member for member in archive.namelist()}

    def parsed(member: str) -> ElementTree.Element:
        return ElementTree.fromstring(archive.read(members[member]))

    styles = []
    if "xl/styles.xml" in members:
        listing = parsed("xl/styles.xml")
        codes = _BUILT_IN_FORMATS | {
            code.attrib["numFmtId"]: code.get("formatCode", "")
            for code in listing.iterfind("{*}numFmts/*")
        }
        used = [style.get("numFmtId", "") for style in listing.iterfind("{*}cellXfs/*")]
        styles = [_essence(codes.get(number, "")) for number in used]
    telling = {str(place): style for place, style in enumerate(styles) if style}

    sheets = {
        sheet.get("name"): sheet for sheet in parsed("xl/workbook.xml").iterfind("*/{*}sheet")
    }
    [link] = [value for key, value in sheets[name].items() if key.endswith("}id")]
    targets = {part.get("Id"): part for part in parsed("xl/_rels/workbook.xml.rels")}
    member = posixpath.normpath(posixpath.join("/xl", targets[link].attrib["Target"]))
    formatting, row = Formatting(), -1
    for element in _elements(archive, members[member[1:].lower()]):
        if not element.tag.endswith("}row"):
            continue
        row, column = int(element.get("r", row + 2)) - 1, -1
        if element.get("hidden") in ("1", "true"):
            formatting.hidden.add(row)
        for cell in element if telling else ():
            column = _column_of(place) if (place := cell.get("r")) else column + 1
            if style := telling.get(cell.get("s", "0")):
                formatting.formats[row, column] = style
        element.clear()
    return formatting


def _column_of(place: str) -> int:
    """0 for A1, and 26 for AA7."""
    number = 0
    for letter in place.rstrip("0123456789").upper():
        number = 26 * number + ord(letter) - ord("A") + 1
    return number - 1


def _of_ods(archive: zipfile.ZipFile, name: str, height: int, width: int) -> Formatting:
    formatting, top = Formatting(), 0
    for element in _elements(archive, "content.xml"):
        if element.tag == f"{_TABLE}table":
            if element.get(f"{_TABLE}name") == name:
                break
            formatting, top = Formatting(), 0
        elif element.tag == f"{_TABLE}table-row":
            rows = _repeats(element, "rows", top, height)
            if element.get(f"{_TABLE}visibility") in ("collapse", "filter"):
                formatting.hidden.update(rows)
            left = 0
            for cell in element:
                columns = _repeats(cell, "columns", left, width)
                if cell.get(f"{_OFFICE}value-type") == "percentage":
                    formatting.formats |= {(row, column): "%" for row in rows for column in columns}
                left = columns.stop
            top = rows.stop
            element.clear()
    return formatting


def _repeats(element: ElementTree.Element, what: str, first: int, end: int) -> range:
    return range(first, min(end, first + int(element.get(f"{_TABLE}number-{what}-repeated", 1))))


def _elements(archive: zipfile.ZipFile, member: str) -> Iterator[ElementTree.Element]:
    with archive.open(member) as file:
        for _, element in ElementTree.iterparse(file):
            yield element
