"""Timelines are read back, and the frames that they name are looked up in videos whose frames carry their numbers."""

import csv
import json
from fractions import Fraction
from pathlib import Path
from xml.etree import ElementTree

import av
import pytest

from tbsg.data.annotations import read_annotations
from tbsg_runtime.io.video.frames import Frames
from tbsg_runtime.results.takeaway import Piece, listed
from tests.helpers import timeline_library
from tests.videos import read_number, remux, write_numbered, write_scenes

NTSC = Fraction(30000, 1001)


def video(path, rate, timecode=None):
    plain = write_numbered(path.with_suffix(".mp4"), range(round(4 * rate)), rate=rate)
    return remux(plain, path, prepare=lambda stream: timecode and stream.metadata.update(timecode=timecode))


def read_back(pieces, format, **options):
    otio, text = timeline_library(), listed(pieces, format).decode()
    timeline = otio.adapters.read_from_string(text, {"xml": "fcp_xml", "edl": "cmx_3600"}[format], **options)
    return text, [(round(x.source_range.start_time.value), x.source_range.duration) for x in timeline.video_tracks()[0]]


@pytest.mark.parametrize("format", ["xml", "edl"])
@pytest.mark.parametrize(
    ("rate", "timecode", "first"),
    [
        (25, None, 0),
        (25, "10:00:00:05", 900_005),
        (Fraction(24000, 1001), "01:00:00:00", 86_400),
        (NTSC, "01:00:00:00", 108_000),
        (NTSC, "01:00:59;00", 107_892 + 59 * 30),
        (2 * NTSC, "01:00:00;00", 215_784),
    ],
    ids=str,
)
def test_a_timeline_names_the_frames_that_were_on_screen(tmp_path, format, rate, timecode, first):
    path = video(tmp_path / "a & <b> é.mov", rate, timecode)
    spans = [(30, 70), (0, 11), (30, 70)]
    pieces = [Piece(path, float(start / rate), float(end / rate), "a\ndoor") for start, end in spans]
    assert [read_number(Frames(path).at(piece.start)) for piece in pieces] == [30, 0, 30]
    text, clips = read_back(pieces, format, **{"rate": float(rate)} if format == "edl" else {})
    assert [(start - first, start - first + round(length.value)) for start, length in clips] == spans
    assert [length.rate for _, length in clips] == pytest.approx([float(rate)] * 3)
    assert f"{timecode or '00:00:00:00'}" in text and "a door" in text


def test_mixed_rates_keep_their_times_and_sound_comes_along(tmp_path):
    loud = write_numbered(tmp_path / "loud.mp4", range(100), rate=25, sound=("aac", 8000, "mono", 0))
    pieces = [Piece(path, 1, 3) for path in (loud, video(tmp_path / "b.mov", 30), video(tmp_path / "c.mov", 12), loud)]
    text, clips = read_back(pieces, "xml")
    assert [start for start, _ in clips] == [25, 30, 24, 25]
    sequence = ElementTree.fromstring(text).find(".//sequence")
    ends = [
        [int(clip.findtext(key)) for key in ("start", "end", "out")]
        for clip in sequence.findall("media/*/track/clipitem")
    ]
    assert ends == [[0, 50, 75], [50, 100, 90], [100, 150, 72], [150, 200, 75], [0, 50, 75], [150, 200, 75]]
    text, clips = read_back(pieces, "edl", rate=25)
    assert [(start, length.value) for start, length in clips] == [(25, 50)] * 4 and text.count("AA/V") == 2


def test_a_table_holds_no_formula():
    rows = list(
        csv.reader(listed([Piece(Path("=a.mp4"), 1, 2, '@SUM("x", 1)', words="-2+3")], "csv").decode().splitlines())
    )
    assert rows[1] == ["'=a.mp4", "1.000", "2.000", '\'@SUM("x", 1)', "", "picture", "'-2+3"]


def test_search_and_find_cut_and_export(zero_shot, tbsg):
    for seed, folder in enumerate(map(Path, ("videos/a", "videos/b"))):
        folder.mkdir(parents=True)
        write_scenes(folder / "IMG.mp4", 6, seed)
    tbsg("index", "zero-shot", "videos", "--library=library")
    asked = ["a door", "--min-score=0", "--json"]
    status, out, _ = tbsg("search", "library", *asked, "--clips=clips", "--export=moments.csv", "--pad=99")
    clips = list(Path("clips").iterdir())
    assert status == 0 and len({clip.name.rpartition("_")[0] for clip in clips}) == 2  # Namesakes stay apart.
    for clip in clips:
        with av.open(str(clip)) as container:
            assert container.streams.video[0].frames == 24
    assert {x.video for x in read_annotations([Path("moments.csv")])} == {x["video"] for x in json.loads(out)}
    Path("mine.csv").write_text("video,start,end,query\n")
    for target, words in (("mine.csv", "not replaced"), ("moments.doc", ".edl")):
        status, out, err = tbsg("search", "library", *asked, f"--export={target}")
        assert (status, out) == (1, "") and words in err
    otio = timeline_library()
    for _ in range(2):  # It replaces its own file.
        status, out, _ = tbsg("find", "zero-shot", "videos/a/IMG.mp4", *asked, "--export=moments.xml")
    starts_s = [
        x.source_range.start_time.to_seconds() for x in otio.adapters.read_from_file("moments.xml").find_clips()
    ]
    assert status == 0 and starts_s == pytest.approx([x["start"] for x in json.loads(out)], abs=0.03)
