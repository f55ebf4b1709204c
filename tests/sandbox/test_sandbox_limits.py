import ast
import os
import resource
import textwrap
import time
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from wardsum.errors import WardsumError
from wardsum.sandbox import Limits, wire
from wardsum.sandbox.log import KEPT_BYTES, Log

MIB = 2**20
# The child's channel to the agent is descriptor 3, and its output file is 5.
CLAIM = "from wardsum.sandbox.wire import Kind, message\n"


@given(st.dictionaries(st.text('a"\\\n\0é🏥'), st.binary(max_size=200)))
def test_parts_survive_packing(parts):
    assert wire.unpack(memoryview(b"".join(wire.pack(parts)))) == parts


@given(st.lists(st.integers(0, 3 * KEPT_BYTES), max_size=5))
def test_the_log_keeps_both_ends(sizes):
    chunks = [str(number).encode() * size for number, size in enumerate(sizes)]
    log, whole = Log(), b"".join(chunks).decode()
    for chunk in chunks:
        log.add(chunk)
    assert log.text().startswith(whole[:KEPT_BYTES])
    assert log.text().endswith(whole[-KEPT_BYTES:])
    assert len(log.text()) < 2 * KEPT_BYTES + 40


@pytest.mark.parametrize("seconds", [-1, float("nan"), float("inf")])
def test_limits_must_be_finite(seconds):
    with pytest.raises(WardsumError, match="seconds"):
        Limits(seconds, 1, 1)


@pytest.mark.parametrize("sealed_after", [None, []])
def test_parts_go_in_and_output_comes_out(either, sealed_after):
    parts = {"rows": bytes(range(256)) * 4096, "empty": b""}
    echo = "print('hello'); result = bytes(parts['rows']) + bytes(parts['empty'])"
    outcome = either(echo, parts=parts, sealed_after=sealed_after)
    assert (outcome.output, outcome.failure, outcome.log) == (parts["rows"], None, "hello\n")


@pytest.mark.parametrize("sealed_after", [None, []])
@pytest.mark.parametrize(
    ("source", "logged"),
    [
        ("raise ValueError('row 7')", "ValueError: row 7"),
        ("raise SystemExit(0)", "SystemExit"),
        ("os._exit(0)", "without a result"),
        ("ctypes.string_at(0)", "Segmentation fault"),
        ("os.abort()", "without a result"),
        ("os.close(3); time.sleep(60)", "without a result"),
        ("os.write(3, b'x'); time.sleep(60)", "without a result"),
        ("os.write(3, bytes(99)); time.sleep(60)", ""),
    ],
)
def test_a_crash_is_reported(either, source, logged, sealed_after):
    outcome = either(source, sealed_after=sealed_after)
    assert (outcome.output, outcome.failure) == (None, "crashed")
    assert logged in outcome.log


@pytest.mark.parametrize(
    "source",
    [
        "while True: pass",
        "signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals()); time.sleep(600)",
        "os.close(1); os.close(2); time.sleep(600)",
        "while True: print('row ' * 999)",
    ],
)
def test_a_run_ends_at_its_deadline(either, source):
    either.sandbox.ready()
    start = time.monotonic()
    outcome = either(source, limits={"seconds": 0.2})
    assert (outcome.output, outcome.failure) == (None, "timed-out")
    assert 0.2 <= time.monotonic() - start < 30
    assert len(outcome.log) < 2 * KEPT_BYTES + 40


def test_much_printing_does_not_block_or_hide_the_traceback(either):
    outcome = either("print('first'); print('x' * 20_000_000); raise KeyError('last')")
    assert outcome.log.startswith("first\n")
    assert outcome.log.endswith("KeyError: 'last'\n")


def test_output_is_bounded(either):
    assert either("result = bytes(10)", limits={"output_bytes": 10}).output == bytes(10)
    assert either("result = bytes(11)", limits={"output_bytes": 10}).failure == "over-limit"
    assert either(CLAIM + "os.write(3, message(Kind.DONE, 2**60))").failure == "over-limit"


def test_the_output_file_cannot_grow(confined, unconfined):
    assert "PermissionError" in confined("os.pwrite(5, b'x', 2**21)").log
    unconfined.result("os.pwrite(5, b'x', 2**21)")


def test_memory_is_bounded(confined, unconfined):
    attempt, limits = "bytes(200 * 2**20)", {"memory_bytes": 100 * MIB}
    assert confined(attempt, limits=limits).failure == "over-limit"
    confined.result("bytes(50 * 2**20)", limits=limits)
    unconfined.result(attempt, limits=limits)


@pytest.mark.parametrize(
    ("attempt", "logged"),
    [
        ("open('big', 'wb').truncate(9 * 2**20)", "File too large"),
        ("[os.dup(1) for _ in range(100)]", "Too many open files"),
    ],
)
def test_the_kernel_bounds_files(confined, unconfined, attempt, logged):
    assert logged in confined(attempt, limits={"scratch_bytes": 8 * MIB}).log
    unconfined.result(attempt, limits={"scratch_bytes": 8 * MIB})


def test_threads_are_bounded(confined):
    start = """
        import threading
        threading.stack_size(2**16)
        for _ in range(count):
            threading.Thread(target=time.sleep, args=[600]).start()
    """
    confined.result(start, count=20, limits={"threads": 2})
    assert confined(start, count=60, limits={"threads": 2}).failure == "over-limit"


