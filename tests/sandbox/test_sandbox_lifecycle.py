import contextlib
import ctypes
import errno
import mmap
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from tests.hosts import without_landlock
from wardsum.errors import WardsumError
from wardsum.sandbox import Limits, Sandbox, Stopped, confinement_problem
from wardsum.sandbox.kernel import why_no_landlock

pytestmark = pytest.mark.usefixtures("can_confine")

WAIT = """
open('started', 'w').write(str(os.getpid()))
os.rename('started', 'pid')
while not os.path.exists('go'):
    time.sleep(0.005)
"""

AGENT = """
import signal
from wardsum.sandbox import Limits, Sandbox
signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job starts without it.
try:
    with Sandbox("plain_worker", confined={confined}, import_paths=[{workers!r}]) as sandbox:
        sandbox.run({{"source": {source!r}}}, Limits({seconds}, 2**28, 9))
except KeyboardInterrupt:
    pass
"""


def until(condition):
    deadline = time.monotonic() + 30
    while not (result := condition()):
        assert time.monotonic() < deadline
        time.sleep(0.005)
    return result


def status(pid):
    """The state and the parent of a process."""
    with contextlib.suppress(FileNotFoundError, ProcessLookupError):
        state, parent = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[:2]
        return state, int(parent)
    return "gone", 0


def dead(pid):
    return status(pid)[0] in ("gone", "Z")


def children(parent):
    pids = [int(path.name) for path in Path("/proc").glob("[0-9]*")]
    return [pid for pid in pids if status(pid)[1] == parent]


def waiting(folder, count=1):
    """The pid and the scratch folder of each run that has reached WAIT."""
    until(lambda: len(list(folder.glob("*/*/pid"))) == count)
    return [(int(path.read_text()), path.parent) for path in folder.glob("*/*/pid")]


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path))
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    return tmp_path


@pytest.fixture
def start_agent(workers, temporary):
    agents = []

    def start(confined=True, seconds=600, folder=workers):
        source = f"import os, time\n{WAIT}".encode()
        code = AGENT.format(confined=confined, workers=str(folder), source=source, seconds=seconds)
        command = [sys.executable, "-c", code]
        agents.append(subprocess.Popen(command, stderr=subprocess.PIPE, start_new_session=True))
        return agents[-1]

    yield start
    for agent in agents:
        agent.kill()
        agent.wait()


def test_runs_go_in_parallel_and_hold_only_their_own_descriptors(temporary, fresh):
    with ThreadPoolExecutor(3) as pool:
        runs = [pool.submit(fresh.result, WAIT + "result = n", n=n) for n in range(3)]
        held = []
        for pid, folder in waiting(temporary, 3):
            held.append({link.stat().st_ino for link in Path(f"/proc/{pid}/fd").iterdir()})
            server_links = [
                link.readlink() for link in Path(f"/proc/{status(pid)[1]}/fd").iterdir()
            ]
            assert not any("memfd" in str(link) for link in server_links)
            (folder / "go").touch()
        assert [run.result() for run in runs] == ["0", "1", "2"]
    # Each has its own channel, log, input and output, and all have /dev/null.
    assert [len(inodes) for inodes in held] == [5, 5, 5]
    assert len(set.union(*held)) == 3 * 4 + 1


def test_a_child_inherits_nothing_of_an_earlier_run(fresh):
    secret = os.urandom(16).hex().encode()
    first = fresh(
        "result = bytes(parts['rows']); print(result, os.getcwd())", parts={"rows": secret}
    )
    folder = first.log.split("/")[-1].strip().encode()
    fresh("pass")  # The next child was forked before the first run ended.
    search = """
        import re
        halves = [bytes(parts[name]) for name in ('a', 'b')]
        pattern = re.compile(halves[0] + b'(?:)' + halves[1])
        result = any(
            pattern.search((ctypes.c_char * (end - start)).from_address(start)) is not None
            for start, end in regions
        )
    """
    (server,) = children(fresh.sandbox._servers._server._keeper.pid)
    lines = [line.split() for line in Path(f"/proc/{server}/maps").read_text().splitlines()]
    regions = [[int(n, 16) for n in line[0].split("-")] for line in lines if line[1] == "rw-p"]

    def found(text):
        halves = {"a": text[:8], "b": text[8:]}
        return fresh.result(search, parts=halves, regions=regions) == "True"

    assert found(b"wardsum-sandbox-")
    assert not found(secret)
    assert not found(folder)


