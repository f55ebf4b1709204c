"""A part that is a file is mapped: the run reads it without holding it, and cannot change it."""

import tempfile

import pytest

CHANGE = """
parts["rows"][:4] = b"mine"
for file in range(4, 16):
    for change in (
        lambda: os.pwrite(file, b"lost", 0),
        lambda: os.pwrite(os.open(f"/proc/self/fd/{file}", os.O_RDWR), b"lost", 0),
        lambda: mmap.mmap(file, 4).write(b"lost"),
    ):
        try:
            change()
        except (OSError, ValueError):
            pass
result = bytes(parts["rows"])
"""


@pytest.fixture
def file(tmp_path):
    with tempfile.TemporaryFile(dir=tmp_path) as file:
        yield file


@pytest.mark.parametrize("sealed_after", [None, []])
def test_a_run_changes_only_its_own_view(confined, unconfined, file, sealed_after):
    file.write(b"rows of a patient")
    file.flush()
    options = {"parts": {"rows": file}, "sealed_after": sealed_after}
    assert confined.result(CHANGE, **options) == "mine of a patient"
    file.seek(0)
    assert file.raw.read() == b"rows of a patient"
    unconfined(CHANGE, **options)
    file.raw.seek(0)
    assert file.raw.read() == b"lost of a patient"


def test_a_file_may_be_larger_than_memory_but_not_what_is_written_over_it(confined, file):
    file.truncate(2**40)
    options = {"parts": {"rows": file}, "limits": {"memory_bytes": 32 << 20}}
    assert confined.result("result = bytes([48 + parts['rows'][-1]])", **options) == "0"
    overwrite = "parts['rows'][: 64 << 20 : 4096] = bytes(16384); time.sleep(30)"
    outcome = confined(overwrite, **options)
    assert outcome.failure == "over-limit"
    assert "holds over 32 MB" in outcome.log
