import pytest

from wardsum.errors import WardsumError
from wardsum.files import write_folder
from wardsum.researcher.scripts import ScriptFiles


def test_a_folder_is_read_without_hidden_files_and_what_runs_left(tmp_path):
    left = {".env": b"KEY=1", "outputs/old.json": b"{}", "__pycache__/a.pyc": b"\xff"}
    write_folder(tmp_path, {"only.py": b"x = 1\r\n", "lib/more.py": b"", **left})
    files = ScriptFiles.read(tmp_path)
    assert (files.entrypoint, files.texts) == ("only.py", {"lib/more.py": "", "only.py": "x = 1\n"})


@pytest.mark.parametrize(
    ("files", "reason"),
    [
        ({"a.py": b"", "b.py": b""}, "no Python file main.py"),
        ({"main.py": b"", "weights.pt": b"\xff"}, "Cannot read weights.pt"),
        ({"main.py": b"def"}, "Cannot read main.py"),
        ({"main.py": b"", "pyproject.toml": b"project.dependencies = ['a']"}, "installs nothing"),
        ({"main.py": b"#" * (2 << 20)}, "over 1 MB"),
    ],
)
def test_what_no_site_could_review_or_run_is_refused(tmp_path, files, reason):
    write_folder(tmp_path, files)
    with pytest.raises(WardsumError, match=reason):
        ScriptFiles.read(tmp_path)


def test_the_dataset_is_the_one_that_the_code_reads():
    def dataset(source, offered=("heart", "lung")):
        return ScriptFiles("job", "main.py", {"main.py": source}).dataset(offered)

    assert dataset("sy.resolve_dataset_file_path('lung'); print('heart')") == "lung"
    assert dataset("resolve_dataset_files_path(dataset_name='heart')") == "heart"
    assert dataset("NAME = 'lung'; sy.resolve_dataset_file_path(NAME)") == "lung"
    assert dataset("", ["heart"]) == "heart"
    with pytest.raises(WardsumError, match="reads heart, lung"):
        dataset("sy.resolve_dataset_file_path('lung'), sy.resolve_dataset_file_path('heart')")
