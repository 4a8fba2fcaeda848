"""Frames and clips, beside what the `ffmpeg` program decodes, over generated containers, codecs, rates and offsets."""

import json
import random
import shutil
import subprocess
from fractions import Fraction

import numpy as np
import pytest

from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.video.cut import cut
from tbsg_runtime.io.video.frames import Frames
from tests.videos import heard_beeps, read_number, write_numbered

pytestmark = pytest.mark.skipif(not shutil.which("ffmpeg"), reason="needs the ffmpeg program")

X265 = {"x265-params": "log-level=none:b-adapt=0:pools=none", "preset": "ultrafast"}
KINDS = [  # a codec, its options, its containers and their sound
    ("libx264", {"b_strategy": "0"}, ".mp4 .mov .mkv .ts .m2ts .flv", "aac"),
    ("libx264", {"x264-params": "open-gop=1:b-adapt=0"}, ".mp4 .mkv .ts", "aac"),
    ("libx264", {"x264-params": "intra-refresh=1"}, ".mp4 .mkv .ts", "aac"),
    ("libx265", X265, ".mp4 .mkv .ts", "ac3"),
    ("libvpx-vp9", {"deadline": "realtime"}, ".webm .mkv", "libopus"),
    ("mpeg2video", {"bf": "2"}, ".mpg .vob .ts .mkv", "mp2"),
    ("mpeg4", {"bf": "2"}, ".mp4 .mkv", "aac"),
    ("mpeg4", {}, ".avi .nut", "pcm_s16le"),
    ("ffv1", {}, ".mkv .avi", "pcm_s16le"),
]


def run(*command):
    return subprocess.run([*map(str, command), "-v", "error"], check=True, capture_output=True).stdout


def by_ffmpeg(path):
    """Each frame's time from the file's start, and its picture."""
    found = json.loads(run("ffprobe", path, "-select_streams", "v", "-show_frames", "-show_format", "-of", "json"))
    times_s = np.array([float(frame.get("best_effort_timestamp_time", "nan")) for frame in found["frames"]])
    times_s[-1] = times_s[-1] if np.isfinite(times_s[-1]) else 2 * times_s[-2] - times_s[-3]
    pixels = run("ffmpeg", "-i", path, "-vsync", "passthrough", "-f", "rawvideo", "-pix_fmt", "rgb24", "-")
    return times_s - float(found["format"]["start_time"]), np.frombuffer(pixels, np.uint8).reshape(-1, 48, 96, 3)


def test_packed_frames_of_xvid_are_found_by_seeking(tmp_path):
    if b"libxvid" not in run("ffmpeg", "-encoders"):
        pytest.skip("needs ffmpeg with Xvid")
    source = write_numbered(tmp_path / "a.mp4", range(75), rate=25)
    run("ffmpeg", "-i", source, "-c:v", "libxvid", "-bf", 2, "-q", 2, tmp_path / "a.avi")
    frames = Frames(tmp_path / "a.avi")
    found = [read_number(image) for image in frames.on_clock(TimeBase(step_s=0.4, offset_s=0.22))]
    assert set(np.diff(found)) == {10}
    assert [read_number(frames.at(0.22 + 0.4 * row)) for row in range(len(found))] == found


@pytest.mark.parametrize("seed", range(2 * len(KINDS)))
def test_frames_and_clips_agree_with_ffmpeg(tmp_path, seed):
    draw = random.Random(seed)
    codec, options, suffixes, sound_codec = KINDS[seed % len(KINDS)]
    suffix, rate = draw.choice(suffixes.split()), draw.choice([24, 25, Fraction(30000, 1001), 50])
    kept = list(range(int(4 * rate)))
    if suffix in (".mp4", ".mkv", ".webm") and draw.random() < 0.5:  # a variable rate
        kept = [number for number in kept if number < 5 or draw.random() < 0.6]
    sound = (sound_codec, 48000, "stereo", 0) if draw.random() < 0.6 else None
    options = options | {"g": draw.choice(["7", "25", "250"]), "b": "1M"}
    first_stamp_s = 0 if suffix == ".avi" else draw.choice([0, 3, 4000])
    path = write_numbered(tmp_path / f"a{suffix}", kept, codec, rate, first_stamp_s, options, sound)
    times_s, pictures = by_ffmpeg(path)

    def shown(at_s):
        return max(0, np.searchsorted(times_s, at_s + 0.002, "right") - 1)

    def check(image, at_s):
        assert read_number(image) == read_number(pictures[shown(at_s)]), (path.name, at_s)
        assert np.abs(np.asarray(image, int) - pictures[shown(at_s)]).mean() < 4

    frames, time = Frames(path), TimeBase(step_s=draw.choice([0.3, 1, 1.7]), offset_s=draw.random() / 4)
    images = list(frames.on_clock(time))
    assert len(images) == pytest.approx((4 - time.offset_s) / time.step_s, abs=1.2)
    for row, image in enumerate(images):
        check(image, time.to_seconds(row))
    for at_s in (draw.uniform(0, 4) for _ in range(4)):
        check(frames.at(at_s), at_s)

    start_s, end_s = draw.uniform(0.2, 1.8), draw.uniform(2.3, 3.8)
    cut(frames, start_s, end_s, tmp_path / "clip.mp4")
    clip_s, clip = by_ffmpeg(tmp_path / "clip.mp4")
    inside = slice(shown(start_s), shown(end_s - 0.004) + 1)
    assert list(map(read_number, clip)) == list(map(read_number, pictures[inside]))
    assert clip_s == pytest.approx((times_s[inside] - start_s).clip(0), abs=0.003)
    if sound:  # It beeps on each whole second after the first frame.
        expected_s = [at_s - start_s for at_s in times_s[0] + np.arange(4) if start_s < at_s < end_s - 0.05]
        heard_s = [at_s for at_s in heard_beeps(tmp_path / "clip.mp4") if at_s > 0.005]
        assert heard_s[: len(expected_s)] == pytest.approx(expected_s, abs=0.03)
