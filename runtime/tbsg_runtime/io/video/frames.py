"""Frames of a video file, upright and on a uniform clock of presentation times."""

import math
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import count, islice
from pathlib import Path
from typing import TypeVar

import av
from PIL import Image

from tbsg_runtime.base.console import progress
from tbsg_runtime.base.errors import TbsgError, reading
from tbsg_runtime.base.limits import MAX_ROWS
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.video.container import check_pixels, open_video, picture_stream
from tbsg_runtime.io.video.kinds import SUFFIXES, is_video

__all__ = ["SUFFIXES", "Frames", "is_video"]

ROUNDING_S = 0.002  # Matroska and WebM store times in whole milliseconds
Item = TypeVar("Item")


def upright(frame: av.VideoFrame, pixel_aspect: float = 1.0) -> Image.Image:
    """The frame as a player shows it. Phones store their pictures sideways, with a note to turn them."""
    image = Image.fromarray(frame.to_ndarray(format="rgb24", width=max(1, round(frame.width * pixel_aspect))))
    return image.rotate(frame.rotation, expand=True) if frame.rotation else image


class Frames:
    """The frame on screen at each tick of a clock. Time 0 is where a player starts, whatever the file's first stamp.

    It streams, so memory does not grow with the video. `duration_s` is exact once the last frame has been read.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        self.cuts_s: tuple[float, ...] | None = None  # known once `on_clock` has run to the end
        with reading(path, "a video"), open_video(path) as container:
            stream = picture_stream(container)
            self.start_s = (container.start_time or 0) / av.time_base
            self.duration_s = (container.duration or 0) / av.time_base
            self.rate = float(stream.average_rate or stream.guessed_rate or 25)
            self.pixel_aspect = float(stream.sample_aspect_ratio or 1)
            # Other containers only guess their length. Matroska's may count from 0 and not from its first stamp.
            is_stated = any(name in container.format.name for name in ("mp4", "matroska"))
            self._promised_s = (self.duration_s - max(self.start_s, 0)) * is_stated

    def timed(self, from_s: float = 0.0) -> Iterator[tuple[float, av.VideoFrame]]:
        """Every frame with its time, starting at or before `from_s`."""
        back_s = 0.0
        while True:  # A container with no index can land past the time that it was asked for.
            seek_s = max(0.0, from_s - back_s)
            frames = self._decoded(seek_s)
            first = next(frames, None)
            if first and (first[0] <= from_s + ROUNDING_S or not seek_s):
                yield first
                yield from frames
                return
            if not seek_s:
                raise TbsgError(f"{self.path} cannot be read as a video: it has no frames.")
            back_s = 2 * back_s + 2

    def _decoded(self, seek_s: float) -> Iterator[tuple[float, av.VideoFrame]]:
        with reading(self.path, "a video"), open_video(self.path) as container:
            stream = picture_stream(container)
            stream.codec_context.thread_type = "AUTO"
            if seek_s:
                container.seek(int((self.start_s + seek_s) * av.time_base))
            at_s, end_s, last_packet_s = -1 / self.rate, 0.0, 0.0
            for packet in container.demux():  # of every stream, since the sound may outlast the picture
                if packet.pts is not None and packet.time_base:
                    last_packet_s = max(
                        last_packet_s, float((packet.pts + (packet.duration or 0)) * packet.time_base) - self.start_s
                    )
                for frame in stream.decode(packet) if packet.stream and packet.stream.index == stream.index else ():
                    check_pixels(frame.width, frame.height, self.pixel_aspect)
                    at_s = (
                        at_s + 1 / self.rate
                        if frame.pts is None
                        else float(frame.pts * (stream.time_base or 0)) - self.start_s
                    )
                    end_s = at_s + (float((frame.duration or 0) * (stream.time_base or 0)) or 1 / self.rate)
                    yield at_s, frame
            if not seek_s:
                if last_packet_s < 0.95 * self._promised_s - 2:
                    raise ValueError(
                        f"it stops at {last_packet_s:.1f} s of {self._promised_s:.1f} s, so it is cut short"
                    )
                self.duration_s = end_s

    def on_clock(self, time: TimeBase) -> Iterator[Image.Image]:
        ticks = (time.to_seconds(float(row)) for row in count())
        tick, shown, taken = next(ticks), None, 0
        for at_s, frame in self._then_the_end():
            image = None
            while shown is not None and (tick + ROUNDING_S < at_s or (frame is None and not taken)):
                image = image or upright(shown, self.pixel_aspect)
                yield image
                tick, taken = next(ticks), taken + 1
                with reading(self.path, "a video"):
                    if max(taken, at_s / time.step_s) > MAX_ROWS:
                        raise ValueError(f"it would give more than {MAX_ROWS:,} rows")
            shown = frame

    def _then_the_end(self) -> Iterator[tuple[float, av.VideoFrame | None]]:
        yield from self.timed()
        yield self.duration_s, None

    def at(self, time_s: float) -> Image.Image:
        """The frame on screen at one time."""
        shown = None
        for at_s, frame in self.timed(time_s):
            if shown is not None and at_s > time_s + ROUNDING_S:
                break
            shown = frame
        assert shown is not None
        return upright(shown, self.pixel_aspect)

    def batches(
        self, time: TimeBase, prepare: Callable[[Image.Image], Item], size: int, task: str
    ) -> Iterator[list[Item]]:
        """Prepared frames, a batch at a time. The next batch is decoded on another thread while this one is used."""
        expected = math.ceil(self.duration_s / time.step_s / size)
        return progress(_read_ahead(map(prepare, self.on_clock(time)), size), f"{task} {self.path.name}", expected)


def _read_ahead(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    source = iter(items)

    def take() -> list[Item]:
        return list(islice(source, size))

    with ThreadPoolExecutor(1) as pool:
        pending = pool.submit(take)
        while batch := pending.result():
            pending = pool.submit(take)
            yield batch
