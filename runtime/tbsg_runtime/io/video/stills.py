"""Which frame a still was taken from, though it has been cropped, scaled and compressed since."""

import math
from collections.abc import Iterator, Sequence
from itertools import takewhile
from typing import NamedTuple

import numpy as np
from PIL import Image

from tbsg_runtime.io.video.frames import Frames
from tbsg_runtime.io.video.picture import Converter, Size, shown_size

FRAME_SIDE, STILL_SIDE = 192, 96  # the longest, in pixels, at which they are compared
COARSER = 4  # Every place and size of the crop is tried on frames that are so much smaller.
SCALES = np.geomspace(1, 0.35, 20)  # of the largest crop that fits
APART_S = 0.19  # between the frames that are compared
FITTED, STEPS = 4, 6  # frames on which a crop is made exact, and the steps that this takes
SAME_SCENE = 0.7  # a likeness from which the best crop is tried on every frame
FLAT = 2.0  # of 255: a deviation below this is noise


class Match(NamedTuple):
    likeness: float  # the correlation of their pixels
    at_s: float


def best_frame(still: Image.Image, frames: Frames, spans: Sequence[tuple[float, float]]) -> Match:
    """Among the frames of some spans, which are in order."""
    times_s, greys = zip(*_greys(frames, spans), strict=True)
    crop = _Crop(still := still.convert("L"))
    rough, boxes = _roughly(still, np.array([each.reduce(COARSER) for each in greys], np.float32))
    fitted = {at: crop.fitted(greys[at], COARSER * boxes[at]) for at in np.argsort(-rough)[:FITTED].tolist()}
    likeness, box = max(fitted.values(), key=lambda each: each[0])
    if likeness >= SAME_SCENE:  # Before a fixed camera, frames differ by less than rough crops do.
        for at in np.argsort([-crop.likeness(each, box) for each in greys])[:FITTED].tolist():
            fitted[at] = max(crop.fitted(greys[at], box), fitted.get(at, (-1, box)), key=lambda each: each[0])
    return max(Match(likeness, times_s[at]) for at, (likeness, _) in fitted.items())


def _greys(frames: Frames, spans: Sequence[tuple[float, float]]) -> Iterator[tuple[float, Image.Image]]:
    convert = None
    for start_s, end_s in spans:
        last_s = -math.inf
        for at_s, frame in takewhile(lambda x: x[0] <= end_s or last_s < 0, frames.timed(start_s)):  # noqa: B023
            if at_s >= last_s + APART_S:
                size = _within(shown_size(frame, frames.pixel_aspect), FRAME_SIDE, COARSER)
                convert = convert or Converter(frames.pixel_aspect, size)
                yield max(start_s, last_s := at_s), convert(frame).to_image().convert("L")


def _within(size: Size, side: float, multiple: int = 1) -> Size:
    width, height = (multiple * max(2, round(each * side / max(size) / multiple)) for each in size)
    return width, height


def _standard(pixels: np.ndarray) -> np.ndarray:
    return (pixels - pixels.mean()) / max(FLAT, float(pixels.std()))


def _roughly(still: Image.Image, greys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """greys [frames, height, width] -> each one's best correlation, and that crop's left, top, right and bottom"""
    count, height, width = greys.shape
    greys = greys - greys.mean(axis=(1, 2), keepdims=True)
    spectra, best, boxes = np.fft.rfft2(greys), np.full(count, -np.inf), np.zeros((count, 4))
    sums = np.pad(np.stack([greys, greys**2]), ((0, 0), (0, 0), (1, 0), (1, 0))).cumsum(2).cumsum(3)
    largest = max(still.size) * min(width / still.width, height / still.height)
    still = still.resize(_within(still.size, STILL_SIDE))
    for across, down in dict.fromkeys(_within(still.size, largest * scale) for scale in SCALES):
        across, down = min(across, width), min(down, height)
        pattern = _standard(np.asarray(still.resize((across, down)), np.float32))
        spectrum = np.fft.rfft2(pattern, (height, width)).conj()
        rows = np.fft.ifft(spectra * spectrum, axis=1)[:, : height - down + 1]
        products = np.fft.irfft(rows, width)[..., : width - across + 1] / pattern.size
        bands = sums[:, :, down:] - sums[:, :, :-down]
        mean, square = (bands[..., across:] - bands[..., :-across]) / pattern.size
        found = (products / np.sqrt(np.maximum(square - mean**2, FLAT**2))).reshape(count, -1)
        top, left = np.unravel_index(found.argmax(axis=1), products.shape[1:])
        better = found.max(axis=1) > best
        best[better] = found.max(axis=1)[better]
        boxes[better] = np.stack([left, top, left + across, top + down], axis=1)[better]
    return best, boxes


class _Crop:
    """Moves a crop's four edges until it shows what the still does, by Gauss-Newton steps."""

    def __init__(self, still: Image.Image) -> None:
        self._size = width, height = _within(still.size, STILL_SIDE)
        self._pattern = _standard(np.asarray(still.resize(self._size), np.float32))
        down, across = np.gradient(self._pattern)
        x, y = np.meshgrid((np.arange(width) + 0.5) / width, (np.arange(height) + 0.5) / height)
        by_edge = [width * across * (1 - x), height * down * (1 - y), width * across * x, height * down * y]
        self._step = np.linalg.pinv(np.reshape(by_edge, (4, -1)).T).astype(np.float32)

    def _cut(self, grey: Image.Image, box: np.ndarray) -> np.ndarray:
        left, top, right, bottom = box.tolist()
        return _standard(np.asarray(grey.resize(self._size, box=(left, top, right, bottom)), np.float32))

    def likeness(self, grey: Image.Image, box: np.ndarray) -> float:
        return float(np.mean(self._cut(grey, box) * self._pattern))

    def fitted(self, grey: Image.Image, box: np.ndarray) -> tuple[float, np.ndarray]:
        tried = []
        for _ in range(STEPS):
            tried.append((float(np.mean((cut := self._cut(grey, box)) * self._pattern)), box))
            moves = self._step @ (self._pattern - cut).ravel() * np.tile(box[2:] - box[:2], 2)
            box = (box + moves).clip(0, np.tile(grey.size, 2))
            if min(box[2:] - box[:2]) < 1:
                break
        return max(tried, key=lambda each: each[0])
