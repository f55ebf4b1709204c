"""The names of channels and mask levels in nnU-Net's dataset.json, in both of its forms."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any, NamedTuple

from wardsum.data.schema import Imaging, Mask, listed, name_key
from wardsum.errors import WardsumError
from wardsum.record import explained
from wardsum.text import visible

_REMEDY = 'Give it "labels" such as {"background": 0, "tumour": 1}.'


class Description(NamedTuple):
    channels: tuple[str, ...] = ()
    mask: Mask | None = None

    def check(self, imaging: Imaging) -> None:
        """A name that the schema also has must stand for the same channel or value there."""
        channels, own, mask = (
            imaging.pixels.channels if imaging.pixels else (),
            self.mask,
            imaging.mask,
        )
        if _differ(enumerate(self.channels), enumerate(channels)):
            raise WardsumError(
                f"dataset.json has the channels {listed(self.channels)}, "
                f"and the schema {listed(channels)}.",
                "Number the files in the schema's order.",
            )
        if (
            own
            and mask
            and _differ(
                zip(own.values, own.levels, strict=True), zip(mask.values, mask.levels, strict=True)
            )
        ):
            raise WardsumError(
                f"dataset.json has the levels {own.describe()}, and the schema {mask.describe()}.",
                "Give each level of the schema's mask the value that it has in these files.",
            )


def _differ(ours: Iterable[tuple[int, str]], theirs: Iterable[tuple[int, str]]) -> bool:
    named = {(number, name_key(name)) for number, name in theirs}
    known = {name for _, name in named}
    return any(name_key(name) in known and (n, name_key(name)) not in named for n, name in ours)


def read_description(folder: Path) -> Description:
    if not (path := folder / "dataset.json").is_file():
        return Description()
    try:
        fields = json.loads(path.read_bytes())
        channels = fields.get("channel_names") or fields.get("modality") or {}
        names = tuple(str(channels[number]) for number in sorted(channels, key=int))
        levels = _levels(fields["labels"]) if "labels" in fields else {}
    except (ValueError, TypeError, AttributeError, RecursionError) as error:
        raise WardsumError(f"Cannot read {path}: {visible(str(error))}.", _REMEDY) from None
    with explained(str(path), _REMEDY):
        mask = Mask(levels=tuple(levels.values()), values=tuple(levels)) if levels else None
    return Description(names, mask)


def _levels(labels: dict[str, Any]) -> dict[int, str]:
    """By value. A region that joins several values names none of them."""
    if "ignore" in labels:
        raise ValueError("it has an `ignore` label, and every voxel must have a level")
    if all(key.isdigit() and isinstance(name, str) for key, name in labels.items()):
        return {int(key): labels[key] for key in sorted(labels, key=int)}
    regions = {name: own if isinstance(own, list) else [own] for name, own in labels.items()}
    names = {int(own[0]): name for name, own in regions.items() if len(own) == 1}
    values = sorted({int(value) for own in regions.values() for value in own})
    return {value: names.get(value, f"label_{value}") for value in values}
