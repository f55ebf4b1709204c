"""What the console keeps, and what it says, in cases that are easily got wrong."""

import zipfile

from wardsum.datasite.operations.backup import back_up
from wardsum.datasite.store.records import UPLOADS


def test_a_backup_holds_no_upload(ward, tmp_path):
    (ward.site.records.folder(UPLOADS) / "upload-0000.csv").write_text("mrn\nP1\n")
    back_up(ward.site, file := tmp_path / "site.zip")
    with zipfile.ZipFile(file) as archive:
        assert not [name for name in archive.namelist() if "upload" in name]
