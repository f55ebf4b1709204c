"""Made-up sources of any size, written a batch at a time."""

import gzip
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv
import pyarrow.parquet
from PIL import Image

from wardsum.data.schema import Column, Schema

SIDE = 224
_BATCH = 100_000
_NUMBERS = {  # mean, deviation, decimals, bounds
    "age": (62, 12, 0, (0, 120)),
    "systolic": (130, 15, 0, (50, 250)),
    "pulse": (78, 10, 0, (20, 220)),
    "bmi": (27, 3, 1, (10, 60)),
    "temperature": (37, 0.5, 1, (30, 44)),
    "creatinine": (1.2, 0.15, 2, (0, 10)),
    "glucose": (120, 15, 2, (20, 600)),
    "risk": (50, 8, 6, (0, 100)),
}
_LEVELS = {
    "sex": ("female", "male"),
    "smoker": ("no", "yes"),
    "arrival": ("ambulance", "referral", "transfer", "walk-in"),
    "specialty": ("cardiology", "general medicine", "oncology", "respiratory", "surgery"),
    "diagnosis": tuple(f"I{code}" for code in range(10, 50)),
}
TABLE_SCHEMA = Schema(
    columns=(
        *(
            Column(name=name, kind="number" if decimals else "integer", bounds=bounds)
            for name, (_, _, decimals, bounds) in _NUMBERS.items()
        ),
        *(Column(name=name, kind="category", levels=levels) for name, levels in _LEVELS.items()),
        Column(name="label", kind="category", levels=("no", "yes")),
    )
)
IMAGE_SCHEMA = Schema(columns=TABLE_SCHEMA.columns[-1:], image=(1, SIDE, SIDE))


def _rows(count, patients, random):
    """Each patient's rows are scattered through the file, which is the hardest order."""
    numbers = pa.array(random.integers(*patients, count)).cast(pa.string())
    columns = {"mrn": pc.binary_join_element_wise("MRN", numbers, "-")}
    for name, (mean, deviation, decimals, _) in _NUMBERS.items():
        values = random.normal(mean, deviation, count).round(decimals)
        columns[name] = pa.array(values, mask=random.random(count) < 0.03 * (name != "age"))
    for name, levels in _LEVELS.items():
        columns[name] = pa.array(levels).take(random.integers(len(levels), size=count))
    ill = columns["age"].to_numpy() + random.logistic(0, 8, count) > 68
    return pa.table(columns | {"label": pc.if_else(ill, "yes", "no")})


def write_table(path: Path, rows: int, seed: int = 0) -> Path:
    """CSV, gzipped CSV or Parquet, by the name. Four in five rows are a patient's first."""
    random, patients = np.random.default_rng(seed), (10**9 * (seed + 1) + np.array([0, 2 * rows]))
    schema = _rows(1, patients, random).schema
    with gzip.open(path, "wb", 1) if path.suffix == ".gz" else path.open("wb") as file:
        if path.suffix == ".parquet":
            writer = pyarrow.parquet.ParquetWriter(file, schema)
        else:
            options = pyarrow.csv.WriteOptions(quoting_style="none")
            writer = pyarrow.csv.CSVWriter(file, schema, write_options=options)
        with writer:
            for start in range(0, rows, _BATCH):
                writer.write(_rows(min(_BATCH, rows - start), patients, random))
    return path


def write_images(folder: Path, count: int, seed: int = 0) -> Path:
    """A folder for each label. The ill have a bright patch."""
    random = np.random.default_rng(seed)
    for number in range(count):
        pixels = random.integers(0, 128, (SIDE // 4, SIDE // 4), np.uint8).repeat(4, 0).repeat(4, 1)
        pixels[80:140, 80:140] += np.uint8(100 * (number % 2))
        path = folder / ("no", "yes")[number % 2] / f"{number:06}.png"
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.fromarray(pixels).save(path, compress_level=1)
    return folder
