import json
import shutil
import subprocess
import sys
from collections import Counter
from itertools import islice
from pathlib import Path

import pytest

from benchmarks._faults.power import lose_unsynced, watching_syncs
from benchmarks._faults.saboteur import KINDS, plan
from benchmarks.faults import HARMS, UNSHARE


def test_a_seed_fixes_the_faults_and_the_kinds_are_even():
    machines = {"site": ["a", "b"], "researcher": ["r"], "aggregator": ["g"]}
    faults, again, others = (list(islice(plan(seed, machines), 200)) for seed in (0, 0, 1))
    assert faults == again != others
    assert set(Counter(fault.kind for fault in faults).values()) == {16, 17}


@pytest.mark.skipif(
    sys.platform != "linux" or not shutil.which("cc"), reason="It needs Linux and cc."
)
@pytest.mark.parametrize("keep_names", [True, False])
def test_a_power_cut_leaves_only_what_was_synced(tmp_path, monkeypatch, keep_names):
    (disk := tmp_path / "disk").mkdir()
    watched = watching_syncs(tmp_path / "synced")
    writing = (
        "import os; file = open('partial', 'w'); file.write('synced'); file.flush(); "
        "os.fsync(file); os.rename('partial', 'log'); file.write(' and not'); file.close(); "
        "open('never', 'w').write('lost')"
    )
    subprocess.run([sys.executable, "-c", writing], cwd=disk, env=watched, check=True)
    monkeypatch.setenv("SYNCED_COPIES", watched["SYNCED_COPIES"])
    assert lose_unsynced(disk, keep_names) == 2
    left = {path.name: path.read_text() for path in disk.iterdir()}
    assert left == {"log": "synced"} | ({"never": ""} if keep_names else {})


@pytest.mark.slow
def test_a_study_survives_one_fault_of_each_kind():
    if not all(map(shutil.which, ["ip", "unshare", "cc"])) or subprocess.call([*UNSHARE, "true"]):
        pytest.skip("It needs iproute2, cc and user namespaces.")
    options = ["--faults", str(len(KINDS)), "--rounds", "3", "--json"]
    result = json.loads(
        subprocess.check_output(
            [sys.executable, "-m", "benchmarks", "faults", *options], cwd=Path(__file__).parents[2]
        )
    )
    assert result["faults"] == dict.fromkeys(KINDS, 1)
    assert result["sent_again"] > 0
    assert sum(result["faults_during_submit"].values()) == result["studies"] >= 2
    assert result["files_reverted"] > 0
    assert not any(result[harm] for harm in HARMS)
