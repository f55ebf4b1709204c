import json
import shutil
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest

from benchmarks._faults.saboteur import KINDS, plan
from benchmarks.faults import UNSHARE


def test_a_seed_fixes_the_faults_and_the_kinds_are_even():
    machines = {"site": ["a", "b"], "researcher": ["r"], "aggregator": ["g"]}
    faults = plan(200, 0, machines)
    assert faults == plan(200, 0, machines) != plan(200, 1, machines)
    assert set(Counter(fault.kind for fault in faults).values()) == {22, 23}


def test_a_study_survives_one_fault_of_each_kind():
    if not (shutil.which("ip") and shutil.which("unshare")) or subprocess.call([*UNSHARE, "true"]):
        pytest.skip("It needs iproute2 and user namespaces.")
    options = ["--faults", str(len(KINDS)), "--rounds", "3", "--json"]
    result = json.loads(
        subprocess.check_output(
            [sys.executable, "-m", "benchmarks", "faults", *options], cwd=Path(__file__).parents[2]
        )
    )
    assert result["faults"] == dict.fromkeys(KINDS, 1)
    assert result["sent_again"] > 0
    assert result["other_models"] == result["released_twice"] == result["audit_entries_lost"] == 0
