"""Whether a site can serve. Each check stands alone, so that one run names every problem."""

import shutil
import sqlite3
import tempfile
from collections.abc import Callable
from contextlib import closing, suppress
from functools import cached_property
from pathlib import Path

import psutil

from wardsum.datasite.agent.anchor import Anchor
from wardsum.datasite.site import Site
from wardsum.errors import WardsumError
from wardsum.protocol.board import Check
from wardsum.protocol.party import Party
from wardsum.protocol.wire import CLOCK_SKEW
from wardsum.record import Record
from wardsum.sandbox.choosing import site_sandbox
from wardsum.sandbox.gpu_probe import working_gpu
from wardsum.sandbox.kernel import why_no_landlock
from wardsum.text import counted

# What one sandboxed run may write, and room for a large model's release.
NEEDED_MIB = 256

_RESTORE = "Run `wardsum site restore` with the latest backup."
# SQLite's write-ahead log and the site's locks need a local disk. 9p is how WSL reaches Windows's.
_NETWORK_FILE_SYSTEMS = (
    *("9p", "afpfs", "afs", "beegfs", "ceph", "ceph-fuse", "cifs", "davfs", "gcsfuse"),
    *("glusterfs", "gpfs", "juicefs", "lustre", "nfs", "nfs4", "rclone", "s3fs", "smb3", "smbfs"),
    *("sshfs", "webdav"),
)


class Finding(Record):
    check: str
    ok: bool
    detail: str
    remedy: str = ""


def examine(home: Path | str) -> list[Finding]:
    """The agent may be serving meanwhile."""
    with closing(_Doctor(Party.open(Path(home).expanduser(), "site"))) as it:
        checks = it.network, it.clock, it.sandbox, it.disk, it.datasets, it.roster
        return [_finding(check) for check in (*checks, it.audit, it.ledger)]


def _finding(check: Callable[[], str]) -> Finding:
    try:
        return Finding(check=check.__name__, ok=True, detail=check())
    except WardsumError as error:
        cause, remedy = error.cause, error.remedy
    except (OSError, sqlite3.OperationalError) as error:
        cause, remedy = f"{error}.", "Check the folder's owner, and the free disk space."
    except sqlite3.DatabaseError as error:
        cause, remedy = f"The database is damaged: {error}.", _RESTORE
    return Finding(check=check.__name__, ok=False, detail=cause, remedy=remedy)


def _file_system(folder: Path) -> str:
    """The kind that holds `folder`. Of two mounts in one place, the later hides the earlier."""
    mounts = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kinds = (mounts[place] for place in (folder, *folder.parents) if place in mounts)
    return str(next(kinds, "")).removeprefix("fuse.")


class _Doctor:
    def __init__(self, party: Party) -> None:
        self._party, self._home = party, party.home
        self._health: Check | None = None
        self._admitted = False

    @cached_property
    def _site(self) -> Site:
        return Site(self._home)

    def close(self) -> None:
        if "_site" in vars(self):
            self._site.records.database.close()

    def network(self) -> str:
        with self._party.board() as board:
            self._health = health = board.check()
            if health.clock_agrees:  # Otherwise it refuses even a member.
                board.listing()
                self._admitted = True
        return f"{health.url} answers in {1000 * health.round_trip:.0f} ms."

    def clock(self) -> str:
        if not self._health:
            raise WardsumError(
                "It cannot be compared with the aggregator's.", "Put the network right first."
            )
        skew = self._health.clock_skew
        said = f"{abs(skew):.0f} s {'ahead of' if skew > 0 else 'behind'} the aggregator's."
        if not self._health.clock_agrees:
            raise WardsumError(
                f"It is {said}", f"Set both clocks by NTP; they may differ by {CLOCK_SKEW} s."
            )
        return said

    def sandbox(self) -> str:
        with site_sandbox(self._home) as sandbox:
            sandbox.ready()
        sound = "It starts, and a trial run could neither read a file nor open a socket."
        if self._uses_gpu():
            return f"{sound} Another trained on the GPU, {working_gpu()}."
        if not (why := why_no_landlock()):
            return sound
        return (
            f"{sound} It has seccomp alone, so scripts are refused, and code has no files, no GPU "
            f"and a fixed list of modules: {why}."
        )

    def _uses_gpu(self) -> bool:
        with suppress(WardsumError, OSError, sqlite3.Error):  # Other checks report these.
            names = [None, *(dataset.name for dataset in self._site.datasets.all())]
            return any(self._site.policy(name).use_gpu for name in names)
        return False

    def disk(self) -> str:
        if (kind := _file_system(self._home.resolve())) in _NETWORK_FILE_SYSTEMS:
            raise WardsumError(
                f"{self._home} is on a network file system ({kind}), where the database and its "
                "locks are not safe.",
                "Stop the site, move the folder to a local disk, and name it with --home.",
            )
        free = {}
        for folder in (self._home, Path(tempfile.gettempdir())):
            free[folder] = shutil.disk_usage(folder).free >> 20
            if free[folder] < NEEDED_MIB:
                raise WardsumError(
                    f"{folder} has {free[folder]} MiB free.", f"Make room for {NEEDED_MIB} MiB."
                )
            tempfile.TemporaryFile(dir=folder).close()
        if self._home.stat().st_mode & 0o077:
            raise WardsumError(
                f"Other users of this machine can enter {self._home}.", "Run `chmod 700` on it."
            )
        self._site.records.database.check()
        return f"{free[self._home]:,} MiB free; the folder is private and the database sound."

    def datasets(self) -> str:
        held, problems = self._site.datasets.all(), []
        for dataset in held:
            try:
                self._site.datasets.check(dataset)
            except WardsumError as error:
                problems.append(error)
        if problems:
            raise WardsumError(
                " ".join(problem.cause for problem in problems),
                " ".join(dict.fromkeys(problem.remedy for problem in problems)),
            )
        return f"{counted(len(held), 'dataset')}, with every file whole."

    def roster(self) -> str:
        own, cards = self._party.card, self._party.roster.cards()
        remedy = "Get the roster from the aggregator's operator, and run `wardsum site trust`."
        if cards.pop(own.email, own) != own:
            raise WardsumError(f"{own.email} is pinned with a key that is not its own.", remedy)
        sites = sum(card.role == "site" for card in cards.values())
        if sites == len(cards):
            raise WardsumError("No researcher is pinned, so no request can arrive.", remedy)
        return f"{counted(len(cards) - sites, 'researcher')} and {counted(sites, 'other site')}."

    def audit(self) -> str:
        site = self._site
        whole = f"All {site.audit.verify():,} entries are signed and in order"
        if not self._admitted:
            return f"{whole}; the end was not compared with the note at the aggregator."
        with self._party.board() as board:
            if lost := Anchor(site.records, site.inbox, board).lost_head():
                raise WardsumError(
                    f"This site's note at the aggregator knows an entry {lost.number} that the "
                    "log lacks: the folder was rolled back, or a copy of it has served.",
                    "Run `wardsum site serve`, which recovers the charges, then `site reconcile`.",
                )
        return f"{whole}."

    def ledger(self) -> str:
        if why := self._site.records.ledger.why_frozen:
            raise WardsumError(
                f"It is frozen, because {why}.",
                "Check `wardsum site budget`, then run `wardsum site reconcile`.",
            )
        return "It accepts charges."
