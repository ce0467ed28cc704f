import datetime

import openpyxl
import pytest

from harness.errors import InputError
from prereg.readers import read_items

TABLE = [["Item", "score"], ["007", True], [7, 0], ["café", 0.1 + 0.7]]
EXPECTED = [("007", 1), ("7", 0), ("café", 0.1 + 0.7)]


@pytest.fixture
def write_workbook(tmp_path):
    def write_sheets(**sheets):
        workbook = openpyxl.Workbook()
        for name, rows in sheets.items():
            sheet = workbook.create_sheet(name)
            for row in rows:
                sheet.append(row)
        workbook.save(tmp_path / "r.xlsx")
        return tmp_path / "r.xlsx"

    return write_sheets


def test_the_sheet_and_the_header_are_those_with_the_columns(write_workbook, read_results):
    offset_table = [["Results"], [], *([None, *row] for row in TABLE)]
    path = write_workbook(Notes=[["a", "b"], ["c", "d"]], Data=offset_table)
    assert read_results(path) == read_results(path, decimal=",") == EXPECTED


def test_equal_sheets_need_rows_at(write_workbook, read_results):
    path = write_workbook(Pilot=TABLE[:2], Main=TABLE)
    assert read_results(path, rows_at="Main") == EXPECTED
    with pytest.raises(InputError, match=r'"Pilot", "Main".*--rows-at'):
        read_results(path)
    with pytest.raises(InputError, match='no sheet "main"'):
        read_results(path, rows_at="main")


def test_an_error_cell_is_not_a_missing_value(write_workbook, read_results):
    path = write_workbook(Data=[[], *TABLE, ["x", "#DIV/0!"]])
    with pytest.raises(InputError, match='sheet "Data", row 6: "score" is "#DIV/0!"'):
        read_results(path, allow_missing=True)


def test_items_are_text(write_workbook):
    path = write_workbook(Data=[["id", "day", "text"], [1, datetime.date(2026, 3, 2), "Q:\nA: "]])
    assert read_items(path).to_pylist() == [{"id": "1", "day": "2026-03-02", "text": "Q:\nA: "}]


def test_a_distant_cell_is_refused_before_allocation(write_workbook, read_results):
    path = write_workbook(Data=TABLE)
    workbook = openpyxl.load_workbook(path)
    workbook["Data"]["XFD1048576"] = 1
    workbook.save(path)
    with pytest.raises(InputError, match="spans 17,179,869,184 cells"):
        read_results(path)
