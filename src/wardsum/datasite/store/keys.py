"""Each approved study's own key. It lasts as long as the study, and is in no backup."""

from pathlib import Path

from wardsum.crypto.masks import StudyKey
from wardsum.datasite.store.records import Records
from wardsum.datasite.store.requests import Held
from wardsum.files import write_durably


class StudyKeys:
    def __init__(self, records: Records) -> None:
        self._records = records

    def __contains__(self, study: str) -> bool:
        return self._file(study).exists()

    def studies(self) -> list[str]:
        return [path.name for path in self._records.folder("keys").iterdir()]

    def create(self, study: str) -> None:
        write_durably(self._file(study), StudyKey().secret)

    def read(self, study: str) -> StudyKey:
        try:
            return StudyKey(self._file(study).read_bytes())
        except FileNotFoundError:
            raise Held("The study's key is gone.") from None

    def delete(self, study: str) -> None:
        self._file(study).unlink(missing_ok=True)

    def _file(self, study: str) -> Path:
        return self._records.folder("keys") / study
