"""Predicted masks for the Diagnose page: one archive of them, and a picture of each. In memory."""

import io
import zipfile
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

# Okabe and Ito's, which most people with colour blindness can tell apart.
_COLOURS = {
    "orange": (230, 159, 0),
    "sky blue": (86, 180, 233),
    "green": (0, 158, 115),
    "yellow": (240, 228, 66),
    "purple": (204, 121, 167),
    "blue": (0, 114, 178),
    "red": (213, 94, 0),
}
_SIDE, _OPACITY = 256, 0.5


def colours_of(levels: Sequence[str]) -> dict[str, str]:
    return {level: [*_COLOURS][place % len(_COLOURS)] for place, level in enumerate(levels)}


@dataclass
class HeldMasks:
    most_pictures: int
    files: dict[str, bytes] = field(default_factory=dict)
    pictures: dict[str, bytes] = field(default_factory=dict)  # by the mask's file

    def expect(self, names: Sequence[str]) -> None:
        pass

    def keep(self, name: str, content: bytes, image: NDArray[Any], places: NDArray[Any]) -> None:
        self.files[name] = content
        if len(self.pictures) < self.most_pictures:
            self.pictures[name] = _picture(image[0], places)

    def archive(self, answers: str) -> bytes:
        with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
            archive.writestr("for-research-only.csv", answers)
            for name, mask in self.files.items():
                archive.writestr(name, mask)
        return content.getvalue()


def _picture(image: NDArray[Any], places: NDArray[Any]) -> bytes:
    """Of a volume, the slice with the most marked, or else the one that varies most."""
    from PIL import Image

    if image.ndim == 3:
        marked = np.count_nonzero(places, axis=(1, 2))
        chosen = (marked if marked.any() else image.std(axis=(1, 2))).argmax()
        image, places = image[chosen], places[chosen]
    low, high = np.percentile(image, [0.5, 99.5])
    grey = (255 * (image - low) / ((high - low) or 1)).clip(0, 255)[..., None]
    colours = np.array([*_COLOURS.values()])[(places.astype(int) - 1) % len(_COLOURS)]
    shown = np.where(places[..., None] > 0, grey + _OPACITY * (colours - grey), grey)
    size = [max(_SIDE * side // max(image.shape), 1) for side in image.shape[::-1]]
    picture = Image.fromarray(shown.astype(np.uint8)).resize((size[0], size[1]))
    picture.save(file := io.BytesIO(), "PNG")
    return file.getvalue()
