"""A site's folder as one ZIP archive, and back again without forgetting what was spent since."""

import os
import shutil
import sqlite3
import tempfile
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache
from pathlib import Path, PurePosixPath
from typing import Literal

from pydantic import AwareDatetime, BaseModel, ValidationError

from wardsum.data.scratch import scratch_in
from wardsum.datasite.agent.anchor import Spending, treat_as_restored
from wardsum.datasite.site import Site
from wardsum.datasite.store.audit import Audit
from wardsum.datasite.store.database import Database
from wardsum.datasite.store.footprints import Footprint, Footprints
from wardsum.datasite.store.ledger import Ledger
from wardsum.datasite.store.populations import Pseudonyms
from wardsum.datasite.store.records import AUDIT_HEAD, DATABASE, SECRET, UPLOADS, Records
from wardsum.datasite.store.reserve import RESERVE
from wardsum.errors import WardsumError
from wardsum.files import locked, private_folder, replacing
from wardsum.protocol.identity import Card
from wardsum.record import Record
from wardsum.study.messages import OPEN

_LABEL, _IDENTITY, _PARTIAL = "wardsum-backup.json", "identity.json", ".partial-"
_LABEL_BYTES = 2**16
_VITAL = _IDENTITY, SECRET, DATABASE
_ANOTHER = "Give a file that `wardsum site backup` wrote. Nothing was changed."
# Decisions that an owner would not want undone unawares.
_DECISIONS = ("policy", "untrusted", "dataset", "paused", "login")


class _Versioned(BaseModel):
    format: int


class _Identified(BaseModel, val_json_bytes="base64"):
    card: Card


class Label(Record):
    format: Literal[1] = 1
    email: str
    made: AwareDatetime
    files: int  # A ZIP's directory has no checksum, and damage there can hide its last entries.


class Restored(Record):
    backup: Label
    replaced: Path | None
    ended: tuple[str, ...]
    charges_kept: int
    opt_outs_kept: int
    warnings: tuple[str, ...]


def back_up(site: Site, file: Path | str) -> Label:
    """The agent may go on serving. The archive holds the patients' rows and the site's keys."""
    file = Path(file).expanduser().resolve()
    if file.exists():
        raise WardsumError(f"{file} exists.", "Give a new name, so that no backup is overwritten.")
    if file.is_relative_to(site.home.resolve()) or not file.parent.is_dir():
        raise WardsumError(
            f"A backup cannot go in {file.parent}.",
            "Choose a folder that exists, outside the site's own and best on another disk.",
        )
    site.datasets.sweep()
    with (
        locked(site.home / "datasets.lock"),
        tempfile.TemporaryDirectory(dir=file.parent, prefix=_PARTIAL) as scratch,
        replacing(file) as target,
        zipfile.ZipFile(
            target, "w", zipfile.ZIP_DEFLATED, True, 1, strict_timestamps=False
        ) as zip_,
    ):
        # In the order opposite to the site's writing, so that nothing refers to what is not there.
        with suppress(FileNotFoundError):
            zip_.write(site.home / AUDIT_HEAD, AUDIT_HEAD)
        site.records.database.copy_to(Path(scratch, DATABASE))
        zip_.write(Path(scratch, DATABASE), DATABASE)
        for name in _files(site.home):
            if name not in (AUDIT_HEAD, DATABASE):
                with suppress(FileNotFoundError):
                    zip_.write(site.home / name, name)
        label = Label(email=site.email, made=datetime.now(UTC), files=len(zip_.namelist()))
        zip_.writestr(_LABEL, label.to_bytes())
    site.audit.add(site.actor, "backed up", file=str(file))
    return label


