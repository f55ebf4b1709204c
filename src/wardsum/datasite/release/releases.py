"""The record of one study's releases. Owns `releases` and `outbox`.

Each release is durable before a byte of it is sent.
"""

import hashlib
from collections.abc import Callable

from wardsum.datasite.release.refusals import AlreadyPast, Refused, RunFailed
from wardsum.datasite.store.audit import Audit
from wardsum.datasite.store.database import Database
from wardsum.study.messages import ReleaseId
from wardsum.study.stages import Stage


class Releases:
    def __init__(self, database: Database, audit: Audit, study: str) -> None:
        self._database, self._audit, self._study = database, audit, study

    def earlier(self, release: ReleaseId, stage: Stage, input_hash: bytes) -> bytes | None:
        """The bytes already released under this id, or None if the plan has room for it."""
        rows = self._database.execute(
            "SELECT input, failure FROM releases WHERE (study, fit, stage, round, attempt) "
            "= (?, ?, ?, ?, ?)",
            *self._key(release),
        )
        if not rows:
            query = "SELECT count(*) FROM releases WHERE (study, fit, stage) = (?, ?, ?)"
            made = self._database.value(query, *self._key(release)[:3])
            if (
                release.round > stage.rounds
                or release.attempt > stage.retries
                or made >= stage.rounds + stage.retries
            ):
                raise Refused(
                    f"The call is past the approved rounds of the {stage.method.name} step."
                )
            return None
        if rows[0]["input"] != input_hash:
            raise AlreadyPast("This round was already answered for a different input.")
        if rows[0]["failure"]:
            raise RunFailed(rows[0]["failure"])
        query = "SELECT payload FROM outbox WHERE study = ? AND input = ?"
        payload: bytes | None = self._database.value(query, self._study, input_hash)
        if payload is None:
            raise AlreadyPast("This round was already answered, and a later one has replaced it.")
        return payload

    def record(
        self,
        release: ReleaseId,
        stage: Stage,
        input_hash: bytes,
        result: bytes | RunFailed,
        permit: Callable[[], None],
        also: Callable[[], None] = lambda: None,
    ) -> None:
        """`also` joins the transaction. Only the latest payload is kept, to spare the disk."""
        failure = result.category if isinstance(result, RunFailed) else None
        details = {**release.model_dump(), "kind": stage.method.name, "input": input_hash.hex()}
        details |= {"part": "result"} if stage.part == "result" else {}
        if isinstance(result, bytes):
            details |= {"bytes": len(result), "sha256": hashlib.sha256(result).hexdigest()}
        with self._database.transaction():
            # The owner may have revoked, or another call used up the plan, during the run.
            permit()
            if self.earlier(release, stage, input_hash) is not None:
                raise Refused("This round was answered meanwhile.")
            row = *self._key(release), input_hash, failure
            self._database.execute("INSERT INTO releases VALUES (?, ?, ?, ?, ?, ?, ?)", *row)
            if failure:
                self._audit.add("site", "run failed", self._study, category=failure, **details)
            else:
                sent = self._study, input_hash, result
                self._database.execute("REPLACE INTO outbox VALUES (?, ?, ?)", *sent)
                self._audit.add("site", "released", self._study, **details)
            also()

    def record_files(self, digest: bytes) -> None:
        """A script's one release. The caller audits it."""
        statement = "INSERT INTO releases VALUES (?, 0, 0, 1, 0, ?, NULL)"
        self._database.execute(statement, self._study, digest)

    def files_digest(self) -> bytes | None:
        query = "SELECT input FROM releases WHERE study = ?"
        digest: bytes | None = self._database.value(query, self._study)
        return digest

    def any(self) -> bool:
        """A failed run counts too, since the researcher heard of it."""
        query = "SELECT 1 FROM releases WHERE study = ? LIMIT 1"
        return bool(self._database.value(query, self._study))

    def count(self) -> int:
        query = "SELECT count(*) FROM releases WHERE study = ? AND failure IS NULL"
        return int(self._database.value(query, self._study))

    def empty_outbox(self) -> None:
        self._database.execute("DELETE FROM outbox WHERE study = ?", self._study)

    def _key(self, release: ReleaseId) -> tuple[str, int, int, int, int]:
        return self._study, release.fit, release.stage, release.round, release.attempt
