"""What the console keeps, and what it says, in cases that are easily got wrong."""

import threading
import zipfile

import pytest

import wardsum as ws
from tests.datasite.test_one_off import ask
from wardsum.datasite.agent.turns import serving
from wardsum.datasite.console import console
from wardsum.datasite.operations.backup import back_up
from wardsum.datasite.store.records import UPLOADS
from wardsum.errors import WardsumError
from wardsum.study.messages import Outputs
from wardsum.web.rendering import environment


def test_a_backup_holds_no_upload(ward, tmp_path):
    (ward.site.records.folder(UPLOADS) / "upload-0000.csv").write_text("mrn\nP1\n")
    back_up(ward.site, file := tmp_path / "site.zip")
    with zipfile.ZipFile(file) as archive:
        assert not [name for name in archive.namelist() if "upload" in name]


def test_leftover_uploads_go_only_once_the_serving_lock_is_held(ward):
    with serving(ward.site.home):
        (upload := ward.site.records.folder(UPLOADS) / "upload-0000.csv").write_text("mrn\nP1\n")
        console(ward.site)
        with pytest.raises(WardsumError, match="already serves"):
            ward.site.serve(threading.Event())
        assert upload.exists()
    with serving(ward.site.home):
        assert not upload.exists()


def test_a_refused_revocation_keeps_its_reason(ward, officer, monkeypatch):
    def refuse(*_):
        raise WardsumError("Not now.", "Try again.")

    script = ward.site.approve(ask(ward)).id
    with monkeypatch.context() as patched:
        patched.setattr(type(ward.site), "revoke", refuse)
        reply = officer.send_form(f"/studies/{script}/revoke", reason="Board <14>")
    assert "Not now." in reply.text and ">Board &lt;14&gt;</textarea>" in reply.text
    ward.site.revoke(script)
    reply = officer.send_form(f"/studies/{script}/revoke", reason="Board <14>")
    assert reply.status_code == 400 and "Board &lt;14&gt;" in reply.text


def test_a_diff_marks_hidden_characters_and_not_their_lookalikes(ward, officer):
    first = ward.site.inbox.request(ask(ward, "# a\\u202eb\n"))
    second = ward.file(first.terms.changed(replaces=first.id, source="# a\u202eb\n"))
    page = officer.get(f"/requests/{second.id}").text
    assert '"removed">-# a\\u202eb<' in page and '"added">+# a<mark>\\u202e</mark>b<' in page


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
