import json
import subprocess
import sys

import pytest


@pytest.fixture(scope="session")
def wardsum():
    """Runs the real command with --json, and returns what it printed."""

    def run(*arguments, home=None, fails=False, **options):
        where = ["--home", home] if home else []
        command = [sys.executable, "-m", "wardsum", *map(str, [*arguments, *where]), "--json"]
        done = subprocess.run(command, capture_output=True, text=True, timeout=600, **options)
        assert bool(done.returncode) == fails, done.stderr
        assert "Traceback" not in done.stderr or fails
        return json.loads(done.stdout)

    return run
