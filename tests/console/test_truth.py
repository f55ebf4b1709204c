"""What the console keeps, and what it says, in cases that are easily got wrong."""

import zipfile

import pytest

import wardsum as ws
from tests.datasite.test_one_off import ask
from wardsum.datasite.operations.backup import back_up
from wardsum.datasite.store.records import UPLOADS
from wardsum.study.messages import Outputs
from wardsum.web.rendering import environment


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


@pytest.mark.slow
def test_a_denied_study_with_noise_is_not_said_to_have_none(ward, officer):
    plan = ward.plan(privacy=ws.DPSGD(epsilon=1))
    ward.site.set_policy(ward.site.policy().changed(max_releases=1))
    study = ward.file(plan.manifest).id
    assert ward.site.inbox.entry(study).epsilon is None
    assert "no noise" not in officer.get("/requests").text
    assert "denied on arrival" in officer.get(f"/requests/{study}").text


def test_a_script_whose_files_were_deleted_is_not_said_never_to_have_run(ward, officer):
    site, script = ward.site, ask(ward)
    site.approve(script)
    assert "It has not run" in officer.get(f"/studies/{script}").text
    site.scripts._keep(script, Outputs(files={"count.txt": b"60"}))
    site.release(script)
    site.remove_dataset("clinic")
    assert "deleted with its dataset" in officer.get(f"/studies/{script}").text


def test_a_fault_of_the_disk_shows_its_path_only_in_the_log(ward, officer, caplog):
    (ward.site.home / UPLOADS).touch()
    reply = officer.send_form("/add-dataset", {"source": ("rows.csv", b"a\n1\n")}, name="ward")
    assert reply.status_code == 500 and str(ward.site.home) not in reply.text
    assert str(ward.site.home) in caplog.text


def test_a_hospital_of_which_nothing_is_told_is_not_called_offline():
    states = environment("wardsum.researcher.dashboard").get_template("states.html").module
    told = {"up": True, "down": False}
    for site, words in [("up", "online"), ("down", "offline"), ("other", "not known")]:
        assert states.presence(site, told).striptags() == words
