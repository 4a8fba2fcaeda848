import re
import zipfile
from contextlib import suppress
from datetime import date, time, timedelta

import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tbsg import TbsgError
from tbsg.data.annotations import read_annotations, read_durations

HEADER = ["Video", "Start", "End", "Query"]
SHEET = "xl/worksheets/sheet1.xml"


def workbook(path, **sheets):
    """A cell may be a pair of its value and its format."""
    book = openpyxl.Workbook()
    book.remove(book.active)
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        sheet.sheet_state = "hidden" if title == "hidden" else "visible"
        for number, row in enumerate(rows, 1):
            for column, cell in enumerate(row, 1):
                made = sheet.cell(number, column, cell[0] if isinstance(cell, tuple) else cell)
                made.number_format = cell[1] if isinstance(cell, tuple) else made.number_format
    book.save(path)
    return path


def edited(path, change, name=SHEET):
    with zipfile.ZipFile(path) as archive:
        members = {each: archive.read(each) for each in archive.namelist()}
    with zipfile.ZipFile(
        target := path.with_name("edited.xlsx"), "w", zipfile.ZIP_DEFLATED, compresslevel=1
    ) as archive:
        for each, content in members.items():
            archive.writestr(each, change(content) if each == name else content)
    return target


@pytest.mark.parametrize(
    ("cell", "seconds"),
    [
        (83, 83),
        (1.234, 1.234),
        ("1:23", 83),
        ("83,5", 83.5),
        ((time(1, 23), "h:mm"), 83),  # as Excel stores a typed 1:23
        ((timedelta(hours=25, minutes=10), "[h]:mm:ss"), 1510),  # and a typed 25:10
        ((25 / 24, "h:mm"), 1500),
        ((time(0, 1, 23, 500000), "mm:ss.0"), 83.5),
        ((time(0, 2), "mm:ss"), 120),
        ((time(1, 2, 3), "h:mm:ss AM/PM"), 3723),
    ],
)
def test_times_are_read_as_they_were_typed(tmp_path, cell, seconds):
    path = workbook(
        tmp_path / "a.xlsx", one=[["My moments"], [], [None, *HEADER], [None, "a", "0,5", cell, "x", "note"]]
    )
    assert read_annotations([path])[0].spans == ((0.5, seconds),)


def test_ids_that_became_numbers_and_durations_on_another_sheet(tmp_path):
    path = workbook(
        tmp_path / "a.xlsx",
        notes=[["read me"]],
        hidden=[HEADER, ["old", 1, 2, "x"]],
        moments=[HEADER, [(607, "00000"), 1, 2, "x"], [], [12.0, 1, 2, "x"], [None] * 4 + ["=1+1"]],
        videos=[["id", "length"], ["00607", (time(1, 23), "h:mm")], [12, 7.5]],
    )
    assert [query.video for query in read_annotations([path])] == ["00607", "12"]
    assert read_durations(path) == {"00607": 83, "12": 7.5}


def test_one_of_several_sheets_must_be_named(tmp_path):
    path = workbook(tmp_path / "a.xlsx", train=[HEADER, ["a", 1, 2, "x"]], test=[HEADER, ["b", 1, 2, "x"]])
    for name in ("a.xlsx", "a.xlsx:val"):
        with pytest.raises(TbsgError, match=r"'train' \(1 rows\), 'test'.*a.xlsx:train"):
            read_annotations([tmp_path / name])
    assert [query.video for query in read_annotations([path.with_name("a.xlsx:test")])] == ["b"]


def test_a_formula_gives_its_stored_result(tmp_path):
    path = workbook(tmp_path / "a.xlsx", one=[HEADER, ["a", 1, "=B2+4", "x"]])
    with pytest.raises(TbsgError, match=r"sheet 'one' row 2 .*end is a formula with no stored result"):
        read_annotations([path])
    worked = edited(path, lambda xml: xml.replace(b"<v />", b"<v>5</v>").replace(b"<v></v>", b"<v>5</v>"))
    assert read_annotations([worked])[0].spans == ((1, 5),)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ([1e234, 1, 2, "x"], r"made the number 1E\+234"),
        (["a", date(2024, 5, 12), 2, "x"], "start is the date 2024-05-12"),
        (["a", 1, 2, "#REF!"], "query is the error #REF!"),
    ],
)
def test_what_a_spreadsheet_has_spoilt_is_named(tmp_path, row, message):
    with pytest.raises(TbsgError, match=message):
        read_annotations([workbook(tmp_path / "a.xlsx", one=[HEADER, row])])


ENTITIES = b'<!DOCTYPE a [<!ENTITY a "aaaa"><!ENTITY b "&a;&a;&a;">]><worksheet'


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda xml: xml + b" " * (65 << 20), "bytes unpacked"),
        (lambda xml: xml.replace(b'<row r="2"', b'<row r="99999999999"'), "cells or more"),
        (lambda xml: xml.replace(b"<worksheet", ENTITIES), "cannot be read as a workbook"),
    ],
)
def test_a_small_file_cannot_claim_much_work(tmp_path, monkeypatch, change, message):
    monkeypatch.setattr("tbsg.data.workbook.MAX_WORKBOOK_CELLS", 1000)
    with pytest.raises(TbsgError, match=message):
        read_annotations([edited(workbook(tmp_path / "a.xlsx", one=[HEADER, ["a", 1, 2, "x"]]), change)])


def test_other_spreadsheet_formats_get_a_remedy(tmp_path):
    (tmp_path / "a.xls").write_bytes(b"\xd0\xcf\x11\xe0" + bytes(99))
    with zipfile.ZipFile(tmp_path / "a.ods", "w") as archive:
        archive.writestr("content.xml", "")
    for name in ("a.xls", "a.ods"):
        with pytest.raises(TbsgError, match=r"Save it as \.xlsx"):
            read_annotations([tmp_path / name])


@pytest.fixture(scope="module")
def good(tmp_path_factory):
    return workbook(tmp_path_factory.mktemp("books") / "a.xlsx", one=[HEADER, [607, 1.5, (time(1, 23), "h:mm"), "x"]])


@given(
    name=st.sampled_from([SHEET, "xl/styles.xml", "xl/workbook.xml"]),
    place=st.integers(0, 99),
    value=st.sampled_from([b"", b"-1", b"1e999", b"nan", b"9" * 400, b"99", b"d", b"b", b"e", b"str", b"<"]),
)
def test_any_value_in_a_workbook_is_read_or_refused(good, name, place, value):
    def change(xml):
        found = list(re.finditer(rb'(?<==")[^"]*|(?<=<v>)[^<]*', xml))
        start, end = found[-place % len(found)].span()
        return xml[:start] + value + xml[end:]

    with suppress(TbsgError):
        assert all(query.video and query.text for query in read_annotations([edited(good, change, name)]))
