"""The time of each packet of a video, as a player counts it. Indexing, seeking and clips all go by this."""

import json
import math
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path

import av
import numpy as np
from av.container import InputContainer
from av.format import Flags
from av.stream import Stream

from tbsg_runtime.base.console import progress
from tbsg_runtime.io.storage import cache_folder, digest, write_bytes
from tbsg_runtime.io.video.container import Damage, open_video, packets, picture_stream, sound_stream

BREAK_S = 10.0  # In a broadcast stream, a longer gap in both picture and sound is a break in the stamps.
KEPT_FROM_BYTES = 32 << 20  # A smaller file is soon read through again.
ROUNDING_S = 0.002  # Matroska and WebM store times in whole milliseconds


@dataclass(frozen=True)
class _Joins:
    """Where a stream's stamps restart or jump, from one pass over its packets."""

    positions: list[int]  # the byte at which each unbroken part begins
    shifts_s: list[float]  # what makes each part follow on from the one before
    key_positions: list[int]
    keys_s: list[float]  # shifted
    end_s: float


class Clock:
    """Time 0 is where a player starts, whatever the first stamp. Joined recordings follow on with no gap.

    Containers with an index keep their stamps, gaps included. The others are read through once, to find their breaks.
    """

    def __init__(self, path: Path, container: InputContainer) -> None:
        stream, names, flags = picture_stream(container), container.format.name, Flags(container.format.flags & _KNOWN)
        self.start_s = (container.start_time or 0) / av.time_base
        self.stated_s = (container.duration or 0) / av.time_base
        self.is_counted = Flags.no_timestamps in flags  # a bare stream, whose frames follow at its rate
        self.rate = float((not self.is_counted and stream.average_rate) or stream.guessed_rate or 25)
        self._can_jump = Flags.ts_discont in flags
        self.in_decoding_order = self.is_counted or (names in ("avi", "asf") and stream.codec_context.has_b_frames)
        if not self.in_decoding_order:  # The file's start is taken from its first packet, whose stamp can be a stray.
            first = islice(packets(container, Damage(), stream), 5)
            first_s = [seconds(each, each.pts) for each in first if each.pts is not None and not each.is_discard]
            if len(first_s) == 5 and first_s[0] - 1 > max(first_s[1:]) and min(first_s) < self.start_s:
                self.start_s = min(first_s) - 1 / self.rate
        # Other containers only guess their length. Matroska's may count from 0 and not from its first stamp.
        self.promised_s = (self.stated_s - max(self.start_s, 0)) * any(name in names for name in ("mp4", "matroska"))
        self.is_length_known = names in ("avi", "asf", "flv", "mxf")  # but a recorder that was stopped leaves it wrong
        self._joins = None
        if self._can_jump or names == "flv":
            state = path.stat()
            self._joins = _kept_joins(path.absolute(), self._can_jump, state.st_size, state.st_mtime_ns)
        if self._joins:
            self.stated_s = self._joins.end_s - self.start_s

    def seek(self, container: InputContainer, time_s: float) -> None:
        """Go to about `time_s`, mostly to before it. A file that cannot seek is left at its start."""
        try:
            if time_s <= 0 or self.is_counted:
                return
            if not self._joins:
                stream = picture_stream(container)
                container.seek(math.floor((self.start_s + time_s) / float(stream.time_base)), stream=stream)
            elif (key := bisect_right(self._joins.keys_s, self.start_s + time_s) - 1) > 0:
                container.seek(self._joins.key_positions[key], unsupported_byte_offset=True)
        except av.FFmpegError:
            return

    def pictures(self, stream: av.VideoStream, found: Iterator[av.Packet]) -> Iterator[tuple[float, av.Packet]]:
        """Each packet with the time at which it is shown, in the order of decoding.

        Where the file has only that order, the time is that of the frame which the packet pushes out of the decoder.
        """
        next_s, position = 0.0, 0
        for packet in found:
            position = packet.pos or position
            stamp = packet.dts if self.in_decoding_order or packet.pts is None else packet.pts
            if stamp is None or self.is_counted:
                at_s = next_s
            else:
                at_s = seconds(packet, stamp) - self.start_s
                if self._joins:
                    at_s += self._joins.shifts_s[bisect_right(self._joins.positions, position) - 1]
            next_s = at_s + (float((packet.duration or 0) * stream.time_base) or 1 / self.rate)
            yield at_s, packet

    def is_stray_end(self, before_s: float, last_s: float) -> bool:
        """Whether the last frame's stamp is wrong. No frame follows that could show it."""
        if self._can_jump:
            return last_s - before_s > max(BREAK_S, 3 / self.rate)
        return before_s < self.promised_s and last_s > self.stated_s + 1

    def sound_s(self, stamp_s: float, position: int) -> float:
        """Sound lies a little before or after its picture in the file, so near a join it may be of either part."""
        if not (joins := self._joins):
            return stamp_s - self.start_s
        key = max(0, bisect_right(joins.key_positions, position) - 1)
        bounds = [*joins.keys_s[key : key + 2], joins.end_s]
        part = bisect_right(joins.positions, position) - 1
        nearby = [
            stamp_s + joins.shifts_s[each] for each in (part, part - 1, part + 1) if 0 <= each < len(joins.positions)
        ]
        return min(nearby, key=lambda at_s: max(0, bounds[0] - 1 - at_s, at_s - bounds[1] - 1)) - self.start_s


