"""One pass over a video's pictures: frames in order, each with its time. Damage costs only the frames that it hits."""

import math
import os
from collections import deque
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path

import av
from av.codec.hwaccel import HWAccel, HWDevice, hwdevices_available

from tbsg_runtime.base.errors import FileFault
from tbsg_runtime.io.video.clock import ROUNDING_S, Clock, seconds
from tbsg_runtime.io.video.container import Damage, check_pixels, open_video, packets, picture_stream
from tbsg_runtime.io.video.plan import Need, Wanted, plan

Shown = tuple[float, av.VideoFrame]
DEVICES = ("videotoolbox", "cuda", "d3d11va", "vaapi")
# A frame that is skipped takes a thread's turn too, so with FFmpeg's usual number the others would go one by one.
THREADS = min(16, 3 * (os.cpu_count() or 1))
PLACEHOLDER_BYTES = 20  # DivX and Xvid follow a key frame with an empty one, which is marked as a key frame too.
STRAYS = 3  # the most frames in a row whose stamps are mended


class HardwareFault(Exception):
    """The software decoder should take over."""


@cache
def hardware() -> HWAccel | None:
    """The first decoding device that PyAV was built for and that opens here."""
    for name in filter(hwdevices_available().__contains__, DEVICES):
        try:
            HWDevice(name)
        except av.FFmpegError:
            continue
        return HWAccel(name, allow_software_fallback=True)
    return None


class Pass:
    """Iterate once. With `wanted`, other frames come only if they had to be decoded, and at least three a second."""

    def __init__(
        self, path: Path, clock: Clock, from_s: float, wanted: Wanted | None = None, device: HWAccel | None = None
    ) -> None:
        self._path, self._clock, self._from_s, self._device = path, clock, from_s, device
        self._wanted = None if clock.in_decoding_order else wanted
        self.damage = Damage()
        self._tick_s = 0.0
        self._due_s = 0.0  # the latest time that went into the decoder
        self.frames = 0
        self.end_s = 0.0  # of the last frame
        self.read_s = 0.0  # of the last packet of any stream, since the sound may outlast the picture

    def __iter__(self) -> Iterator[Shown]:
        try:
            for at_s, frame in self._in_order(self._to_the_end()):
                self.frames += 1
                self.end_s = at_s + self._length_s(frame)
                yield at_s, frame
        except (FileFault, av.FFmpegError) as error:
            if self._device:
                raise HardwareFault from error
            raise

    def _to_the_end(self) -> Iterator[Shown]:
        """A damaged packet among the last makes PyAV drop the frames that other threads hold. One thread gets them."""
        last_s = -math.inf
        for at_s, frame in self._decoded(self._from_s, "AUTO"):
            last_s = max(last_s, at_s)
            yield at_s, frame
        if self._from_s <= last_s < self._due_s - ROUNDING_S:
            yield from (each for each in self._decoded(last_s, "SLICE") if each[0] > last_s)

    def _decoded(self, from_s: float, threads: str) -> Iterator[Shown]:
        with open_video(self._path, self._device) as container:
            stream = picture_stream(container)
            decoder, self._tick_s = stream.codec_context, float(stream.time_base)
            decoder.thread_type, decoder.thread_count = threads, 0 if self._device else THREADS
            aspect = float(stream.sample_aspect_ratio or 1)
            self._clock.seek(container, from_s)
            timed = self._clock.pictures(stream, self._of(stream, packets(container, self.damage), from_s <= 0))
            for at_s, frame in self._frames(decoder, plan(timed, decoder, from_s, self._wanted)):
                check_pixels(frame.width, frame.height, aspect)
                if frame.is_corrupt or frame.decode_error_flags:
                    self.damage.add(at_s)
                yield at_s, frame

    def _of(self, stream: av.VideoStream, found: Iterable[av.Packet], has_begun: bool) -> Iterator[av.Packet]:
        """The picture's packets. A seek can land between key frames, and then they begin at the next."""
        for packet in found:
            if packet.pts is not None and packet.time_base:
                end_s = seconds(packet, packet.pts + (packet.duration or 0)) - self._clock.start_s
                self.read_s = max(self.read_s, end_s)
            if packet.stream_index == stream.index:
                if packet.size < PLACEHOLDER_BYTES and stream.codec_context.name == "mpeg4":
                    packet.is_keyframe = False
                is_placed = self._clock.is_counted or packet.pts is not None or packet.dts is not None
                if has_begun := has_begun or (packet.is_keyframe and is_placed):
                    yield packet

    def _frames(self, decoder: av.VideoCodecContext, steps: Iterable[tuple[float, av.Packet, Need]]) -> Iterator[Shown]:
        """Times go through the decoder as stamps, in microseconds."""
        by_order = self._clock.in_decoding_order
        waiting: deque[int] = deque()  # A decoder gives each frame out a fixed number of packets late.
        at_s = 0.0

        def timed(frame: av.VideoFrame) -> Shown:
            stamp = frame.dts if by_order else frame.pts
            if stamp is None and waiting:
                stamp = waiting.popleft()
            return at_s if stamp is None else stamp / 1e6, frame

        for at_s, packet, need in steps:
            packet.pts = packet.dts = round(at_s * 1e6)
            self._due_s = self._due_s if packet.is_discard else max(self._due_s, at_s)
            if by_order:
                waiting.append(packet.pts)
                packet.dts = waiting.popleft() if len(waiting) > decoder.reorder_depth else None
            decoder.skip_frame = "DEFAULT" if need is Need.FRAME else "NONREF"
            yield from map(timed, self._decode(decoder, packet, at_s))
        yield from map(timed, self._decode(decoder, None, at_s))

    def _decode(self, decoder: av.VideoCodecContext, packet: av.Packet | None, at_s: float) -> list[av.VideoFrame]:
        try:
            return decoder.decode(packet)
        except av.FFmpegError as error:
            if self._device or isinstance(error, MemoryError):
                raise
            self.damage.add(at_s)
            return []

    def _length_s(self, frame: av.VideoFrame) -> float:
        return frame.duration * self._tick_s if frame.duration > 0 else 1 / self._clock.rate

    def _in_order(self, frames: Iterator[Shown]) -> Iterator[Shown]:
        """Frames leave a decoder in the order of showing, so a stamp that breaks that order is a stray."""
        ahead: deque[Shown] = deque()
        last_s, mended = -math.inf, 0
        while True:
            while len(ahead) <= STRAYS and (found := next(frames, None)):
                ahead.append(found)
            if not ahead:
                return
            at_s, frame = ahead.popleft()
            later_s = [each_s for each_s, _ in ahead if each_s > last_s]
            step_s = min(self._length_s(frame), 1 / self._clock.rate)
            if later_s:
                is_late = at_s > max(later_s[-1], min(later_s) + ROUNDING_S)
            else:
                is_late = not ahead and last_s > 0 and self._clock.is_stray_end(last_s, at_s)
            if is_late or at_s <= last_s:
                if (mended := mended + 1) > STRAYS and not is_late:
                    self.damage.add(last_s)
                    continue
                next_s = min(later_s, default=math.inf)
                at_s = min(last_s + step_s, (last_s + next_s) / 2) if last_s > -math.inf else next_s - step_s
            else:
                mended = 0
            yield (last_s := at_s), frame
