"""Which files make one row: a DICOM series, a case's channels, and the mask beside them."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from wardsum.data.readers.display import Header
from wardsum.data.schema import listed
from wardsum.errors import WardsumError
from wardsum.text import counted

_IMAGES = re.compile(r"(?i)images(tr|ts)?")
_MASKS = re.compile(r"(?i)(?:masks|labels|segmentations|ground[ _-]?truth)(tr|ts)?")
_CHANNEL = re.compile(r"(.+)_(00\d\d)")
_MASK_ENDING = re.compile(r"(?i)[_-](mask|seg|segmentation|label)$")
_NUMBER = re.compile(r"[_-]\d+$")


@dataclass(frozen=True)
class Entry:
    """One row. Its paths are relative to the source's folder."""

    name: Path  # a file; nnU-Net's lacks the channel's number
    files: tuple[Path, ...]  # a series' slices, or one for each channel
    header: Header = field(default_factory=Header)
    is_series: bool = False
    folder: Path | None = None  # the outermost that holds this series and no other
    mask: Path | None = None

    @property
    def title(self) -> str:
        return (self.folder or self.name).as_posix()

    @property
    def places(self) -> list[Path]:
        """The file, and the folders that are this series' own."""
        own = (p for p in self.name.parents if self.folder and p.is_relative_to(self.folder))
        return [self.name, *own]

    @property
    def spellings(self) -> set[str]:
        """What a labels file may call it."""
        spellings = {text for place in self.places for text in (place.as_posix(), place.name)}
        if self.is_series:
            spellings |= {self.header.patient, self.header.series} - {""}
        return spellings | {stem_of(self.name)}


def stem_of(name: Path) -> str:
    return Path(name.name.removesuffix(".gz")).stem


def without_images_folder(name: Path) -> Path:
    """The folders that may say something of a masked image. nnU-Net's test cases are in `test`."""
    folders = ("test" if part.lower() == "imagests" else part for part in name.parts[:-1])
    return Path(*(part for part in folders if not _IMAGES.fullmatch(part)), name.name)


def within_images(name: Path) -> tuple[str, ...]:
    key = _key(name, _IMAGES)
    return key[2].parts[:-1] if key else ()


def masks_among(names: Collection[Path]) -> set[Path]:
    """The files under a `masks` or `labels` folder that has an `images` folder beside it."""
    beside = {key[0] for name in names if (key := _key(name, _IMAGES))}
    return {name for name in names if (key := _key(name, _MASKS)) and key[0] in beside}


def without_loose_masks(names: Sequence[Path], notes: list[str]) -> list[Path]:
    """`3_mask.png` or `3_mask_2.png` beside `3.png` would pass for another image of its class."""
    stems = {(name.parent, stem_of(name)) for name in names}

    def is_mask(name: Path) -> bool:
        stem, endings = _MASK_ENDING.subn("", _NUMBER.sub("", stem_of(name)))
        return bool(endings) and (name.parent, stem) in stems

    images = [name for name in names if not is_mask(name)]
    if loose := len(names) - len(images):
        notes.append(
            f"Left out {counted(loose, 'file')} named as the mask of an image in the same folder. "
            "Masks are read from masks/, beside images/."
        )
    return images


def _key(name: Path, kind: re.Pattern[str]) -> tuple[Path, str, Path] | None:
    """The path up to the folder of that kind, nnU-Net's Tr or Ts, and the rest."""
    for place, part in enumerate(name.parts[:-1]):
        if found := kind.fullmatch(part):
            return (
                Path(*name.parts[:place]),
                (found[1] or "").lower(),
                Path(*name.parts[place + 1 :]),
            )
    return None


def holds_series(headers: Mapping[Path, Header], named: Collection[str]) -> bool:
    """Slices stay rows of their own where a labels file names them, or classes divide a series."""
    series = [names for names in _series(headers) if len(names) > 1]
    if any(
        sum(not Entry(name, ()).spellings.isdisjoint(named) for name in names) > 1
        for names in series
    ):
        return False
    placed = [(own.patient, own.series, name.parent) for name, own in headers.items() if own.places]
    folders = {folder for folder in placed if folder[1]}
    if len({folder[:2] for folder in folders}) < len(folders) and not _are_copies(headers):
        return False
    return any(
        len({place for name in names for place in headers[name].places}) > 1
        for names in _series(headers)
    )


