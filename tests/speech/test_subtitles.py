from fractions import Fraction

import av
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tbsg import Transcript
from tbsg_runtime.speech import subtitles
from tests.videos import write_video

SRT = """1
00:00:01,000 --> 00:00:03,000
We met at the café,
it\u2019s naïve

2
00:00:05,000 --> 00:00:06,500
to think so.
"""
SAID = "We met at the café, it\u2019s naïve to think so."
VTT = """WEBVTT - a title
Kind: captions

STYLE
::cue { color: red }

NOTE nobody says this

intro
00:01.000 --> 00:03.000 align:start position:0%
<v Ann>We met <00:00:01.500><c>at</c> the caf&eacute;,</v>
it&#8217;s <c.loud>naïve</c>

NOTE nor this

00:00:05.000 --> 00:00:06.500
to&nbsp;think so.
"""
ASS = """[Script Info]
ScriptType: v4.00+

[Events]
Format: Layer, Start, End, Style, Name, MarginL, MarginR, MarginV, Effect, Text
Comment: 0,0:00:00.00,0:00:01.00,Default,,0,0,0,,nobody says this
Dialogue: 0,0:00:05.00,0:00:06.50,Default,,0,0,0,,to\\hthink {\\i1}so.{\\i0}
Dialogue: 0,0:00:01.00,0:00:03.00,Default,Ann,0,0,0,,{\\an8}We met at the café,\\Nit\u2019s naïve
Dialogue: 0,0:00:03.50,0:00:04.00,Default,,0,0,0,,{\\p1}m 0 0 l 100 0{\\p0}
"""
SAVED = {
    "a.srt": SRT.encode(),
    "a.en.srt": SRT.encode("utf-8-sig"),
    "A.pt-BR.sdh.SRT": SRT.replace("\n", "\r\n").encode("cp1252"),
    "a.npy.srt": SRT.encode("utf-16"),
    "a.bare.srt": SRT.replace("\n", "\r").encode("utf-16-le"),
    "a.tags.srt": SRT.replace("We met", '{\\an8}<i>We</i> <font color="red">met</font>').encode(),
    "a.loose.srt": ("\n\n" + SRT[2:].replace("\n2\n", "\n").replace(",000", ".000").strip()).encode(),
    "a.titled.srt": f"Subtitles by somebody\n\n{SRT}".encode(),
    "a.vtt": VTT.encode(),
    "a.misnamed.srt": VTT.encode("utf-8-sig"),
    "a.headless.vtt": VTT[VTT.index("intro") :].replace("NOTE nor this\n\n", "").encode(),
    "a.ass": ASS.encode(),
}


def written(words):
    return "".join(word.text for word in words).strip()


@pytest.fixture
def features(tmp_path):
    (tmp_path / "a.npy").touch()
    return tmp_path / "a.npy"


@pytest.mark.parametrize("name", SAVED)
def test_subtitles_are_read_as_people_save_them(features, name):
    features.with_name(name).write_bytes(SAVED[name])
    (words,) = (transcript := Transcript(features)).tracks
    assert written(words) == SAID and (words[0].start, words[-1].end) == (1, 6.5)
    assert [hit[1:] for hit in transcript.find('"TO think so"')] == [(5, 6.5, 1)]


@pytest.mark.parametrize(
    ("encoding", "text", "phrase"),
    [("cp1251", "Привет, как дела? Всё хорошо.", "как дела"), ("gbk", "今天天气很好。我们去公园", "天气很好")],
)
def test_other_scripts_are_read_and_found(features, encoding, text, phrase):
    features.with_suffix(".srt").write_bytes(f"1\n00:00:01,000 --> 00:00:03,000\n{text}\n".encode(encoding))
    (hit,) = Transcript(features).find(f"\u201c{phrase}\u201d")
    assert phrase in hit.words


