"""CSV, Excel, Parquet and SQL, each read into a sheet of text."""

import csv
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from wardsum.data.readers.cells import DOUBTFUL, tidy
from wardsum.data.readers.sheet import (
    HEAD_ROWS,
    Heading,
    Sheet,
    build_sheet,
    find_heading,
    text_of,
    transposed,
)
from wardsum.data.schema import Mapping, listed, name_key
from wardsum.errors import WardsumError
from wardsum.text import visible

_WORKBOOKS = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods")
_SEPARATORS = "\t;|,"  # on a tie the comma loses, since it is also a decimal mark
_BATCH_ROWS = 2_000


def read_file(path: Path, mapping: Mapping, expected: Collection[str] = ()) -> Sheet:
    """`expected` names help to find the header."""
    suffix = path.suffix.lower()
    if suffix in _WORKBOOKS:
        return _read_workbook(path, mapping, expected)
    if suffix in (".parquet", ".pq"):
        return _read_parquet(path, mapping)
    return _read_csv(path, mapping, expected)


def from_rows(
    origin: str, names: Sequence[str], rows: Iterable[Sequence[object]], mapping: Mapping
) -> Sheet:
    texts = _columns(([text_of(value) for value in row] for row in rows), len(names))
    return build_sheet(origin, Heading([tidy(name) for name in names], 0, []), texts, mapping)


def _columns(rows: Iterator[Sequence[str]], width: int) -> list[pa.Array]:
    batches = []
    while batch := list(islice(rows, _BATCH_ROWS)):
        batches.append(transposed(batch, width))
    return [pa.chunked_array(chunks) for chunks in zip(*batches, strict=True)]


def _read_csv(path: Path, mapping: Mapping, expected: Collection[str]) -> Sheet:
    origin = visible(path.name)
    try:
        with path.open(encoding=mapping.encoding, newline="") as file:
            separator = _separator(list(islice(file, HEAD_ROWS)), expected)
            file.seek(0)
            head = list(islice(_records(file, separator, origin), HEAD_ROWS))
            heading = find_heading(head, expected, origin, mapping)
            heading, width = _with_width(heading, head[heading.start :])
            texts = None
            if width and not any("\n" in cell for row in head[: heading.start] for cell in row):
                texts = _read_regular(path, separator, heading.start, width, mapping.encoding)
            if texts is None:
                file.seek(0)
                records = islice(_records(file, separator, origin), heading.start, None)
                texts = _columns(_checked(records, width, heading.start, origin), width)
    except (UnicodeError, LookupError):
        raise WardsumError(
            f"{origin} is not text in the encoding {mapping.encoding.removesuffix('-sig')}.",
            'Save it as "CSV UTF-8", or name its encoding in a mapping file: encoding = "cp1252".',
        ) from None
    if separator == ";":  # the custom where 1.234 is a thousand and more
        heading = heading._replace(decimal=DOUBTFUL)
    return build_sheet(origin, heading, texts, mapping)


def _with_width(heading: Heading, rows: list[list[str]]) -> tuple[Heading, int]:
    """How many fields a row of data has, where a trailing separator may add one."""
    lengths = Counter(len(row) for row in rows if "".join(row).strip())
    usual = max(lengths, key=lengths.__getitem__, default=0)
    if not (names := heading.names):
        return heading, usual
    overflowing = any("".join(row[len(names) :]).strip() for row in rows)
    if overflowing and set(lengths) == {len(names) + 1} and _are_row_names(rows):
        return heading._replace(names=["", *names]), usual
    return heading, len(names) if overflowing or any(names[usual:]) else usual


def _are_row_names(rows: list[list[str]]) -> bool:
    """R's write.table numbers the rows in a column that its header leaves out."""
    firsts = [row[0] for row in rows if row]
    return firsts == [str(number) for number in range(1, len(firsts) + 1)]


def _separator(lines: list[str], expected: Collection[str]) -> str:
    """The one that shows the most expected names, or else makes the most rows of one width."""
    keys = set(map(name_key, expected))

    def fit(separator: str) -> tuple[int, int, bool]:
        rows: list[list[str]] = []
        with suppress(csv.Error):
            rows.extend(csv.reader(lines, delimiter=separator, skipinitialspace=True))
        widths = Counter(map(len, rows))
        known, header = max(
            ((len(keys.intersection(map(name_key, row))), len(row)) for row in rows if keys),
            default=(0, 0),
        )
        if known and header == 1:
            return known, widths[1], False
        regular = ((count, width > 2) for width, count in widths.items() if width > 1)
        return known, *max(regular, default=(0, False))

    fits = {separator: fit(separator) for separator in _SEPARATORS}
    best = max(fits, key=fits.__getitem__)
    return best if any(fits[best]) else ","


def _records(lines: Iterable[str], separator: str, origin: str) -> Iterator[list[str]]:
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    line = 1
    try:
        for record in reader:
            fence = len(record) == 1 and record[0].startswith("```")
            yield [] if fence else record
            line = reader.line_num + 1
    except csv.Error as error:
        raise WardsumError(
            f"{origin}, line {line}, is not valid CSV: {error}.",
            "Look for a quotation mark that is never closed, or export the table again.",
        ) from None


