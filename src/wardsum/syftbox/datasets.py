"""A site's datasets as Syft datasets, and who may see them as Syft permissions."""

from collections.abc import Iterable, Mapping
from pathlib import Path

from syft_datasets.dataset_manager import SyftDatasetManager
from syft_datasets.url import SyftBoxURL
from syft_permissions import (
    PERMISSION_FILE_NAME,
    AccessLevel,
    ACLRequest,
    ACLService,
    RuleSet,
    User,
)
from syft_perms import SyftPermContext

from wardsum.errors import WardsumError
from wardsum.files import flush, write_folder


class DatasetStore:
    def __init__(self, box: Path, owner: str) -> None:
        self._owner, self._datasite = owner, box / owner
        self._datasite.mkdir(parents=True, exist_ok=True)
        self._manager = SyftDatasetManager(box, owner)
        self._storage, self._box, self._home = self._manager.storage, box, box.parent

    def names(self) -> list[str]:
        """Of damaged datasets too."""
        return [ref.name for ref in self._storage.iter_dataset_refs(self._owner)]

    def create(self, name: str, mock: Path, private: Path, summary: str = "") -> None:
        """Copy both halves in. Nobody else may see either."""
        try:
            self._manager.create(name, mock, private, summary=summary)
        except ValueError as error:
            raise WardsumError(f"Syft refuses {name!r}: {error}", "Choose another name.") from None
        self._flush(name)

    def replace_mock(
        self,
        name: str,
        files: Mapping[str, bytes],
        readme: str | None = None,
        tags: Iterable[str] = (),
        location: str | None = None,
    ) -> None:
        """`readme` is one of the files."""
        ref = self._storage.find_dataset_ref(self._owner, name)
        dataset, folder = self._storage.read_dataset(ref), self.folders(name)[0]
        before, earlier = dataset.disk_dict(), {*dataset.mock_files, dataset.readme_path}
        write_folder(folder, files)
        urls = {path: SyftBoxURL.from_path(folder / path, self._box.resolve()) for path in files}
        dataset.readme_url = urls.pop(readme) if readme else None
        dataset.mock_files_urls = list(urls.values())
        dataset.tags, dataset.location = list(tags), location
        if dataset.disk_dict() != before:  # A crash while Syft writes would damage the dataset.
            self._storage.write_dataset_metadata(ref, dataset)
        for path in earlier - {None, *(folder / path for path in files)}:
            path.unlink(missing_ok=True)
        self._flush(name)

    def delete(self, name: str) -> None:
        self._storage.delete_dataset(self._owner, name)

    def folders(self, name: str) -> tuple[Path, Path]:
        """The mock half and the private half."""
        try:
            dataset = self._storage.read_dataset(self._storage.find_dataset_ref(self._owner, name))
            return Path(dataset.mock_dir), Path(dataset.private_dir)
        except Exception as error:  # Syft lets through what YAML, pydantic or the disk raise.
            raise _damaged(name) from error

    def private_files(self, name: str) -> list[Path]:
        """Even if what Syft says of the dataset cannot be read, or is not written yet."""
        storage = self._storage
        refs = [ref for ref in storage.iter_dataset_refs(self._owner) if ref.name == name] or [
            storage.new_dataset_ref(name, version)
            for version in storage.target_protocol_versions_for_peers(None)
        ]
        return [path for ref in refs for path in storage.private_dataset_dir(ref).glob("*")]

    def share(self, name: str, readers: Iterable[str]) -> None:
        """ "*" is everyone."""
        folder = SyftPermContext(datasite=self._datasite).open(f"{self._mock_path(name)}/")
        for reader in readers:
            folder.grant_read_access(reader)
        self._flush(name)

    def readers(self, name: str, candidates: Iterable[str]) -> list[str]:
        """Only the rules on this dataset's path are read, so another's damage does not matter."""
        service, folder = ACLService(owner=self._owner), Path(self._mock_path(name))
        for level in reversed([folder, *folder.parents]):
            if (file := self._datasite / level / PERMISSION_FILE_NAME).exists():
                try:
                    rules = RuleSet.load(file)
                except Exception as error:
                    raise _damaged(name) from error
                rules.path = "/".join(level.parts)
                service.add_ruleset(rules)
        path = f"{folder}/dataset.yaml"
        return [
            email
            for email in candidates
            if service.can_access(
                ACLRequest(path=path, level=AccessLevel.READ, user=User(id=email))
            )
        ]

    def _flush(self, name: str) -> None:
        """Syft does not, and a power cut would leave its files empty."""
        for half in self.folders(name):
            above = [folder for folder in half.parents if folder.is_relative_to(self._home)]
            rules = [folder / PERMISSION_FILE_NAME for folder in above]
            for path in [*half.rglob("*"), half, *filter(Path.exists, rules), *above]:
                flush(path)

    def _mock_path(self, name: str) -> str:
        return self.folders(name)[0].resolve().relative_to(self._datasite.resolve()).as_posix()


def _damaged(name: str) -> WardsumError:
    return WardsumError(
        f"Syft's files for the dataset {name} are missing or damaged.",
        f"Run `wardsum site remove-dataset {name}`, then add and publish it again.",
    )
