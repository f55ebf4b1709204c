"""Public datasets with declared schemas, for the demo, the simulator and the benchmarks."""

import csv
import hashlib
import io
import os
import ssl
import tomllib
import zipfile
import zlib
from dataclasses import dataclass, field
from http import HTTPStatus
from pathlib import Path
from typing import TYPE_CHECKING

from wardsum.bundled import bundled
from wardsum.data.schema import Mapping, Schema, listed, spelled
from wardsum.errors import WardsumError
from wardsum.files import private_folder, write_durably

if TYPE_CHECKING:
    from wardsum.data.table import Table

_MAX_DOWNLOAD_BYTES = 64 << 20
_TCGA_REGIONS = ("northeast", "south", "west", "midwest", "europe", "canada")


@dataclass(frozen=True)
class PublicSet:
    name: str
    label: str
    credit: str
    folder: str  # within WARDSUM_DATA and the cache
    url: str  # of a zip archive that holds the files, or of the folder that they are in
    sha256: dict[str, str]  # by each file's path there
    patient_id: str | None = None
    follow_up: str | None = None  # the time until the label's event or censoring; not a feature
    test_file: str | None = None  # published beside the others, and no part of any site
    other_names: dict[str, str] = field(default_factory=dict)  # that files have in WARDSUM_DATA

    @property
    def schema_file(self) -> Path:
        return bundled(f"domains/datasets/{self.name}.schema.toml")

    @property
    def mapping_file(self) -> Path | None:
        path = bundled(f"domains/datasets/{self.name}.mapping.toml")
        return path if path.exists() else None

    def files(self) -> list[Path]:
        """One file for each natural site."""
        if self.name == "breast-cancer":
            return [_breast_cancer_file()]
        named = zip(self.sha256, self.published(), strict=True)
        published = [path for name, path in named if name != self.test_file]
        return _tcga_regions(*published) if self.name == "tcga-brca" else published

    def test_path(self) -> Path:
        assert self.test_file
        return self.published()[list(self.sha256).index(self.test_file)]

    def load(self) -> list["Table"]:
        from wardsum.data.table import load_tables

        return load_tables(
            self.files(),
            schema=Schema.load(self.schema_file),
            mapping=Mapping.load(self.mapping_file) if self.mapping_file else None,
            patient_id=self.patient_id,
        )

    def published(self) -> list[Path]:
        """From WARDSUM_DATA, else from the cache, which is filled on first use."""
        names = [Path(name).name for name in self.sha256]
        if root := os.environ.get("WARDSUM_DATA"):
            for renamed in ({}, self.other_names):
                paths = [Path(root, self.folder, renamed.get(name, name)) for name in names]
                if all(path.is_file() for path in paths):
                    return paths
        paths = [_cache() / self.folder / name for name in names]
        if not all(
            path.is_file() and self._is_whole(name, path.read_bytes())
            for name, path in zip(self.sha256, paths, strict=True)
        ):
            self._download()
        return paths

    def _is_whole(self, name: str, content: bytes) -> bool:
        return hashlib.sha256(content).hexdigest() == self.sha256[name]

    def _download(self) -> None:
        from urllib3.exceptions import HTTPError

        try:
            archive = _fetched(self.url) if self.url.endswith(".zip") else None
            for name in self.sha256:
                content = _member(archive, name) if archive else _fetched(self.url + name).read()
                if not self._is_whole(name, content):
                    raise ValueError(f"{name} does not have the expected SHA-256")
                _cached(self.folder, Path(name).name, content)
        except (HTTPError, zipfile.BadZipFile, zlib.error, ValueError, OSError) as error:
            raise WardsumError(
                f"Cannot download {self.name} from {self.url}: {error}.",
                f"Put {listed(Path(name).name for name in self.sha256)} in a folder "
                f"'{self.folder}', and set WARDSUM_DATA to the folder above it.",
            ) from None


