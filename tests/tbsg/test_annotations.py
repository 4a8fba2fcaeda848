import json
import logging

import pytest

from tbsg import TbsgError
from tbsg.data.annotations import clean, read_annotations, read_durations, sentences
from tbsg.data.clipping import fit
from tbsg.data.findings import Findings
from tbsg.encoders.text_sources import load_text
from tests.helpers import tiny

EXPECTED = [("00607", "a person eats à la carte.", ((0.0, 4.5),)), ("1E234", "they leave ## quickly", ((2.0, 9.0),))]


def videos(key, **more):
    return {
        video: {"fps": 24, "num_frames": 240, "annotations": [{"segment": span, key: text}], **more}
        for video, text, (span,) in EXPECTED
    }


CSV = b"video,start,end,query\n"
FORMS = {
    "text": "00607 0.0 4.5##a person eats à la carte.\n1E234 2 9##they leave ## quickly",
    "typed": "\ufeff00607\t0.0  4.5 ## a person\u00a0eats  à la carte. \r\n\r\n"
    "1E234 2 9##they leave ## quickly\r\n\r\n",
    "jsonl": "\n".join(
        json.dumps({"qid": 7.0, "vid": video, "query": text, "relevant_windows": spans})
        for video, text, spans in EXPECTED
    ),
    "activitynet": json.dumps(
        {video: {"duration": 9, "timestamps": spans, "sentences": [f" {text}"]} for video, text, spans in EXPECTED}
    ),
    "array": json.dumps(
        [{"vid": v, "query": text, "relevant_windows": spans} for v, text, spans in EXPECTED], indent=1
    ),
    "unimd": json.dumps({"version": "1", "database": videos("label", subset="testing")}, indent=1),
    "snag": json.dumps({"test": videos("sentence")}),
    "csv": "video,start,end,query\n00607,0,4.5,a person eats à la carte.\n1E234,2,9,they leave ## quickly\n",
    "german csv": "\ufeffMy videos;;;\r\n;;;\r\n Query ;VIDEO;Start (s);End_time;\r\n"
    '"a person\r\neats à la carte.";00607;0;4,5;'
    "\r\n;;;\r\nthey leave ## quickly;1E234;0:02;0:00:09,0;a note\r\n",
    "typed csv": 'video, start, end, query\r="00607", 0 s, "4,5", "a person eats à la carte."\r'
    "video, start, end, query\r1E234, 2, 9, they leave ## quickly",
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_reads_the_same(tmp_path, form):
    (tmp_path / "file").write_bytes(FORMS[form].encode())
    assert [(q.video, q.text, q.spans) for q in read_annotations([tmp_path / "file"])] == EXPECTED


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"A 0 1##fine\nA 0##short", "line 2 .*VIDEO START END"),
        (b"A 0 nan##x", "line 1 .*not a finite number"),
        (b"A 0 1## ", "line 1 .*sentence is empty"),
        (b'{"vid": "A", "query": "x"}', "line 1 .*'relevant_windows' is missing"),
        (b"A 0 1##fine\n\xe9 0 1##x", "line 2 is not UTF-8 text. Save the file as UTF-8"),
        ("A 0 1##x".encode("utf-16-le"), "Save the file as UTF-8"),
        (b'{"vid": "A", "query": "x", "relevant_windows": ["12"]}', r"line 1 .*list of \[start, end\]"),
        (b'{"vid": 1E234, "query": "x", "relevant_windows": [[1, 2]]}', "line 1 .*id must be text"),
        (b'{"vid": "A", "query": "\\ud800", "relevant_windows": [[1, 2]]}', "line 1 .*surrogates"),
        (b'{"A": {"timestamps": [],\n "sentences": [],}}', "line 2 column"),
        (b'{"A": {"timestamps": [[1, 2]], "sentences": "x"}}', "video A .*same length"),
        (b'{"A": {"timestamps": []}, "A": {"timestamps": []}}', "'A' comes twice"),
        (b'{"name": "tbsg"}', "known layout"),
        (CSV, "no annotations"),
        (CSV + b"\nA,1,5,4,5,x", "line 3 .*6 cells and the header has 4"),
        (b"video,start,end,query,note\nA,1,5,4,x", "line 2 .*query is the number 4"),
        (CSV + b'A,1,2,"two\nlines"\nA,1,2,"open\nB,1,2,swallowed\n', "line 4 has a quote that is not closed"),
        (CSV + b'A,"1,234",2000,x', "line 2 .*could be 1234 seconds"),
        (b"video;start;end;query\nA;1,5;1.234;x", "line 2 .*could be 1234 seconds"),
        (CSV + b"A,1:75,2:00,x", "line 2 .*'1:75' is not"),
        (CSV + b"A,1:23:00 AM,2:00,x", "line 2 .*time of day"),
        (CSV + b"1E+234,1,2,x", "line 2 .*spreadsheet has made the number"),
        (CSV + b",1,2,x", "line 2 .*id is empty"),
        (b"video,start,end,start,query\nA,1,2,3,x", "line 1 has two 'start' columns"),
        (b"\n", "no annotations"),
    ],
)
def test_a_bad_line_is_named(tmp_path, content, message):
    (tmp_path / "file").write_bytes(content)
    with pytest.raises(TbsgError, match=message):
        read_annotations([tmp_path / "file"])


