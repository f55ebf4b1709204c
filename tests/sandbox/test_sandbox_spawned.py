"""The stand-in for the sandbox where there is no fork."""

from wardsum.sandbox import Limits
from wardsum.sandbox.spawned import SpawnedSandbox

WORKER = """
def warm_up(): pass
def work(parts):
    scope = {}
    exec(bytes(parts["code"]), scope)
    return scope["output"]
"""


def test_it_survives_every_kind_of_failure(tmp_path):
    (tmp_path / "own_worker.py").write_text(WORKER)
    with SpawnedSandbox("own_worker", import_paths=[tmp_path]) as sandbox:

        def run(code, seconds=30):
            return sandbox.run({"code": code.encode()}, Limits(seconds, 1 << 20, 10))

        assert run("import os; os._exit(1)").failure == "crashed"
        assert run("while True: pass", 0.2).failure == "timed-out"
        assert run("output = bytes(11)").failure == "over-limit"
        assert "ZeroDivisionError" in run("1 / 0").log
        outcome = run("print('said'); output = b'made'")
        assert (outcome.output, outcome.failure, outcome.log) == (b"made", None, "said\n")
