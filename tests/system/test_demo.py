import os
import signal
import subprocess
import sys
import time

import psutil
import pytest
from syft_job import JobClient, SyftJobConfig

from wardsum.demo import crowding
from wardsum.demo.scenario import Scenario

pytestmark = pytest.mark.slow

PROMISED = {
    *("accuracy", "balanced_accuracy", "auc", "epsilon", "encryption", "rounds", "parameters"),
    *("upload_bytes_per_site", "seconds_per_round"),
}


def test_the_demo_is_accurate_and_leaves_syft_datasites(wardsum, tmp_path):
    result = wardsum("demo", "--keep", "kept", cwd=tmp_path)
    assert result.keys() >= PROMISED
    assert result["accuracy"] >= 0.95
    assert (result["encryption"], result["epsilon"], len(result["sites"])) == ("paillier", None, 3)
    for site in result["sites"]:
        config = SyftJobConfig(
            syftbox_folder=site["syftbox"], current_user_email=site["email"], has_do_role=True
        )
        assert [job.status for job in JobClient.from_config(config).jobs] == ["done"]


def test_the_demo_with_noise_and_shares(wardsum):
    result = wardsum("demo", "--epsilon", "1", "--encryption", "shares", "--rounds", "10")
    assert result["epsilon"] == pytest.approx(1, rel=1e-3)
    assert result["accuracy"] > 0.8
    assert result["released"]["accuracy"] != result["accuracy"]


@pytest.mark.parametrize("interruption", [signal.SIGINT, signal.SIGKILL])
def test_an_interrupted_demo_leaves_no_process(tmp_path, interruption):
    command, scratch = (
        [sys.executable, "-m", "wardsum", "demo"],
        os.environ | {"TMPDIR": str(tmp_path)},
    )
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, env=scratch, start_new_session=True
    ) as demo:
        assert any(b"has submitted" in line for line in demo.stderr)
        started = psutil.Process(demo.pid).children(recursive=True)
        os.killpg(demo.pid, interruption)
        assert demo.wait(60)
    assert len(started) >= 7

    def is_alive(process):
        try:
            return process.status() != psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return False

    deadline = time.monotonic() + 30
    while any(map(is_alive, started)):
        assert time.monotonic() < deadline
        time.sleep(0.1)
    assert interruption == signal.SIGKILL or not list(tmp_path.glob("wardsum-*"))


@pytest.mark.parametrize(
    ("cores", "slowdown", "seconds"), [(8, 1, 0.25), (1, 1, 0.5), (2, 3, 0.75)]
)
def test_shards_get_more_time_on_a_small_or_busy_machine(monkeypatch, cores, slowdown, seconds):
    monkeypatch.setattr(crowding.os, "cpu_count", lambda: cores)
    monkeypatch.setattr(crowding, "_slowdown", lambda: slowdown)
    study = crowding.with_time_for_shards(Scenario.of(5, None, None).study(), sites=10)
    assert study.privacy.shard_seconds == seconds