def restore(file: Path | str, home: Path | str, actor: str | None = None) -> Restored:
    """Whatever is in `home` moves to a folder beside it. The agent must not be serving."""
    home = Path(home).expanduser().resolve()
    with ExitStack() as stack:
        if replaces := home.exists() and any(home.iterdir()):
            _require_site(home)
            busy = WardsumError(f"An agent serves {home}.", "Stop it, then restore.")
            stack.enter_context(locked(home / "serve.lock", busy))
        if home.is_mount():
            raise WardsumError(f"{home} is a mount point.", "Give --home a folder inside it.")
        scratch = tempfile.TemporaryDirectory(dir=private_folder(home.parent), prefix=_PARTIAL)
        staged = private_folder(Path(stack.enter_context(scratch), "site"))
        label = _extract(Path(file).expanduser(), staged)
        aside = home.with_name(f"{home.name}.replaced-{datetime.now(UTC):%Y%m%dT%H%M%S.%f}")
        site = Site(staged, actor)
        with closing(site.records.database), scratch_in(staged):
            restored = _prepare(site, label, home if replaces else None, aside)
        os.sync()
        if replaces:
            home.rename(aside)
        staged.rename(home)
        os.sync()
    return restored


def _belongs(name: str) -> bool:
    """Study keys stay out: without them, no restored site can answer a round a second time."""
    parts = name.split("/")
    return not (
        parts[0] in ("keys", RESERVE, f"{DATABASE}-wal", f"{DATABASE}-shm")
        or name.endswith(".lock")
        or any(part in ("", ".", "..") or part.startswith(_PARTIAL) for part in parts)
    )


def _files(home: Path, within: PurePosixPath = PurePosixPath()) -> Iterator[str]:  # noqa: B008
    """Links are followed, since an owner may have moved the datasets to a larger disk."""
    for path in sorted((home / within).iterdir()):
        if _belongs(str(name := within / path.name)) and str(name) != UPLOADS:
            if path.is_dir():
                yield from _files(home, name)
            elif path.is_file():
                yield str(name)


def _require_site(home: Path) -> None:
    if not any((home / name).exists() for name in _VITAL):
        raise WardsumError(f"{home} holds files, and no site.", "Give --home a new folder.")


def _extract(file: Path, folder: Path) -> Label:
    """Only plain files are made, only within `folder`, and none larger than it is declared."""
    try:
        with zipfile.ZipFile(file) as archive:
            if not all(map(_is_plain, archive.infolist())):
                raise zipfile.BadZipFile
            with archive.open(_LABEL) as labelled:
                text = labelled.read(_LABEL_BYTES)
            if _Versioned.model_validate_json(text).format > 1:
                raise WardsumError(f"A later Wardsum wrote {file}.", "Upgrade Wardsum.")
            label = Label.model_validate_json(text)
            members = [member for member in archive.infolist() if member.filename != _LABEL]
            if strays := [member.filename for member in members if not _belongs(member.filename)]:
                raise WardsumError(f"{file} holds {strays[0]!r}, which no backup does.", _ANOTHER)
            if len(members) != label.files or not {*_VITAL} <= {*archive.namelist()}:
                raise zipfile.BadZipFile
            if (size := sum(m.file_size for m in members)) > shutil.disk_usage(folder).free:
                raise WardsumError(
                    f"{file} unpacks to {size:,} bytes, which is more than is free.",
                    "Make room, or give --home a folder on another disk.",
                )
            for member in members:
                Path(archive.extract(member, folder)).chmod(0o600)
    except (zipfile.BadZipFile, zlib.error, EOFError, KeyError, RuntimeError, ValueError):
        raise WardsumError(f"{file} is damaged, or is not a site's backup.", _ANOTHER) from None
    return label


def _is_plain(member: zipfile.ZipInfo) -> bool:
    methods = zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED
    return member.compress_type in methods and member.header_offset >= 0


