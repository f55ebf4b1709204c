"""A dataset's private file, as a site reads it again and again."""

import numpy as np
import pytest

from tests.ward import add_patients, patients
from wardsum.data import scratch
from wardsum.datasite.datasets import files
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