@pytest.mark.parametrize(
    ("separator", "start", "end", "span"),
    [
        (",", "1.234", '"1,234.5"', (1.234, 1234.5)),
        (";", "1,234", "1.234,5", (1.234, 1234.5)),
        ("\t", "0,5", "1,234", (0.5, 1.234)),
        ("|", "1:23.1", "1:02:03", (83.1, 3723)),
        (";", "75:00", "4\u202f600", (4500, 4600)),
    ],
)
def test_times_as_people_type_them(tmp_path, separator, start, end, span):
    rows = [["video", "start", "end", "query"], ["A", start, end, "x"]]
    (tmp_path / "file").write_bytes("\n".join(map(separator.join, rows)).encode())
    assert read_annotations([tmp_path / "file"])[0].spans == (span,)


def test_a_column_in_another_unit_is_not_taken_for_seconds(tmp_path):
    (tmp_path / "a.csv").write_text("video,start (ms),end (ms),query\nA,1000,2000,x\n")
    with pytest.raises(TbsgError, match="needs a header row"):
        read_annotations([tmp_path / "a.csv"])


def test_minutes_that_a_spreadsheet_may_have_made_hours_get_a_warning(tmp_path, caplog):
    (tmp_path / "a.csv").write_bytes(CSV + b"A,00:05:00,01:23:00,x\n")
    read_annotations([tmp_path / "a.csv"])
    assert "turns a typed 1:23 into 01:23:00" in caplog.text


SPLITS = {
    "snag": {"train": {"A": videos("sentence")["00607"]}, "test": videos("sentence")},
    "unimd": {"database": {"A": videos("label", subset="train")["00607"], **videos("label", subset="test")}},
}


@pytest.mark.parametrize("form", SPLITS)
def test_splits_are_never_mixed(tmp_path, form):
    (tmp_path / "a.json").write_text(json.dumps(SPLITS[form]))
    for name in ("a.json", "a.json:val"):
        with pytest.raises(TbsgError, match=r"'train' \(1 videos\), 'test' \(2 videos\).*a.json:train"):
            read_annotations([tmp_path / name])
    assert [(q.video, q.duration_s) for q in read_annotations([tmp_path / "a.json:train"])] == [("A", 10)]
    assert [q.video for q in read_annotations([tmp_path / "a.json:test"])] == ["00607", "1E234"]


@pytest.mark.parametrize("form", ["text", "jsonl", "activitynet"])
def test_a_split_is_not_ignored_in_a_file_that_has_none(tmp_path, form):
    (tmp_path / "file").write_bytes(FORMS[form].encode())
    with pytest.raises(TbsgError, match="no named splits"):
        read_annotations([tmp_path / "file:test"])


@pytest.mark.parametrize(
    "content",
    [
        "id,subject,length\n00607,a,32.5\n1E234,b,7\n",
        "\ufeffMy videos;;\r\n\r\n ID ;Subject;Duration\r\n00607;a;32,5\r\n;;\r\n1E234;b;7\r\n",
        'length\tid\n"32.5"\t00607\n7\t1E234',
    ],
)
def test_durations_as_spreadsheets_save_them(tmp_path, content):
    (tmp_path / "file").write_bytes(content.encode())
    assert read_durations(tmp_path / "file") == {"00607": 32.5, "1E234": 7}


def test_a_decimal_comma_that_splits_a_cell_is_not_misread(tmp_path):
    (tmp_path / "file").write_text("id,length\nA,32,5\n")
    with pytest.raises(TbsgError, match="line 2"):
        read_durations(tmp_path / "file")


def test_a_sentence_past_77_tokens_is_cut_with_a_warning_that_says_where(tmp_path, caplog):
    (tmp_path / "file").write_text("A 1 2##fine\nA 1 2##" + "door " * 80)
    found = sentences(load_text(tiny("fast").text).tokeniser, read_annotations([tmp_path / "file"]))
    assert found == ["fine", " ".join(["door"] * 75)]
    assert "line 2 is too long" in caplog.text and "first 75 of its 80 words" in caplog.text


