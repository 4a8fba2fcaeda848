"""Moments one after another, as a timeline that editors open: Final Cut Pro 7 XML, or a CMX 3600 EDL."""

import re
from collections import Counter
from collections.abc import Mapping, Sequence
from fractions import Fraction
from pathlib import Path
from typing import TYPE_CHECKING, Any

import opentimelineio as otio
from opentimelineio.opentime import RationalTime, TimeRange

from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.io.video.timecode import Reel

if TYPE_CHECKING:
    from tbsg_runtime.results.takeaway import Piece

ADAPTERS = {"fcp_xml": "otio-fcp-adapter", "cmx_3600": "otio-cmx3600-adapter"}
MOST_EVENTS = 999  # in an EDL


def check_adapters() -> None:
    for name in ADAPTERS.keys() - set(otio.adapters.available_adapter_names()):
        raise ModuleNotFoundError(name=ADAPTERS[name])


def _frames(piece: "Piece", reel: Reel, rate: Fraction, drops: bool) -> tuple[int, int]:
    """The number of its first frame, counted as timecode is, and how many it has."""
    first, last = (round(time_s * rate) for time_s in (piece.start, piece.end))
    return reel.first_frame(rate, drops) + first, max(1, last - first)


def _range(first: int, count: int, rate: float) -> TimeRange:
    return TimeRange(RationalTime(first, rate), RationalTime(count, rate))


def _usual(pieces: Sequence["Piece"], reels: Mapping[Path, Reel]) -> Reel:
    """The timeline takes the rate that most of its clips have."""
    used = [reels[piece.video] for piece in pieces]
    counts = Counter((reel.rate, reel.drops) for reel in used)
    return max(used, key=lambda reel: counts[reel.rate, reel.drops])


def _one_line(text: str) -> str:
    return re.sub(r"[\x00-\x1f\x85\u2028\u2029\ufffe\uffff]", " ", text)


def _counting(reel: Reel) -> dict[str, Any]:
    return {"timecode": {"displayformat": "DF" if reel.drops else "NDF"}}


def _picture(reel: Reel) -> dict[str, Any]:
    return {"samplecharacteristics": {"width": str(reel.size[0]), "height": str(reel.size[1])}}


def as_xml(pieces: Sequence["Piece"], reels: Mapping[Path, Reel], title: str) -> str:
    """Each clip keeps its own rate and timecode, and has its sentence as a marker."""
    usual = _usual(pieces, reels)
    about = {**_counting(usual), "media": {"video": {"format": _picture(usual)}}}
    timeline = otio.schema.Timeline(title, global_start_time=RationalTime(0, usual.rate), metadata={"fcp_xml": about})
    pictures, sounds = otio.schema.Track(kind="Video"), otio.schema.Track(kind="Audio")
    timeline.tracks.extend([pictures, sounds])
    for place, piece in enumerate(pieces):
        reel, name = reels[piece.video], _one_line(piece.video.name)
        span = _range(*_frames(piece, reel, reel.rate, reel.drops), float(reel.rate))
        whole = _range(reel.first_frame(reel.rate, reel.drops), round(reel.duration_s * reel.rate), float(reel.rate))
        media = {"video": _picture(reel), **({"audio": {"channelcount": "2"}} if reel.has_sound else {})}
        for track, kind in ((pictures, "video"), (sounds, "audio")):
            file = otio.schema.ExternalReference(
                piece.video.absolute().as_uri(), whole, {"fcp_xml": {**_counting(reel), "media": media}}
            )
            file.name = name
            # The adapter would write equal clips once, so each has its place.
            own = {"place": place, "fcp_xml": {"sourcetrack": {"mediatype": kind, "trackindex": "1"}}}
            clip = otio.schema.Clip(name, file, span, own)
            if kind == "video" and piece.query:
                marked = TimeRange(span.start_time - whole.start_time)
                clip.markers.append(otio.schema.Marker(_one_line(piece.query), marked))
            track.append(clip if kind == "video" or reel.has_sound else otio.schema.Gap(duration=span.duration))
    return otio.adapters.write_to_string(timeline, "fcp_xml")


def as_edl(pieces: Sequence["Piece"], reels: Mapping[Path, Reel], title: str) -> str:
    """An EDL has one rate. A clip at another keeps its times, and is counted in the timeline's frames."""
    if len(pieces) > MOST_EVENTS:
        raise TbsgError(f"An EDL holds {MOST_EVENTS} moments, not {len(pieces):,}. Export XML.")
    usual, track = _usual(pieces, reels), otio.schema.Track(kind="Video")
    rate = float(usual.rate if usual.drops else round(usual.rate))  # The adapter always drops frames at 29.97.
    for piece in pieces:
        span = _range(*_frames(piece, reels[piece.video], usual.rate, usual.drops), rate)
        comments = [f"COMMENT: {_one_line(piece.query)}"] * bool(piece.query)
        file = otio.schema.ExternalReference(_one_line(str(piece.video.absolute())))
        about = {"cmx_3600": {"reel": "AX", "comments": comments}}
        track.append(otio.schema.Clip(_one_line(piece.video.name), file, span, about))
    events = otio.adapters.write_to_string(otio.schema.Timeline("", [track]), "cmx_3600", rate=rate)
    channels = iter("AA/V" if reels[piece.video].has_sound else "V   " for piece in pieces)  # It writes only pictures.
    events = re.sub(r"(?m)^(\d+ +AX +)V   ", lambda event: event[1] + next(channels), events)
    return f"TITLE: {title}, {float(usual.rate):.5g} fps\nFCM: {'' if usual.drops else 'NON-'}DROP FRAME\n\n{events}"
