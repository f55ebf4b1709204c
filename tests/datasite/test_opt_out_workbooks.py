import openpyxl
import pytest

from wardsum.datasite.datasets.opt_outs import read_list
from wardsum.errors import WardsumError


def workbook(tmp_path, rows, hidden=None):
    book = openpyxl.Workbook()
    for row in rows:
        book.active.append(row)
    if hidden:
        book.active.row_dimensions[hidden].hidden = True
    book.save(path := tmp_path / "list.xlsx")
    return path


def test_a_workbook_gives_its_id_column(tmp_path):
    path = workbook(tmp_path, [["Asked by", "Hospital No"], ["letter", 9990000011], [None, "RX7"]])
    assert read_list(path, "hospital_no") == ["9990000011", "RX7"]


@pytest.mark.parametrize(
    ("rows", "hidden"),
    [
        ([["RX1"], ["RX2"]], None),
        ([["mrn"], ["RX1"], ["RX2"]], 3),
        ([["mrn", "by"], ["RX1", "letter"], [None, "letter"]], None),
    ],
)
def test_a_workbook_that_could_lose_a_patient_is_refused(tmp_path, rows, hidden):
    with pytest.raises(WardsumError, match="one plain sheet"):
        read_list(workbook(tmp_path, rows, hidden), "mrn")


def test_the_id_column_is_found_as_in_any_table(tmp_path):
    (path := tmp_path / "list.csv").write_text("Hospital No,by\nRX1,letter\n")
    assert read_list(path, "hospital_no") == ["RX1"]
