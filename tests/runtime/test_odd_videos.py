"""Files as devices write them. Each frame carries its own number, so the right value is known exactly."""

from itertools import product

import av
import numpy as np
import pytest

from tbsg import TbsgError
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.video.cut import cut
from tbsg_runtime.io.video.frames import Frames
from tbsg_runtime.io.video.kinds import is_video
from tests.videos import heard_beeps, numbered_picture, read_number, remux, write_numbered

HALVES = TimeBase(step_s=0.5, offset_s=0.05)
NO_REORDERING = {"g": "12", "bf": "0"}


def rows(path):
    return [read_number(image) for image in Frames(path).on_clock(HALVES)]


def clip(path, start_s, end_s):
    cut(Frames(path), start_s, end_s, target := path.with_name("clip.mp4"))
    return target


def numbers(path):
    with av.open(str(path)) as container:
        return [read_number(frame.to_image()) for frame in container.decode(video=0)]


def check_plays_as_eight_seconds(path):
    assert rows(path) == list(range(0, 80, 5))
    assert [read_number(Frames(path).at(n / 10 + 0.05)) for n in (0, 23, 39, 40, 41, 66, 79)] == [
        0,
        23,
        39,
        40,
        41,
        66,
        79,
    ]
    assert numbers(clip(path, 0.55, 5.55)) == list(range(5, 56))
    assert numbers(clip(path, 6.05, 99)) == list(range(60, 80))


def joined(path, stamps_s, sounds=(None, None), **how):
    """Two recordings of 4 s, whose first stamps are given."""
    parts = [
        write_numbered(path, range(40), first_stamp_s=stamp_s, sound=sound, picture=picture, **how).read_bytes()
        for stamp_s, sound, picture in zip(
            stamps_s, sounds, (numbered_picture, lambda n: numbered_picture(n + 40)), strict=True
        )
    ]
    path.write_bytes(b"".join(parts))
    return path


@pytest.mark.parametrize("stamps_s", [(1, 1), (1, 600), (900, 2), (95441, 95445)], ids=str)  # The last wraps round.
@pytest.mark.parametrize("suffix", [".ts", ".m2ts", ".vob"])
def test_joined_recordings_follow_on(tmp_path, suffix, stamps_s):
    codec = "mpeg2video" if suffix == ".vob" else "libx264"
    check_plays_as_eight_seconds(joined(tmp_path / f"a{suffix}", stamps_s, codec=codec))


@pytest.mark.parametrize("stamps_s", [(1, 1), (1, 5), (1, 600)], ids=str)
def test_sound_stays_in_step_across_a_join_and_from_surround_to_stereo(tmp_path, stamps_s):
    path = joined(tmp_path / "a.ts", stamps_s, [("ac3", 48000, "5.1(side)", 0), ("ac3", 44100, "stereo", 0)])
    assert heard_beeps(clip(path, 1.5, 6.5)) == pytest.approx([0.5, 1.5, 2.5, 3.5, 4.5], abs=0.04)
    assert heard_beeps(clip(path, 6.5, 7.5)) == pytest.approx([0.5], abs=0.03)


@pytest.mark.parametrize(("suffix", "sound"), [(".mp4", None), (".mkv", None), (".ts", ("mp2", 16000, "mono", 0))])
def test_a_true_gap_stays(tmp_path, suffix, sound):
    path = write_numbered(tmp_path / f"a{suffix}", [*range(20), *range(220, 250)], options=NO_REORDERING, sound=sound)
    assert rows(path)[3:46] == [15, *[19] * 40, 220, 225]
    frames = Frames(clip(path, 1.5, 12))
    assert frames.duration_s == pytest.approx(10.5, abs=0.05) and read_number(frames.at(10)) == 19


@pytest.mark.parametrize(("suffix", "places"), [*product([".mp4", ".ts"], [[12], [23], [23, 24], [77]]), (".ts", [0])])
def test_a_stray_stamp_moves_nothing(tmp_path, suffix, places):
    def delay(place, packet):
        packet.pts += int(30 / packet.time_base) * (place in places)

    check_plays_as_eight_seconds(remux(write_numbered(tmp_path / "b.mp4", range(80)), tmp_path / f"a{suffix}", delay))


@pytest.mark.parametrize("name", ["a.avi", "a.h264"])
def test_reordered_frames_with_no_times_of_their_own(tmp_path, name):
    check_plays_as_eight_seconds(write_numbered(tmp_path / name, range(80), options={"g": "12", "b_strategy": "0"}))


def zeroed(path, places):
    with av.open(str(path)) as container:
        spans = [(packet.pos, packet.size) for packet in container.demux()]
    data = bytearray(path.read_bytes())
    for position, size in map(spans.__getitem__, places):
        data[position : position + size] = bytes(size)
    path.write_bytes(data)
    return path


