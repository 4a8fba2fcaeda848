"""A small picture of a video at about some time, for as little decoding as will do."""

import io
from collections.abc import Iterator
from contextlib import suppress
from itertools import dropwhile, islice
from pathlib import Path

import av
from av.container import InputContainer

from tbsg_runtime.base.errors import naming
from tbsg_runtime.io.video.clock import ROUNDING_S, Clock
from tbsg_runtime.io.video.container import Damage, open_video, packets, picture_stream
from tbsg_runtime.io.video.frames import KIND, Frames
from tbsg_runtime.io.video.picture import Converter, shown_size
from tbsg_runtime.io.video.plan import HEVC_LEAD, Timed

LONGEST_SIDE = 360
REORDERED = 16  # the most packets by which a frame comes after one that is shown later
FOR_THREADS = 4  # Fewer packets are decoded sooner than frame threads start.


def thumbnail(path: Path, at_s: float, slack_s: float = 0.0) -> bytes:
    """A JPEG of the frame on screen. With `slack_s`, of the one that costs least within so much of that time."""
    with naming(path, KIND):
        with open_video(path) as container:
            aspect, frame = float(picture_stream(container).sample_aspect_ratio or 1), None
            with suppress(av.FFmpegError):
                frame = _directly(container, Clock(path, container), at_s, slack_s)
        if frame is None:
            frame = next(Frames(path).timed(at_s))[1]
        width, height = shown_size(frame, aspect)
        scale, file = min(1, LONGEST_SIDE / max(width, height)), io.BytesIO()
        small = Converter(aspect, (max(1, round(scale * width)), max(1, round(scale * height))))(frame)
    small.to_image().save(file, "JPEG", quality=80)
    return file.getvalue()


def _directly(container: InputContainer, clock: Clock, at_s: float, slack_s: float) -> av.VideoFrame | None:
    """From one key frame to the frame that is wanted, and no further. None where a file needs more care."""
    stream = picture_stream(container)

    def from_key() -> Iterator[Timed]:
        clock.seek(container, max(at_s, ROUNDING_S))
        return dropwhile(lambda x: not x[1].is_keyframe, clock.pictures(stream, packets(container, Damage(), stream)))

    if clock.in_decoding_order or not (times_s := _needed(from_key(), at_s, slack_s)):
        return None
    decoder, found, last = stream.codec_context, [], len(times_s) - 1
    decoder.thread_type = "AUTO" if len(times_s) >= FOR_THREADS else "SLICE"
    lead = HEVC_LEAD if decoder.codec.canonical_name == "hevc" else 1
    again = islice(dropwhile(lambda x: x[0] < times_s[0] or not x[1].is_keyframe, from_key()), len(times_s))
    for place, (shown_s, packet) in enumerate(again):
        if shown_s != times_s[place]:  # The file cannot seek.
            return None
        packet.pts = place
        decoder.skip_frame = "DEFAULT" if place > last - lead else "NONREF"
        found += [frame for frame in decoder.decode(packet) if frame.pts == last]
    return next((x for x in (*found, *decoder.decode(None)) if x.pts == last and not x.is_corrupt), None)


def _needed(timed: Iterator[Timed], at_s: float, slack_s: float) -> list[float]:
    """The times of the packets to decode. The last is the frame to show."""
    times_s, key, late = list[float](), 0, 0
    for place, (shown_s, packet) in enumerate(timed):
        if packet.is_keyframe and slack_s and abs(shown_s - at_s) <= slack_s:
            return [shown_s]
        if packet.is_keyframe and shown_s <= at_s + ROUNDING_S:
            key = place
        times_s.append(shown_s)
        if (late := late + (shown_s > at_s + slack_s)) > REORDERED:
            break
    earlier = [place for place in range(key, len(times_s)) if times_s[place] <= at_s - slack_s + ROUNDING_S]
    if not earlier or earlier[0] != key:
        return []
    return times_s[key : max(earlier, key=times_s.__getitem__) + 1]
