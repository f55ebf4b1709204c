"""An answer for each patient, beside their id and line, or else the reason why there is none."""

import csv
import io
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
from numpy.typing import NDArray

from wardsum.data.cases import Cases, load_cases
from wardsum.data.readers.cells import matches
from wardsum.data.readers.sources import Source
from wardsum.data.rows.values import numbers
from wardsum.data.schema import Column, Mapping, Schema, find_name, spelled
from wardsum.data.scratch import row_bytes
from wardsum.data.table import Table
from wardsum.errors import WardsumError
from wardsum.learning.encoding import passes_filter, with_derived
from wardsum.learning.formulas.predictor import Predictor
from wardsum.learning.methods.prepare.scaling import LARGEST_SCORE
from wardsum.learning.outcomes.masks import Masked
from wardsum.learning.segmenting import Keeper, MaskFiles, segment
from wardsum.learning.task import Task, input_width
from wardsum.learning.tensors import Flags, Floats
from wardsum.text import counted, inert, visible

Texts = NDArray[np.object_]
Scaled = Callable[[Table], NDArray[Any]]  # a table's rows as a network takes them

_BATCH_ROWS, _BATCH_VALUES = 1 << 17, 1 << 24
BLANK_RANGE = 2  # of 255: what compression leaves in an image of one colour
_FAULTS_A_ROW = 5


def cases_of(
    task: Task,
    source: Source | Table | Cases,
    mapping: Mapping | None = None,
    id_column: str | None = None,
    usual_id: str | None = None,
) -> Cases:
    if isinstance(source, Cases):
        return source
    schema = Schema(columns=task.stored, image=task.image, pixels=task.pixels)
    if isinstance(source, Table):
        return Cases.of(source.with_levels(schema.columns), task.needed_to_predict)
    optional = {*schema.names} - {column.name for column in task.needed_to_predict}
    if mapping:  # A new patient has no dates yet from which the outcome would follow.
        needed = {*schema.names} - optional
        rules = {k: v for k, v in mapping.columns.items() if k in needed or not v.date_columns}
        mapping = mapping.changed(columns=rules)
    return load_cases(
        source, schema, mapping=mapping, id_column=id_column, usual_id=usual_id, optional=optional
    )


def plausible_range(column: Column) -> tuple[float, float]:
    """Bounds leave out a few real patients, so a value may pass them by half their width.

    Below half of a positive bound, or below a bound of 0, it is in another unit or a code.
    """
    assert column.bounds
    low, high = column.bounds
    margin = (high - low) / 2
    return low - (min(margin, low / 2) if low >= 0 else margin), high + margin


def described_range(column: Column) -> str:
    return f"{' to '.join(map(spelled, column.bounds or ()))} {visible(column.unit)}".rstrip()