def test_a_thread_cannot_keep_descriptors_of_its_own(confined):
    start = """
        libc, stack = ctypes.CDLL(None), ctypes.create_string_buffer(2**16)
        top, word = ctypes.byref(stack, 2**16), ctypes.byref(ctypes.c_int())
        libc.pthread_self.restype = ctypes.c_void_p
        storage = ctypes.c_void_p(libc.pthread_self())
        result = libc.clone(libc.getppid, top, flags, None, word, storage, word) > 0
    """
    as_pthreads, shared_descriptors = 0x3D0F00, 0x400
    assert confined.result(start, flags=as_pthreads, limits={"threads": 2}) == "True"
    own = as_pthreads - shared_descriptors
    assert confined.result(start, flags=own, limits={"threads": 2}) == "False"


def test_a_run_ends_with_its_first_thread(confined):
    """/proc would no longer show what the others hold."""
    import pyseccomp

    leave = """
        import threading
        threading.Thread(target=time.sleep, args=[600]).start()
        ctypes.CDLL(None).syscall(number, 0)
    """
    number = pyseccomp.resolve_syscall(pyseccomp.Arch.NATIVE, "exit")
    assert confined(leave, number=number, limits={"threads": 2, "seconds": 20}).failure == "crashed"


def test_a_run_keeps_to_its_share_of_the_processors(confined):
    from wardsum.sandbox.confinement import share_of

    assert [share_of({0, 1, 2, 5, 6}, 2, turn) for turn in range(3)] == [{0, 1}, {2, 5}, {6, 0}]
    assert share_of({3, 4}, 8, 7) == {3, 4}
    used = confined.result("result = len(os.sched_getaffinity(0))", limits={"threads": 2})
    assert int(used) == min(2, len(os.sched_getaffinity(0)))


def test_a_child_dumps_no_core(confined):
    if resource.getrlimit(resource.RLIMIT_CORE)[1] in (0, 1):
        pytest.skip("this machine allows nobody a core dump")
    assert confined.result("result = resource.getrlimit(resource.RLIMIT_CORE)") == "(1, 1)"


HOARDS = {
    "one file": "open('big', 'wb').write(bytes(9 * 2**20))",
    "several files": "for n in range(9): open(str(n), 'wb').write(bytes(2**20))",
    "empty files": "for n in range(2100): open(str(n), 'wb')",
    "deleted but open": """
        held = [open(str(n), 'wb') for n in range(9)]
        for file in held:
            os.unlink(file.name)
            file.write(bytes(2**20))
    """,
    "deleted but mapped": """
        libc = ctypes.CDLL(None)
        for n in range(9):
            with open('hidden', 'w+b') as file:
                os.unlink('hidden')
                file.write(bytes(2**20))
                libc.mmap(None, 4096, mmap.PROT_READ, mmap.MAP_SHARED, file.fileno(), None)
    """,
    "too deep to measure": "for n in range(30): os.mkdir('d' * 200); os.chdir('d' * 200)",
}


@pytest.mark.parametrize("hoard", HOARDS.values(), ids=HOARDS)
def test_scratch_space_is_bounded_while_the_child_runs(confined, unconfined, hoard):
    limits = {"scratch_bytes": 8 * MIB}
    holding = f"exec({textwrap.dedent(hoard)!r}); time.sleep(600)"
    assert confined(holding, limits=limits).failure == "over-limit"
    unconfined.result(hoard, limits=limits)


def test_scratch_space_is_measured_after_a_short_run_too(confined):
    attempt = "for name in 'ab': open(name, 'wb').truncate(5 * 2**20)"
    assert confined(attempt, limits={"scratch_bytes": 8 * MIB}).failure == "over-limit"


def test_scratch_space_can_be_used_again_and_again(confined):
    source = """
        import tempfile
        for _ in range(20):
            with tempfile.TemporaryDirectory() as folder, tempfile.TemporaryFile() as file:
                file.write(bytes(2**20))
                with open(folder + '/a', 'wb') as other, mmap.mmap(file.fileno(), 0):
                    other.write(bytes(2**20))
                    time.sleep(0.005)
                os.rename(folder + '/a', 'checkpoint')
    """
    confined.result(source, limits={"scratch_bytes": 8 * MIB})


def test_touching_a_new_file_makes_it(either):
    source = "import pathlib; pathlib.Path('flag').touch(); result = os.listdir()"
    assert either.result(source) == "['flag']"


def test_an_awkward_scratch_folder_is_removed(either):
    source = """
        print(os.getcwd())
        os.mkdir('locked', 0)
        os.mkdir('unlisted', 0o300)
        open('unlisted/rows', 'w')
        for _ in range(1200):
            os.mkdir('d')
            os.chdir('d')
    """
    folder = Path(either(source).log.splitlines()[0])
    assert folder.parent.exists()
    assert list(folder.parent.iterdir()) == []


def test_runs_share_no_state(either):
    source = """
        import random
        result = os.getcwd(), random.random(), os.listdir(), hasattr(os, 'mark')
        os.mark = open('mark', 'w')
    """
    first, second = (ast.literal_eval(either.result(source)) for _ in range(2))
    assert first[0] != second[0]
    assert first[1] != second[1]
    assert first[2:] == second[2:] == ([], False)
