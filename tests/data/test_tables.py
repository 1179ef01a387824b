"""Tables with no header, and the sheets of workbooks."""

import gzip
import sys
from datetime import date, datetime

import pytest

from promptmill.data import Input, PromptOptions, ReadOptions
from promptmill.errors import UsageError
from tests.data import workbooks
from tests.data.workbooks import workbook
from tests.support import read_rows

ASKED = [["7", "Is moss a plant, or not?"], ["8", "Do owls sleep, and when?"]]
ONE_SHEET = workbook(Asks=[["prompt"], ["a b"]])
TWO_SHEETS = workbook(Notes=[["prompt"], ["a note"]], Asks=[["prompt"], ["a b"]])


def cells(rows):
    return [row.error or row.cells for row in rows]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "7\tIs moss a plant, or not?\n8\tDo owls sleep, and when?\n"),
        ("a.txt", "7\tIs moss a plant, or not?\n8\tDo owls sleep, and when?"),
        ("a.csv", '\ufeff7,"Is moss a plant, or not?"\r\n\r\n8,"Do owls sleep, and when?"\r\n,\r\n'),
        ("a.csv", "7;Is moss a plant, or not?\n8;Do owls sleep, and when?\n"),
        ("a.csv", "7; Is moss a plant, or not?\n8; Do owls sleep, and when?\n"),
        ("a.csv", "sep=|\n7|Is moss a plant, or not?\n8|Do owls sleep, and when?\n"),
        ("a.xlsx", workbook(Asks=[[int(number), text] for number, text in ASKED])),
    ],
)
def test_a_table_without_a_header_is_refused_until_its_columns_are_numbered(open_input, name, content):
    if name != "a.txt":
        with pytest.raises(UsageError, match="--no-header"):
            open_input(name, content)
    rows = list(open_input(name, content, no_header=True))
    assert cells(rows) == [{"1": number, "2": text} for number, text in ASKED]
    assert [row.prompt["prompt"] for row in rows] == [text for _, text in ASKED]


def test_numbered_columns_can_be_named_and_no_row_passes_for_a_header(results):
    found = results("a.csv", "prompt,text\n1,2\nx,y,z\nu,v\n", no_header=True, template="{2} {1}")
    assert found[:2] == ["text prompt", "2 1"] and found[2].startswith("line 3: the table has 2 cells")
    assert results("a.tsv", "yes, no\nup, down\n", no_header=True) == ["yes, no", "up, down"]
    assert results("a.tsv", 'a\t"x\nb\t3" y\n', no_header=True, column="2") == ['"x', '3" y']
    with pytest.raises(UsageError, match="With --no-header"):
        results("a.csv", "a,b\nc,d\n", column="2")


def test_a_sheet_gives_what_the_same_table_gives_in_csv(open_input):
    sheet = [
        [None, "Tickets of the week"],
        [],
        [None, "id", "Prompt", "opened", "share", "urgent"],
        [None, "007", "two\nlines", date(2031, 3, 4), 0.1 + 0.2, True],
        [],
        [None, 12, "café", datetime(2031, 3, 4, 9, 30), None, False],
    ]
    text = (
        ",Tickets of the week,,,,\n,,,,,\n,id,Prompt,opened,share,urgent\n"
        ',007,"two\nlines",2031-03-04,0.3,TRUE\n,,,,,\n,12,café,2031-03-04 09:30:00,,FALSE\n'
    )
    source = open_input("a.xlsx", workbook(Week=sheet))
    assert cells(source) == cells(open_input("a.csv", text))
    assert [row.where for row in source] == ["row 4", "row 6"]
    assert "the sheet 'Week'" in source.notes[0] and "the header is on row 3" in source.notes[1]


@pytest.mark.parametrize("sheet", ["Asks", "asks", "2", 2])
def test_a_sheet_is_chosen_by_its_name_or_its_number(results, sheet):
    assert results("a.xlsx", TWO_SHEETS, sheet=sheet) == ["a b"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.xlsx", workbook(hidden=["Old"], Old=[["prompt"], ["no"]], Empty=[], Asks=[["prompt"], ["a b"]])),
        ("download", ONE_SHEET),
        ("a.xlsx.gz", gzip.compress(ONE_SHEET)),
        ("a.xls", b"id\tprompt\n1\ta b\n"),
    ],
)
def test_the_one_table_in_a_workbook_is_found(results, name, content):
    assert results(name, content) == ["a b"]


@pytest.mark.parametrize(
    ("content", "sheet", "advice"),
    [
        (TWO_SHEETS, None, "'Notes', 'Asks'; choose one with --sheet"),
        (TWO_SHEETS, "3", "needs a sheet '3', but the sheets are 'Notes', 'Asks'"),
        (TWO_SHEETS[:300], None, "the workbook cannot be read"),
    ],
)
def test_a_workbook_that_is_unclear_or_damaged_is_refused(results, content, sheet, advice):
    with pytest.raises(UsageError, match=advice):
        results("a.xlsx", content, sheet=sheet)


def test_without_the_library_the_refusal_names_the_extra(results, monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    with pytest.raises(UsageError, match=r"promptmill\[excel\]"):
        results("a.xlsx", ONE_SHEET)


def test_an_option_that_does_not_apply_is_noted(open_input):
    notes = open_input("a.jsonl", '"a"\n', sheet="Asks", no_header=True).notes
    assert "--sheet does not apply" in notes[1] and "--no-header does not apply" in notes[2]


def test_a_folder_gives_its_workbooks_only_if_it_has_no_other_data(tmp_path):
    def found():
        return Input([str(tmp_path)], ReadOptions(), PromptOptions()).files

    (tmp_path / "a.xlsx").write_bytes(ONE_SHEET)
    (tmp_path / "~$a.xlsx").write_bytes(b"\x03Ann")
    assert found() == [str(tmp_path / "a.xlsx")]
    (tmp_path / "b.txt").write_text("a b\n")
    assert found() == [str(tmp_path / "b.txt")]


def test_the_command_takes_the_options(shell):
    (shell.folder / "a.xlsx").write_bytes(workbook(Notes=[["a note"]], Asks=[["x", "a b"]]))
    with (shell.folder / "a.xlsx").open("rb") as stdin:
        said = shell.run("run", "-", "--sheet", "Asks", "--no-header", "--column", 2, "--dry-run", stdin=stdin).stdout
    assert read_rows(said.splitlines()[1].removeprefix("row 0: "))[0]["prompt"] == "a b"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("start", ["<html>", "\r\n<table>", '<?xml version="1.0"?>'])
def test_markup_that_was_exported_as_xls_is_refused_and_not_run_line_by_line(open_input, start, encoding):
    with pytest.raises(UsageError, match="HTML or XML under a workbook's name"):
        open_input("a.xls", f"{start}\n<tr><td>prompt</td></tr>\n".encode(encoding))


def test_text_that_was_exported_as_xls_is_a_table_whatever_its_header(open_input):
    with pytest.raises(UsageError, match="among 'Ticket no', 'What they said'"):
        open_input("a.xls", "Ticket no\tWhat they said\n1\tIt broke\n")


def test_a_cell_that_the_library_panics_on_refuses_the_workbook(open_input, monkeypatch):
    monkeypatch.setattr(workbooks, "STYLES", '<cellXfs><xf numFmtId="14"/></cellXfs>')
    monkeypatch.setattr(workbooks, "cell", lambda place, value: f'<c r="{place}" s="0"><v>{value}</v></c>')
    with pytest.raises(UsageError, match="the workbook cannot be read"):
        open_input("a.xlsx", workbook(Asks=[[-1e30]]))
