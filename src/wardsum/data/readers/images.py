"""Images with their labels, from an .npz file or a folder."""

import zipfile
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray

from wardsum.data.readers.cells import matches, tidy
from wardsum.data.readers.display import Decoded, Pixels
from wardsum.data.readers.folders import SPLIT, Folders, held_out, read_folders
from wardsum.data.readers.pixels import decode, fitted, is_image, patient_of
from wardsum.data.readers.sheet import Sheet, from_rows
from wardsum.data.rows.digests import digest_of
from wardsum.data.schema import (
    Column,
    ImageShape,
    Mapping,
    describe_image,
    find_name,
    listed,
    repeated,
)
from wardsum.data.schema.identifiers import holds_patient_ids
from wardsum.errors import WardsumError
from wardsum.record import explained
from wardsum.text import counted, visible

_MAX_DRAFT_SIDE = 128
_DRAFT_SIDE = 64  # for images that are larger, or not all of one size
_MAX_ARCHIVE_BYTES = 8 << 30
_SPLITS = ("train", "val", "valid", "validation", "test")
_ARRAYS = [("images", "labels"), ("x", "y"), ("X", "y")] + [
    pair for s in _SPLITS for pair in [(f"{s}_images", f"{s}_labels"), (f"x_{s}", f"y_{s}")]
]


def image_files(source: Path) -> list[Path]:
    found = sorted(source.rglob("*")) if source.is_dir() else [source]
    shown = (p for p in found if not any(n.startswith(".") for n in p.relative_to(source).parts))
    return [path for path in shown if path.is_file() and is_image(path)]


def read_images(
    source: Path, files: list[Path], labels: Sheet | None, shape: ImageShape | None
) -> Sheet:
    """Rows follow `labels`; without them, the files' order, labelled by their folders."""
    root, origin = source if source.is_dir() else source.parent, visible(source.name)
    found = {path.relative_to(root): patient_of(path) for path in files}
    owners = {name: owner for name, owner in found.items() if owner is not None}
    if not owners:
        raise WardsumError(
            f"{origin} holds no scan, only DICOM objects such as reports and plans.",
            "Export the images themselves.",
        )
    names = _labelled(labels, list(owners)) if labels else list(owners)
    patients = [owners[name] for name in names]
    sheet = labels or _by_folder(origin, read_folders(names, patients, drafting=not shape), names)
    split = sheet.columns.get(find_name("split", sheet.columns) or "")
    if split and matches(split.text, SPLIT).all():
        sheet.held_out = matches(sheet.columns.pop(split.name).text, "(?i)^test")
    else:
        sheet.held_out = held_out(names)
    if skipped := len(found) - len(owners):
        sheet.notes.append(f"Skipped {counted(skipped, 'DICOM file')} that held no scan.")
    several = len(set(patients) - {""}) > 1  # anonymisers give all one id
    if repeated(filter(None, patients)) and not any(map(holds_patient_ids, sheet.columns)):
        if several:
            sheet = _with_patients(sheet, [owners[name] or name.as_posix() for name in names])
            sheet.notes.append("Some files are of one patient, so DICOM's patient id is used.")
        else:
            sheet.notes.append("The files have one DICOM patient id, yet each counts as a patient.")
    sheet.row_names = [name.as_posix() for name in names]
    return _with_images(sheet, (decode(root / name) for name in names), shape)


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


def _labelled(labels: Sheet, names: list[Path]) -> list[Path]:
    """The file of each row, which may give its path, its name, or its name without extension."""
    files: dict[str, set[Path]] = {}
    for name in names:
        for spelling in (name.as_posix(), name.name, Path(name.name.removesuffix(".gz")).stem):
            files.setdefault(tidy(spelling), set()).add(name)
    written = {
        column: [tidy(text).replace("\\", "/").removeprefix("./") for text in c.text.to_pylist()]
        for column, c in labels.columns.items()
    }
    column = max(written, key=lambda column: len(files.keys() & written[column]))
    # Files are often named after their patient, whose id is still needed.
    cells = labels.columns[column] if holds_patient_ids(column) else labels.columns.pop(column)
    unclear = np.array([len(files.get(text, ())) != 1 for text in written[column]])
    if unclear.any():
        raise WardsumError(
            f"{cells.first(unclear)} does not name exactly one image in the folder.",
            f"Give each row its image's path within the folder, such as {listed(names[:1])}.",
        )
    chosen = [next(iter(files[text])) for text in written[column]]
    if twice := repeated(map(str, chosen)):
        raise WardsumError(f"{labels.origin} lists {listed(twice)} twice.", "Keep one row of each.")
    if unused := len(names) - len(chosen):
        labels.notes.append(f"Left out {counted(unused, 'image')} that the labels do not list.")
    return chosen


