import json
import os
import socket

import pytest
import torch

from wardsum.errors import WardsumError
from wardsum.sandbox import Limits, Sandbox
from wardsum.sandbox.gpu_probe import working_gpu

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="No GPU")
THREAD = "import threading; thread = threading.Thread(); thread.start(); thread.join()"


@pytest.fixture(scope="module")
def fails(workers):
    with Sandbox("plain_worker", import_paths=[workers]) as sandbox:

        def run(source, gpu=True, **options):
            limits = Limits(60, 2**30, 2**20, gpu=gpu)
            return bool(sandbox.run({"source": source.encode()}, limits, **options).failure)

        yield run


def test_only_an_unsealed_gpu_run_may_start_a_thread(fails):
    assert not fails(THREAD)
    assert fails(THREAD, gpu=False)
    assert fails(THREAD, sealed_after=["threading"])


def test_a_gpu_run_still_has_no_files_processes_or_network(fails, tmp_path):
    (tmp_path / "key").write_text("secret")
    assert fails(f"open({str(tmp_path / 'key')!r}).read()")
    assert fails("import os; os.fork()")
    assert fails("import socket; socket.socket()")
    with socket.create_server(str(tmp_path / "listener"), family=socket.AF_UNIX) as listener:
        dial = f"import socket; socket.socket(socket.AF_UNIX).connect({listener.getsockname()!r})"
        assert fails(dial)


def test_only_an_unsealed_gpu_run_is_shown_the_owners_gpus(workers, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3")
    source = {"source": b"import os; result = os.environ['CUDA_VISIBLE_DEVICES'].encode()"}
    with Sandbox("plain_worker", import_paths=[workers]) as sandbox:
        shown = [
            sandbox.run(source, Limits(60, 2**30, 2**20, gpu=gpu), sealed_after=sealed).output
            for gpu, sealed in [(True, None), (False, None), (True, [])]
        ]
    assert shown == [b"3", b"", b""]


def test_a_gpu_run_may_name_its_own_threads_and_no_others(fails):
    own = "import os; open(f'/proc/self/task/{os.getpid()}/comm', 'w')"
    assert not fails(own)
    assert fails(own, gpu=False)
    assert fails(f"open('/proc/{os.getpid()}/task/{os.getpid()}/comm', 'w')")


TRAINING = """
    import torch
    from wardsum.learning.models import CNN
    torch.manual_seed(0)
    model, x = CNN((1, 28, 28), 2).eval().to(device), torch.randn(64, 1, 28, 28).to(device)
    optimiser = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(5):
        optimiser.zero_grad()
        torch.nn.functional.cross_entropy(model(x), (x[:, 0, 0, 0] > 0).long()).backward()
        optimiser.step()
    result = model(x).flatten().tolist()
"""


@needs_gpu
def test_a_confined_network_learns_on_a_gpu_what_it_does_on_the_processor(with_torch):
    on_gpu = with_torch.result(TRAINING, device="cuda", limits={"gpu": True})
    on_processor = with_torch.result(TRAINING, device="cpu")
    # A GPU's convolutions keep 10 bits of each input by default.
    assert json.loads(on_gpu) == pytest.approx(json.loads(on_processor), abs=0.02)


@needs_gpu
@pytest.mark.parametrize(
    "deed", ["open(key).read()", "open(key, 'w')", "os.fork()", "socket.socket()"]
)
def test_a_run_that_has_started_cuda_is_still_confined(with_torch, tmp_path, deed):
    (key := tmp_path / "key").write_text("secret")
    source = f"import torch; print(torch.ones(1).cuda()); {deed}"
    log = with_torch(source, key=str(key), limits={"gpu": True}).log
    assert "cuda:0" in log and "PermissionError" in log


@needs_gpu
def test_a_run_without_the_grant_has_nothing_of_the_gpu(with_torch):
    assert with_torch.result("import torch; result = torch.cuda.is_available()") == "False"
    assert "PermissionError" in with_torch("open('/dev/nvidiactl')").log


@pytest.mark.slow
def test_the_trial_names_the_gpu_or_says_why_there_is_none(can_confine):
    if torch.cuda.is_available():
        assert working_gpu() == torch.cuda.get_device_name()
    else:
        with pytest.raises(WardsumError, match=r"(?s)failed: .*(CUDA|NVIDIA).*use_gpu = false"):
            working_gpu()
