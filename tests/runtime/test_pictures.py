"""What an image encoder is given: small pictures, from as little decoding as will do."""

from itertools import pairwise

import av
import numpy as np
import pytest
from PIL import Image

from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.video import decoder, frames
from tbsg_runtime.io.video.frames import Frames
from tests.videos import read_number, write_numbered, write_scenes

SECONDS = TimeBase(step_s=1)


def pictures(video, size=(48, 24), first_row=0):
    """A picture for each row, and how many of them would be embedded."""
    batches = list(video.pictures(SECONDS, size, 3, "Reading", first_row))
    pixels = np.concatenate([batch.pixels for batch in batches])
    assert max(len(batch.pixels) for batch in batches) <= 3
    return pixels[np.concatenate([batch.rows for batch in batches])], len(pixels)


def scene(seed=0):
    coarse = np.random.default_rng(seed).integers(256, size=(45, 80, 3), dtype=np.uint8)
    return np.array(Image.fromarray(coarse).resize((640, 360), Image.Resampling.BICUBIC))


def test_pictures_are_squashed_as_pillow_does_it(tmp_path):
    picture = scene()
    picture[::2] //= 2  # Without antialiasing, these lines would show as bands.
    video = Frames(write_numbered(tmp_path / "a.mp4", [0], picture=lambda _: picture, options={"crf": "5"}))
    expected = np.asarray(video.at(0).resize((224, 100), Image.Resampling.BICUBIC), int)
    assert np.abs(pictures(video, (224, 100))[0][0] - expected).mean() < 1.5


def test_a_still_scene_is_embedded_once_and_a_small_thing_is_not_missed(tmp_path):
    background = scene() // 2

    def picture(number):
        shown = background.copy()
        if number in (3, 4):
            shown[100:105, 50 * number : 50 * number + 5] += 80
        return shown

    path = write_numbered(tmp_path / "a.mp4", range(8), rate=1, picture=picture, options={"crf": "18"})
    found, embedded = pictures(Frames(path), (224, 224))
    assert embedded == 4 and [np.array_equal(*pair) for pair in pairwise(found)] == [
        1,
        1,
        0,
        0,
        0,
        1,
        1,
    ]


@pytest.mark.parametrize("suffix", [".mp4", ".ts"])
def test_few_frames_are_decoded_and_the_rows_are_exact(tmp_path, suffix):
    path = write_numbered(tmp_path / f"a{suffix}", range(300), rate=30, options={"g": "45", "b_strategy": "0"})
    video = Frames(path)
    assert list(map(read_number, pictures(video)[0])) == list(range(0, 300, 30))
    assert video.duration_s == pytest.approx(10)
    times_s = [at_s for at_s, _ in decoder.Pass(path, video.clock, 0, lambda *_: False)]
    assert len(times_s) < 180 and np.diff(times_s).max() < 0.34


def test_reading_goes_on_from_any_row_with_the_same_pictures_and_cuts(tmp_path):
    video = Frames(write_scenes(tmp_path / "a.mp4"))
    whole, _ = pictures(video)
    assert video.cuts_s == (2, 4, 6, 8, 10)
    assert np.abs(pictures(video, first_row=5)[0].astype(int) - whole[5:]).max() < 8
    assert video.cuts_s == (6, 8, 10) and video.duration_s == pytest.approx(12, abs=0.2)
    assert not list(video.pictures(SECONDS, (8, 8), 3, "Reading", 12))


@pytest.fixture
def device(monkeypatch):
    """It decodes in software. Returns the real way to decode a packet."""
    real_open = decoder.open_video
    monkeypatch.setattr(frames, "HARDWARE_PIXELS", 0)
    monkeypatch.setattr(frames, "hardware", lambda: "a device")
    monkeypatch.setattr(decoder, "open_video", lambda path, _: real_open(path))
    return decoder.Pass._decode


def test_a_device_that_loses_the_colour_tags_is_not_used(tmp_path, monkeypatch, device):
    def decode(self, *arguments):
        for frame in (found := device(self, *arguments)):
            frame.colorspace = 2 if self._device else frame.colorspace
        return found

    video = Frames(write_numbered(tmp_path / "a.mp4", range(30), colorspace=1))
    expected, _ = pictures(video)
    monkeypatch.setattr(decoder.Pass, "_decode", decode)
    assert np.array_equal(pictures(video)[0], expected)


@pytest.mark.parametrize("good_packets", [0, 37])
def test_software_takes_over_from_a_device_that_fails(tmp_path, monkeypatch, device, good_packets):
    left = [good_packets]

    def decode(self, *arguments):
        left[0] -= bool(self._device)
        if self._device and left[0] < 0:
            raise av.error.ExternalError(1, "the device is lost")
        return device(self, *arguments)

    monkeypatch.setattr(decoder.Pass, "_decode", decode)
    found, _ = pictures(Frames(write_numbered(tmp_path / "a.mp4", range(80))))
    assert left == [-1] and list(map(read_number, found)) == list(range(0, 80, 10))
