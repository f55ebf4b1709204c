import nbformat
import pytest
from nbclient import NotebookClient

from wardsum.bundled import bundled

pytestmark = pytest.mark.slow


def test_the_tutorial_runs_on_the_four_heart_hospitals(public_data, tmp_path, monkeypatch):
    monkeypatch.setenv("WARDSUM_DATA", str(public_data.resolve()))
    notebook = nbformat.read(bundled("researcher/heart.ipynb"), 4)
    notebook.cells.append(nbformat.v4.new_code_cell("assert result.metrics.auc > 0.82"))
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": tmp_path}}).execute()
    assert "Sensitivity" in (tmp_path / "heart-report.html").read_text()
