"""Small made-up scans, each with a bright lesion and its mask."""

import nibabel
import numpy as np

SCHEMA = """version = 1
image = [1, 4, 12, 16]
[pixels]
range = [0, 255]
[mask]
levels = ["background", "lesion"]
values = [0, 7]
"""


def scan(random, depth, marked=True):
    """An image and its mask, as slices, rows and columns."""
    mask, (top, left) = np.zeros((depth, 12, 16), np.uint8), random.integers(1, 6, 2)
    mask[:, top : top + 4, left : left + 5] = 7 * marked
    return (random.integers(60, 90, mask.shape) + 20 * mask).astype(np.int16), mask


def write_scans(folder, seed, count=16, marked=16):
    random = np.random.default_rng(seed)
    for number in range(count):
        pair = scan(random, 3 + number % 2, number < marked)
        for name, volume in zip(("images", "masks"), pair, strict=True):
            (folder / name).mkdir(parents=True, exist_ok=True)
            image = nibabel.Nifti1Image(volume.T, np.diag([2, 2, 3, 1]))
            image.to_filename(folder / name / f"{seed}-{number}.nii.gz")


def add_scans(site, seed, name="scans", **options):
    folder, schema = site.home.with_suffix(f".{name}"), site.home.with_suffix(".toml")
    write_scans(folder, seed, **options)
    schema.write_text(SCHEMA)
    site.add_dataset(name, folder, schema=schema)
    site.publish(name)
