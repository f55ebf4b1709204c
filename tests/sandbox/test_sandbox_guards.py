"""Each attempt must fail confined and work unconfined, on things that the test itself made."""

import os
import re
import socket
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

import wardsum
from wardsum.sandbox import Sandbox, readable

LIBC = """
libc = ctypes.CDLL(None, use_errno=True)
def check(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), "refused")
    return result
def call(name, *arguments):
    return check(libc.syscall(numbers[name], *arguments))
"""

ON_FILES = {
    "read": "open(private).read()",
    "list": "os.listdir(folder)",
    "overwrite": "open(private, 'w')",
    "create": "open(folder + '/new', 'w')",
    "truncate": "os.truncate(private, 0)",
    "truncate on opening": "os.open(private, os.O_RDONLY | os.O_TRUNC)",
    "hold by path": "os.open(private, os.O_PATH)",
    "delete": "os.unlink(private)",
    "move in": "os.rename(private, 'mine')",
    "move out": "open('mine', 'w'); os.rename('mine', folder + '/new')",
    "hard link": "os.link(private, 'mine')",
    "symbolic link": "os.symlink(private, 'mine')",
    "chown": "os.chown(private, os.getuid(), -1)",
    "xattr": "os.setxattr(private, 'system.posix_acl_access', bytes([2, 0, 0, 0]))",
    "watch": "check(libc.inotify_add_watch(check(libc.inotify_init()), private.encode(), 1))",
    "free space": "os.statvfs(folder)",
    "flock": "fcntl.flock(open('mine', 'w'), fcntl.LOCK_EX)",
    "lockf": "fcntl.lockf(open('mine', 'w'), fcntl.LOCK_EX)",
    "reserve space": "os.posix_fallocate(os.open('mine', os.O_RDWR | os.O_CREAT), 0, 4096)",
    "nameless file": "os.open('.', os.O_RDWR | os.O_TMPFILE)",
    "list other runs": "os.listdir('..')",
}

ON_PROCESSES = {
    "signal": "os.kill(pid, signal.SIGCONT)",
    "signal by descriptor": "call('pidfd_open', pid, 0)",
    "signal by ownership": "fcntl.fcntl(open('mine', 'w'), fcntl.F_SETOWN, pid)",
    "environment": "open(f'/proc/{pid}/environ').read()",
    "working folder": "os.readlink(f'/proc/{pid}/cwd')",
    "priority": "os.setpriority(os.PRIO_PROCESS, pid, 19)",
    "affinity": "os.sched_setaffinity(pid, os.sched_getaffinity(0))",
    "limits": "resource.prlimit(pid, resource.RLIMIT_CORE, (0, 0))",
    "CPU time": "time.clock_gettime(~pid << 3 | 2)",
}

ON_ITSELF = {
    "fork": "os.fork() or os._exit(0)",
    "spawn": "import subprocess, sys; subprocess.run([sys.executable, '-V'])",
    "own limits": "resource.prlimit(0, resource.RLIMIT_CORE, (0, 0))",
    "leave the group": "os.setsid()",
    "outlive the server": "check(libc.prctl(1, 0, 0, 0, 0))",
    "be traced": "call('ptrace', 0, 0, 0, 0)",
    "socket pair": "socket.socketpair()",
    "pipe": "os.pipe()",
    "memory file": "check(libc.memfd_create(b'mine', 0))",
    "SysV memory": "libc.shmctl(check(libc.shmget(0, 4096, 0o600)), 0, None)",
    "SysV queue": "libc.msgctl(check(libc.msgget(0, 0o600)), 0, None)",
    "POSIX memory": "check(libc.shm_open(name, 0o102, 0o600)); libc.shm_unlink(name)",
    "POSIX queue": "check(libc.mq_open(name, 0o102, 0o600, None)); libc.mq_unlink(name)",
    "shared futex": "call('futex', ctypes.byref(ctypes.c_int()), 1, 1, 0, 0, 0)",
    "page cache advice": "mmap.mmap(-1, 4096).madvise(mmap.MADV_WILLNEED)",
    "memory counters": "call('sysinfo', ctypes.create_string_buffer(256))",
}

# Containers often refuse these to everyone.
ON_SOME_MACHINES = {
    "io_uring": "call('io_uring_setup', 1, ctypes.create_string_buffer(256))",
    "descriptors of its own": "call('close_range', 60, 60, 2)",
    "keyring": "call('keyctl', 0, ctypes.c_long(-1), 1)",
}

