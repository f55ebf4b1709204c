"""What a site needs to read and show new patients for a model, even once its dataset is gone."""

from pathlib import Path
from typing import Literal, Self

from pydantic import Field

from wardsum.data.schema import Mapping
from wardsum.datasite.datasets.dataset import Dataset
from wardsum.files import write_durably
from wardsum.record import Record, explained

_FILE = "layout.json"


class Layout(Record):
    """The site's own, and never the researcher's. It lies in the model's folder."""

    format: Literal[1] = 1
    mapping: Mapping | None = None
    patient_id: str | None = None
    descriptions: dict[str, str] = Field(default_factory=dict)  # by column
    outcome_name: str = Field(default="", max_length=100)

    @classmethod
    def kept_in(cls, folder: Path, dataset: Dataset | None) -> Self:
        """The first call takes it from the dataset, and later ones find it there."""
        if (path := folder / _FILE).exists():
            with explained("The layout of this model", "Restore the site from a backup."):
                return cls.model_validate_json(path.read_bytes())
        if not dataset:
            return cls()
        layout = cls(
            mapping=dataset.reading.mapping,
            patient_id=dataset.reading.patient_id,
            descriptions={c.name: c.description for c in dataset.columns.columns if c.description},
        )
        layout.save(folder)
        return layout

    def save(self, folder: Path) -> None:
        write_durably(folder / _FILE, self.to_bytes())

    @property
    def converts(self) -> bool:
        """Whether the site's own files have other units than the model."""
        return bool(self.mapping and any(rule.converts for rule in self.mapping.columns.values()))
