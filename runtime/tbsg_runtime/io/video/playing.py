"""A video for a browser: as it is where that shows what was indexed, and otherwise converted as it is watched."""

from collections.abc import Generator
from pathlib import Path

import av
from av.container import InputContainer

from tbsg_runtime.base.errors import TbsgError, describe, naming
from tbsg_runtime.io.video.container import open_video, picture_stream, sound_stream
from tbsg_runtime.io.video.cut import Quality, encode
from tbsg_runtime.io.video.frames import KIND, Frames

# How browsers name the codecs that most of them have. Each is asked whether it does.
PICTURES = {"h264": "avc1.640028", "vp8": "vp8", "vp9": "vp09.00.10.08", "av1": "av01.0.08M.08"}
SOUNDS = {"aac": "mp4a.40.2", "mp3": "mp3", "opus": "opus", "vorbis": "vorbis"}
CONTAINERS = {".mp4": "mp4", ".m4v": "mp4", ".mov": "mp4", ".webm": "webm"}
SLACK_S = 0.1
TO_WATCH = Quality("ultrafast", 23, 1280 * 720, tune="zerolatency")
FRAGMENTS = {"movflags": "delay_moov+default_base_moof", "frag_duration": "250000", "flush_packets": "1"}


def browser_type(path: Path, duration_s: float) -> str | None:
    """The file's media type, if a browser that knows it keeps the same time as the index. It reads only the header."""
    with naming(path, KIND), open_video(path) as container:
        kind, picture, sound = CONTAINERS.get(path.suffix.lower()), picture_stream(container), sound_stream(container)
        decoder = picture.codec_context
        codecs = [PICTURES.get(decoder.codec.canonical_name)]
        codecs += [SOUNDS.get(sound.codec_context.codec.canonical_name)] if sound else []
        is_plain = decoder.pix_fmt in ("yuv420p", "yuvj420p") and decoder.field_order in (0, 1)  # not interlaced
        has_one_of_each = len(container.streams.video) == 1 and len(container.streams.audio) == bool(sound)
        if kind and kind in container.format.name and all(codecs) and is_plain and has_one_of_each:
            return (
                f'video/{kind}; codecs="{", ".join(map(str, codecs))}"' if _keeps_time(container, duration_s) else None
            )
        return None


def _keeps_time(container: InputContainer, duration_s: float) -> bool:
    """Browsers count from 0, and not from a first stamp that is late."""
    start_s, stated_s = ((value or 0) / av.time_base for value in (container.start_time, container.duration))
    return abs(start_s) < SLACK_S and abs(stated_s - duration_s) < 1


def converted_type(path: Path) -> str:
    with naming(path, KIND), open_video(path) as container:
        stream = sound_stream(container)
        sound = f", {SOUNDS['aac']}" if stream and stream.codec_context.sample_rate else ""
    return f'video/mp4; codecs="{PICTURES["h264"]}{sound}"'


class _Pipe:
    def __init__(self) -> None:
        self.waiting = bytearray()
        self.write = self.waiting.extend

    def drain(self) -> bytes:
        data = bytes(self.waiting)
        self.waiting.clear()
        return data


def converted(path: Path, start_s: float, end_s: float) -> Generator[bytes, None, None]:
    """The span as fragmented MP4, stamped from 0. Only as much is converted as is asked for."""
    pipe = _Pipe()
    try:
        with av.open(pipe, "w", format="mp4", options=FRAGMENTS) as output:
            for _ in encode(Frames(path), start_s, end_s, output, TO_WATCH):
                if pipe.waiting:
                    yield pipe.drain()
    except av.FFmpegError as error:
        raise TbsgError(f"{path} could not be converted: {describe(error)}.") from error
    yield pipe.drain()
