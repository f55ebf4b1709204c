"""The names of channels and mask levels in nnU-Net's dataset.json, in both of its forms."""

import json
from pathlib import Path
from typing import Any, NamedTuple

from wardsum.data.schema import Mask
from wardsum.errors import WardsumError
from wardsum.record import explained
from wardsum.text import visible

_REMEDY = 'Give it "labels" such as {"background": 0, "tumour": 1}.'


class Description(NamedTuple):
    channels: tuple[str, ...] = ()
    mask: Mask | None = None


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
