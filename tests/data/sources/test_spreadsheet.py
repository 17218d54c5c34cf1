import numpy as np
import pytest

from egopipe.base.errors import InputError
from egopipe.data.sources.io.spreadsheet import Spreadsheet

PLAIN = "x,y,task\n0.125,-1234.5,café\n2,1e-05,b\n"
SAVED = {
    "semicolons and decimal commas": "x;y;task\n0,125;-1234,5;café\n2;1E-05;b\n",
    "semicolons and points": PLAIN.replace(",", ";"),
    "tabs": PLAIN.replace(",", "\t"),
    "quoted decimal commas": 'x,y,task\n"0,125","-1234,5",café\n2,"0,00001",b\n',
    "points between thousands": "x;y;task\n0,125;-1.234,5;café\n2;0,00001;b\n",
    "commas between thousands": 'x,y,task\n0.125,"-1,234.5",café\n2,1e-05,b\n',
    "typographic marks": "x;y;task\n0,125;\u22121\u202f234,5;café\n2;1e-05;b\n",
    "titles": "Robot log, day 2, left arm, take 3\n\nExported,2026\n" + PLAIN,
    "a padded title": "Log,,\n,,\n" + PLAIN,
    "a separator hint": "sep=;\n" + PLAIN.replace(",", ";"),
    "units": PLAIN.replace("task\n", "task\nrad,rad,\n"),
    "blank rows": PLAIN.replace("\n", "\n\n,,\n"),
    "spaces and spare commas": PLAIN.replace(",", " , ").replace("\n", ",\n"),
    "carriage returns": PLAIN.replace("\n", "\r"),
}


def sheet(folder, text, encoding="utf-8"):
    (folder / "a.csv").write_bytes(text.encode(encoding))
    return Spreadsheet(folder / "a.csv")


def assert_plain(table):
    assert table.names == ["x", "y", "task"] and table.texts("task") == ["café", "b"]
    assert np.hstack([table.numbers("x"), table.numbers("y")]).tolist() == [[0.125, -1234.5], [2, 1e-5]]


@pytest.mark.parametrize("form", SAVED)
def test_forms_that_people_save(tmp_path, form):
    assert_plain(sheet(tmp_path, SAVED[form]))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_encodings(tmp_path, encoding):
    assert_plain(sheet(tmp_path, PLAIN.replace("\n", "\r\n"), encoding))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("x\n0,5\n1,25\n", [[0.5], [1.25]]),
        ("x;y\n1,125;2\n", [[1.125]]),
        ("x;y\n1.125;2\n", [[1.125]]),
        ("x\nTRUE\nfalse\n", [[1], [0]]),
        ('x,y\n"[1.5, 2]",0\n"[3.  4.]",0\n', [[1.5, 2], [3, 4]]),
    ],
)
def test_other_cells(tmp_path, text, expected):
    assert sheet(tmp_path, text).numbers("x").tolist() == expected


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("x,y\n1,2\n\n,3\n", "Line 4 of .*a.csv.*nothing.*'x'"),
        ("x,y\n1,2\n#DIV/0!,3\n", "Line 3 of .*a.csv.*'#DIV/0!'.*'x'"),
        ("x;y\n0.5;2\n1,5;3\n", "Line 3 of .*a.csv has '1,5'"),
        ('x,y\n"1,234",2\n', "1,234.*comma"),
        ("x,y\n0,5,1,5\n", "Line 2 of .*a.csv.*4 cells.*header has 2"),
        ("x,x,y\n1,2,3\n", "several columns named 'x'"),
        ("x,y\n[1 2],0\n[1],0\n", "Line 3 of .*a.csv has 1 numbers"),
        ("1,2\n3,4\n", "no row of column names"),
        ("x,y\n", "no row of column names"),
    ],
)
def test_what_is_in_doubt_is_refused(tmp_path, text, message):
    with pytest.raises(InputError, match=message):
        sheet(tmp_path, text).numbers("x")


def test_only_columns_in_use_say_what_a_mark_means(tmp_path):
    table = sheet(tmp_path, "x;y;gain\n1.234;2,500;0,5\n1.500;1,125;0,5\n")
    table.use(["x"])
    assert table.numbers("x").tolist() == [[1.234], [1.5]]
    table = sheet(tmp_path, "x;y;gain\n1,234;2;0.5\n")
    table.use(["x", "y"])
    assert table.numbers("x").tolist() == [[1.234]]
    table = sheet(tmp_path, "x;gain\n1.234;0,5\n")
    table.use(["x", "gain"])
    assert table.numbers("x").tolist() == [[1234]]
    assert "1.234 in the column 'x'" in table.warnings[0] and "whole number" in table.warnings[0]


def test_an_unused_column_may_be_huge_or_hold_several_lines(tmp_path):
    table = sheet(tmp_path, f'x,picture,note\n1,{"A" * 200_000},"two\nlines"\n2,B,"good" run\n')
    assert table.numbers("x").tolist() == [[1], [2]]


@pytest.mark.parametrize("last", ["fine", '"another'])
def test_a_stray_quotation_mark_swallows_no_rows(tmp_path, last):
    with pytest.raises(InputError, match=r"Line 3 of .* opens a quotation mark"):
        sheet(tmp_path, f'x,note\n1,\n2,"slipped\n3,\n4,{last}\n')
