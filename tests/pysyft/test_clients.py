"""PySyft's clients, against a real aggregator and real sites."""

import json
import socket
from pathlib import Path

import pytest
import syft as sy
from syft_job import JobInfo
from syft_rds import SyftRDSClient

import wardsum as ws
from tests.ward import patients
from wardsum.errors import WardsumError
from wardsum.protocol.board import Board

pytestmark = pytest.mark.slow

ANALYSIS = """
import json
import syft as sy

data_path = sy.resolve_dataset_file_path("census")
with open(data_path, "r") as f:
    data = f.read()

with open("outputs/result.json", "w") as f:
    json.dump({"length": len(data)}, f)
"""
COUNT = """
import pandas as pd
import syft as sy

rows = pd.read_csv(sy.resolve_dataset_file_path("breast-cancer"))
open("outputs/columns.txt", "w").write(str(rows.shape[1]))
"""


def submit(ds, name, source=COUNT, site="do@org.com"):
    Path("job.py").write_text(source)
    ds.submit_python_job(site, "job.py", job_name=name)


def actions(site, job):
    return [entry.action for entry in site.audit.entries(study=job.id)[::-1]]


def test_the_quick_start_runs_and_dials_only_the_aggregator(lab, here, monkeypatch):
    Path("mock.txt").write_text("made up")
    Path("private.txt").write_text("Ada,36\nGrace,85\n")
    Path("analysis.py").write_text(ANALYSIS)
    dialled, look_up, connect = set(), socket.getaddrinfo, socket.socket.connect
    monkeypatch.setattr(socket, "getaddrinfo", lambda *a: dialled.add(a[:2]) or look_up(*a))
    monkeypatch.setattr(socket.socket, "connect", lambda s, to: dialled.add(to) or connect(s, to))

    do = ws.login_do(lab.sites[0].home)
    ds = ws.login_ds(lab.researcher.party.home)

    ds.add_peer("do@org.com")
    do.approve_peer_request("ds@org.com")
    do.create_dataset(
        name="census", mock_path="mock.txt", private_path="private.txt", users=["ds@org.com"]
    )
    do.sync(), ds.sync()
    datasets = ds.datasets.get_all()
    ds.submit_python_job(user="do@org.com", code_path="analysis.py")
    ds.sync(), do.sync()
    do.jobs[0].approve()
    do.process_approved_jobs(share_outputs_with_submitter=True)
    do.sync(), ds.sync()
    result = ds.jobs[0].output_paths[0].read_text()

    assert json.loads(result) == {"length": 16}
    assert isinstance(do, SyftRDSClient) and isinstance(ds, SyftRDSClient)
    assert isinstance(ds.jobs[0], JobInfo)
    (census,) = [dataset for dataset in datasets if dataset.name == "census"]
    assert [path.read_text() for path in census.mock_files] == ["made up"]
    assert sy.resolve_dataset_file_path("census", client=ds).read_text() == "made up"
    assert actions(do.site, do.jobs[0])[-3:] == ["script ran", "released", "done"]
    assert [peer.email for peer in do.peers] == ["ds@org.com"]
    assert {f"https://{host}:{port}" for host, port in dialled} == {do.site.party.route.url}
    kept = [*ds.syftbox_folder.parent.rglob("*"), *lab.aggregator.home.rglob("*")]
    assert not any(b"Grace" in path.read_bytes() for path in kept if path.is_file())
    with pytest.raises(WardsumError, match="scripts only"):
        ds.researcher.submit(
            ws.Study(name="x", dataset="census", label="y", analysis=ws.TableOne())
        )
    assert json.loads(ds.researcher.try_script("analysis.py").files["result.json"])["length"] == 7