def test_nothing_piles_up(fresh):
    fresh.result("pass")
    (server,) = children(fresh.sandbox._servers._server._keeper.pid)
    before = len(list(Path("/proc/self/fd").iterdir()))
    for source in ["pass", "1 / 0", "os._exit(1)"] * 5:
        fresh(source)
    assert len(list(Path("/proc/self/fd").iterdir())) <= before
    until(lambda: len(children(server)) == 1)


def test_a_child_that_claims_to_be_done_is_killed(fresh):
    source = """
        from wardsum.sandbox.wire import Kind, message
        os.write(3, message(Kind.DONE, os.pwrite(5, b'%d' % os.getpid(), 0)))
        time.sleep(600)
    """
    pid = int(fresh.result(source))
    until(lambda: dead(pid))


def test_the_servers_death_is_an_error_and_the_next_run_works(temporary, fresh):
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(fresh, WAIT)
        ((child, _),) = waiting(temporary)
        os.kill(status(child)[1], signal.SIGKILL)
        with pytest.raises(WardsumError, match="server stopped"):
            run.result()
    assert fresh.result("result = 1") == "1"
    assert len(list(temporary.iterdir())) == 1


def test_a_child_dies_with_its_server_alone(start_agent, temporary):
    agent = start_agent()
    ((child, _),) = waiting(temporary)
    agent.send_signal(signal.SIGSTOP)
    os.kill(status(child)[1], signal.SIGKILL)
    until(lambda: dead(child))


def test_a_child_dumps_no_memory_and_goes_first_when_memory_runs_out(start_agent, temporary):
    start_agent()
    ((child, _),) = waiting(temporary)
    assert int(Path(f"/proc/{child}/coredump_filter").read_text(), 16) == 0
    assert int(Path(f"/proc/{child}/oom_score_adj").read_text()) == 1000


def test_closing_ends_runs_with_an_error(temporary, fresh):
    with ThreadPoolExecutor(1) as pool:
        run = pool.submit(fresh, WAIT)
        waiting(temporary)
        fresh.sandbox.close()
        assert isinstance(run.exception(), WardsumError)
    assert list(temporary.iterdir()) == []
    with pytest.raises(WardsumError, match="closed"):
        fresh("pass")


def test_closing_does_not_wait_for_a_fork_of_the_agent(fresh):
    fresh.result("pass")
    held_by_a_fork = os.dup(fresh.sandbox._servers._server._keeper.stdin.fileno())
    with ThreadPoolExecutor(1) as pool, os.fdopen(held_by_a_fork, "wb"):
        pool.submit(fresh.sandbox.close).result(30)


@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_a_warming_server_goes_with_the_agent(tmp_path_factory, start_agent, temporary, stop):
    folder = tmp_path_factory.mktemp("workers")
    (folder / "plain_worker.py").write_text(
        "import os, time\nos.mkdir(os.environ['HOME'] + '/warming')\n"
        f"os.chdir(os.environ['HOME'] + '/warming')\n{WAIT}"
    )
    agent = start_agent(folder=folder)
    ((server, _),) = waiting(temporary)
    family = [server, status(server)[1]]
    os.killpg(agent.pid, stop)
    until(lambda: all(map(dead, family)))
    assert list(temporary.iterdir()) == []


