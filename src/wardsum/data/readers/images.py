"""Images with their labels and masks, from an .npz file or a folder."""

import re
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from wardsum.data.readers import layouts
from wardsum.data.readers.cells import matches, tidy
from wardsum.data.readers.folders import SPLIT, Folders, held_out, read_folders
from wardsum.data.readers.image_rows import Read, Scans
from wardsum.data.readers.layouts import Entry
from wardsum.data.readers.nnunet import Description, read_description
from wardsum.data.readers.npz import open_archive, reading
from wardsum.data.readers.pixels import header_of, is_image, read_entry
from wardsum.data.readers.sheet import Sheet, from_rows
from wardsum.data.schema import Column, Imaging, Mapping, find_name, listed, repeated
from wardsum.data.schema.identifiers import holds_patient_ids
from wardsum.errors import WardsumError
from wardsum.record import explained
from wardsum.text import counted, visible


def image_files(source: Path) -> list[Path]:
    found = sorted(source.rglob("*")) if source.is_dir() else [source]
    shown = (p for p in found if not any(n.startswith(".") for n in p.relative_to(source).parts))
    return [path for path in shown if path.is_file() and is_image(path)]


def read_images(
    source: Path, files: list[Path], labels: Sheet | None, imaging: Imaging | None
) -> Sheet:
    """Rows follow `labels`; without them, the files' order, labelled by their folders."""
    root, origin = source if source.is_dir() else source.parent, visible(source.name)
    names, notes = [path.relative_to(root) for path in files], list[str]()
    masks = layouts.masks_among(names)
    names = [name for name in names if name not in masks]
    names = names if labels else layouts.without_loose_masks(names, notes)
    entries = _entries(root, names, labels, imaging, notes)
    if not imaging or imaging.pixels or imaging.mask:
        several = bool(imaging and imaging.pixels and imaging.shape[0] > 1)
        entries = layouts.with_channels(entries, masks, several)
    if imaging.mask if imaging else masks:
        entries = layouts.with_masks(entries, masks, notes)
    if not entries:
        raise WardsumError(
            f"{origin} holds no scan that can be a row. {' '.join(notes)}",
            "Export the images themselves, and whole series where the schema has volumes.",
        )
    entries = _labelled(labels, entries) if labels else entries
    sheet = _sheet(origin, entries, labels, masked=bool(masks), drafting=not imaging)
    sheet.notes += notes

    def each(wanted: Imaging | None) -> Iterator[tuple[str, Read]]:
        whole = not wanted or bool(wanted.pixels or wanted.mask)
        return ((entry.title, partial(read_entry, root, entry, whole=whole)) for entry in entries)

    described = read_description(root) if masks else Description()
    return replace(sheet, scans=Scans(each, described))


def _entries(
    root: Path, names: list[Path], labels: Sheet | None, imaging: Imaging | None, notes: list[str]
) -> list[Entry]:
    headers = {name: header for name in names if (header := header_of(root / name))}
    if skipped := len(names) - len(headers):
        notes.append(f"Skipped {counted(skipped, 'DICOM file')} that held no scan.")
    named = {text for texts in _written(labels).values() for text in texts} if labels else set()
    if len(imaging.shape) == 4 if imaging else layouts.holds_series(headers, named):
        return layouts.as_series(headers, notes)
    return [Entry(name, (name,), header) for name, header in headers.items()]


def _sheet(
    origin: str, entries: list[Entry], labels: Sheet | None, *, masked: bool, drafting: bool
) -> Sheet:
    names = [layouts.without_images_folder(e.name) if masked else e.name for e in entries]
    patients = [entry.header.patient for entry in entries]
    if not (sheet := labels):
        folders = read_folders(names, patients, drafting=drafting)
        sheet = _by_folder(origin, _beside_masks(folders, entries) if masked else folders, names)
    split = sheet.columns.get(find_name("split", sheet.columns) or "")
    if split and matches(split.text, SPLIT).all():
        sheet.held_out = matches(sheet.columns.pop(split.name).text, "(?i)^test")
    else:
        sheet.held_out = held_out(names)
    sheet.row_names = [entry.title for entry in entries]
    several = len(set(patients) - {""}) > 1  # anonymisers give all one id
    shared = repeated(filter(None, patients)) or (several and any(e.is_series for e in entries))
    if shared and not any(map(holds_patient_ids, sheet.columns)):
        if several:
            sheet = _with_patients(sheet, [e.header.patient or e.title for e in entries])
            sheet.notes.append("Some files are of one patient, so DICOM's patient id is used.")
        else:
            sheet.notes.append("The files have one DICOM patient id, yet each counts as a patient.")
    return sheet