def _are_copies(headers: Mapping[Path, Header]) -> bool:
    """An anonymiser may give all series one id. Their slices' places then repeat."""
    places = [(own.patient, own.series, place) for own in headers.values() for place in own.places]
    return len(set(places)) < len(places)


def _series(headers: Mapping[Path, Header]) -> Iterable[list[Path]]:
    groups = defaultdict(list)
    for name, own in headers.items():
        if own.places:
            alone = name if len(own.places) > 1 else None  # an enhanced file is a whole volume
            groups[name.parent, own.patient, own.series, alone].append(name)
    return groups.values()


def as_series(headers: Mapping[Path, Header], notes: list[str]) -> list[Entry]:
    series = list(_series(headers))
    others = [Entry(name, (name,), own) for name, own in headers.items() if not own.is_dicom]
    if unplaced := len(headers) - len(others) - sum(map(len, series)):
        notes.append(f"Skipped {counted(unplaced, 'DICOM image')} of no volume, such as scouts.")
    held: dict[Path, int] = defaultdict(int)
    for name in (*(names[0] for names in series), *(entry.name for entry in others)):
        for folder in name.parents:
            held[folder] += 1

    def own_folder(name: Path) -> Path | None:
        folders = name.parents[: len(within_images(name)) or -1]
        return min((folder for folder in folders if held[folder] == 1), default=None)

    entries = [Entry(n[0], tuple(n), headers[n[0]], True, own_folder(n[0])) for n in series]
    return sorted([*entries, *others], key=lambda entry: entry.name)


def with_channels(entries: Sequence[Entry], masks: Collection[Path], wanted: bool) -> list[Entry]:
    """nnU-Net's case_0000 and case_0001 are one row. Elsewhere such names may number images.

    `wanted` says that the schema has several channels, which are no colours.
    """
    masked = {stem_of(mask) for mask in masks}
    cases: dict[Path, dict[int, Entry]] = defaultdict(dict)
    for entry in entries:
        stem, key = stem_of(entry.name), _key(entry.name, _IMAGES)
        found = None if entry.header.is_dicom else _CHANNEL.fullmatch(stem)
        if found and stem not in masked and (wanted or found[1] in masked or (key and key[1])):
            name = entry.name.with_name(found[1] + entry.name.name.removeprefix(stem))
            cases[name][int(found[2])] = entry
        else:
            cases[entry.name][0] = entry
    if gaps := [name for name, own in cases.items() if sorted(own) != list(range(len(own)))]:
        raise WardsumError(
            f"The channels of {listed(map(str, gaps))} are not numbered from _0000 without a gap.",
            "Add the missing files.",
        )
    return [
        replace(own[0], name=name, files=tuple(f for c in sorted(own) for f in own[c].files))
        for name, own in cases.items()
    ]


def with_masks(entries: Sequence[Entry], masks: Collection[Path], notes: list[str]) -> list[Entry]:
    """Each image has one mask, of its own name. Only nnU-Net's test cases may go without."""
    named = defaultdict(set)
    for mask in masks:
        if key := _key(mask, _MASKS):
            for stem in (stem_of(mask), _MASK_ENDING.sub("", stem_of(mask))):
                named[*key[:2], key[2].with_name(stem)].add(mask)
    paired, lacking, untested = [], [], 0
    for entry in entries:
        places = [entry.name.with_name(stem_of(entry.name)), *entry.places[1:]]
        keys = [key for place in places if (key := _key(place, _IMAGES))]
        if len(found := sorted({mask for key in keys for mask in named.get(key, ())})) > 1:
            raise WardsumError(
                f"One image has several masks: {listed(map(str, found))}.",
                "Keep one, with a value for each level.",
            )
        if found:
            paired.append(replace(entry, mask=found[0]))
        elif keys and keys[0][1] == "ts":
            untested += 1
        else:
            lacking.append((entry.folder or entry.files[0]).as_posix())
    if lacking:
        raise WardsumError(
            f"There is no mask for {listed(lacking)}.",
            "Put each image in images/ and a mask of the same name in masks/, or take it out. "
            "An image with nothing to mark needs an empty mask.",
        )
    if spare := sorted(set(masks) - {entry.mask for entry in paired}):
        raise WardsumError(
            f"There is no image for {listed(map(str, spare))}.", "Add it, or take the mask out."
        )
    if untested:
        notes.append(f"Left out {counted(untested, 'case')} of imagesTs with no mask in labelsTs.")
    return paired