_KNOWN = (Flags.no_timestamps | Flags.ts_discont).value


def seconds(packet: av.Packet, stamp: int) -> float:
    return stamp * float(packet.time_base)


@lru_cache(maxsize=64)
def _kept_joins(path: Path, can_jump: bool, size: int, changed_ns: int) -> _Joins | None:
    """Kept on disk too, so that a video that has been indexed plays at once."""
    if size < KEPT_FROM_BYTES:
        return _find_joins(path, can_jump)
    kept = cache_folder() / "clocks" / f"{digest([str(path), size, changed_ns])}.json"
    with suppress(OSError, ValueError, TypeError):
        return (record := json.loads(kept.read_bytes())) and _Joins(**record)
    joins = _find_joins(path, can_jump)
    with suppress(OSError):
        write_bytes(kept, json.dumps(joins and asdict(joins)).encode())
    return joins


def _find_joins(path: Path, can_jump: bool) -> _Joins | None:
    """None if the stamps are unbroken."""
    rows: list[tuple[float, float, int, bool, float]] = []
    with open_video(path) as container:
        stream, sound = picture_stream(container), sound_stream(container)
        streams: list[Stream] = [stream, *filter(None, [sound])]
        position, sound_s, heard_s = 0, math.inf, 0.0
        for packet in progress(packets(container, Damage(), *streams), f"Checking the clock of {path.name}"):
            if packet.stream_index == stream.index:
                position = packet.pos or position
            if packet.dts is None:
                continue
            at_s = seconds(packet, packet.dts)
            if packet.stream_index == stream.index:
                shown_s = at_s if packet.pts is None else seconds(packet, packet.pts)
                rows.append((at_s, shown_s, position, packet.is_keyframe and packet.pos is not None, heard_s))
            else:
                heard_s += at_s - sound_s if 0 < at_s - sound_s < 1 else 0
                sound_s = at_s
    return _joins(np.array(rows), can_jump) if len(rows) > 2 else None


def _joins(rows: np.ndarray, can_jump: bool) -> _Joins | None:
    """There is a row for each picture packet. `heard_s` is how much sound has come before it."""
    stamps_s, shown_s, positions, keys, heard_s = rows.T
    before, after = stamps_s[:-2], stamps_s[2:]
    is_stray = (before <= after) & (after < before + BREAK_S) & ((stamps_s[1:-1] < before) | (stamps_s[1:-1] > after))
    stamps_s[1:-1] = np.where(is_stray, (before + after) / 2, stamps_s[1:-1])
    delays_s = shown_s - stamps_s  # MPEG-2 takes a frame's time from the next one's, which may be across a break.
    shown_s = np.where((delays_s < 0) | (delays_s > BREAK_S), stamps_s + np.median(delays_s), shown_s)
    steps_s = np.diff(stamps_s)
    step_s = float(np.median(steps_s))
    places = np.arange(len(steps_s))
    heard_near_s = heard_s[(places + 4).clip(max=len(steps_s))] - heard_s[(places - 3).clip(0)]
    jumps = can_jump & (steps_s > max(BREAK_S, 3 * step_s)) & (heard_near_s < steps_s / 2)
    if not len(firsts := np.flatnonzero((steps_s < -0.1) | jumps) + 1):
        return None
    shifts_s, starts, ends = [0.0], [0, *firsts], [*firsts, len(stamps_s)]
    for start, first, end in zip(starts, firsts, ends[1:], strict=False):  # Frames are shown up to 16 out of order.
        last_s, first_s = shown_s[max(start, first - 16) : first].max(), shown_s[first : min(end, first + 16)].min()
        shifts_s.append(shifts_s[-1] + float(last_s + step_s - first_s))
    shifted_s, keys = stamps_s + np.repeat(shifts_s, np.subtract(ends, starts)), keys > 0
    keys[0] = True
    end_s = float(shown_s[max(starts[-1], len(shown_s) - 16) :].max()) + shifts_s[-1] + step_s
    part_positions = [0, *positions[firsts].astype(int).tolist()]
    return _Joins(part_positions, shifts_s, positions[keys].astype(int).tolist(), shifted_s[keys].tolist(), end_s)
