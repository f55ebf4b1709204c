"""The notebook of each role, what it shows, and what `ws.launch` leaves behind."""

import subprocess
import sys
import time
from pathlib import Path

import nbformat
import psutil
import pytest
from nbclient import NotebookClient

import wardsum as ws
from wardsum.bundled import bundled
from wardsum.learning.findings import Findings, Plot

MARKUP = "<script>alert(1)</script>"


def shown_by(name, check, folder):
    notebook = nbformat.read(bundled(f"researcher/{name}.ipynb"), 4)
    notebook.cells.append(nbformat.v4.new_code_cell(f"assert {check} and not lab.folder.exists()"))
    NotebookClient(notebook, timeout=300, resources={"metadata": {"path": folder}}).execute()
    outputs = (output for cell in notebook.cells for output in cell.get("outputs", ()))
    return "".join(output.get("data", {}).get("text/html", "") for output in outputs)


@pytest.mark.slow
def test_the_researchers_notebook(tmp_path):
    shown = shown_by("researcher", "'malignant' in counts and result.metrics.auc > 0.9", tmp_path)
    assert all(part in shown for part in ("Columns at", ">study<", ">AUC<", "image/svg+xml"))


@pytest.mark.slow
def test_the_owners_notebook(tmp_path):
    check = "int(received) == round(pd.read_csv('private.csv')['age'].mean())"
    shown = shown_by("owner", check, tmp_path)
    assert all(part in shown for part in ("What will leave", "Code in mean_age.py", "Published to"))


@pytest.mark.slow
def test_a_killed_notebook_leaves_no_process_and_no_folder():
    source = "import wardsum as ws; lab = ws.launch(1); print(lab.folder, flush=True); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", source], **pipes) as notebook:
        folder = Path(notebook.stdout.readline().strip())
        started = psutil.Process(notebook.pid).children(recursive=True)
        assert (folder / "researcher").is_dir() and len(started) >= 3
        notebook.kill()
    deadline = time.monotonic() + 60
    while any(map(is_running, started)) and time.monotonic() < deadline:
        time.sleep(0.1)
    assert not any(map(is_running, started)) and not folder.exists()


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.mark.parametrize("sites", [0, 201, [], ["a@b.c", "A@b.c"], ["no address"]])
def test_launch_refuses_what_it_cannot_start(sites):
    with pytest.raises(ws.WardsumError):
        ws.launch(sites)


def test_any_findings_display_with_their_text_as_text():
    class Found(Findings):
        def tables(self):
            return [(MARKUP, [MARKUP], [[f"{MARKUP}\u202e"]])]

        def plots(self):
            return {f'"{MARKUP}': Plot({MARKUP: ([0, 1], [0, 1])}, MARKUP, MARKUP)}

    shown = Found(notes=(MARKUP,))._repr_html_()
    assert shown.count("&lt;script&gt;") == 6 and shown.count("<img") == 1
    assert "<script" not in shown and "\\u202e" in shown


def test_a_sites_listings_display_with_their_text_as_text(ward):
    site, study = ward.site, ward.submit(name=MARKUP, purpose=MARKUP)
    added = site.add_dataset(
        "more", site.home.with_suffix(".csv"), patient_id="mrn", summary=MARKUP
    )
    requests = site.requests()
    for each in (requests, requests[0], site.review(study.id), added, site.datasets.all()):
        shown = each._repr_html_()
        assert "&lt;script&gt;" in shown and "<script" not in shown
