"""What a site knows of one dataset."""

from pathlib import Path
from typing import TYPE_CHECKING, Literal

from wardsum.data.bundles import FILES_SCHEMA
from wardsum.data.recipes.cohort import Cohort
from wardsum.data.schema import Mapping, Schema, listed
from wardsum.displayed import html
from wardsum.errors import WardsumError
from wardsum.record import Record

if TYPE_CHECKING:
    from wardsum.data.table import Table

_LEAST_SIZE = 10  # that any dataset declares


class Reading(Record):
    """How the owner's file is read. An update is read the same way."""

    mapping: Mapping | None = None
    patient_id: str | None = None
    independent_rows: bool = False
    drop: tuple[str, ...] = ()
    keep: tuple[str, ...] = ()
    query: str | None = None
    recipe: str | None = None
    cohort: Cohort | None = None
    outcome: str | None = None

    def load(self, source: Path | str, schema: Schema | None, labels: Path | None) -> "Table":
        from wardsum.data.table import load_table

        if self.outcome and (self.cohort or not self.outcome.startswith("condition_")):
            raise WardsumError(
                f"The features cannot end before {listed([self.outcome])}.",
                "Give --outcome a column such as condition_44054006, or use a cohort file alone.",
            )
        return load_table(source, schema=schema, labels=labels, **dict(self))


class Dataset(Record):
    format: Literal[1] = 1
    name: str
    summary: str
    version: int
    patients: int
    rows: int
    columns: Schema
    reading: Reading
    has_ids: bool
    file: str
    sha256: str
    own_split: bool | None = None  # whether the dataset marks test rows; None if not recorded
    # It is files, not a table. Its columns and sizes then say nothing.
    scripts_only: bool = False
    published_to: tuple[str, ...] = ()
    # Its owner has published a mock, but has not confirmed the schema and size of the real rows.
    mock_only: bool = False
    # What reading the file came across. These count private values, so they are never offered.
    notes: tuple[str, ...] = ()

    @property
    def offered(self) -> "Dataset":
        """As researchers may know it."""
        return self.undescribed if self.mock_only else self

    def readers(self, everyone: str) -> str:
        """To whom it is published, in words. `everyone` stands for "*"."""
        whom = everyone if "*" in self.published_to else ", ".join(self.published_to)
        return f"{whom} (mock only)" if whom and self.mock_only else whom or "nobody"

    @property
    def undescribed(self) -> "Dataset":
        """With nothing that derives from its rows. Only a script can do without that."""
        size = {"patients": _LEAST_SIZE, "rows": _LEAST_SIZE, "has_ids": False, "own_split": None}
        return self.model_copy(update={"scripts_only": True, "columns": FILES_SCHEMA, **size})

    def looks_like(self, other: "Dataset") -> bool:
        """To researchers, who see only its schema, declared size and unit."""
        shown = {"columns", "patients", "rows", "has_ids"}
        return self.model_dump(include=shown) == other.model_dump(include=shown)

    @property
    def unit(self) -> Literal["patient", "row"]:
        """What ε and the minimum sizes protect."""
        return "patient" if self.has_ids else "row"

    def _repr_html_(self) -> str:
        return html("dataset", self)