def test_clips_and_drops_are_counted(tmp_path, caplog):
    (tmp_path / "file").write_text("A 1 12##past the end\nA 8 7##inverted\nA 1 2##fine\n")
    queries = read_annotations([tmp_path / "file"])
    with caplog.at_level(logging.INFO, "tbsg"):
        assert [query.spans for query in clean(queries, {"A": 10}, drop=True)] == [((1, 10),), ((1, 2),)]
    assert "1 of 3 annotations were clipped" in caplog.text and "are dropped" in caplog.text
    assert len(clean(queries, {"A": 10}, drop=False)) == 3


def test_durations_that_a_spreadsheet_renamed_are_not_passed_over_in_silence(tmp_path, caplog):
    (tmp_path / "file").write_text("00607 1 12##x\nholiday.mp4 1 12##y")
    queries = clean(read_annotations([tmp_path / "file"]), {"607": 10, "holiday": 10}, drop=False)
    assert [query.spans for query in queries] == [((1, 12),), ((1, 10),)]
    assert "leave out 1 of the 2" in caplog.text and "a spreadsheet has changed one" in caplog.text


def read(tmp_path, text, name="file"):
    (tmp_path / name).write_text(text if isinstance(text, str) else json.dumps(text))
    return read_annotations([tmp_path / name])


@pytest.mark.parametrize(
    ("entry", "span", "duration_s"),
    [
        ({"timestamps": [[2500, 5000]], "fps": 25, "num_frames": 6250}, (100, 200), 250),
        ({"timestamps": [[25, 50]], "fps": 25, "num_frames": 6250}, (1, 2), 250),
        ({"timestamps": [[2500, 5000]], "fps": 25, "duration": 250}, (100, 200), 250),
        ({"timestamps": [[25, 50]], "fps": 25, "num_frames": 6250, "duration": 250}, (25, 50), 250),
        ({"timestamps": [[25.5, 50]], "fps": 25, "num_frames": 6250}, (25.5, 50), 250),
        ({"timestamps": [[20, 31]], "decode_fps": 16, "video_duration": 30}, (20, 30), 30),
    ],
)
def test_frames_and_seconds_are_told_apart(tmp_path, entry, span, duration_s):
    (query,) = clean(read(tmp_path, {"a.avi": entry | {"sentences": ["x"]}}), {}, drop=True)
    assert (query.spans, query.duration_s) == ((span,), duration_s)


@pytest.mark.parametrize(
    ("name", "text"),
    [("a.srt", "1\n0:01 --> 0:02\nhi"), ("a.csv", "a,b\n1,2"), ("a.json", '[{"a": 1}]'), ("a.json", '{"a": 1}')],
)
def test_an_unknown_layout_gets_the_list_of_known_ones(tmp_path, name, text):
    with pytest.raises(TbsgError, match=r"(?s)\.xlsx.*Charades-STA.*Moment-DETR.*ActivityNet.*TACoS.*SnAG"):
        read(tmp_path, text, name)


VERDICTS = {
    "table": "video,start,end,query,verdict\nA.mp4,1,2,x\nB,,,x,Wrong\nA,5,16,x,wrong"
    "\nA,3,4,x,right\nA,1,2,x,\nA,1,2,y,wrong",
    "jsonl": [
        {"vid": "A.mp4", "query": "x", "relevant_windows": [[1, 2], [3, 4]], "irrelevant_windows": [[5, 16]]},
        {"vid": "B", "query": "x", "relevant_windows": []},
        {"vid": "A", "query": "y", "irrelevant_windows": [[1, 2]]},
    ],
}


@pytest.mark.parametrize("drop", [False, True])
@pytest.mark.parametrize("form", VERDICTS)
def test_occurrences_are_one_query_and_negatives_stand_apart(tmp_path, form, drop):
    fitted = fit(read(tmp_path, VERDICTS[form]), {"A.mp4": 10}, drop, Findings())
    assert [(q.qid, q.spans, q.wrong, q.absent) for q in fitted.queries] == [(0, ((1, 2), (3, 4)), ((5, 10),), False)]
    assert [(q.video, q.wrong, q.absent) for q in fitted.negatives] == [("B", (), True), ("A.mp4", ((1, 2),), False)]


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("A,1,2,x,maybe", "line 2 .*'maybe'"),
        ("A,,,x,right", "line 2 .*not a finite number"),
        ("A,1,,x,wrong", "line 2 .*not a finite number"),
        ("A,1,2,x,right\nA,,,x,wrong", "line 3 calls wrong what .*line 2"),
        ("A,1,2,x,wrong\nA,1,2,x,right", "line 2 calls wrong what .*line 3"),
    ],
)
def test_a_bad_verdict_is_named(tmp_path, rows, message):
    with pytest.raises(TbsgError, match=message):
        read(tmp_path, f"video,start,end,query,verdict\n{rows}")


def test_repeated_lines_of_charades_text_stay_apart(tmp_path):
    assert len(read(tmp_path, "A 1 2##x\nA 3 4##x")) == 2