WHEN_SEALED = {
    "open a library": "open(os.__file__).read()",
    "create a file": "open('mine', 'w')",
    "make a folder": "os.mkdir('mine')",
    "stat": "os.stat(os.__file__)",
    "inode number": "os.fstat(1)",
    "shared memory": "mmap.mmap(-1, 4096)",
    "pid": "call('getpid')",
    "page faults": "call('getrusage', 0, ctypes.create_string_buffer(256))",
}


# What Landlock would judge by its path, or does not judge at all.
WITHOUT_LANDLOCK = {
    "open a library": "open(os.__file__).read()",
    "open by the older call": "call('open', os.__file__.encode(), 0)",
    "open by the newer call": "call('openat2', -100, os.__file__.encode(), bytes(24), 24)",
    "create a file": "open('mine', 'w')",
    "make a folder": "os.mkdir('mine')",
    "stat": "os.stat(private)",
    "read a link": "os.readlink('/proc/self/cwd')",
    "enter a folder": "os.chdir('..')",
    "change a mode": "os.chmod(private, 0o777)",
}


def cases(attempts):
    return pytest.mark.parametrize("attempt", attempts.values(), ids=attempts)


def assert_refused(outcome):
    assert outcome.failure == "crashed"
    assert re.findall(r"^\w+Error", outcome.log, re.MULTILINE)[-1] == "PermissionError", outcome.log


@pytest.fixture(scope="module")
def numbers(can_confine):
    import pyseccomp

    names = "pidfd_open ptrace futex sysinfo io_uring_setup keyctl getpid getrusage"
    names += " open openat2 close_range"
    return {name: pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, name) for name in names.split()}


@pytest.fixture(scope="module")
def bystander():
    with subprocess.Popen([sys.executable, "-c", "input()"], stdin=subprocess.PIPE) as process:
        yield process.pid
        process.kill()


@cases(ON_FILES)
def test_files_outside_the_scratch_folder_are_out_of_reach(guarded, unconfined, tmp_path, attempt):
    private = tmp_path / "site.key"
    private.write_text("secret")
    before = private.stat()
    places = {"private": str(private), "folder": str(tmp_path)}
    assert_refused(guarded(LIBC + attempt, **places))
    assert private.stat() == before
    assert list(tmp_path.iterdir()) == [private]
    unconfined.result(LIBC + attempt, **places)


@cases({"chmod": "os.chmod(private, 0o777)", "utime": "os.utime(private, (1, 1))"})
def test_changes_of_mode_and_time_are_ignored(confined, unconfined, tmp_path, attempt):
    private = tmp_path / "site.key"
    private.touch()
    before = private.stat()
    confined.result(attempt, private=str(private))
    assert_refused(confined(attempt, private=str(private), sealed_after=[]))
    assert private.stat() == before
    unconfined.result(attempt, private=str(private))
    assert private.stat() != before


@cases(ON_PROCESSES)
def test_other_processes_are_out_of_reach(guarded, unconfined, bystander, numbers, attempt):
    assert_refused(guarded(LIBC + attempt, pid=bystander, numbers=numbers))
    unconfined.result(LIBC + attempt, pid=bystander, numbers=numbers)


@cases(ON_ITSELF)
def test_a_child_stays_one_process_without_ipc(guarded, unconfined, numbers, attempt):
    variables = {"numbers": numbers, "name": f"/wardsum-test-{os.getpid()}".encode()}
    assert_refused(guarded(LIBC + attempt, **variables))
    unconfined.result(LIBC + attempt, **variables)


@cases(ON_SOME_MACHINES)
def test_rarer_kernel_interfaces_are_closed(guarded, unconfined, numbers, attempt):
    assert_refused(guarded(LIBC + attempt, numbers=numbers))
    if unconfined(LIBC + attempt, numbers=numbers).failure:
        pytest.skip("this machine refuses the call to everyone")


@cases(WITHOUT_LANDLOCK)
@pytest.mark.parametrize("threads", [1, 2])
def test_without_landlock_no_path_is_within_reach(
    seccomp_alone, unconfined, numbers, tmp_path, attempt, threads
):
    (tmp_path / "site.key").touch()
    variables = {"private": str(tmp_path / "site.key"), "numbers": numbers}
    if unconfined(LIBC + attempt, **variables).failure:
        pytest.skip("this machine lacks the call")
    outcome = seccomp_alone(LIBC + attempt, limits={"threads": threads}, **variables)
    assert_refused(outcome)
    assert "has no Landlock" in outcome.log