@pytest.mark.parametrize("confined", [True, False])
@pytest.mark.parametrize("stop", [signal.SIGKILL, signal.SIGINT])
def test_everything_goes_with_the_agent(start_agent, temporary, confined, stop):
    agent = start_agent(confined)
    ((child, _),) = waiting(temporary)
    server = status(child)[1]
    family = [status(server)[1], server, *children(server)]
    os.killpg(agent.pid, stop)  # As a terminal does at Ctrl-C.
    assert agent.communicate(timeout=30)[1] == b""
    until(lambda: all(map(dead, family)))
    assert list(temporary.iterdir()) == []


def test_the_deadline_holds_while_the_agent_is_stopped(start_agent, temporary):
    agent = start_agent(seconds=2)
    ((child, _),) = waiting(temporary)
    agent.send_signal(signal.SIGSTOP)
    until(lambda: dead(child))


@pytest.mark.parametrize(
    ("warm_up", "cause"),
    [
        ("raise OSError('no torch here')", "no torch here"),
        ("import mmap; warm_up.kept = mmap.mmap(-1, 4096)", "would share memory"),
    ],
)
def test_a_failed_warm_up_says_why(tmp_path, warm_up, cause):
    (tmp_path / "faulty.py").write_text(f"work = bytes\ndef warm_up():\n    {warm_up}")
    with Sandbox("faulty", import_paths=[tmp_path]) as sandbox:
        sandbox.start()
        with pytest.raises(WardsumError, match=cause):
            sandbox.run({}, Limits(1, 1, 1))


def test_a_child_that_cannot_be_confined_runs_nothing(tmp_path):
    (tmp_path / "faulty.py").write_text(
        "import landlock\n"
        "def warm_up(): landlock.Ruleset.apply = lambda self: 1 / 0\n"
        f"def work(parts): open({str(tmp_path / 'ran')!r}, 'w')\n"
    )
    with (
        Sandbox("faulty", import_paths=[tmp_path]) as sandbox,
        pytest.raises(WardsumError, match="could not be set up"),
    ):
        sandbox.run({}, Limits(60, 2**28, 1))
    assert not (tmp_path / "ran").exists()