def _fetched(url: str) -> io.BytesIO:
    """Through the environment's proxy, as other downloads on this machine go."""
    from urllib.parse import urlsplit
    from urllib.request import getproxies, proxy_bypass

    from wardsum.network import connections

    download, address = io.BytesIO(), urlsplit(url)
    proxy = None if proxy_bypass(address.netloc) else getproxies().get(address.scheme)
    with (
        connections(ssl.create_default_context(), proxy) as pool,
        pool.request("GET", url, timeout=30, preload_content=False) as response,
    ):
        if response.status != HTTPStatus.OK:
            raise ValueError(f"the server answered {response.status}")
        for chunk in response.stream():
            download.write(chunk)
            if download.tell() > _MAX_DOWNLOAD_BYTES:
                raise ValueError("the download is larger than the dataset")
    download.seek(0)
    return download


def _member(download: io.BytesIO, name: str) -> bytes:
    with zipfile.ZipFile(download) as archive:
        for member in archive.namelist():
            if Path(member).name == name:
                with archive.open(member) as file:
                    return file.read(_MAX_DOWNLOAD_BYTES)
    raise ValueError(f"the archive has no {name}")


def _cache() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "wardsum")


def _cached(folder: str, name: str, content: bytes) -> Path:
    path = private_folder(_cache() / folder) / name
    if not path.is_file() or path.read_bytes() != content:
        write_durably(path, content)
    return path


def _breast_cancer_file() -> Path:
    """scikit-learn's file, with a header in place of its line of counts."""
    from importlib.metadata import distribution

    source = distribution("scikit-learn").locate_file("sklearn/datasets/data/breast_cancer.csv")
    header = ",".join(Schema.load(public_set("breast-cancer").schema_file).names)
    content = "\n".join([header, *source.read_text().splitlines()[1:], ""]).encode()
    return _cached("breast-cancer", "breast-cancer.csv", content)


def _tcga_regions(records: Path, splits: Path) -> list[Path]:
    """FLamby's six centres. The eight patients whom it places in none are left out."""
    with splits.open(encoding="utf-8", newline="") as file:
        regions = {row["pid"]: _TCGA_REGIONS[int(row["fold2"][-1])] for row in csv.DictReader(file)}
    header, *lines = records.read_text("utf-8").splitlines()
    paths = []
    for region in _TCGA_REGIONS:
        own = [line for line in lines if regions.get(line.partition(",")[0]) == region]
        paths.append(_cached("tcga-brca", f"{region}.csv", "\n".join([header, *own, ""]).encode()))
    return paths


def table_to_csv(table: "Table", path: Path) -> None:
    write_durably(path, csv_of(table))


def csv_of(table: "Table") -> bytes:
    """Safe to open in a spreadsheet. Patient ids, if any, come first, as `patient_id`."""

    def cell(value: object) -> str:
        if isinstance(value, str):
            return f"'{value}" if value.lstrip().startswith(("=", "+", "-", "@")) else value
        return spelled(value)

    columns = {} if table.patient_ids is None else {"patient_id": table.patient_ids}
    for name, values in table.frame.items():
        columns[str(name)] = values.astype(object).to_numpy(dtype=object, na_value="")
    text = io.StringIO()
    writer = csv.writer(text)
    writer.writerow(map(cell, columns))
    for row in zip(*columns.values(), strict=True):
        cells = list(map(cell, row))
        writer.writerow(cells if any(cells) else ["#N/A"] * len(cells))  # empty rows are skipped
    return text.getvalue().encode()


def public_set(name: str) -> PublicSet:
    if name not in _SETS:
        raise WardsumError(
            f"There is no public set {listed([name])}.", f"Choose one of {listed(PUBLIC_SETS)}."
        )
    return _SETS[name]


_CATALOGUE = tomllib.loads(Path(__file__).with_name("public_sets.toml").read_text("utf-8"))
_SETS = {name: PublicSet(name, **fields) for name, fields in _CATALOGUE.items()}
PUBLIC_SETS = tuple(_SETS)