def test_a_folder_runs_on_a_table_and_its_files_wait_to_be_released(do, ds, here):
    patients(40, 1).to_csv("private.csv", index=False)
    patients(8, 2).to_csv("mock.csv", index=False)
    Path("about.md").write_text("A clinic.")
    options = {"patient_id": "mrn", "readme_path": "about.md", "tags": ["ward"]}
    do.create_dataset("clinic", "mock.csv", "private.csv", users="any", **options)
    seen = ds.datasets.get("clinic", datasite="do@org.com")
    assert (seen.get_readme(), seen.tags) == ("A clinic.", ["ward"])
    assert seen.mock_files[0].read_bytes() == Path("mock.csv").read_bytes()
    Path("job/tools").mkdir(parents=True)
    Path("job/settings.json").write_text('{"dataset": "clinic"}')
    Path("job/tools/counting.py").write_text("def shape(rows):\n    return len(rows), list(rows)")
    Path("job/main.py").write_text(
        "import json, pandas, syft\nfrom tools.counting import shape\n"
        "name = json.load(open('settings.json'))['dataset']\n"
        "rows = pandas.read_csv(syft.resolve_dataset_file_path(name))\n"
        "json.dump(shape(rows), open('outputs/shape.json', 'w'))\n"
    )
    with pytest.raises(WardsumError, match="which dataset"):
        ds.submit_python_job("do@org.com", "job")
    ds.submit_python_job("do@org.com", "job", job_name="folder", dataset="clinic")
    job = do.jobs["folder"]
    assert list(job.review().files) == ["main.py", "settings.json", "tools/counting.py"]
    job.approve()
    do.process_approved_jobs()
    do.process_approved_jobs(share_outputs_with_submitter=True)  # Not what was held back.
    assert (ds.jobs["folder"].status, ds.jobs["folder"].output_paths) == ("approved", [])
    (written,) = do.jobs["folder"].output_paths
    assert json.loads(written.read_text()) == [40, ["age", "marker", "ward", "ill"]]
    with pytest.raises(WardsumError, match="only to the researcher"):
        job.share_outputs(["second@org.com"])
    job.share_outputs(["ds@org.com"])
    do.sync()
    assert ds.jobs["folder"].output_paths[0].read_text() == written.read_text()
    do.delete_dataset("clinic")
    assert "clinic" not in [dataset.name for dataset in ds.datasets.get_all()]
    assert not written.exists()


def test_files_are_not_released_unread_for_an_approval_made_elsewhere(do, ds, here):
    submit(ds, "elsewhere")
    do.site.approve(do.jobs["elsewhere"].id)
    do.process_approved_jobs(share_outputs_with_submitter=True)
    assert do.jobs["elsewhere"].output_paths
    assert ds.jobs["elsewhere"].output_paths == []


def test_a_failure_stays_at_the_site_until_the_owner_rejects_the_job(do, ds, here):
    submit(ds, "<b>fails</b>", COUNT + "raise ValueError('<i>a record</i>')")
    do.jobs[0].approve()
    do.process_approved_jobs(share_outputs_with_submitter=True)
    job = do.jobs[0]
    assert (job.status, ds.jobs[job.id].status) == ("failed", "approved")
    assert "<i>a record" in job.stdout
    job.reject("<u>It fails.</u>")
    do.sync()
    sent = ds.jobs[job.id]
    assert (sent.status, sent.review_reason) == ("rejected", "<u>It fails.</u>")
    pages = [shown._repr_html_() for shown in (job, job.stdout, do.jobs, sent, ds.jobs)]
    assert all("&lt;" in page for page in pages)
    assert not any(tag in page for page in pages for tag in ("<b>", "<i>", "<u>"))


def test_a_sites_unusable_outputs_fail_that_job_alone(do, ds, here, monkeypatch):
    submit(ds, "unusable")
    do.jobs["unusable"].approve()
    do.process_approved_jobs(share_outputs_with_submitter=True)
    read = Board.read

    def reserved_name(board, sender, slot, *limit):
        body = read(board, sender, slot, *limit)
        return body and body.replace(b"columns.txt", b"CON") if "outputs/" in slot else body

    monkeypatch.setattr(Board, "read", reserved_name)
    for _ in range(2):
        ds.sync()
        job = ds.jobs["unusable"]
        assert job.status == "failed" and "do@org.com released" in job.review_reason


def test_a_forged_approval_runs_nothing(do, ds, here):
    submit(ds, "forged")
    do.sync()
    job = ds.jobs["forged"]
    with pytest.raises(PermissionError):
        job.approve()
    job.current_user_email = "do@org.com"
    job.approve()
    assert "approved" in (job.job_review_path / "state.yaml").read_text()
    ds.sync(), do.sync()
    do.process_approved_jobs(share_outputs_with_submitter=True)
    assert (do.jobs["forged"].status, ds.jobs["forged"].status) == ("pending", "pending")
    assert actions(do.site, job) == ["requested"]


def test_code_changed_after_approval_does_not_run(do, ds, here):
    submit(ds, "changed")
    do.site.pause()
    job = do.jobs["changed"]
    job.approve()
    changed = "open('outputs/columns.txt', 'w').write('changed')"
    (ds.jobs["changed"].code_dir / "job.py").write_text(changed)
    ds.sync(), do.sync()
    assert job.code == ds.jobs["changed"].code == COUNT
    (job.code_dir / "job.py").write_text(changed)
    do.site.pause(False)
    with pytest.raises(WardsumError, match="differ from those that the researcher signed"):
        do.process_approved_jobs(share_outputs_with_submitter=True)
    assert do.site.outputs(job.id) is None
    job.reject()


def test_an_owner_picks_among_jobs_of_one_name_by_id(do, ds, here):
    submit(ds, "twice"), submit(ds, "twice")
    with pytest.raises(WardsumError, match="2 jobs"):
        do.jobs["twice"]
    assert do.jobs[do.jobs[1].id].name == "twice"
    assert str(do.jobs).splitlines()[2].split()[:2] == ["1", do.jobs[1].id]


