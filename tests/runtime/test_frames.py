import av
import numpy as np
import pytest

from tbsg import TbsgError
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.video.cut import cut
from tbsg_runtime.io.video.frames import Frames
from tests.videos import clock_picture, read_clock, write_video

STEADY = np.arange(65) / 10
SECONDS = TimeBase(step_s=1)


def clock(path, time=SECONDS):
    return [read_clock(image) for image in Frames(path).on_clock(time)]


@pytest.mark.parametrize("suffix", [".mp4", ".mov", ".mkv", ".webm", ".ts"])
@pytest.mark.parametrize("first_stamp_s", [0, 7.3])
def test_times_count_from_where_a_player_starts(tmp_path, suffix, first_stamp_s):
    frames = Frames(write_video(tmp_path / f"a{suffix}", STEADY, first_stamp_s=first_stamp_s))
    assert [read_clock(image) for image in frames.on_clock(SECONDS)] == pytest.approx(range(7), abs=0.11)
    assert frames.duration_s == pytest.approx(6.5, abs=0.11)
    assert read_clock(frames.at(4.55)) == pytest.approx(4.5, abs=0.11)


def test_a_variable_frame_rate_gives_the_frame_on_screen(tmp_path):
    path = write_video(tmp_path / "a.mkv", [*(np.arange(30) / 30), 1.4, 4.6, 5.0, 5.5, 6.2])
    assert clock(path) == pytest.approx([0, 0.97, 1.4, 1.4, 1.4, 5.0, 5.5], abs=0.11)
    assert clock(path, TimeBase(step_s=2, offset_s=0.7)) == pytest.approx([0.7, 1.4, 4.6], abs=0.11)


@pytest.mark.parametrize("turn", [0, 90, 180, -90])
def test_phone_video_is_turned_upright(tmp_path, turn):
    image = np.asarray(Frames(write_video(tmp_path / "a.mp4", STEADY, turn=turn)).at(1))
    assert image.shape == (48, 64, 3) and image[8, 8, 0] > 200 > image[40, 56, 0]


def test_a_video_shorter_than_a_step_gives_one_row(tmp_path):
    assert len(clock(write_video(tmp_path / "a.mp4", [0.0]), TimeBase(step_s=1, offset_s=0.5))) == 1


@pytest.mark.parametrize("content", [b"", b"not a video", b"#EXTM3U\n#EXTINF:1,\nmissing.ts\n"])
def test_what_is_not_a_video_is_named(tmp_path, content):
    (tmp_path / "a.mp4").write_bytes(content)
    with pytest.raises(TbsgError, match=r"a\.mp4 cannot be read as a video"):
        clock(tmp_path / "a.mp4")


@pytest.mark.parametrize("suffix", [".mkv", ".mp4"])
def test_a_video_that_is_cut_short_is_not_taken_for_a_shorter_one(tmp_path, suffix):
    rng = np.random.default_rng(0)
    path = write_video(
        tmp_path / f"a{suffix}", np.arange(120) / 10, lambda _: rng.integers(256, size=(48, 64, 3), dtype="u1")
    )
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    with pytest.raises(TbsgError, match="cannot be read as a video"):
        clock(path)


def test_cover_art_is_not_taken_for_the_video(tmp_path):
    with av.open(str(tmp_path / "song.mp4"), "w") as output:
        cover = output.add_stream("mjpeg", rate=1, width=64, height=48, pix_fmt="yuvj420p")
        cover.disposition = av.stream.Disposition.attached_pic
        sound = output.add_stream("aac", rate=8000, layout="mono")
        samples = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), format="fltp", layout="mono")
        samples.sample_rate, samples.pts = 8000, 0
        output.mux([*cover.encode(av.VideoFrame.from_ndarray(clock_picture(0))), *cover.encode()])
        output.mux([*sound.encode(samples), *sound.encode()])
    with av.open(str(tmp_path / "song.mp4")) as container:
        assert container.streams.video
    with pytest.raises(TbsgError, match="no video stream"):
        Frames(tmp_path / "song.mp4")


def test_a_cut_holds_the_moment_upright_with_its_sound(tmp_path):
    cut(Frames(write_video(tmp_path / "a.mp4", STEADY, turn=90, sound=True)), 2.25, 5.25, tmp_path / "cut.mp4")
    frames = Frames(tmp_path / "cut.mp4")
    assert clock(frames.path) == pytest.approx([2.2, 3.2, 4.2, 5.2][: len(clock(frames.path))], abs=0.16)
    assert frames.duration_s == pytest.approx(3, abs=0.2) and frames.at(0).size == (64, 48)
    with av.open(str(frames.path)) as container:
        assert sum(each.samples for each in container.decode(audio=0)) / 48000 == pytest.approx(3, abs=0.25)


@pytest.mark.parametrize("suffix", [".mp4", ".mkv"])
def test_tags_that_are_not_utf8_do_no_harm(tmp_path, suffix):
    path = write_video(tmp_path / f"a{suffix}", np.arange(30) / 10)
    tagged = path.read_bytes().replace(b"Lavf", "Caf\xe9".encode("latin-1"))
    assert tagged != path.read_bytes()
    path.write_bytes(tagged)
    assert read_clock(Frames(path).at(2.0)) == pytest.approx(2.0, abs=0.1)


def test_a_playlist_under_a_videos_name_is_refused(tmp_path):
    write_video(tmp_path / "other.mp4", np.arange(10) / 10)
    (tmp_path / "list.mp4").write_text("ffconcat version 1.0\nfile other.mp4\n")
    with pytest.raises(TbsgError, match="playlist"):
        Frames(tmp_path / "list.mp4")


def test_frames_of_full_size_have_the_pixels_that_other_extractors_see(tmp_path):
    """A level's difference in rounding moves CLIP's rows to a cosine of 0.96, and changes a trained model's answers."""
    noise = np.random.default_rng(0).integers(256, size=(54, 96, 3), dtype=np.uint8)
    path = write_video(tmp_path / "a.mp4", STEADY[:3], lambda _: noise)
    with av.open(str(path)) as container:
        expected = next(container.decode(video=0)).to_ndarray(format="rgb24")
    np.testing.assert_array_equal(next(Frames(path).on_clock(SECONDS)), expected)