def _prepare(site: Site, label: Label, home: Path | None, aside: Path) -> Restored:
    """All of this is done before the folder takes its place, so none of it can be skipped."""
    records, ended = site.records, tuple(entry.id for entry in site.requests(*OPEN))
    later = _Later()
    if home:
        later.read(home, site)
    charges = len(later.spending.unknown_to(records))
    with records.database.transaction():
        replaced = {"replaced": str(aside), "replaced_head": later.head} if home else {}
        site.audit.add(site.actor, "restored", backup=label.made.isoformat(), **replaced)
        why = "the site was restored from a backup"
        treat_as_restored(records, site.inbox, later.spending, site.actor, why)
        opt_outs = later.carry_patients(records)
    return Restored(
        backup=label,
        replaced=aside if home else None,
        ended=ended,
        charges_kept=charges,
        opt_outs_kept=opt_outs,
        warnings=tuple(later.warnings),
    )


@dataclass
class _Later:
    """What the folder being replaced still knows. It may be damaged: that is why one restores."""

    spending: Spending = field(default_factory=Spending)
    populations: dict[str, Pseudonyms] = field(default_factory=dict)
    opt_outs: dict[str, set[int]] = field(default_factory=dict)
    footprints: dict[str, Footprint] = field(default_factory=dict)
    head: str = ""
    warnings: list[str] = field(default_factory=list)

    def read(self, home: Path, site: Site) -> None:
        with suppress(ValidationError, FileNotFoundError):
            card = _Identified.model_validate_json((home / _IDENTITY).read_bytes()).card
            if (card.email, card.role) != (site.email, "site"):
                raise WardsumError(
                    f"{home} belongs to the {card.role} {card.email}, "
                    f"and the backup to {site.email}.",
                    "Give --home that site's folder, or a new one.",
                )
            if card != site.party.card:
                self.warnings.append(
                    "The backup has other keys: run `replace-key`, and join again."
                )
        # A copy is read, because opening a database may change it.
        with tempfile.TemporaryDirectory(dir=site.home.parent) as copy:
            for path in home.glob(f"{DATABASE}*"):
                shutil.copy(path, copy)
            try:
                if not Path(copy, DATABASE).exists():
                    raise WardsumError("it is missing", "")
                with closing(Database(Path(copy, DATABASE))) as database:
                    self._read_database(database, site)
            except (sqlite3.DatabaseError, ValidationError, WardsumError) as error:
                self.warnings.append(
                    f"The replaced database could not be read in full ({str(error).strip()}). "
                    "Repeat the opt-outs and other decisions made since the backup."
                )
        secret = home / SECRET
        differs = secret.exists() and secret.read_bytes() != (site.home / SECRET).read_bytes()
        if differs and self.opt_outs:  # Pseudonyms match only under the secret that made them.
            self.warnings.append("The replaced site had another secret: repeat its opt-outs.")

    def _read_database(self, database: Database, site: Site) -> None:
        log = Audit(database, site.records.key("audit"))
        ledger = Ledger(database, log)
        self.spending, self.populations = Spending.of(ledger), ledger.populations.all()
        self.opt_outs = {
            name: patients
            for name, *_ in self.spending.accounts
            if (patients := ledger.populations.opted_out(name))
        }
        stored = Footprints(database)
        read = cache(stored.read)
        self.footprints = {study: read(digest) for study, digest in stored.digests().items()}
        head, shared = log.head(), site.audit.head()
        self.head = f"{head.number} {head.hash}"
        since = log.entries(limit=head.number - shared.number if log.reaches(shared) else -1)
        undone = Counter(entry.action for entry in since if entry.action.startswith(_DECISIONS))
        if undone:
            listed = ", ".join(f"{action} ({count})" for action, count in sorted(undone.items()))
            self.warnings.append(f"These decisions since the backup are undone: {listed}.")

    def carry_patients(self, records: Records) -> int:
        """Who is in which account and study, and who opted out. Returns the new opt-outs' count."""
        for name, pseudonyms in self.populations.items():
            records.ledger.link(name, pseudonyms)
        for study, footprint in self.footprints.items():
            records.footprints.keep(study, footprint)
        return sum(records.populations.opt_out(*each) for each in self.opt_outs.items())
