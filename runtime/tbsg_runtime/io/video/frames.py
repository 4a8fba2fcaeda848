"""Frames of a video file as a player shows them, at one time or at each tick of a uniform clock."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import batched, chain
from pathlib import Path
from threading import Lock
from typing import NamedTuple

import av
import numpy as np
from av.codec.hwaccel import HWAccel
from av.video.reformatter import VideoReformatter
from PIL import Image

from tbsg_runtime.base.console import log, progress
from tbsg_runtime.base.errors import FileFault, naming
from tbsg_runtime.base.limits import MAX_ROWS
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.video import cuts
from tbsg_runtime.io.video.changes import Batch, changed_only
from tbsg_runtime.io.video.clock import ROUNDING_S, Clock
from tbsg_runtime.io.video.container import open_video, picture_stream
from tbsg_runtime.io.video.decoder import HardwareFault, Pass, Shown, hardware
from tbsg_runtime.io.video.picture import PLAIN, Converter, Size
from tbsg_runtime.io.video.plan import Wanted

KIND = "a video"
HARDWARE_PIXELS = 1280 * 720  # Smaller frames are decoded sooner than a device is set up.
CUT_STEP_S = 0.09  # The cut detector needs no more frames than this gives.
SLIVER_S = 0.015  # So little at the end is only sound that began before the picture, and gets no row.
_DETECTING = Lock()


class Tap(NamedTuple):
    """A second reader of one decoding pass. `take` is given the whole frame, squashed, at each tick of its clock."""

    time: TimeBase
    size: Size
    take: Callable[[np.ndarray], None]


class Frames:
    """It streams, so memory does not grow with the video.

    `duration_s` is exact, and `cuts_s` is known, once a clock has run to the end.
    """

    def __init__(self, path: Path, tap: Tap | None = None) -> None:
        self.path, self._tap = path, tap
        self.cuts_s: tuple[float, ...] | None = None
        self._detector = cuts.CutDetector()
        with naming(path, KIND), open_video(path) as container:
            stream = picture_stream(container)
            self.pixel_aspect = float(stream.sample_aspect_ratio or 1)
            self.pixels = stream.codec_context.width * stream.codec_context.height
            self.clock = Clock(path, container)
        self.rate, self.duration_s = self.clock.rate, self.clock.stated_s

    def timed(self, from_s: float = 0.0) -> Iterator[Shown]:
        """Every frame as it was decoded, with its time, from the one that is on screen at `from_s`."""
        with naming(self.path, KIND):
            frames = self._decoded(from_s, lambda _, until_s: until_s > from_s)
            shown = next(frames)
            for following in frames:
                if following[0] > from_s + ROUNDING_S:
                    yield shown
                shown = following
            yield shown

    def at(self, time_s: float) -> Image.Image:
        """The frame on screen at one time."""
        with naming(self.path, KIND):
            return Converter(self.pixel_aspect)(next(self.timed(time_s))[1]).to_image()

    def on_clock(self, time: TimeBase) -> Iterator[Image.Image]:
        """The frame on screen at each tick, rounded as by the tools that made most features. CLIP can tell."""
        convert = Converter(self.pixel_aspect, flags=PLAIN)
        return self._ticks(time, 0, lambda frame: convert(frame).to_image())

    def batches[Item](
        self, time: TimeBase, prepare: Callable[[Image.Image], Item], size: int, task: str
    ) -> Iterator[list[Item]]:
        """Prepared frames of full size, a batch at a time. The next batch is decoded while this one is used."""
        prepared = map(prepare, self.on_clock(time))
        expected = math.ceil(self.duration_s / time.step_s / size)
        return progress(_read_ahead(map(list, batched(prepared, size))), self._named(task), expected)

    def pictures(self, time: TimeBase, size: Size, most: int, task: str, first_row: int = 0) -> Iterator[Batch]:
        """Whole frames squashed to `size`, up to `most` at a time, less those that have not changed.

        The next batch is decoded while this one is used. After `first_row`, `cuts_s` has only those after it.
        """
        convert = Converter(self.pixel_aspect, size)
        batches = _read_ahead(
            changed_only(self._ticks(time, first_row, lambda frame: convert(frame).to_ndarray()), most)
        )
        expected = math.ceil(self.duration_s / time.step_s) - first_row
        each_row = (None if row else batch for batch in batches for row in range(len(batch.rows)))
        return (batch for batch in progress(each_row, self._named(task), max(1, expected)) if batch)

    def cuts_so_far(self) -> tuple[float, ...]:
        """To store with unfinished rows. It may run ahead of the batches that have been given out."""
        with _DETECTING:
            return self._detector.cuts_s()

    def _named(self, task: str) -> str:
        return f"{task} {self.path.name}"

    def _ticks[Item](self, time: TimeBase, first_row: int, convert: Callable[[av.VideoFrame], Item]) -> Iterator[Item]:
        def rows_before(at_s: float, clock: TimeBase) -> int:
            return max(first_row, math.ceil(clock.to_rows(at_s - ROUNDING_S)))

        def rows_due(at_s: float, clock: TimeBase) -> int:
            rows = (
                rows_before(at_s, clock) if at_s < math.inf else max(1, rows_before(self.duration_s - SLIVER_S, clock))
            )
            if rows > MAX_ROWS:
                raise FileFault(f"it would give more than {MAX_ROWS:,} rows")
            return rows

        def wanted(at_s: float, until_s: float) -> bool:
            return any(rows_before(until_s, clock) > rows_before(at_s, clock) for clock in clocks)

        tap, from_s = self._tap, time.to_seconds(float(first_row)) if first_row else 0.0
        assert not (tap and first_row)
        clocks, squash = [time, tap.time] if tap else [time], Converter(self.pixel_aspect, tap.size if tap else None)
        with naming(self.path, KIND):
            frames = self._watched(self._fastest(from_s, wanted))
            row, tapped, shown = first_row, 0, next(frames)[1]
            for at_s, frame in chain(frames, [(math.inf, shown)]):
                if tap and (due := rows_due(at_s, tap.time) - tapped) > 0:
                    for picture in [squash(shown).to_ndarray()] * due:
                        tap.take(picture)
                    tapped += due
                if (until := rows_due(at_s, time)) > row:
                    yield from [convert(shown)] * (until - row)
                row, shown = max(row, until), frame
        self.cuts_s = tuple(cut_s for cut_s in self.cuts_so_far() if cut_s > from_s)

    def _watched(self, frames: Iterable[Shown]) -> Iterator[Shown]:
        """Finds the cuts on the way. Picking pixels before averaging them makes a thumbnail cheap."""
        self._detector = cuts.CutDetector()
        pick, average, last_s = VideoReformatter(), VideoReformatter(), -math.inf
        for at_s, frame in frames:
            if at_s >= last_s + CUT_STEP_S:
                picked = pick.reformat(frame, 4 * cuts.WIDTH, 4 * cuts.HEIGHT, interpolation="POINT", threads=1)
                small = average.reformat(picked, cuts.WIDTH, cuts.HEIGHT, "rgb24", interpolation="AREA", threads=1)
                with _DETECTING:
                    self._detector.add(last_s := at_s, small.to_ndarray())
            yield at_s, frame

    def _fastest(self, from_s: float, wanted: Wanted) -> Iterator[Shown]:
        """On a decoding device if there is one. Software goes on from wherever that fails."""
        last_s = -math.inf
        if self.pixels >= HARDWARE_PIXELS and (device := hardware()):
            try:
                for at_s, frame in self._decoded(from_s, wanted, device, checked=True):
                    if last_s == -math.inf and not self._agrees(at_s, frame):
                        raise HardwareFault
                    yield (last_s := at_s), frame
                return
            except HardwareFault:
                log.debug("Hardware decoding of %s failed, so software takes over.", self.path)
        frames = self._decoded(max(from_s, last_s), wanted, checked=True)
        yield from (each for each in frames if each[0] > last_s)

    def _agrees(self, at_s: float, frame: av.VideoFrame) -> bool:
        """A device must first give what software does, turned and coloured alike."""
        pair = frame, next(self.timed(at_s))[1]
        found, expected = (Converter(self.pixel_aspect, (32, 32))(each).to_ndarray().astype(int) for each in pair)
        tags = {(each.rotation, each.colorspace, each.color_trc, each.color_primaries) for each in pair}
        return len(tags) == 1 and abs(found - expected).mean() < 2

    def _decoded(
        self, from_s: float, wanted: Wanted, device: HWAccel | None = None, checked: bool = False
    ) -> Iterator[Shown]:
        """At least one frame, and the first is not after `from_s` unless it is the video's first."""
        back_s = 0.0
        while True:  # A container with no index can land past the time that it was asked for.
            seek_s = max(0.0, min(from_s, self.duration_s or from_s) - back_s)
            frames = iter(reading := Pass(self.path, self.clock, seek_s, wanted, device))
            first = next(frames, None)
            if first and (first[0] <= from_s + ROUNDING_S or not seek_s):
                break
            if not seek_s:
                raise HardwareFault if device else FileFault("it has no frames")
            back_s = 2 * back_s + 2
        yield first
        yield from frames
        if checked:
            self._judge(reading)

    def _judge(self, done: Pass) -> None:
        promised_s, damage = self.clock.promised_s, done.damage
        if done.read_s < 0.95 * promised_s - 2:
            raise FileFault(f"it stops at {done.read_s:.1f} s of {promised_s:.1f} s, so it is cut short")
        if damage.frames > done.frames:
            raise FileFault("most of its frames are damaged")
        if self.clock.is_length_known and max(done.read_s, done.end_s) < self.clock.stated_s - 2:
            damage.add(done.end_s)
        if damage.frames:
            place = "" if damage.first_s is None else f", first at about {max(0, damage.first_s):.1f} s"
            log.warning("%s is damaged%s. What can be decoded of it is used.", self.path, place)
        self.duration_s = done.end_s


def _read_ahead[Item](items: Iterator[Item]) -> Iterator[Item]:
    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(next, items, None)
        while (item := pending.result()) is not None:
            pending = pool.submit(next, items, None)
            yield item
