"""Moments to take away: as clips, as a table, or as a timeline."""

import csv
import io
import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from types import ModuleType
from typing import Any, NamedTuple

from tbsg_runtime.base.console import log, progress
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.base.extras import needing
from tbsg_runtime.io.storage import check_replaceable, digest, write_bytes
from tbsg_runtime.io.video.cut import cut
from tbsg_runtime.io.video.frames import Frames
from tbsg_runtime.io.video.kinds import is_video
from tbsg_runtime.io.video.timecode import Reel

TITLE = "Moments from tbsg"
COLUMNS = ("video", "start", "end", "query", "tbsg_score", "matched", "words")
MARKS = {"csv": ",".join(COLUMNS[:5]), "xml": TITLE, "edl": TITLE}  # by format: what tells a file that we wrote
MOST_STEM_BYTES = 160


class Piece(NamedTuple):
    video: Path
    start: float
    end: float
    query: str = ""
    score: float | None = None
    matched: str = "picture"
    words: str = ""

    def padded(self, pad_s: float, duration_s: float) -> "Piece":
        return self._replace(start=max(0.0, self.start - pad_s), end=max(self.end, min(duration_s, self.end + pad_s)))

    def clip_name(self, tag: str = "") -> str:
        stem = self.video.stem.encode(errors="replace")[:MOST_STEM_BYTES].decode(errors="ignore")
        return f"{stem}{tag}_{self.start:.2f}-{self.end:.2f}.mp4"


def listed(pieces: Sequence[Piece], format: str) -> bytes:
    """`format` is one of `MARKS`."""
    if format == "csv":
        return _as_csv(pieces)
    reels = {video: Reel.of(_checked(video, "A timeline")) for video in {piece.video for piece in pieces}}
    return (_timelines().as_xml if format == "xml" else _timelines().as_edl)(pieces, reels, TITLE).encode()


def _timelines() -> ModuleType:
    with needing("timelines", "A timeline"):
        from tbsg_runtime.results import timelines

        timelines.check_adapters()
    return timelines


def _checked(video: Path, what: str) -> Path:
    if not is_video(video):
        raise TbsgError(f"{what} cuts from a video, and {video} is not one.")
    return video


def _as_csv(pieces: Iterable[Piece]) -> bytes:
    def text(cell: str) -> str:  # A spreadsheet would run it as a formula.
        return f"'{cell}" if cell.lstrip().startswith(("=", "+", "-", "@")) else cell

    table = csv.writer(file := io.StringIO())
    table.writerow(COLUMNS)
    for video, start, end, query, score, matched, words in pieces:
        place = text(str(video)), f"{start:.3f}", f"{end:.3f}"
        table.writerow([*place, text(query), score and f"{score:.4f}", text(matched), text(words)])
    return file.getvalue().encode("utf-8-sig", errors="replace")


@dataclass(frozen=True)
class Takeaway:
    """What the options of `find` and `search` ask for."""

    clips: Path | None = None
    export: Path | None = None
    pad_s: float = 0.0

    @property
    def _format(self) -> str:
        return self.export.suffix.lower()[1:] if self.export else ""

    def check(self, video: Path | None = None) -> None:
        """Before the slow work."""
        if not 0 <= self.pad_s < math.inf:
            raise TbsgError(f"--pad takes seconds, not {self.pad_s}.")
        if self.export:
            if self._format not in MARKS:
                raise TbsgError(f"--export writes .csv, .xml (Final Cut Pro 7) or .edl, not {self.export.name}.")
            check_replaceable(self.export, MARKS[self._format], "moments")
        if is_timeline := self._format in ("xml", "edl"):
            _timelines()
        if video and (self.clips or is_timeline):
            _checked(video, "--clips" if self.clips else "A timeline")

    def write(self, found: Sequence[Mapping[str, Any]]) -> None:
        """`found` is what `--json` prints."""
        pieces = [Piece(Path(each["video"]), *(each[key] for key in Piece._fields[1:])) for each in found]
        if self.pad_s and (self.clips or self.export):
            length_s = cache(_length_s)
            pieces = [piece.padded(self.pad_s, length_s(piece.video)) for piece in pieces]
        if self.export and (pieces or self._format == "csv"):
            write_bytes(self.export, listed(pieces, self._format))
        elif self.export:
            log.warning("There are no moments, so %s is not written.", self.export)
        if self.clips:
            _cut_all(pieces, self.clips)


def _length_s(video: Path) -> float:
    """A video that cannot be opened is reported when it is needed."""
    try:
        return Frames(video).duration_s or math.inf
    except TbsgError:
        return math.inf


def _cut_all(pieces: Sequence[Piece], folder: Path) -> None:
    failed, stems = 0, Counter(video.stem.lower() for video in {piece.video for piece in pieces})
    for piece in progress(pieces, "Cutting clips"):
        tag = f"_{digest(str(piece.video))[:6]}" if stems[piece.video.stem.lower()] > 1 else ""
        if (target := folder / piece.clip_name(tag)).exists():
            log.info("%s is there already, and is left as it is.", target)
            continue
        try:
            cut(Frames(_checked(piece.video, "--clips")), piece.start, piece.end, target)
        except TbsgError as error:
            log.error("%s", error)
            failed += 1
    if failed:
        raise TbsgError(f"{failed} of the {len(pieces)} clips could not be cut.")
