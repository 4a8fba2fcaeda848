"""A decoded frame as a player shows it: upright, in square pixels and true colours, and free of combing."""

import math
import struct
from collections.abc import Iterable, Iterator
from contextlib import suppress
from fractions import Fraction
from itertools import groupby
from typing import Literal

import av
from av.filter import Graph
from av.filter.context import FilterContext

from tbsg_runtime.base.errors import parsing
from tbsg_runtime.io.video.colour import BT709, colour_table, needs_mapping

Size = tuple[int, int]  # width, height
Filter = tuple[str, str]  # a name and its options
BT601 = (5, 6)
UNSPECIFIED = 2
BICUBIC = "flags=bicubic+accurate_rnd+full_chroma_int:param0=0:param1=0.5"  # Pillow's kernel
PLAIN = "flags=bicubic"  # as PyAV and OpenCV convert a frame, with coarser colour and rounding
TICK = Fraction(1, 90000)


class Converter:
    """Converts and scales in one step. It follows a stream whose size or colours change on the way.

    `size` squashes the whole upright picture. `yuv420p` comes in limited range, and is tagged with its colours.
    """

    def __init__(
        self,
        pixel_aspect: float,
        size: Size | None = None,
        to: Literal["rgb24", "yuv420p"] = "rgb24",
        flags: str = BICUBIC,
    ) -> None:
        self._pixel_aspect, self._size, self._to, self._flags = pixel_aspect, size, to, flags
        self._graphs: dict[tuple[object, ...], Graph] = {}
        self._matrix: int | None = None  # of what comes out, which the first frame settles
        self._count = 0

    def __call__(self, frame: av.VideoFrame) -> av.VideoFrame:
        kind = (*_layout(frame), frame.color_trc, frame.color_primaries, frame.interlaced_frame, frame.rotation)
        if kind not in self._graphs:
            self._graphs = dict(list(self._graphs.items())[-1:]) | {kind: self._graph(frame)}  # Broadcasts alternate.
        frame.pts = self._count = self._count + 1
        with parsing():
            self._graphs[kind].vpush(frame, at=0)
            return self._graphs[kind].vpull()

    def _graph(self, frame: av.VideoFrame) -> Graph:
        is_sideways, turns = _turns(frame)
        if self._size:
            width, height = self._size[::-1] if is_sideways else self._size
        else:
            width, height = max(1, round(frame.width * self._pixel_aspect)), frame.height
        matrix = _matrix(frame)
        is_mapped = needs_mapping(frame.color_trc, frame.color_primaries)
        self._matrix = self._matrix or (matrix if matrix in BT601 and not is_mapped else BT709)
        out = f"out_color_matrix={self._matrix}:out_range=tv:" if self._to == "yuv420p" else ""
        scale = f"{width}:{height}:interl=0:in_color_matrix={matrix}:{self._flags}"
        field = [("field", "top")] * (frame.interlaced_frame and frame.height > 1)  # one instant of the two

        graph = _new_graph()
        last = _chain(graph, _source(graph, frame), field)
        if is_mapped:
            table = av.VideoFrame.from_ndarray(colour_table(frame.color_trc, frame.color_primaries), "rgb48le")
            last = _chain(graph, last, [("scale", scale), ("format", "rgb48le"), ("haldclut", "")])
            (tables := _source(graph, table)).link_to(last, 0, 1)
            last = _chain(graph, last, [("setparams", "color_primaries=bt709:color_trc=bt709")])
            scale = BICUBIC
        last = _chain(graph, last, [("scale", f"{scale}:{out}".rstrip(":")), ("format", self._to), *turns])
        _finish(graph, last)
        if is_mapped:
            table.pts = 0
            tables.push(table)
            tables.push(None)
        return graph


def shown_size(frame: av.VideoFrame, pixel_aspect: float) -> Size:
    """Upright, and in square pixels."""
    size = max(1, round(frame.width * pixel_aspect)), frame.height
    return size[::-1] if _turns(frame)[0] else size


def deinterlaced(frames: Iterable[tuple[float, av.VideoFrame]]) -> Iterator[tuple[float, av.VideoFrame]]:
    """For consecutive frames. It keeps the full height, where a `Converter` alone takes one field."""
    for (is_interlaced, _), run in groupby(frames, lambda each: (each[1].interlaced_frame, _layout(each[1]))):
        yield from (_woven if is_interlaced else iter)(run)


def _woven(frames: Iterable[tuple[float, av.VideoFrame]]) -> Iterator[tuple[float, av.VideoFrame]]:
    graph, last_s = None, 0.0
    for at_s, frame in frames:  # Each frame comes out when the next has gone in.
        frame.pts = round(at_s / TICK)
        if graph is None:
            graph = _new_graph()
            _finish(graph, _chain(graph, _source(graph, frame), [("bwdif", "mode=send_frame")]))
        graph.vpush(frame)
        with suppress(av.BlockingIOError):
            yield last_s, graph.vpull()
        last_s = at_s
    if graph:
        graph.vpush(None)
        yield last_s, graph.vpull()


def _layout(frame: av.VideoFrame) -> tuple[int, int, str, int, int]:
    return frame.width, frame.height, frame.format.name, frame.colorspace, frame.color_range


def _matrix(frame: av.VideoFrame) -> int:
    """Where the file does not say, players take BT.709 for high definition and BT.601 for the rest."""
    if frame.colorspace in (BT709, 4, *BT601, 7, 9):
        return frame.colorspace
    if frame.colorspace == 10 or frame.color_primaries == 9:
        return 9
    return BT709 if frame.width >= 1280 or frame.height > 576 else BT601[1]


def _turns(frame: av.VideoFrame) -> tuple[bool, list[Filter]]:
    """Whether width and height change places, and the filters that follow the display matrix."""
    if (note := frame.side_data.get("DISPLAYMATRIX")) is None:
        return False, []
    a, b, _, c, d = struct.unpack_from("5i", bytes(note))  # (x, y) is shown at (ax + cy, bx + dy).
    angle = math.atan2(b, a)
    if abs(math.sin(2 * angle)) > 0.03:
        return False, [("vflip", "")] * (a * d < b * c) + [("rotate", str(angle))]
    is_sideways = abs(b) > abs(a)
    across, down = (c, b) if is_sideways else (a, d)
    filters = [("transpose", "cclock_flip")] * is_sideways + [("hflip", "")] * (across < 0)
    return is_sideways, filters + [("vflip", "")] * (down < 0)


def _new_graph() -> Graph:
    graph = Graph()
    graph.threads = 1
    return graph


def _source(graph: Graph, frame: av.VideoFrame) -> FilterContext:
    options = "video_size={}x{}:pix_fmt={}:colorspace={}:range={}".format(*_layout(frame))
    return graph.add("buffer", f"{options}:time_base={TICK}")


def _chain(graph: Graph, last: FilterContext, filters: Iterable[Filter]) -> FilterContext:
    for name, options in filters:
        last.link_to(last := graph.add(name, options or None))
    return last


def _finish(graph: Graph, last: FilterContext) -> None:
    _chain(graph, last, [("buffersink", "")])
    with parsing():
        graph.configure()
