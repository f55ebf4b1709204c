import socket

import pytest

from wardsum.sandbox import Limits, Sandbox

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