@pytest.mark.parametrize("place", [0, 26, 77, 78, 79])
def test_a_damaged_packet_costs_its_own_frame_with_a_note(tmp_path, caplog, place):
    path = zeroed(write_numbered(tmp_path / "a.mp4", range(80), options={"g": "1"}), [place])
    found = [read_number(image) for image in Frames(path).on_clock(TimeBase(step_s=0.1))]
    assert len(found) >= 79 and [n for n, number in enumerate(found) if number != n] in ([place], [])
    assert caplog.text.count("a.mp4 is damaged") == 1


def test_a_recording_that_ends_early_gets_a_note(tmp_path, caplog):
    path = write_numbered(tmp_path / "a.flv", range(80))
    rows(path)
    assert not caplog.text
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert 4 < len(rows(path)) < 12 and "a.flv is damaged" in caplog.text


def test_a_video_that_is_mostly_damaged_is_refused(tmp_path):
    with pytest.raises(TbsgError, match="most of its frames are damaged"):
        rows(zeroed(write_numbered(tmp_path / "a.mp4", range(80), options={"g": "1"}), range(10, 80)))


def test_a_recording_that_starts_between_key_frames(tmp_path):
    path = write_numbered(tmp_path / "a.ts", range(80))
    path.write_bytes(path.read_bytes()[188 * 12 :])
    found = rows(path)
    assert found[0] == 12 and set(np.diff(found[3:])) == {5}
    assert read_number(Frames(path).at(3.05)) == found[6]


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
@pytest.mark.parametrize("default", [0, 1])
def test_a_still_first_track_is_passed_over(tmp_path, suffix, default):
    sources = [write_numbered(tmp_path / f"{count}.mp4", range(count)) for count in (1, 80)]
    with av.open(str(path := tmp_path / f"a{suffix}"), "w") as output:
        containers = [av.open(str(source)) for source in sources]
        streams = [output.add_stream_from_template(each.streams.video[0]) for each in containers]
        streams[default].disposition = av.stream.Disposition.default
        for container, stream in zip(containers, streams, strict=True):
            for packet in (each for each in container.demux() if each.size):
                packet.stream = stream
                output.mux(packet)
    check_plays_as_eight_seconds(path)


@pytest.mark.parametrize("turns", range(4))
@pytest.mark.parametrize("is_mirrored", [False, True])
def test_every_display_matrix_is_followed(tmp_path, turns, is_mirrored):
    plain = write_numbered(tmp_path / "plain.mp4", [0], picture=lambda _: numbered_picture(1234))
    path = remux(plain, tmp_path / "a.mp4", prepare=lambda s: s.set_display_rotation(90 * turns, hflip=is_mirrored))
    expected = np.rot90(np.asarray(Frames(plain).at(0), int), turns)[:, :: -1 if is_mirrored else 1]
    assert np.array_equal(Frames(path).at(0), expected)
    assert np.abs(Frames(clip(path, 0, 1)).at(0) - expected).mean() < 5
    (batch,) = Frames(path).pictures(HALVES, expected.shape[1::-1], 1, "")
    assert np.array_equal(batch.pixels[0], expected)


COLOURS = np.array([(180, 180, 180), (190, 60, 40), (50, 170, 70), (40, 60, 190)])
LUMA = {1: (0.2126, 0.0722), 6: (0.299, 0.114), 9: (0.2627, 0.0593)}
TO_2020 = np.array([(0.6274, 0.3293, 0.0433), (0.0691, 0.9195, 0.0114), (0.0164, 0.0880, 0.8956)])