def test_libraries_are_read_whole_before_a_sealed_run(tmp_path, workers):
    library = tmp_path / "library"
    with library.open("wb") as file:
        file.write(bytes(2**20))
        file.flush()
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    (tmp_path / "mapper.py").write_text(
        f"import mmap; file = open({str(library)!r})\n"
        "kept = mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ)"
    )

    def cached():
        pages = ctypes.create_string_buffer(2**20 // mmap.PAGESIZE)
        with library.open("r+b") as file, mmap.mmap(file.fileno(), 0) as view:
            ctypes.CDLL(None).mincore(ctypes.byref(ctypes.c_char.from_buffer(view)), 2**20, pages)
        return all(pages.raw)

    with Sandbox("plain_worker", import_paths=[tmp_path, workers]) as sandbox:
        limits = Limits(60, 2**28, 1)
        assert sandbox.run({"source": b"import mapper"}, limits).failure is None
        if cached():
            pytest.skip("this file system keeps every page in memory")
        assert sandbox.run({"source": b""}, limits, sealed_after=["mapper"]).failure is None
    assert cached()


@pytest.mark.parametrize(
    ("error", "cause"),
    [(errno.ENOSYS, "built without"), (errno.EOPNOTSUPP, "lsm="), (errno.EPERM, "container's")],
)
def test_a_machine_without_landlock_knows_why_and_can_still_confine(error, cause):
    assert cause in without_landlock(why_no_landlock, error)
    assert without_landlock(confinement_problem, error) is None


def test_without_landlock_a_gpu_is_refused(seccomp_alone):
    with pytest.raises(WardsumError, match="use_gpu = false"):
        seccomp_alone("pass", limits={"gpu": True})


def test_a_stop_kills_its_own_runs_and_no_others(temporary, fresh):
    stop = threading.Event()
    stoppable = type(fresh)(fresh.sandbox.until(stop))
    with ThreadPoolExecutor(2) as pool:
        doomed = pool.submit(stoppable, WAIT)
        ((child, _),) = waiting(temporary)
        spared = pool.submit(fresh.result, WAIT + "result = 1")
        waiting(temporary, 2)
        stop.set()
        assert isinstance(doomed.exception(30), Stopped)
        until(lambda: dead(child))
        ((_, folder),) = waiting(temporary)
        (folder / "go").touch()
        assert spared.result() == "1"
    with pytest.raises(Stopped):
        stoppable("pass")


def test_a_child_with_a_thread_from_before_its_confinement_runs_nothing(tmp_path):
    (tmp_path / "eager.py").write_text(
        "import os, threading, time\n"
        "start = lambda: threading.Thread(target=time.sleep, args=[60]).start()\n"
        "def warm_up(): os.register_at_fork(after_in_child=start)\n"
        "def work(parts): return b''\n"
    )
    with (
        Sandbox("eager", import_paths=[tmp_path]) as sandbox,
        pytest.raises(WardsumError, match="before the run was confined"),
    ):
        sandbox.run({}, Limits(60, 2**28, 1, threads=2))


def test_the_probe_says_when_there_is_nowhere_to_write(monkeypatch, tmp_path):
    monkeypatch.setattr("tempfile.tempdir", str(tmp_path / "missing"))
    assert "Set TMPDIR" in confinement_problem()


def test_the_probe_notices_code_that_is_not_confined(monkeypatch):
    monkeypatch.setattr(
        "wardsum.sandbox.probe.Sandbox", lambda worker: Sandbox(worker, confined=False)
    )
    assert "able to read a private file" in confinement_problem()


def test_the_agent_and_an_unconfined_child_load_nothing_heavy_or_linux_only(unconfined):
    look = "import sys; result = {'torch', 'numpy', 'landlock', 'pyseccomp'} & set(sys.modules)"
    assert unconfined.result(look) == "set()"
    code = f"import wardsum.sandbox; {look}; print(result)"
    assert subprocess.check_output([sys.executable, "-c", code]) == b"set()\n"


def test_an_idle_sandbox_ends_its_server_and_starts_another(fresh, monkeypatch):
    monkeypatch.setattr("wardsum.sandbox.client.IDLE_SECONDS", 0.05)
    fresh.result("time.sleep(0.3)")
    fresh.sandbox._servers._resting.join()
    assert fresh.sandbox._servers._server is None
    assert fresh("pass").failure is None


@pytest.mark.parametrize(("owners", "used"), [(None, b"1500"), ("5000", b"5000")])
def test_an_owner_may_let_waiting_threads_spin_longer(workers, monkeypatch, owners, used):
    monkeypatch.delenv("GOMP_SPINCOUNT", raising=False)
    if owners:
        monkeypatch.setenv("GOMP_SPINCOUNT", owners)
    source = {"source": b"import os; result = os.environ['GOMP_SPINCOUNT'].encode()"}
    with Sandbox("plain_worker", import_paths=[workers]) as sandbox:
        assert sandbox.run(source, Limits(60, 2**30, 2**20)).output == used


def test_a_borrower_uses_the_lenders_server_and_outlives_it(can_confine, tmp_path):
    (secret := tmp_path / "secret").write_text("a record")

    def server_of(sandbox):
        with sandbox._servers.in_use() as server:
            server.wait_until_warm(False)
            return server._pid

    with Sandbox("wardsum.sandbox.probe") as lender:
        with Sandbox.borrowing(lender.lend(), "wardsum.sandbox.probe") as first:
            assert server_of(first) == server_of(lender)
        with Sandbox.borrowing(lender.lend(), "wardsum.sandbox.probe") as second:
            shared = server_of(second)
            assert second.run({"path": bytes(secret)}, Limits(60, 2**28, 100)).output == b""
            lender.close()
            assert server_of(second) != shared
