import random
import stat
import threading
import zipfile

import pytest

from wardsum.datasite.operations.backup import back_up, restore
from wardsum.datasite.site import Site
from wardsum.datasite.store.ledger import Charge
from wardsum.errors import WardsumError
from wardsum.files import locked


@pytest.fixture
def archive(site, tmp_path):
    back_up(site, tmp_path / "backup.zip")
    return tmp_path / "backup.zip"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".lock")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def charge(site, study, dataset, epsilon):
    site.records.ledger.charge(
        Charge(study=study, dataset=dataset, researcher="r@u.example", epsilon=epsilon, delta=0)
    )


def rewritten(archive, changes):
    with zipfile.ZipFile(archive) as old:
        members = {name: old.read(name) for name in old.namelist()} | changes
    with zipfile.ZipFile(archive, "w") as new:
        for name, content in members.items():
            if content is not None:
                new.writestr(name, content)


def test_a_site_moves_to_another_machine_by_the_commands(site, command, tmp_path):
    (site.records.folder("keys") / "0123456789abcdef").write_bytes(b"a study's key")
    file, home = tmp_path / "backup.zip", tmp_path / "elsewhere" / "site"
    assert command(site.home, "backup", file)[0] == 0
    assert stat.S_IMODE(file.stat().st_mode) == 0o600
    site.home.rename(tmp_path / "lost")
    assert command(home, "restore", file)[0] == 0
    restored = Site(home)
    assert stat.S_IMODE(home.stat().st_mode) == 0o700
    assert b"a study's key" not in contents(home).values()
    assert restored.party.card == site.party.card
    assert len(restored.datasets.table("ward")) == 120
    assert command(home, "audit", "--verify")[0] == 0
    assert command(home, "budget")[1]["frozen"]
    assert not command(home, "reconcile", "--yes")[1]["frozen"]


def test_a_backup_is_consistent_while_another_connection_writes(site, tmp_path):
    writer, stop = Site(site.home), threading.Event()

    def write():
        while not stop.wait(0.001):
            charge(writer, f"study{writer.audit.head().number}", "ward", 1)

    (thread := threading.Thread(target=write)).start()
    try:
        for number in range(4):
            back_up(site, tmp_path / f"{number}.zip")
    finally:
        stop.set()
        thread.join()
    for number in range(4):
        restore(tmp_path / f"{number}.zip", tmp_path / f"copy{number}")
        copy = Site(tmp_path / f"copy{number}")
        entries = copy.audit.entries(limit=copy.audit.verify())
        assert sum(entry.action == "charged" for entry in entries) == copy.budget()["ward"].epsilon
    assert copy.budget()["ward"].epsilon > 0


def test_a_restore_keeps_later_charges_and_opt_outs_and_what_it_replaces(site, archive, patients):
    site.remove_dataset("ward")
    site.add_dataset("renamed", patients, patient_id="id")
    charge(site, "later", "renamed", 3)
    site.opt_out("renamed", ["p1", "p2"])
    site.set_policy("dp-only")
    site.records.database.close()
    before = contents(site.home)
    restored, now = restore(archive, site.home), Site(site.home)
    assert contents(restored.replaced) == before
    assert (restored.charges_kept, restored.opt_outs_kept) == (1, 2)
    assert now.budget()["ward"].epsilon == 3
    assert not {"p1", "p2"} & set(now.datasets.table("ward").patient_ids)
    assert "dataset removed (1), policy set (1)" in restored.warnings[0]
    again = restore(archive, site.home)
    assert (again.charges_kept, again.opt_outs_kept) == (1, 2)


def test_patients_added_after_the_backup_keep_their_account(site, archive, tmp_path):
    others = tmp_path / "others.csv"
    others.write_text("id,pulse\n" + "".join(f"q{n},{60 + n}.25\n" for n in range(40)))
    site.add_dataset("clinic", others, patient_id="id")
    charge(site, "later", "clinic", 2)
    site.opt_out("clinic", ["q7"])
    restore(archive, site.home)
    now = Site(site.home)
    now.add_dataset("clinic-again", others, patient_id="id")
    assert {name: b.epsilon for name, b in now.budget().items()} == {"clinic-again": 2, "ward": 0}
    assert len(now.datasets.table("clinic-again")) == 39


@pytest.mark.parametrize("name", ["site.db", "identity.json", "site.secret"])
@pytest.mark.parametrize("missing", [False, True])
def test_a_damaged_folder_is_replaced_and_gives_what_it_can(site, archive, name, missing):
    charge(site, "later", "ward", 3)
    site.opt_out("ward", ["p1"])
    site.records.database.close()
    (site.home / name).unlink() if missing else (site.home / name).write_bytes(b"junk" * 300)
    restored, readable = restore(archive, site.home), name != "site.db"
    assert (restored.charges_kept, restored.opt_outs_kept) == (readable, readable)
    assert readable or "could not be read" in restored.warnings[0]
    assert Site(site.home).records.ledger.frozen


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"../escaped": b"x"}, "which no backup does"),
        ({"logs/../../escaped": b"x"}, "which no backup does"),
        ({"/escaped": b"x"}, "which no backup does"),
        ({"keys/0123456789abcdef": b"x"}, "which no backup does"),
        ({"wardsum-backup.json": b'{"format": 2}'}, "A later Wardsum"),
        ({"wardsum-backup.json": b"[]"}, "is damaged"),
        ({"wardsum-backup.json": None}, "is damaged"),
        ({"site.db": None}, "is damaged"),
    ],
)
def test_a_bad_archive_changes_nothing(site, archive, tmp_path, changes, cause):
    rewritten(archive, changes)
    before = contents(tmp_path)
    with pytest.raises(WardsumError, match=cause):
        restore(archive, site.home)
    assert contents(tmp_path) == before


def test_damage_to_an_archive_is_refused_unless_it_is_harmless(archive, tmp_path):
    whole, draw, refused = archive.read_bytes(), random.Random(0), 0
    restore(archive, tmp_path / "reference")
    expected = contents(tmp_path / "reference")
    for trial in range(150):
        damaged, home = bytearray(whole), tmp_path / f"copy{trial}"
        # The directory at the end has no checksum of its own.
        place = draw.randrange(len(whole) - 1200 if trial % 3 else 0, len(whole))
        damaged[place] ^= 1 << draw.randrange(8)
        archive.write_bytes(damaged if trial % 10 else damaged[:place])
        try:
            restore(archive, home)
        except WardsumError:
            refused += 1
            assert not home.exists()
        else:
            found = contents(home)
            assert found.keys() == expected.keys()
            assert {n for n in found if found[n] != expected[n]} == {"site.db", "audit-head.json"}
    assert refused > 50


def test_a_restore_refuses_a_serving_site_another_site_and_other_files(site, archive, tmp_path):
    with locked(site.home / "serve.lock"), pytest.raises(WardsumError, match="An agent serves"):
        restore(archive, site.home)
    other = Site.create(tmp_path / "other", name="Other", email="data@other.example")
    with pytest.raises(WardsumError, match="belongs to the site"):
        restore(archive, other.home)
    with pytest.raises(WardsumError, match="holds files, and no site"):
        restore(archive, tmp_path)
    assert {path.name for path in tmp_path.iterdir()} == {"site", "other", "backup.zip"}


def test_a_backup_overwrites_nothing_and_stays_out_of_the_site(site, archive):
    with pytest.raises(WardsumError, match="exists"):
        back_up(site, archive)
    with pytest.raises(WardsumError, match="cannot go in"):
        back_up(site, site.home / "backup.zip")