def test_rolling_captions_count_once(features):
    cues = [(0, 2, " \none two"), (2, 2.01, "one two\n "), (2.01, 4, "one two\nthree"), (4, 5, "three four")]
    cues += [(5, 7, "three four\nfive six"), (9, 10, "five six")]
    text = "".join(f"00:{start:06.3f} --> 00:{end:06.3f}\n{lines}\n\n" for start, end, lines in cues)
    features.with_suffix(".vtt").write_text(f"WEBVTT\n\n{text}")
    transcript = Transcript(features)
    assert written(transcript.tracks[0]) == "one two three four five six five six"
    assert [hit[1:3] for hit in transcript.find('"five six"')] == [(5, 7), (9, 10)]


def test_a_file_belongs_to_the_longest_name_that_fits(tmp_path):
    for (
        name
    ) in "talk.mp4 talk.intro.mp4 talk.srt talk.en.vtt talk.intro.en.srt talk.2.srt talk2.srt ._talk.srt".split():  # noqa: SIM905
        (tmp_path / name).touch()
    found = [[path.name for path in subtitles.Beside()(tmp_path / name)] for name in ("talk.mp4", "talk.intro.mp4")]
    assert found == [["talk.en.vtt", "talk.srt"], ["talk.intro.en.srt"]]


@pytest.mark.parametrize("data", [b"no cues here", bytes(range(256)) * 9, b"WEBVTT\n\nsoon --> later\nhello"])
def test_a_bad_file_costs_only_its_own_words(features, data, caplog):
    features.with_suffix(".de.srt").write_bytes(data)
    features.with_suffix(".en.srt").write_text(SRT, encoding="utf-8")
    assert list(map(written, Transcript(features).tracks)) == [SAID]
    assert "a.de.srt cannot be read as subtitles" in caplog.text


@pytest.mark.parametrize("head", ["", "WEBVTT\n\n"])
def test_a_slip_costs_only_its_own_cue(features, head, caplog):
    cues = [
        "0:0:1,5 -> 0:0:2\none",
        "00:0x.000 --> 00:04.000\nlost",
        "00:05.000-->00:06.000\n42 is it\n00:07 --> 00:08\nlast",
    ]
    features.with_suffix(".srt").write_text(head + "\n\n".join(cues))
    (words,) = Transcript(features).tracks
    assert (written(words), words[0].start, words[-1].end) == ("one 42 is it last", 1.5, 8)
    assert "00:0x.000" in caplog.text


@given(st.sampled_from([SRT, VTT, ASS]), st.integers(0, 400), st.integers(0, 9), st.binary(max_size=6))
def test_a_damaged_file_gives_words_inside_the_video(tmp_path_factory, text, at, cut, noise):
    path = tmp_path_factory.getbasetemp() / "damaged.srt"
    path.write_bytes(text.encode()[:at] + noise + text.encode()[at + cut :])
    tracks = subtitles.read(path.with_suffix(".npy"), [path], 6).tracks
    assert all(0 <= word.start < word.end <= 6 and word.text.strip() for track in tracks for word in track)


def with_track(video, target, first_stamp_s):
    """The cues of `SRT` go inside, stamped as the picture is."""
    (beside := target.with_name("source.srt")).write_text(SRT, encoding="utf-8")
    with av.open(str(video)) as pictures, av.open(str(beside)) as cues, av.open(str(target), "w") as output:
        streams = [output.add_stream_from_template(each.streams[0]) for each in (pictures, cues)]
        for source, stream, shift_s in zip((pictures, cues), streams, (0, first_stamp_s), strict=True):
            for packet in (each for each in source.demux() if each.size):
                shift = int(Fraction(shift_s) / packet.time_base)
                packet.pts, packet.dts, packet.stream = packet.pts + shift, packet.dts and packet.dts + shift, stream
                output.mux(packet)
    return target


@pytest.mark.parametrize("first_stamp_s", [0, 20])
def test_words_keep_in_step_with_the_picture(tmp_path, first_stamp_s):
    plain = write_video(tmp_path / "plain.mkv", np.arange(16) / 2, first_stamp_s=first_stamp_s)
    plain.with_suffix(".srt").write_text(SRT, encoding="utf-8")
    for video in (plain, with_track(plain, tmp_path / "inside.mkv", first_stamp_s)):
        (hit,) = Transcript(video).find('"to think so"')
        assert hit[1:3] == pytest.approx((5, 6.5), abs=0.01)
