"""Cut a moment out of a video. It is encoded afresh, so it starts on its own frame and not at a key frame."""

from fractions import Fraction
from pathlib import Path
from typing import Any

import av

from tbsg_runtime.base.errors import reading
from tbsg_runtime.io.storage import atomic_file
from tbsg_runtime.io.video.frames import ROUNDING_S, Frames, open_video, upright

TICK = Fraction(1, 90000)


def cut(frames: Frames, start_s: float, end_s: float, target: Path) -> None:
    """Write H.264 and AAC in an MP4, upright, which every player opens."""
    first = frames.at(start_s)
    size = (max(2, first.width // 2 * 2), max(2, first.height // 2 * 2))
    with (
        reading(frames.path, "a video"),
        open_video(frames.path) as source,
        atomic_file(target) as scratch,
        av.open(str(scratch), "w", format="mp4") as output,
    ):
        video = output.add_stream(
            "libx264", rate=max(1, round(frames.rate)), options={"preset": "veryfast", "crf": "20"}
        )
        encoder = video.codec_context
        encoder.width, encoder.height, encoder.pix_fmt, encoder.time_base = *size, "yuv420p", TICK
        sound = output.add_stream("aac", rate=48000, layout="stereo") if source.streams.audio else None

        def write(image: Any, at_s: float) -> None:
            fitted = image if image.size == first.size else image.resize(first.size)  # A stream can change size.
            frame = av.VideoFrame.from_image(fitted.crop((0, 0, *size)))
            frame.pts, frame.time_base = round((at_s - start_s) / TICK), TICK
            output.mux(video.encode(frame))

        write(first, start_s)
        last_s = start_s
        for at_s, frame in frames.timed(start_s):
            if at_s >= end_s:
                break
            if at_s > last_s + ROUNDING_S:
                write(upright(frame, frames.pixel_aspect), last_s := at_s)
        output.mux(video.encode())
        if sound:
            source.seek(int((frames.start_s + start_s) * av.time_base))
            for samples in source.decode(audio=0):
                if (at_s := (samples.time or 0) - frames.start_s) >= end_s:
                    break
                if at_s >= start_s:
                    samples.pts = None
                    output.mux(sound.encode(samples))
            output.mux(sound.encode())