def write_colours(path, signal, matrix, is_full=False, size=(64, 16), **tags):
    """Bars of RGB values from 0 to 1, made into YUV here and stored without loss."""
    red, blue = LUMA[matrix]
    luma = signal @ (red, 1 - red - blue, blue)
    planes = np.array([luma, (signal[:, 2] - luma) / (2 - 2 * blue), (signal[:, 0] - luma) / (2 - 2 * red)]).T
    planes = planes * 1023 + (0, 512, 512) if is_full else planes * (876, 896, 896) + (64, 512, 512)
    frame = av.VideoFrame(*size, "yuv444p10le")
    for plane, values in zip(frame.planes, planes.T.round().astype("<u2"), strict=True):
        np.frombuffer(plane, "<u2").reshape(size[1], -1)[:, : size[0]] = values.repeat(size[0] // len(values))
    with av.open(str(path), "w") as output:
        stream = output.add_stream("ffv1", rate=1, width=size[0], height=size[1], pix_fmt="yuv444p10le")
        for name, value in (tags | {"color_range": 1 + is_full}).items():
            setattr(stream.codec_context, name, value)
        output.mux([*stream.encode(frame), *stream.encode()])
    return path


def check_colours(path, expected, tolerance):
    with av.open(str(clip(path, 0, 1))) as container:
        frame = next(container.decode(video=0))
    assert frame.colorspace in (1, 6) and (frame.color_range, frame.color_primaries, frame.color_trc) == (1, 1, 1)
    for image in (Frames(path).at(0), frame.to_image()):
        found = np.asarray(image)[8, image.width // 8 :: image.width // 4]
        assert np.abs(found - expected).max() <= tolerance, found


@pytest.mark.parametrize("is_full", [False, True])
@pytest.mark.parametrize("matrix", LUMA)
def test_matrices_and_ranges(tmp_path, matrix, is_full):
    check_colours(write_colours(tmp_path / "a.mkv", COLOURS / 255, matrix, is_full, colorspace=matrix), COLOURS, 5)


@pytest.mark.parametrize(("size", "matrix"), [((640, 16), 6), ((1280, 16), 1)])
def test_untagged_colours_go_by_the_size(tmp_path, size, matrix):
    check_colours(write_colours(tmp_path / "a.mkv", COLOURS / 255, matrix, size=size), COLOURS, 5)


def pq(nits):
    power = (nits / 10000) ** (2610 / 16384)
    return ((3424 / 4096 + 2413 / 128 * power) / (1 + 2392 / 128 * power)) ** (2523 / 32)


def hlg(nits):
    scene = (nits / 1000) ** (1 / 1.2)
    return np.where(scene <= 1 / 12, np.sqrt(3 * scene), 0.1788 * np.log(np.abs(12 * scene - 0.2847)) + 0.5599)


@pytest.mark.parametrize(("transfer", "curve"), [(16, pq), (18, hlg)])
def test_hdr_keeps_ordinary_colours_and_tells_highlights_apart(tmp_path, transfer, curve):
    tags = {"colorspace": 9, "color_primaries": 9, "color_trc": transfer}
    nits = 203 * (COLOURS / 255) ** 2.4 @ TO_2020.T
    check_colours(write_colours(tmp_path / "a.mkv", curve(nits), 9, **tags), COLOURS, 8)
    whites = write_colours(tmp_path / "b.mkv", curve(np.outer([150, 203, 400, 1000], np.ones(3))), 9, **tags)
    found = np.asarray(Frames(whites).at(0), int)[8, 8::16, 1]
    assert found[1] > 230 and (np.diff(found) > 0).all()


def test_interlaced_pictures_have_no_combing(tmp_path):
    def two_instants(number):
        picture = numbered_picture(number)
        picture[1::2] = numbered_picture(number + 1)[1::2]
        return picture

    options = {"x264-params": "tff=1", "crf": "5"}
    path = write_numbered(tmp_path / "a.ts", range(20), options=options, picture=two_instants)
    assert len(numbers(clip(path, 0.5, 1.5))) == 10
    for image in (Frames(path).at(1), Frames(tmp_path / "clip.mp4").at(0.5)):
        assert image.size == (96, 48) and np.ptp(np.asarray(image)[4:16, 4, 1]) < 60


@pytest.mark.parametrize(
    ("name", "sound"),
    [
        ("a.mp4", ("aac", 44100, "mono", 0)),
        ("a.mkv", ("aac", 48000, "stereo", 2)),
        ("a.mov", ("pcm_s16le", 8000, "mono", 0)),
    ],
)
def test_sound_is_in_step(tmp_path, name, sound):
    path = clip(write_numbered(tmp_path / name, range(80), sound=sound), 0.5, 5.5)
    assert heard_beeps(path) == pytest.approx([s - 0.5 for s in range(max(1, sound[3]), 6)], abs=0.025)
    assert Frames(path).duration_s == pytest.approx(5, abs=0.03)


def test_sound_that_has_no_decoder_is_left_out_with_a_note(tmp_path, caplog):
    path = write_numbered(tmp_path / "a.mkv", range(20), sound=("ac3", 48000, "mono", 0))
    path.write_bytes(path.read_bytes().replace(b"A_AC3", b"A_XYZ"))
    assert numbers(clip(path, 0, 1)) == list(range(10)) and "no decoder for the sound" in caplog.text


def test_what_counts_as_a_video(tmp_path):
    stream = write_numbered(tmp_path / "a.ts", range(5)).read_bytes()
    song = write_numbered(tmp_path / "a.mkv", range(5), sound=("aac", 8000, "mono", 0))
    with av.open(str(song)) as source, av.open(str(tmp_path / "song.odd"), "w", format="matroska") as output:
        track = output.add_stream_from_template(source.streams.audio[0])
        for packet in (each for each in source.demux(audio=0) if each.size):
            packet.stream = track
            output.mux(packet)
    for name, count in (("moving.gif", 3), ("still.gif", 1)):
        write_numbered(tmp_path / name, range(count), "gif", options={}, pix_fmt="rgb8")
    Frames(song).at(0).save(tmp_path / "photo.odd", "JPEG")
    files = {
        "camera.odd": stream,
        "camera": stream,
        "broken.MP4": b"",
        "code.ts": b"export const a = 1;\n",
        "list.odd": b"ffconcat version 1.0\nfile a.ts\n",
        "noise.bin": np.random.default_rng(0).bytes(64000),
        "half.part": stream,
    }
    for name, content in files.items():
        (tmp_path / name).write_bytes(content)
    found = {path.name for path in tmp_path.iterdir() if is_video(path)}
    assert found == {"a.ts", "a.mkv", "moving.gif", "camera.odd", "camera", "broken.MP4"}