def _beside_masks(folders: Folders, entries: list[Entry]) -> Folders:
    """Masks need no class, so a folder within `images` is a patient's, whatever its name."""
    if folders.patients:
        return folders if folders.classes else Folders(patients=folders.patients)
    inner = ((p for p in layouts.within_images(e.name) if not re.match(SPLIT, p)) for e in entries)
    patients = [next(parts, "") for parts in inner]
    if not any(patients):
        return replace(folders, note="")
    patients = [own or entry.title for own, entry in zip(patients, entries, strict=True)]
    return Folders(None, patients, "Each folder of images is read as one patient's.")


def _by_folder(origin: str, folders: Folders, names: list[Path]) -> Sheet:
    sheet = _labels(origin, np.array(folders.classes) if folders.classes else None, len(names))
    if folders.classes and folders.classes_are_sure:
        levels = tuple(sorted({tidy(name) for name in folders.classes} - {""}))
        with explained(f"The list of classes in {origin}", "Give a labels file."):
            sheet.declared["label"] = Column(name="label", kind="category", levels=levels)
    if folders.note:
        sheet.notes.append(folders.note)
    return _with_patients(sheet, folders.patients) if folders.patients else sheet


def _with_patients(sheet: Sheet, ids: list[Any]) -> Sheet:
    column = from_rows(sheet.origin, ["patient_id"], [[id_] for id_ in ids], Mapping()).columns
    return replace(sheet, columns=sheet.columns | column, patient_id="patient_id")


def _written(labels: Sheet) -> dict[str, list[str]]:
    def as_path(text: str) -> str:
        return tidy(text).replace("\\", "/").removeprefix("./").removesuffix("/")

    return {name: [*map(as_path, c.text.to_pylist())] for name, c in labels.columns.items()}


def _labelled(labels: Sheet, entries: list[Entry]) -> list[Entry]:
    """The scan of each row, which may give its path, its name, or its name without extension."""
    files: dict[str, set[int]] = {}
    for place, entry in enumerate(entries):
        for spelling in entry.spellings:
            files.setdefault(tidy(spelling), set()).add(place)
    written = _written(labels)
    column = max(written, key=lambda column: len(files.keys() & written[column]))
    # Files are often named after their patient, whose id is still needed.
    cells = labels.columns[column] if holds_patient_ids(column) else labels.columns.pop(column)
    unclear = np.array([len(files.get(text, ())) != 1 for text in written[column]])
    if unclear.any():
        raise WardsumError(
            f"{cells.first(unclear)} does not name exactly one image in the folder.",
            f"Give each row its image's path in the folder, such as {listed([entries[0].title])}.",
        )
    chosen = [entries[next(iter(files[text]))] for text in written[column]]
    if twice := repeated(entry.title for entry in chosen):
        raise WardsumError(f"{labels.origin} lists {listed(twice)} twice.", "Keep one row of each.")
    if unused := len(entries) - len(chosen):
        labels.notes.append(f"Left out {counted(unused, 'image')} that the labels do not list.")
    return chosen


def read_npz(path: Path, labels: Sheet | None) -> Sheet:
    archive = open_archive(path)
    length, ids = sum(archive.lengths.values()), archive.patient_ids
    with reading(path):
        sheet = labels or _labels(visible(path.name), archive.labels, length)
        if sheet.length != length or (ids is not None and ids.shape != (length,)):
            raise ValueError(f"its {length:,} images do not each have one label and patient id")
    if ids is not None:
        sheet = _with_patients(sheet, ids.tolist())
    tests = np.repeat(["test" in key for key in archive.lengths], [*archive.lengths.values()])
    sheet.held_out = tests if tests.any() else None
    return replace(sheet, scans=Scans(archive.scans))


def _labels(origin: str, values: NDArray[Any] | None, length: int) -> Sheet:
    if values is None:
        return Sheet(origin, {}, length)
    values = values.reshape(length, -1)
    names = [f"label_{place + 1}" for place in range(values.shape[1])]
    # The extra column keeps the row of an image that has no label.
    rows = ([*row, "."] for row in values.astype(str).tolist())
    sheet = from_rows(origin, [*(names if names[1:] else ["label"]), "row"], rows, Mapping())
    del sheet.columns["row"]
    return sheet