def _read_regular(
    path: Path, separator: str, start: int, width: int, encoding: str
) -> list[pa.Array] | None:
    """Arrow reads a regular file many times faster; `csv` reads the rest, and explains faults."""
    names = [str(place) for place in range(width)]
    try:
        with path.open("rb") as file:
            table = pyarrow.csv.read_csv(
                file,
                pyarrow.csv.ReadOptions(
                    column_names=names,
                    skip_rows=start,
                    block_size=16 << 20,
                    encoding=encoding.removesuffix("-sig"),
                ),
                pyarrow.csv.ParseOptions(delimiter=separator, ignore_empty_lines=False),
                pyarrow.csv.ConvertOptions(column_types=dict.fromkeys(names, pa.large_string())),
            )
    except pa.ArrowInvalid:
        return None
    for column in table.columns:
        if pc.any(pc.match_substring_regex(column, r'[\r\n]|^ +"')).as_py():
            return None
    return list(table.columns)


def _checked(rows: Iterable[list[str]], width: int, start: int, origin: str) -> Iterator[list[str]]:
    for number, row in enumerate(rows, start + 1):
        if len(row) != width and "".join(row[width:] if len(row) > width else row).strip():
            raise WardsumError(
                f"{origin}, row {number}, has {len(row)} fields where the table has {width}.",
                "Put quotes around a value that holds the separator, and remove notes or "
                "cut-off rows.",
            )
        yield row[:width]


def _read_workbook(path: Path, mapping: Mapping, expected: Collection[str]) -> Sheet:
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
        raise WardsumError(
            f"{origin} is not a readable workbook: {visible(str(error))}.",
            "Save it again from Excel, without a password or stray cells far from the table.",
        ) from None
    sizes = {name: sheet.height * sheet.width for name, sheet in sheets.items()}
    large = [name for name in sizes if 4 * sizes[name] > max(sizes.values())] or list(sizes)[:1]
    name = mapping.sheet or large[0]
    if name not in sheets or (len(large) > 1 and not mapping.sheet):
        raise WardsumError(
            f"{origin} has the sheets {listed(sheets)}, and it is unclear which holds the table.",
            'Name it in a mapping file (sheet = "..."), or save that sheet alone.',
        )
    rows = [list(map(text_of, row)) for row in sheets[name].to_python(skip_empty_area=False)]
    for (top, left), (bottom, _) in sheets[name].merged_cell_ranges if merges else ():
        for row in rows[top + 1 : bottom + 1]:  # a merged cell shows its value beside every row
            row[left : left + 1] = rows[top][left : left + 1]
    heading = find_heading(rows[:HEAD_ROWS], expected, origin, mapping)
    if len(sheets) > 1:
        heading.notes.append(f"Read only the sheet {listed([name])}.")
    return build_sheet(
        origin, heading, _columns(iter(rows[heading.start :]), len(rows[0])), mapping
    )


def _read_parquet(path: Path, mapping: Mapping) -> Sheet:
    from pyarrow.parquet import ParquetFile

    origin = visible(path.name)
    try:
        with path.open("rb") as file:
            table = ParquetFile(file).read()
        table.validate(full=True)
    except (pa.ArrowException, UnicodeError) as error:
        raise WardsumError(
            f"{origin} is not a readable Parquet file: {visible(str(error))}", "Export it again."
        ) from None
    heading, texts = Heading([], 0, []), []
    names = []
    for name, column in zip(table.column_names, table.columns, strict=True):
        try:
            texts.append(column.cast(pa.large_string()))
            names.append(tidy(name))
        except pa.ArrowException:
            heading.notes.append(f"Dropped {listed([name])}: it holds nested or binary values.")
    sheet = build_sheet(origin, heading._replace(names=names), texts, mapping)
    for field in table.schema:
        numeric = pa.types.is_floating(field.type) or pa.types.is_decimal(field.type)
        if numeric and (cells := sheet.columns.get(tidy(field.name))):
            cells.decimal = "."
    return sheet


def read_query(url: str, query: str | None, mapping: Mapping) -> Sheet:
    import sqlalchemy

    if not query or not re.match(r"(?i)(\s|\(|--[^\n]*\n)*(select|with)\b", query):
        raise WardsumError("A database needs a query that reads rows.", "Give one SELECT query.")
    try:
        address = sqlalchemy.make_url(url)
        if address.get_backend_name() == "sqlite" and not Path(address.database or "").is_file():
            raise FileNotFoundError("there is no such SQLite file")  # connecting would create it
        engine = sqlalchemy.create_engine(address, poolclass=sqlalchemy.NullPool)
        with engine.connect() as connection:  # never committed
            if engine.name == "sqlite":  # its driver opens no transaction for WITH ... DELETE
                connection.exec_driver_sql("PRAGMA query_only = ON")
            connection.execution_options(no_parameters=True, postgresql_readonly=True)
            result = connection.exec_driver_sql(query)
            return from_rows("The query's result", list(result.keys()), result, mapping)
    except (sqlalchemy.exc.SQLAlchemyError, ImportError, OSError, ValueError) as error:
        # The address may hold a password, so it is never shown.
        raise WardsumError(
            f"The query failed: {visible(str(getattr(error, 'orig', error)))}.",
            "Check the address and the query, and that the database's driver is installed.",
        ) from None