def test_without_landlock_a_named_import_runs_nothing(seccomp_alone, confined):
    looked = "import sys; result = 'early_bird' in sys.modules"
    assert confined.result(looked, sealed_after=["early_bird"]) == "True"
    assert seccomp_alone.result(looked, sealed_after=["early_bird"]) == "False"
    assert seccomp_alone.result("import statistics; result = statistics.mean([1, 3])") == "2"


def test_no_threads_unless_granted(confined, seccomp_alone):
    attempt = "import threading; threading.Thread(target=int).start()"
    for run in (confined, seccomp_alone):
        assert "can't start new thread" in run(attempt).log
        run.result(attempt, limits={"threads": 2})
        sealed = run(attempt, limits={"threads": 2}, sealed_after=[])
        assert "can't start new thread" in sealed.log


def test_no_exec(guarded, unconfined):
    attempt = "import sys; os.execv(sys.executable, [sys.executable, '-c', 'print(6 * 7)'])"
    assert_refused(guarded(attempt))
    assert "42" in unconfined(attempt).log


@pytest.mark.parametrize("kind", ["tcp", "udp", "unix"])
def test_no_network(guarded, unconfined, kind):
    family = socket.AF_UNIX if kind == "unix" else socket.AF_INET
    style = socket.SOCK_DGRAM if kind == "udp" else socket.SOCK_STREAM
    with socket.socket(family, style) as listener, tempfile.TemporaryDirectory() as folder:
        listener.bind(f"{folder}/listener" if kind == "unix" else ("127.0.0.1", 0))
        if kind != "udp":
            listener.listen()
        attempt = f"""
            out = socket.socket({int(family)}, {int(style)})
            out.connect({listener.getsockname()!r})
            out.send(b"row")
        """
        assert_refused(guarded(attempt))
        unconfined.result(attempt)
        with listener if kind == "udp" else listener.accept()[0] as received:
            assert received.recv(3) == b"row"


def test_importable_folders_are_not_writable(confined, workers, tmp_path):
    (tmp_path / "own_worker.py").write_text("from plain_worker import warm_up, work")
    paths = [tmp_path, workers]
    with Sandbox("own_worker", import_paths=paths) as sandbox:
        run = type(confined)(sandbox)
        assert "plain_worker" in run.result(
            "result = open(path).read()", path=str(tmp_path / "own_worker.py")
        )
        assert_refused(run("open(path, 'a')", path=str(tmp_path / "own_worker.py")))


def test_a_checkout_on_the_path_is_not_readable(confined, unconfined, monkeypatch):
    checkout = Path(__file__).parents[2]
    monkeypatch.syspath_prepend(checkout)
    attempt = f"open({str(checkout / 'pyproject.toml')!r}).read()"
    assert_refused(confined(attempt))
    unconfined.result(attempt)
    assert not readable(checkout / "pyproject.toml")


def test_readable_follows_links_and_covers_what_does_not_exist_yet(tmp_path):
    (tmp_path / "link").symlink_to(Path(wardsum.__file__).parent)
    assert readable(tmp_path / "link" / "home")
    assert readable(Path(pytest.__file__).parent / "home")
    assert not readable(tmp_path / "home")
    assert not readable(Path.home())


def test_the_environment_is_not_inherited(fresh, monkeypatch):
    monkeypatch.setenv("WARDSUM_PASSPHRASE", "secret")
    environment = fresh.result("result = dict(os.environ)")
    assert "secret" not in environment
    assert "'PATH'" not in environment


@cases(WHEN_SEALED)
def test_a_sealed_child_has_no_files_or_counters(confined, seccomp_alone, numbers, attempt):
    assert_refused(seccomp_alone(LIBC + attempt, numbers=numbers, sealed_after=[]))
    assert_refused(confined(LIBC + attempt, numbers=numbers, sealed_after=[]))
    confined.result(LIBC + attempt, numbers=numbers)


def test_a_sealed_child_imports_only_what_was_named(confined):
    assert confined.result(
        "import colorsys; result = b'ok'", sealed_after=["no_such_module", "colorsys"]
    )
    assert "No module named 'colorsys'" in confined("import colorsys", sealed_after=[]).log


def test_imports_before_the_seal_neither_see_the_input_nor_keep_a_file(confined):
    attempt = "import early_bird; result = early_bird.held; os.write(early_bird.kept, b'bit')"
    assert confined.result(attempt) != "[]"
    assert "Bad file descriptor" in confined(attempt, sealed_after=["early_bird"]).log
    looked = "import early_bird; result = early_bird.held"
    assert confined.result(looked, sealed_after=["early_bird"]) == "[]"
