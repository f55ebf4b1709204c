"""One-off requests: a script runs once, and its files wait for the owner to release them."""

import hashlib
import logging
from pathlib import Path
from typing import TYPE_CHECKING

from wardsum.datasite.approval.inbox import Inbox
from wardsum.datasite.datasets.registry import Datasets
from wardsum.datasite.release.releases import Releases
from wardsum.datasite.release.scripts import run_script
from wardsum.datasite.store.journal import Journal
from wardsum.datasite.store.records import Records
from wardsum.errors import WardsumError
from wardsum.files import write_durably
from wardsum.study.messages import Outputs

if TYPE_CHECKING:
    from wardsum.sandbox import Sandbox


log = logging.getLogger("wardsum.site")


class Scripts:
    def __init__(self, records: Records, datasets: Datasets, inbox: Inbox) -> None:
        self._records, self._datasets, self._inbox = records, datasets, inbox

    def run(self, study: str, sandbox: "Sandbox") -> None:
        """The researcher learns nothing of how it went until the owner acts."""
        request, records = self._inbox.request(study), self._records
        terms = request.terms
        if not self._file(study).exists():
            self._inbox.permit(study)
            data, printed = self._datasets.for_script(terms.dataset), list[str]()
            policy = records.policy(terms.dataset)
            outputs = run_script(request, records.email, data, sandbox, policy, printed.append)
            with records.database.transaction():
                # Its dataset may have been removed meanwhile, and nothing of it may come back.
                if self._inbox.entry(study).state == "accepted":
                    Journal(records, study).write("\n".join(printed))
                    self._keep(study, outputs)

    def erase(self, dataset: str) -> None:
        """Delete what scripts wrote, and what any code printed, from a dataset's records."""
        for entry in self._inbox.entries():
            if entry.dataset == dataset:
                self._file(entry.id).unlink(missing_ok=True)
                Journal(self._records, entry.id).erase()

    def outputs(self, study: str) -> Outputs | None:
        """None until the script has run."""
        path = self._file(self._inbox.entry(study).id)
        return Outputs.model_validate_json(path.read_bytes()) if path.exists() else None

    def wrote_files(self, study: str) -> bool | None:
        """None until the script has run. The files, which may be large, are not read."""
        path = self._file(study)
        return path.stat().st_size > len(Outputs(files={}).to_bytes()) if path.exists() else None

    def release(self, study: str, actor: str) -> Outputs:
        study, database = self._inbox.entry(study).id, self._records.database
        if not ((outputs := self.outputs(study)) and outputs.files):
            raise WardsumError(
                f"{study} has no files to release.",
                "An approved script runs while the site serves; `logs` shows how it went.",
            )
        digests = {
            name: hashlib.sha256(content).hexdigest() for name, content in outputs.files.items()
        }
        with database.transaction():
            self._inbox.permit(study)
            self._releases(study).record_files(_digest(outputs))
            self._records.audit.add(actor, "released", study, files=dict(digests))
            self._inbox.close(study, "done", actor)
        return outputs

    def released(self, study: str) -> Outputs | None:
        """Exactly what the owner released, if anything."""
        digest = self._releases(study).files_digest()
        outputs = self.outputs(study)
        return outputs if outputs and _digest(outputs) == digest else None

    def _keep(self, study: str, outputs: Outputs | None) -> None:
        """The script chose their size, so files that do not fit count as its own failure."""
        try:
            write_durably(self._file(study), (outputs or Outputs(files={})).to_bytes())
        except OSError as error:
            if not (outputs and outputs.files):
                raise
            log.warning("%s: the script's files could not be kept: %s", study, error)
            return self._keep(study, None)
        return self._records.audit.add("site", "script ran" if outputs else "script failed", study)

    def _releases(self, study: str) -> Releases:
        return Releases(self._records.database, self._records.audit, study)

    def _file(self, study: str) -> Path:
        return self._records.folder("outputs") / f"{study}.json"


def _digest(outputs: Outputs) -> bytes:
    return hashlib.sha256(outputs.to_bytes()).digest()
