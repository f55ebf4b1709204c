"""What the console keeps, and what it says, in cases that are easily got wrong."""

import zipfile

from tests.datasite.test_one_off import ask
from wardsum.datasite.operations.backup import back_up
from wardsum.datasite.store.records import UPLOADS


def test_a_backup_holds_no_upload(ward, tmp_path):
    (ward.site.records.folder(UPLOADS) / "upload-0000.csv").write_text("mrn\nP1\n")
    back_up(ward.site, file := tmp_path / "site.zip")
    with zipfile.ZipFile(file) as archive:
        assert not [name for name in archive.namelist() if "upload" in name]


def test_a_comment_that_turns_into_code_is_a_change_and_is_warned_of(ward):
    first = ward.site.inbox.request(ask(ward, "# note\\rimport os\n"))
    terms = first.terms.changed(replaces=first.id, source="# note\rimport os\n")
    review = ward.site.review(ward.file(terms).id)
    assert "+# note\\rimport os" in review.diff and "hidden characters" in review.text()
    assert "hidden characters" not in ward.site.review(first.id).text()
