"""Open a video file, and choose the tracks that a player would."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

import av
from av.codec.hwaccel import HWAccel
from av.container import InputContainer
from av.stream import Disposition, Stream

from tbsg_runtime.base.errors import FileFault, parsing
from tbsg_runtime.base.limits import MAX_FRAME_PIXELS, check_count

PLAYLISTS = ("concat", "dash", "hls", "imf")
NOT_FOOTAGE = ("image2", "ico", "fits", "tty", "bin", "xbin", "adf", "idf")  # stills, and text that FFmpeg draws
STILLS = Disposition.still_image | Disposition.timed_thumbnails
DECODER_OPTIONS = {"max_pixels": str(MAX_FRAME_PIXELS)}  # Opening a file decodes a frame, and sizes can change later.
RETRIES = 100  # after a demuxer's error


@dataclass
class Damage:
    """What one pass over a file could not read."""

    frames: int = 0
    first_s: float | None = None

    def add(self, at_s: float | None = None) -> None:
        self.frames += 1
        self.first_s = at_s if self.first_s is None else self.first_s


def open_video(path: Path, hardware: HWAccel | None = None, **options: str) -> InputContainer:
    # A file can be a playlist under any name. Only local files may be opened for it, never the network.
    options |= {"protocol_whitelist": "file", **DECODER_OPTIONS}
    with parsing():
        container = av.open(str(path.absolute()), options=options, hwaccel=hardware)
    if container.format.name in PLAYLISTS:  # Uploaded, it would show what is in other files.
        container.close()
        raise FileFault("it is a playlist of other files")
    return container


def picture_stream(container: InputContainer) -> av.VideoStream:
    """A track that moves before a still, then the default one, then the first. FFmpeg also lists cover art as one."""
    streams = [each for each in container.streams.video if not each.disposition & Disposition.attached_pic]
    if not streams:
        raise FileFault("it has no video stream")
    if not (streams := [each for each in streams if each.codec_context]):
        raise FileFault("PyAV has no decoder for its codec")
    stream = min(streams, key=lambda each: (not each.codec_context.width, _is_still(each), not _is_default(each)))
    decoder = stream.codec_context
    if not decoder.width * decoder.height:
        raise FileFault(f"its frames have no size, or more than the limit of {MAX_FRAME_PIXELS:,} pixels")
    check_pixels(decoder.width, decoder.height, float(stream.sample_aspect_ratio or 1))
    decoder.options = dict(DECODER_OPTIONS)
    return stream


def sound_stream(container: InputContainer) -> av.AudioStream | None:
    """Of the tracks that can be decoded, the default one or else the first."""
    streams = [each for each in container.streams.audio if each.codec_context]
    return min(streams, key=lambda each: (not each.codec_context.sample_rate, not _is_default(each)), default=None)


def _is_default(stream: Stream) -> bool:
    return bool(stream.disposition & Disposition.default)


def _is_still(stream: av.VideoStream) -> bool:
    """Matroska gives no count of frames, but its writers note each track's length."""
    return (
        bool(stream.disposition & STILLS) or stream.frames == 1 or stream.metadata.get("DURATION", "1") < "00:00:00.2"
    )


def check_pixels(width: int, height: int, pixel_aspect: float) -> None:
    check_count(width * height * max(1, pixel_aspect), MAX_FRAME_PIXELS, "pixels in a frame")


def packets(container: InputContainer, damage: Damage, *streams: Stream) -> Iterator[av.Packet]:
    """The packets of these streams, or of all. It reads on past bytes that make no sense."""
    failures = 0
    while failures < RETRIES:
        try:
            for packet in container.demux(*streams):
                if packet.size:
                    failures = 0
                    yield packet
            return
        except av.FFmpegError as error:
            if isinstance(error, OSError):  # A failing or unplugged disk must not pass for a shorter video.
                raise
            if not failures:
                damage.add()
            failures += 1


def moves(path: Path) -> bool:
    """Whether two frames can be decoded. FFmpeg takes some noise for video until it has to decode it."""
    try:
        with open_video(path, formatprobesize="32768") as container:
            if container.format.name in NOT_FOOTAGE or container.format.name.endswith("_pipe"):
                return False
            first = islice(container.demux(picture_stream(container)), 600)
            return len(list(islice((frame for packet in first for frame in packet.decode()), 2))) == 2
    except (FileFault, av.FFmpegError):
        return False
