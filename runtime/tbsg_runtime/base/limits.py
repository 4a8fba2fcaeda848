"""Sizes past which input is refused. Each is well above real use."""

from tbsg_runtime.base.errors import FileFault

MAX_ROWS = 500_000  # 23 hours at six rows a second
MAX_FEATURE_BYTES = 8 << 30
MAX_TEXT_BYTES = 256 << 20  # of annotations, durations or predictions; the largest public sets have 10 MB
MAX_SUBTITLE_BYTES = 64 << 20  # a film has 100 kB, and one with drawings or fonts in it tens of MB
MAX_WORKBOOK_BYTES = 64 << 20  # unpacked; about 200,000 annotations
MAX_WORKBOOK_CELLS = 5_000_000  # counting the empty ones before each that is filled
MAX_LABELS = 4096  # the constructor gives a label 12 bits
MAX_FRAMES_PER_CLIP = 64
MAX_QUERY_CHARACTERS = 2000
MAX_TOP_K = 1000

MAX_GRAPH_FRAMES = 2_500_000  # 23 hours at 30 frames a second
MAX_GRAPH_NODES = 20_000_000  # objects, and relations
MAX_NODE_WIDTH = 65_536  # STTran's widest feature has 2,048 columns
MAX_GRAPH_BYTES = 8 << 30  # of a scene graph, and of a file to import, unpacked
MAX_FRAME_PIXELS = 8192 * 8192  # twice 8K
MAX_PICTURE_BYTES = 128 << 20  # of a picture to search with
MAX_PICTURE_PIXELS = 2 * MAX_FRAME_PIXELS
MAX_RECORD_BYTES = 16 << 20  # of a config, run.json or manifest.json, which have tens of kB


def check_count(count: float, limit: int, what: str) -> None:
    """For use inside `naming`, which names the file."""
    if not count <= limit:
        raise FileFault(f"it has {count:,.0f} {what}, and the limit is {limit:,}")


def check_bytes(size: int, limit: int) -> None:
    check_count(size, limit, "bytes")
