"""A new method or outcome takes one file and one line in its registry, and nothing else."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import wardsum

HERE = Path(__file__).parent


@pytest.mark.slow
def test_a_method_and_an_outcome_go_through_review_gate_report_and_console(tmp_path):
    learning = shutil.copytree(Path(wardsum.__file__).parent, tmp_path / "wardsum") / "learning"
    for folder, name in [("methods", "share"), ("outcomes", "visits")]:
        shutil.copy(HERE / f"{name}.py", learning / folder)
        registry, line = learning / folder / "registry.py", f'"{name}": "{name}:{name.title()}",'
        registry.write_text(registry.read_text().replace("    {\n", f"    {{\n        {line}\n", 1))
    done = subprocess.run(
        [sys.executable, "-m", "pytest", "-q", "--tb=short", HERE / "walk_through.py"],
        env=os.environ | {"PYTHONPATH": str(tmp_path)},
        cwd=HERE.parents[1],
        capture_output=True,
        text=True,
    )
    assert "2 passed" in done.stdout, done.stdout + done.stderr
