"""A dataset's private file, as a site reads it again and again."""

import pkgutil
from contextlib import suppress

import numpy as np
import pytest

from tests.scans import save_series
from tests.ward import add_patients, patients
from wardsum.data import scratch
from wardsum.datasite.datasets import files
from wardsum.datasite.operations.backup import back_up
from wardsum.errors import WardsumError


def test_the_file_is_hashed_again_only_if_it_changed_or_is_checked(ward, monkeypatch):
    datasets, hashed, sha256 = ward.site.datasets, [], files._sha256
    monkeypatch.setattr(files, "_CLOCK_STEP_SECONDS", -60)
    monkeypatch.setattr(files, "_sha256", lambda path: hashed.append(path) or sha256(path))
    datasets.check(datasets.get("clinic"))
    datasets.table("clinic")
    (path,) = hashed
    datasets.check(datasets.get("clinic"))
    assert hashed == [path, path]
    path.with_name("changed").write_bytes(path.read_bytes()[:-1] + b"\xff")
    path.with_name("changed").replace(path)
    with pytest.raises(WardsumError, match="changed outside"):
        datasets.table("clinic")


def test_opt_outs_and_accounts_hold_through_scratch_files(ward, monkeypatch, tmp_path):
    monkeypatch.setattr(scratch, "HELD_BYTES", 0)
    monkeypatch.setattr(scratch, "BATCH_BYTES", 200)
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "absent"))  # They stay in the site.
    site = ward.site
    add_patients(site, patients(60, 0), "copy")
    before = site.datasets.table("copy")
    assert site.opt_out("clinic", ["P0-5", "p0 58"]) == (2, 2)
    after, stays = site.datasets.table("copy"), ~np.isin(before.patient_ids, ["p0-5", "p0-58"])
    assert len(after) == 58
    assert after.patient_ids.tolist() == before.patient_ids[stays].tolist()
    assert after.frame.equals(before.take(stays).frame)


def rows_files(site):
    return sorted(site.home.rglob("rows-*"))


@pytest.mark.parametrize(
    ("change", "after"),
    [
        ("add", "wardsum.datasite.datasets.files._sha256"),
        ("add", "syft_datasets.dataset_storage.DatasetStorage._copy_private_data"),
        ("add", "wardsum.syftbox.datasets.DatasetStore.create"),
        ("update", "wardsum.datasite.datasets.files.flush"),
    ],
)
def test_rows_that_a_crash_leaves_are_deleted(ward, change, after, tmp_path):
    site, done = ward.site, pkgutil.resolve_name(after)
    before = rows_files(site)

    def crash(*arguments, **options):
        done(*arguments, **options)
        raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(after, crash)
        patch.setattr(files.DatasetFiles, "sweep", lambda *_: None)
        with suppress(KeyboardInterrupt):
            if change == "add":
                add_patients(site, patients(60, 7), "other")
            else:
                site.update_dataset("clinic", site.home.with_suffix(".csv"))
    assert rows_files(site) != before
    back_up(site, tmp_path / "backup.zip")
    assert rows_files(site) == before
    add_patients(site, patients(60, 7), "other")


def test_an_update_without_ids_cannot_bring_back_a_patient_who_opted_out(ward, tmp_path):
    for number, patient in enumerate(["A", "A", "B", "C"]):
        save_series(tmp_path / f"scans/ill/{number}", np.full((1, 8, 8), number), patient)
    (schema := tmp_path / "schema.toml").write_text(
        'version = 1\nimage = [1, 8, 8]\n[columns.label]\nkind = "category"\nlevels = ["ill", "no"]'
    )
    for path in list(tmp_path.glob("scans/ill/*/*")):
        path.rename(path.parent.with_suffix(".dcm"))
    ward.site.add_dataset("scans", tmp_path / "scans", schema=schema)
    ward.site.opt_out("scans", ["B"])
    (tmp_path / "scans/ill/0.dcm").unlink()  # No two files now share DICOM's patient id.
    with pytest.raises(WardsumError, match="opted out"):
        ward.site.update_dataset("scans", tmp_path / "scans")
    assert ward.site.datasets.table("scans").patient_ids.tolist() == ["a", "a", "c"]
