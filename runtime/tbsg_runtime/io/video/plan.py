"""Which packets must be decoded for the frames that are wanted."""

import math
from collections.abc import Callable, Iterable, Iterator
from enum import Enum, auto
from itertools import accumulate, chain, pairwise

import av

from tbsg_runtime.io.video.clock import ROUNDING_S

Timed = tuple[float, av.Packet]
Wanted = Callable[[float, float], bool]  # of a frame that is on screen from one time until another
UNSEEN_S = 1 / 3 + ROUNDING_S  # The cut detector needs a frame this often.
MOST_PACKETS, MOST_BYTES = 600, 64 << 20  # held at once
CLEAN_KEYS = ("vp8", "vp9", "av1", "mpeg1video", "mpeg2video", "mpeg4")
HEVC_LEAD = 8  # Its non-reference frames may still serve a higher temporal layer, within this many packets.


class Need(Enum):
    FRAME = auto()
    REFERENCE = auto()  # only if other frames are made from it


def plan(
    packets: Iterable[Timed], decoder: av.VideoCodecContext, from_s: float, wanted: Wanted | None
) -> Iterator[tuple[float, av.Packet, Need]]:
    """Leaves out the groups of pictures that end by `from_s`, and what follows the last wanted frame of a group."""
    seen_s, has_begun = -math.inf, False
    for group, following in pairwise(chain(_groups(packets), [[]])):
        times_s = sorted(at_s for at_s, _ in group)
        end_s = min((at_s for at_s, _ in following), default=math.inf)
        is_in_order = times_s[-1] < end_s
        is_past = bool(following) and following[0][1].is_keyframe and following[0][0] <= from_s + ROUNDING_S
        if is_past and is_in_order and from_s > 0 and not has_begun:
            continue
        has_begun = True
        if wanted is None or not is_in_order or len(set(times_s)) < len(group):
            yield from ((at_s, packet, Need.FRAME) for at_s, packet in group)
            continue
        anchors = set(accumulate((at_s for at_s, _ in group), max))  # I and P frames, which others are made from
        chosen, anchor_s = set(), -math.inf
        for at_s, next_s in pairwise([*times_s, end_s]):
            anchor_s = at_s if at_s in anchors else anchor_s
            if next_s == math.inf or wanted(at_s, next_s):
                chosen.add(seen_s := at_s)
            elif next_s - seen_s > UNSEEN_S:
                chosen.add(seen_s := anchor_s if next_s - anchor_s <= UNSEEN_S else at_s)
        places = {place for place, (at_s, _) in enumerate(group) if at_s in chosen}
        if following and following[0][0] == end_s and _starts_afresh(following[0][1], decoder):
            group = group[: max(places, default=-1) + 1]
        if decoder.codec.canonical_name == "hevc":
            reordered = [place for place in places if any(at_s > group[place][0] for at_s, _ in group[:place])]
            places |= {place - lead for place in reordered for lead in range(HEVC_LEAD)}
        for place, (at_s, packet) in enumerate(group):
            yield at_s, packet, Need.FRAME if place in places else Need.REFERENCE


def _groups(packets: Iterable[Timed]) -> Iterator[list[Timed]]:
    """From each key frame to the next. A very long group comes in pieces."""
    group: list[Timed] = []
    size = 0
    for at_s, packet in packets:
        is_full = len(group) >= MOST_PACKETS or size >= MOST_BYTES
        if group and (packet.is_keyframe or is_full):
            yield group
            group, size = [], 0
        group.append((at_s, packet))
        size += packet.size
    if group:
        yield group


def _starts_afresh(packet: av.Packet, decoder: av.VideoCodecContext) -> bool:
    """In H.264 and HEVC, a key frame may still lean on the frames before it, unless it is an IDR frame."""
    if not packet.is_keyframe:
        return False
    codec = decoder.codec.canonical_name
    if codec == "h264":
        return any(header & 31 == 5 for header in _unit_headers(packet, decoder))
    if codec == "hevc":
        return any(header >> 1 in (19, 20) for header in _unit_headers(packet, decoder))
    return codec in CLEAN_KEYS or decoder.codec.intra_only


def _unit_headers(packet: av.Packet, decoder: av.VideoCodecContext) -> Iterator[int]:
    """The first byte of each NAL unit. MP4 and Matroska put a length before each, and streams a start code."""
    data = bytes(packet)
    if (decoder.extradata or b"")[:1] != b"\1":
        yield from (unit[0] for unit in data[:4096].split(b"\0\0\1")[1:] if unit)
        return
    place = 0
    while place + 4 < len(data) and (length := int.from_bytes(data[place : place + 4])):
        yield data[place + 4]
        place += 4 + length