def answers_in_batches(
    task: Task,
    cases: Cases,
    outputs: Callable[[Table], NDArray[Any]],
    predictor: Predictor | None,
    scaled: Scaled | None = None,
    keeper: Keeper | None = None,
) -> Iterator[pd.DataFrame]:
    """`outputs` sees only the rows that get an answer. `attrs["notes"]` are the reader's notes."""
    table = cases.table
    if keeper and not isinstance(task.outcome, Masked):
        raise WardsumError("This model predicts no masks.", "Leave out --masks.")
    files = MaskFiles.of(table, keeper) if keeper else None
    width = sum(max(len(column.levels), 2) for column in task.needed_to_predict)
    width += 0 if table.images is None else row_bytes(table.images) // table.images.itemsize
    step = min(max(_BATCH_VALUES // max(width, 1), 1), _BATCH_ROWS)
    for start in range(0, len(table) or 1, step):
        rows = slice(start, min(start + step, len(table)))
        yield _answered(task, cases.part(rows), start, outputs, predictor, scaled, files)


def all_answers(batches: Iterable[pd.DataFrame], source: object) -> pd.DataFrame:
    frame = pd.concat(batches)
    if (frame["reason"] == "").any():  # A batch without any answer has no type for its texts.
        frame = frame.infer_objects()
    return _beside_frame(frame, source) if isinstance(source, pd.DataFrame) else frame


def _answered(
    task: Task,
    cases: Cases,
    start: int,
    outputs: Callable[[Table], NDArray[Any]],
    predictor: Predictor | None,
    scaled: Scaled | None,
    files: MaskFiles | None,
) -> pd.DataFrame:
    table, columns = cases.table, task.needed_to_predict
    reasons = reasons_for(task, cases, predictor)
    chosen = np.flatnonzero(reasons == "")
    if isinstance(task.outcome, Masked):
        predicted = segment(
            task.outcome, table.take(chosen), outputs, files and files.take(start + chosen)
        )
    else:
        found, usual = outputs(table.take(chosen)), task.outcome.predictions
        predicted = predictor.predictions(found, usual) if predictor else usual(found)
    frame = pd.DataFrame(predicted, index=chosen).reindex(range(len(table)))
    places = start + np.arange(1, len(table) + 1)
    frame.insert(0, "row", places if table.row_names is None else table.row_names)
    beyond = {column.name: _beyond_bounds(column, cases) for column in columns}
    pulled_in = _pulled_in(task, scaled(table)) if scaled else {}
    remarks = (pulled_in.get(name, {}) | beyond.get(name, {}) for name in beyond | pulled_in)
    notes = _joined(len(table), remarks)
    beside = {
        "line": None if table.lines is None or task.image else table.lines,
        "missing": cases.missing[[column.name for column in columns]].sum(axis=1).astype(int),
        "reason": reasons,
        "note": np.where(reasons == "", notes, ""),
    }
    id_name = cases.id_column
    if id_name:
        id_name = "id" if id_name in (*frame, *beside) else id_name
        frame[id_name] = cases.ids
    frame = frame.assign(**beside).set_axis(pd.RangeIndex(start, start + len(table)))
    frame.attrs = {"notes": list(table.notes), "id": id_name, "predicted": list(predicted)}
    return frame


def _beside_frame(answers: pd.DataFrame, source: pd.DataFrame) -> pd.DataFrame:
    """Under a DataFrame's own index and with its own ids, so that either joins them."""
    if not source.index.to_flat_index().equals(pd.Index(answers["line"], tupleize_cols=False)):
        return answers  # Rows were merged, as a REDCap record's are.
    answers = answers.set_axis(source.index)
    names = {str(name): name for name in source.columns}
    if (name := answers.attrs["id"]) and (found := find_name(name, names)):
        answers[name] = source[names[found]].array
    elif name and name in source.index.names:
        return answers.drop(columns=name)
    return answers


def reasons_for(task: Task, cases: Cases, predictor: Predictor | None = None) -> Texts:
    """Each row's first kind of trouble, or ""."""
    table, columns = cases.table, task.needed_to_predict
    reasons = _joined(len(table), (faults_in(column, cases) for column in columns))
    unread, what = np.flatnonzero(cases.row_faults != ""), "scan" if task.image else "row"
    reasons[unread] = [f"the {what} {fault}" for fault in cases.row_faults[unread]]

    def unless_refused(chosen: Flags, reason: str) -> None:
        rows = np.flatnonzero(chosen)
        reasons[rows[reasons[rows] == ""]] = reason

    if table.images is None:
        unless_refused(_says_nothing(columns, cases), "the row has no value to go by")
    else:
        sides = tuple(range(2, table.images.ndim))
        spread = table.images.max(sides).astype(float) - table.images.min(sides)
        blank = (spread <= (0 if task.pixels else BLANK_RANGE)).all(axis=1)
        unless_refused(blank, "the image is blank")
    if isinstance(task.outcome, Masked) and table.geometries is not None:
        unless_refused(pd.isna(table.geometries), "it is a volume, and the model marks flat images")
    unless_refused(~passes_filter(task, table), f"the study covers {task.describe_rows()}")
    if predictor:
        lacking = np.isnan(predictor.scores(with_derived(task, table).frame))
        reason = "the regression needs a value that is missing, undefined or none of its levels"
        unless_refused(lacking, reason)
    return reasons


def _says_nothing(columns: Iterable[Column], cases: Cases) -> Flags:
    """A column with an `other` level takes any text for it, even a footer's."""
    silent = np.ones(len(cases.table), bool)
    for column in columns:
        absent = cases.missing[column.name].to_numpy()
        if column.other:
            unlisted = cases.table.frame[column.name] == column.other
            absent = absent | (unlisted & (cases.typed[column.name] != column.other)).to_numpy()
        silent &= absent
    return silent


def faults_in(column: Column, cases: Cases) -> dict[int, str]:
    """By row: why its value in this column cannot be used."""
    name, unread = visible(column.name), cases.faults[column.name].array
    rows = np.flatnonzero(unread != "")
    faults = {
        row: f"{name}: {fault}" for row, fault in zip(rows.tolist(), unread[rows], strict=True)
    }
    if not column.bounds:
        return faults
    values = numbers(column, cases.table.frame)
    low, high = plausible_range(column)
    expected = described_range(column)
    if column.name in cases.mostly_beyond:
        doubt = f"most values of {name} lie outside {expected}; is it in another unit?"
        faults |= dict.fromkeys(np.flatnonzero(~np.isnan(values)).tolist(), doubt)
    far = (values < low) | (values > high)
    return faults | _stated(name, values, far, f"far outside {expected}; is it in another unit?")


def _beyond_bounds(column: Column, cases: Cases) -> dict[int, str]:
    if not column.bounds:
        return {}
    values, beyond = numbers(column, cases.table.frame), cases.beyond_bounds[column.name].to_numpy()
    remark = f"outside the {described_range(column)} that the model knows"
    return _stated(visible(column.name), values, beyond, remark)


def _pulled_in(task: Task, x: NDArray[Any]) -> dict[str, dict[int, str]]:
    """By column and row. A rare yes among many a no lies as far out, and loses nothing."""
    remarks, place = {}, 0
    for column in task.features:
        if column.bounds and (column.kind == "number" or np.ptp(column.bounds) > 1):
            name, far = visible(column.name), np.flatnonzero(np.abs(x[:, place]) >= LARGEST_SCORE)
            remark = f"{name} is read as only {LARGEST_SCORE} standard deviations from its mean"
            remarks[column.name] = dict.fromkeys(far.tolist(), remark)
        place += input_width(column)
    return remarks


def _stated(name: str, values: Floats, chosen: Flags, remark: str) -> dict[int, str]:
    return {row: f"{name} is {values[row]:g}, {remark}" for row in np.flatnonzero(chosen).tolist()}


def _joined(length: int, by_column: Iterable[dict[int, str]]) -> Texts:
    by_row: dict[int, list[str]] = {}
    for remarks in by_column:
        for row, remark in remarks.items():
            by_row.setdefault(row, []).append(remark)
    texts = np.full(length, "", object)
    for row, found in by_row.items():
        more = [f"and {len(found) - _FAULTS_A_ROW} more"] if len(found) > _FAULTS_A_ROW else []
        texts[row] = " | ".join([*found[:_FAULTS_A_ROW], *more])
    return texts


class Remarks:
    """What a reader should know of all the answers that it has been shown."""

    def __init__(self) -> None:
        self._notes: list[str] = []
        self._counts = Counter[str]()

    def add(self, answers: pd.DataFrame) -> None:
        answered, self._notes = answers["reason"] == "", answers.attrs["notes"]
        found = {
            "with no answer": ~answered,
            "answered with values missing": answered & (answers["missing"] > 0),
            "answered with a value beyond what the model knows": answers["note"] != "",
        }
        self._counts.update({what: int(rows.sum()) for what, rows in found.items()})

    def lines(self) -> list[str]:
        counts = self._counts.items()
        return [*self._notes, *(f"{counted(n, 'row')} {what}." for what, n in counts if n)]


def remarks_on(answers: pd.DataFrame) -> list[str]:
    (remarks := Remarks()).add(answers)
    return remarks.lines()


def to_csv(answers: pd.DataFrame, header: bool = True) -> str:
    """No cell is a formula in a spreadsheet, or a command to a terminal."""
    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    if header:
        writer.writerow(map(inert, answers.columns))
    writer.writerows(zip(*(_cells(column) for _, column in answers.items()), strict=True))
    return text.getvalue()


def _cells(column: "pd.Series[Any]") -> list[Any]:
    """pandas' own writer takes four times as long."""
    if column.dtype.kind == "f":
        cells = [f"{value:.6g}" for value in column.tolist()]
    elif isinstance(column.dtype, pd.StringDtype):
        cells = (texts := pa.array(column)).to_numpy(zero_copy_only=False).tolist()
        for row in np.flatnonzero(matches(texts, r"^[ =+@-]|[^ -~]")).tolist():
            cells[row] = inert(cells[row])
    elif column.dtype.kind in "iub":
        cells = column.tolist()
    else:
        cells = [inert(cell) if isinstance(cell, str) else cell for cell in column.tolist()]
    for row in np.flatnonzero(column.isna()).tolist():
        cells[row] = ""
    return cells
