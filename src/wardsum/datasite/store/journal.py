"""What only the owner sees of a study: its output, and this site's own figures."""

import json
import shutil
from contextlib import suppress
from datetime import UTC, datetime
from pathlib import Path

from wardsum.datasite.store.records import Records
from wardsum.files import write_durably
from wardsum.learning.findings import Metrics
from wardsum.learning.outcomes.registry import OUTCOMES
from wardsum.text import visible

_LOG_BYTES, _SPARE_BYTES = 1 << 20, 32 << 20


class Journal:
    def __init__(self, records: Records, study: str) -> None:
        folder = records.folder("logs")
        self._log, self._figures = folder / f"{study}.log", folder / f"{study}.figures.json"

    def write(self, text: str) -> None:
        """Only the latest megabyte is kept.

        Submitted code decides whether this is called, and with how much. So it never fails, and
        never takes the last of the disk: either would show in the site's status.
        """
        line = f"{datetime.now(UTC):%Y-%m-%d %H:%M:%S} {visible(text, lines=True).rstrip()}\n"
        with suppress(OSError):
            if shutil.disk_usage(self._log.parent).free < _SPARE_BYTES:
                return
            with self._log.open("a", encoding="utf-8") as file:
                file.write(line)
            if self._log.stat().st_size > 2 * _LOG_BYTES:
                write_durably(self._log, self._log.read_bytes()[-_LOG_BYTES:].partition(b"\n")[2])

    def read(self) -> str:
        return _content(self._log).decode(errors="replace")

    def erase(self) -> None:
        self._log.unlink(missing_ok=True)

    def keep_figures(self, metrics: Metrics) -> None:
        with suppress(OSError):  # Whether there are figures depends on the patients.
            write_durably(self._figures, metrics.to_bytes())

    def figures(self) -> Metrics | None:
        """From the latest evaluation, on this site's held-out patients."""
        if not (content := _content(self._figures)):
            return None
        fields = json.loads(content)
        # The first format has no kind, since every outcome was a class.
        return OUTCOMES[fields.get("kind", "classes")].metrics_type.model_validate(fields)


def _content(path: Path) -> bytes:
    return path.read_bytes() if path.exists() else b""
