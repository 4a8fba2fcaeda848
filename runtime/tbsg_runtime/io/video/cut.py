"""Cut a moment out of a video. It is encoded afresh, so it starts on its own frame and not at a key frame."""

import heapq
import math
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import av
from av.container import OutputContainer

from tbsg_runtime.base.errors import TbsgError, describe, naming
from tbsg_runtime.io.storage import atomic_file
from tbsg_runtime.io.video import sound
from tbsg_runtime.io.video.clock import ROUNDING_S
from tbsg_runtime.io.video.colour import BT709
from tbsg_runtime.io.video.decoder import Shown
from tbsg_runtime.io.video.frames import KIND, Frames
from tbsg_runtime.io.video.picture import TICK, UNSPECIFIED, Converter, deinterlaced


@dataclass(frozen=True)
class Quality:
    preset: str  # x264's
    crf: int
    most_pixels: float = math.inf
    tune: str | None = None

    @property
    def options(self) -> dict[str, str]:
        tune = {"tune": self.tune} if self.tune else {}
        return {"preset": self.preset, "crf": str(self.crf), "bf": "0", **tune}  # Reordering blurs an MP4's length.


TO_KEEP = Quality("veryfast", 20)


def cut(frames: Frames, start_s: float, end_s: float, target: Path) -> None:
    """Write an MP4 that every player opens."""
    with atomic_file(target) as scratch:
        try:
            with av.open(str(scratch), "w", format="mp4", options={"movflags": "faststart"}) as output:
                for _ in encode(frames, start_s, end_s, output, TO_KEEP):
                    pass
        except av.FFmpegError as error:
            if isinstance(error, OSError):
                raise
            raise TbsgError(f"{target} could not be encoded: {describe(error)}.") from error


def encode(frames: Frames, start_s: float, end_s: float, output: OutputContainer, quality: Quality) -> Iterator[None]:
    """The span as upright H.264 and stereo AAC, stamped from 0, into any container. It yields after each frame."""
    pictures = _pictures(frames, start_s, end_s, quality.most_pixels)
    first = next(pictures)
    video = _video_stream(output, first[1], frames.rate, quality)
    with naming(frames.path, KIND):
        has_sound = sound.has_sound(frames.path)
    audio = output.add_stream("aac", rate=sound.RATE, layout=sound.LAYOUT) if has_sound else None
    pieces = _sound(frames, start_s, min(end_s, max(frames.duration_s, start_s) or end_s)) if audio else iter(())
    lengths: dict[int | None, int] = {}

    def write(found: list[av.Packet]) -> None:
        for packet in found:
            packet.duration = lengths.pop(packet.pts, packet.duration)  # x264 forgets them, and the last one counts.
            output.mux(packet)

    for _, frame in heapq.merge(chain([first], pictures), pieces, key=lambda each: each[0]):
        if isinstance(frame, av.VideoFrame):
            lengths[frame.pts] = frame.duration
            write(video.encode(frame))
        elif audio and isinstance(frame, av.AudioFrame):
            output.mux(audio.encode(frame))
        yield
    write(video.encode())
    if audio:
        output.mux(audio.encode())


def _sound(frames: Frames, start_s: float, end_s: float) -> Iterator[sound.Piece]:
    with naming(frames.path, KIND):
        yield from sound.sound(frames.path, frames.clock, start_s, end_s)


def _pictures(frames: Frames, start_s: float, end_s: float, most_pixels: float) -> Iterator[Shown]:
    """Each frame that is on screen in the span, ready to encode. All take the size of the first."""
    with naming(frames.path, KIND):
        timed = deinterlaced(frames.timed(start_s))
        shown_s, shown = start_s, next(timed)[1]
        upright = Converter(frames.pixel_aspect)(shown)
        scale = min(1.0, math.sqrt(most_pixels / (upright.width * upright.height)))
        size = (max(2, int(scale * upright.width) // 2 * 2), max(2, int(scale * upright.height) // 2 * 2))
        convert = Converter(frames.pixel_aspect, size, "yuv420p")
        while True:
            next_s, following = next(timed, (shown_s + 1 / frames.rate, None))
            is_last = following is None or next_s >= end_s - ROUNDING_S
            pts, until = round((shown_s - start_s) / TICK), round((min(next_s, end_s) - start_s) / TICK)
            if until > pts or is_last:
                frame = convert(shown)
                frame.pts, frame.duration, frame.time_base = pts, max(1, until - pts), TICK
                frame.pict_type = av.video.frame.PictureType.NONE  # The encoder would copy the source's.
                yield shown_s, frame
            if is_last or following is None:
                return
            shown_s, shown = next_s, following


def _video_stream(output: OutputContainer, first: av.VideoFrame, rate: float, quality: Quality) -> av.VideoStream:
    stream = output.add_stream("libx264", rate=max(1, round(rate)), options=quality.options)
    encoder = stream.codec_context
    encoder.width, encoder.height, encoder.pix_fmt, encoder.time_base = first.width, first.height, "yuv420p", TICK
    encoder.colorspace, encoder.color_range = first.colorspace, first.color_range
    encoder.color_primaries, encoder.color_trc = (
        BT709 if tag in (0, UNSPECIFIED) else tag for tag in (first.color_primaries, first.color_trc)
    )
    return stream
