import textwrap
from pathlib import Path

import pytest

from tests.hosts import without_landlock
from wardsum.sandbox import Limits, Sandbox, confinement_problem
from wardsum.sandbox.kernel import why_no_landlock

WORKERS = Path(__file__).parent / "workers"
# Loaded before the code under test, because a sealed child can import nothing.
PRELUDE = "import ctypes, errno, fcntl, mmap, os, resource, signal, socket, time\n"


class Runner:
    """Runs source in a sandbox, with keyword arguments as its variables."""

    def __init__(self, sandbox):
        self.sandbox = sandbox

    def __call__(self, source, *, limits=None, sealed_after=None, parts=None, **variables):
        names = "".join(f"{name} = {value!r}\n" for name, value in variables.items())
        code = PRELUDE + names + textwrap.dedent(source)
        defaults = {"seconds": 60, "memory_bytes": 2**30, "output_bytes": 2**20}
        return self.sandbox.run(
            {"source": code.encode(), **(parts or {})},
            Limits(**defaults | (limits or {})),
            sealed_after=sealed_after,
        )

    def result(self, source, **options):
        outcome = self(source, **options)
        assert outcome.failure is None, outcome.log
        return outcome.output.decode()


class ThreadedRunner(Runner):
    """Runs the source in a second thread of a run that was granted threads."""

    def __call__(self, source, *, limits=None, **options):
        in_a_thread = (
            "from concurrent.futures import ThreadPoolExecutor\n"
            f"ThreadPoolExecutor().submit(exec, {textwrap.dedent(source)!r}, globals()).result()"
        )
        return super().__call__(in_a_thread, limits={"threads": 2, **(limits or {})}, **options)


def started(worker):
    sandbox = Sandbox(worker, import_paths=[WORKERS])
    sandbox.start()
    return sandbox


@pytest.fixture(scope="session")
def workers():
    return WORKERS


@pytest.fixture(scope="session")
def can_confine():
    if problem := why_no_landlock() or confinement_problem():
        pytest.skip(problem)


@pytest.fixture(scope="module")
def confined(can_confine):
    with Sandbox("plain_worker", import_paths=[WORKERS]) as sandbox:
        yield Runner(sandbox)


@pytest.fixture(scope="module")
def unconfined():
    with Sandbox("plain_worker", confined=False, import_paths=[WORKERS]) as sandbox:
        yield Runner(sandbox)


@pytest.fixture(scope="module")
def with_torch(can_confine):
    with Sandbox("torch_worker", import_paths=[WORKERS]) as sandbox:
        yield Runner(sandbox)


@pytest.fixture(scope="module")
def seccomp_alone(can_confine):
    with without_landlock(lambda: started("plain_worker")) as sandbox:
        yield Runner(sandbox)


@pytest.fixture(scope="module")
def torch_under_seccomp_alone(can_confine):
    with without_landlock(lambda: started("torch_worker")) as sandbox:
        yield Runner(sandbox)


@pytest.fixture(params=["confined", "seccomp_alone", "confined thread", "seccomp_alone thread"])
def guarded(request):
    """Each way in which a site confines code."""
    name, _, thread = request.param.partition(" ")
    runner = request.getfixturevalue(name)
    return ThreadedRunner(runner.sandbox) if thread else runner


@pytest.fixture(params=["confined", "unconfined"])
def either(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def fresh(can_confine):
    """A sandbox that the test may break."""
    with Sandbox("plain_worker", import_paths=[WORKERS]) as sandbox:
        yield Runner(sandbox)
