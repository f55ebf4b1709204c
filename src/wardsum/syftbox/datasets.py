"""A site's datasets as Syft datasets, and who may see them as Syft permissions."""

from collections.abc import Iterable
from pathlib import Path

from syft_datasets.dataset_manager import SyftDatasetManager
from syft_permissions import AccessLevel, ACLRequest, ACLService, User
from syft_perms import SyftPermContext

from wardsum.errors import WardsumError


class DatasetStore:
    def __init__(self, box: Path, owner: str) -> None:
        self._owner, self._datasite = owner, box / owner
        self._datasite.mkdir(parents=True, exist_ok=True)
        self._manager = SyftDatasetManager(box, owner)

    def names(self) -> list[str]:
        return [dataset.name for dataset in self._manager.get_all(self._owner)]

    def create(self, name: str, mock: Path, private: Path, summary: str = "") -> None:
        """Copy both halves in. Nobody else may see either."""
        try:
            self._manager.create(name, mock, private, summary=summary)
        except ValueError as error:
            raise WardsumError(f"Syft refuses {name!r}: {error}", "Choose another name.") from None

    def delete(self, name: str) -> None:
        self._manager.delete(name, require_confirmation=False)

    def folders(self, name: str) -> tuple[Path, Path]:
        """The mock half and the private half."""
        try:
            dataset = self._manager.get(name)
        except FileNotFoundError:
            raise WardsumError(
                f"Syft has no dataset {name!r}.", "Run `remove-dataset`, then add it again."
            ) from None
        return Path(dataset.mock_dir), Path(dataset.private_dir)

    def share(self, name: str, readers: Iterable[str]) -> None:
        """ "*" is everyone."""
        folder = SyftPermContext(datasite=self._datasite).open(f"{self._mock_path(name)}/")
        for reader in readers:
            folder.grant_read_access(reader)

    def readers(self, name: str, candidates: Iterable[str]) -> list[str]:
        service = ACLService(owner=self._owner)
        service.load_permissions_from_filesystem(self._datasite)
        path = f"{self._mock_path(name)}/dataset.yaml"
        return [
            email
            for email in candidates
            if service.can_access(
                ACLRequest(path=path, level=AccessLevel.READ, user=User(id=email))
            )
        ]

    def _mock_path(self, name: str) -> str:
        return self.folders(name)[0].resolve().relative_to(self._datasite.resolve()).as_posix()