def test_a_study_is_a_job_that_owners_approve_with_syfts_steps(lab, ds):
    study = ws.Study(
        name="risk", dataset="breast-cancer", label="diagnosis", model=ws.models.Logistic, rounds=2
    )
    request = ds.researcher.submit(study.changed(encryption=ws.Masks()))
    for owner in map(lab.login_do, range(3)):
        owner.jobs["risk"].approve()
        owner.process_approved_jobs(share_outputs_with_submitter=True)
    assert [job.status for job in ds.jobs if job.id == request] == ["approved"] * 3
    result = ds.researcher.run(request)
    assert result.metrics.auc > 0.9
    assert (ds.jobs["risk"].status, owner.jobs["risk"].status) == ("done", "done")
    assert ws.TrainedModel.load(ds.jobs["risk"].output_paths[0].parent).manifest.name == "risk"


def test_what_cannot_be_honoured_is_refused_with_the_reason(do, ds, here):
    Path("job.py").write_text(COUNT)
    submit(ds, "refused")
    job, before = do.jobs["refused"], len(do.jobs)
    refusals = {
        "no bash job": lambda: ds.submit_bash_job("do@org.com", "ls"),
        "installs nothing": lambda: ds.submit_python_job("do@org.com", "job.py", "", ["xgboost"]),
        "not a peer": lambda: ds.submit_python_job("who@org.com", "job.py"),
        "Check its fingerprint": lambda: do.approve_peer_request("who@org.com"),
        "Only a site's owner": lambda: ds.create_dataset("x", "job.py", "job.py"),
        "never leaves": lambda: do.create_dataset("x", None, "job.py", upload_private=True),
        "for an enclave": lambda: do.share_private_dataset("breast-cancer", "ds@org.com"),
        "log stays": lambda: do.process_approved_jobs(share_logs_with_submitter=True),
        "in the sandbox": lambda: job.accept_by_depositing_result("job.py"),
        "one run": job.rerun,
        "may not delete": do.delete_syftbox,
    }
    for reason, call in refusals.items():
        with pytest.raises(WardsumError, match=reason):
            call()
    assert len(do.jobs) == before


@pytest.mark.parametrize("answer", ["n", EOFError])
def test_nothing_is_published_without_confirmation(lab, ds, here, monkeypatch, answer):
    def ask(question):
        if answer is EOFError:
            raise EOFError
        return answer

    Path("mock.txt").write_text("made up")
    Path("private.txt").write_text("Ada,36")
    monkeypatch.setattr("builtins.input", ask)
    do = lab.login_do()
    patients(40, 1).to_csv("private.csv", index=False)
    with pytest.raises(WardsumError, match="Not confirmed"):
        do.create_dataset("unsure", None, "private.csv", users="any", patient_id="mrn")
    do.create_dataset("unsure", "mock.txt", "private.txt")
    with pytest.raises(WardsumError, match="Not confirmed"):
        do.share_dataset("unsure", ["ds@org.com"])
    do.sync()
    assert "unsure" not in ds.researcher.datasets()
    do.site.remove_dataset("unsure")


def test_a_tables_own_mock_is_published_without_its_schema_or_size(lab, ds, here, monkeypatch):
    patients(40, 1).to_csv("private.csv", index=False)
    patients(8, 2).to_csv("mock.csv", index=False)
    do = lab.login_do()
    do.create_dataset("veiled", "mock.csv", "private.csv", users="any", patient_id="mrn")
    offer = ds.researcher.datasets()["veiled"]["do@org.com"]
    assert (offer.columns.names, offer.patients, offer.rows) == (("bytes",), 10, 10)
    with pytest.raises(WardsumError, match="scripts only"):
        ds.researcher.submit(
            ws.Study(name="x", dataset="veiled", label="ill", analysis=ws.TableOne())
        )
    submit(ds, "veiled", COUNT.replace("breast-cancer", "veiled"))
    assert do.jobs["veiled"].status == "pending"

    monkeypatch.setattr("builtins.input", lambda question: "y")
    do.share_dataset("veiled", "any")
    offer = ds.researcher.datasets()["veiled"]["do@org.com"]
    assert "age" in offer.columns.names and offer.patients == 40 and not offer.scripts_only
    do.jobs["veiled"].approve()
    do.delete_dataset("veiled")


@pytest.mark.parametrize("kind", ["csv", "txt"])
def test_a_mock_with_a_private_row_is_refused(do, here, kind):
    patients(40, 1).to_csv(f"private.{kind}", index=False)
    mock = patients(8, 2)
    mock.loc[3] = patients(40, 1).loc[17]
    mock.to_csv(f"mock.{kind}", index=False)
    with pytest.raises(WardsumError, match="holds 1 private"):
        do.create_dataset("leaky", f"mock.{kind}", f"private.{kind}", users="any")
    assert not do.site.datasets.find("leaky")
