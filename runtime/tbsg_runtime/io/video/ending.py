"""Whether a video has been written to its end, as far as can be told without decoding it."""

from pathlib import Path

from tbsg_runtime.base.errors import FileFault
from tbsg_runtime.io.video.container import open_video, picture_stream

END_BYTES = 512
SEGMENT = bytes.fromhex("18538067")  # Matroska's one element that holds all the others
TS_PACKET_BYTES = (188, 192, 204)


def has_its_end(path: Path) -> bool:
    """A copy may take all of its space first, and that reads as zeros until it is filled."""
    try:
        with path.open("rb") as file:
            head, size = file.read(END_BYTES), path.stat().st_size
            file.seek(max(0, size - END_BYTES))
            if not any(file.read()):
                return False
        with open_video(path) as container:
            picture_stream(container)
            if "mp4" in (name := container.format.name):
                lasts = [each.index_entries[-1] for each in container.streams if len(each.index_entries)]
                return all(last.pos + last.size <= size for last in lasts)
    except (FileFault, OSError):
        return False
    if name == "mpegts":
        return any(size % each == 0 for each in TS_PACKET_BYTES)
    return size >= _stated_bytes(head, name)


def _stated_bytes(head: bytes, kind: str) -> int:
    """0 where the file does not say, as when it was written as a stream."""
    if kind == "avi":
        return int.from_bytes(head[4:8], "little") % 0xFFFFFFFF
    before, _, after = head.partition(SEGMENT)
    if "matroska" not in kind or not after:
        return 0
    length = 9 - after[0].bit_length()  # of the number, whose first set bit only says that
    unknown = (1 << 7 * length) - 1
    return len(before) + len(SEGMENT) + length + (int.from_bytes(after[:length]) & unknown) % unknown
