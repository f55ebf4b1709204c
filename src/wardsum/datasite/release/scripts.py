"""One-off requests: a script runs once, and its files wait for the owner to release them."""

import hashlib
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from pydantic import ValidationError

from wardsum.datasite.approval.inbox import Requests
from wardsum.datasite.datasets.registry import Datasets
from wardsum.datasite.store.journal import Journal
from wardsum.datasite.store.records import Records
from wardsum.errors import WardsumError
from wardsum.files import write_durably
from wardsum.study.code.job import Job
from wardsum.study.manifest import OneOff
from wardsum.study.messages import MAX_OUTPUT_BYTES, Outputs
from wardsum.study.policy import Policy

if TYPE_CHECKING:
    from wardsum.data.table import Table
    from wardsum.sandbox import Sandbox


def run_script(
    terms: OneOff,
    site: str,
    table: "Table",
    sandbox: "Sandbox",
    policy: Policy,
    log: Callable[[str], None],
) -> Outputs | None:
    from wardsum.learning.encoding import frame_to_bytes
    from wardsum.sandbox import Limits

    job = Job(action="script", script=terms.source, dataset=terms.dataset, site=site)
    limits = Limits(policy.run_seconds, policy.run_memory_mb << 20, MAX_OUTPUT_BYTES)
    outcome = sandbox.run({"job": job.to_bytes(), "frame": frame_to_bytes(table.frame)}, limits)
    log(f"[script] {outcome.failure or 'output'}\n{outcome.log}")
    try:
        return Outputs.model_validate_json(outcome.output or b"")
    except ValidationError:
        return None


class Scripts:
    def __init__(self, records: Records, datasets: Datasets, requests: Requests) -> None:
        self._records, self._datasets, self._requests = records, datasets, requests

    def run(self, study: str, sandbox: "Sandbox") -> None:
        """The researcher learns nothing of how it went until the owner acts."""
        terms, records = self._requests.request(study).terms, self._records
        assert isinstance(terms, OneOff)
        if not self._file(study).exists():
            self._requests.permit(study)
            table, log = self._datasets.table(terms.dataset), Journal(records, study).write
            outputs = run_script(
                terms, records.email, table, sandbox, records.policy(terms.dataset), log
            )
            write_durably(self._file(study), (outputs or Outputs(files={})).to_bytes())
            records.audit.add("site", "script ran" if outputs else "script failed", study)

    def outputs(self, study: str) -> Outputs | None:
        """None until the script has run."""
        path = self._file(self._requests.entry(study).id)
        return Outputs.model_validate_json(path.read_bytes()) if path.exists() else None

    def release(self, study: str, actor: str) -> Outputs:
        study, database = self._requests.entry(study).id, self._records.database
        if not ((outputs := self.outputs(study)) and outputs.files):
            raise WardsumError(
                f"{study} has no files to release.",
                "An approved script runs while the site serves; `logs` shows how it went.",
            )
        digests = {
            name: hashlib.sha256(content).hexdigest() for name, content in outputs.files.items()
        }
        with database.transaction():
            self._requests.permit(study)
            database.execute(
                "INSERT INTO releases VALUES (?, 0, 0, 1, 0, ?, NULL)", study, _digest(outputs)
            )
            self._records.audit.add(actor, "released", study, files=dict(digests))
            self._requests.close(study, "done", actor)
        return outputs

    def released(self, study: str) -> Outputs | None:
        """Exactly what the owner released, if anything."""
        digest = self._records.database.value("SELECT input FROM releases WHERE study = ?", study)
        outputs = self.outputs(study)
        return outputs if outputs and _digest(outputs) == digest else None

    def _file(self, study: str) -> Path:
        return self._records.folder("outputs") / f"{study}.json"


def _digest(outputs: Outputs) -> bytes:
    return hashlib.sha256(outputs.to_bytes()).digest()