def read_npz(path: Path, labels: Sheet | None, shape: ImageShape | None) -> Sheet:
    origin = visible(path.name)
    try:
        with zipfile.ZipFile(path) as archive:
            if sum(member.file_size for member in archive.infolist()) > _MAX_ARCHIVE_BYTES:
                raise ValueError(f"it unpacks to more than {_MAX_ARCHIVE_BYTES >> 30} GB")
        with np.load(path, allow_pickle=False) as arrays:
            parts = [(x, _as_pixels(arrays[x]), arrays.get(y)) for x, y in _ARRAYS if x in arrays]
            ids = arrays.get("patient_ids")
        if not (length := sum(len(images) for _, images, _ in parts)):
            raise ValueError("it holds no images")
        given = [y.reshape(len(y), -1) for _, x, y in parts if y is not None and len(y) == len(x)]
        if len(given) != len(parts) and any(y is not None for _, _, y in parts):
            raise ValueError("it does not have one label for each image")
        sheet = labels or _labels(origin, np.concatenate(given) if given else None, length)
        if sheet.length != length or (ids is not None and ids.shape != (length,)):
            raise ValueError(f"its {length:,} images do not each have one label and patient id")
    except WardsumError:
        raise
    except Exception as error:  # zipfile, zlib and numpy each have their own errors for damage
        raise WardsumError(
            f"Cannot read {origin}: {visible(str(error))}.",
            "Save arrays `images` and `labels`, or `train_images`, `train_labels`, `test_images` "
            "and `test_labels`, with numpy.savez.",
        ) from None
    if ids is not None:
        sheet = _with_patients(sheet, ids.tolist())
    tests = np.concatenate([np.full(len(images), "test" in key) for key, images, _ in parts])
    sheet.held_out = tests if tests.any() else None
    return _with_images(sheet, (Decoded(p) for _, images, _ in parts for p in images), shape)


def _as_pixels(images: NDArray[Any]) -> Pixels:
    if images.ndim == 4 and images.shape[3] not in (1, 3):
        images = images.transpose(0, 2, 3, 1)
    if images.ndim == 4 and images.shape[3] == 1:
        images = images[..., 0]
    if images.ndim < 3 or images.shape[3:] not in ((), (3,)) or 0 in images.shape[1:]:
        raise ValueError(f"an array of shape {images.shape} is not grey or colour images")
    top = 1 if images.dtype.kind in "fb" else 255
    if not ((images >= 0) & (images <= top)).all():
        raise ValueError("pixels must be whole numbers from 0 to 255, or fractions from 0 to 1")
    return np.asarray((images * 255.0).round() if top == 1 else images, dtype=np.uint8)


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


def _with_images(sheet: Sheet, decoded: Iterable[Decoded], shape: ImageShape | None) -> Sheet:
    kept, digests, sizes = [], [], set()
    for pixels, caveats in decoded:
        digests.append(digest_of(pixels.tobytes()))
        sizes.add(pixels.shape[:2])
        sheet.notes += [caveat for caveat in caveats if caveat not in sheet.notes]
        if shape or max(pixels.shape[:2]) > _MAX_DRAFT_SIDE:  # shrink now, to bound the memory
            size = shape or (1 if pixels.ndim == 2 else 3, _DRAFT_SIDE, _DRAFT_SIDE)
            pixels = fitted(pixels, *size).transpose(1, 2, 0)
            pixels = pixels[..., 0] if size[0] == 1 else pixels
        kept.append(pixels)
    if not shape:
        height, width = kept[0].shape[:2] if len(sizes) == 1 else (_DRAFT_SIDE, _DRAFT_SIDE)
        shape = cast(ImageShape, (3 if any(p.ndim == 3 for p in kept) else 1, height, width))
    if sizes != {shape[1:]}:
        sheet.notes.append(f"Images are resized to {describe_image(shape)}.")
    sheet.images = np.stack([fitted(pixels, *shape) for pixels in kept])
    sheet.image_digests = np.array(digests, dtype=np.uint64)
    return sheet
