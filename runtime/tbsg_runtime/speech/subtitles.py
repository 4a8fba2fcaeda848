"""A video's subtitles, inside it or beside it, as words on the picture's clock."""

import html
import io
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import accumulate
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import FileFault, TbsgError, naming, parsing
from tbsg_runtime.base.limits import MAX_SUBTITLE_BYTES, check_bytes
from tbsg_runtime.io.folders import is_there
from tbsg_runtime.io.video import kinds
from tbsg_runtime.speech.words import Word, split

if TYPE_CHECKING:
    import av

SUFFIXES = (".srt", ".vtt", ".ass", ".ssa")
KIND = "subtitles"
LEEWAY_S = 0.5  # A word's time within its cue is only an estimate.
TOUCHING_S = 0.1
USUAL_ENCODING, ITS_ODDS = "Windows-1252", 1.5  # A few accents fit other code pages as well.
ENCODINGS = "utf-8 utf-8-sig utf-16 utf-16-le utf-16-be utf-32 cp874 cp932 cp949 gb18030 big5 koi8-r"
CODE_PAGES = [f"cp{number}" for number in range(1250, 1258)]

_LABEL = re.compile(r"[^\W\d_]+(?:[-_ ]\(?\w+\)?)*")  # en, pt-BR, English (SDH), forced
_STAMP = r"((?:\d{1,4}:)?\d{1,4}:\d\d?)(?:[.,:](\d+))?"
_TIMING = re.compile(r"^([ \t]*-?\d+:[^>\n]{1,40}->.*)$", re.MULTILINE)
_TIMES = re.compile(rf"\s*{_STAMP}\s*-+>\s*{_STAMP}(?!\S)")
_NUMBER = re.compile(r"\n\d+ *\n\n?\Z")
_MARKUP = re.compile(r"\{[^{}]{0,999}\\p[1-9][^{}]*\}[^{]*|\{\\[^{}]*\}|<rt>[^<]*|</?[a-zA-Z][^<>]*>|<[\d:.]+>")
_UNPRINTED = re.compile("[\x00-\x08\x0e-\x1f\x7f-\x9f\u200b\u200e\u200f\u202a-\u202e\u2060\u2066-\u2069\ufeff]")


class Cue(NamedTuple):
    start: float
    end: float
    text: str  # with its markup


class Track(NamedTuple):
    cues: list[Cue]
    is_forced: bool


class Subtitles(NamedTuple):
    tracks: list[list[Word]]  # the words of each track and file
    is_whole: bool  # whether all could be read
    are_forced: bool  # Such tracks have only the signs and the lines in other languages.


class Beside:
    """Finds `NAME.srt`, `NAME.en.srt` and `NAME.mp4.srt`. Each folder is listed once."""

    def __init__(self) -> None:
        self._folders: dict[Path, dict[str, list[Path]]] = {}

    def __call__(self, video: Path) -> list[Path]:
        if video.parent not in self._folders:
            self._folders[video.parent] = _by_name(video.parent)
        found = self._folders[video.parent]
        return sorted({*found.get(video.stem.casefold(), ()), *found.get(video.name.casefold(), ())})


def _by_name(folder: Path) -> dict[str, list[Path]]:
    """A file belongs to the longest name that fits, so `talk.intro.srt` is not `talk`'s if `talk.intro` is a video."""
    found, names, endings = defaultdict(list), [], tuple(kinds.SUFFIXES)
    with suppress(OSError):
        names = os.listdir(folder)  # noqa: PTH208
    videos = {name for x in map(str.casefold, names) if x.endswith(endings) for name in (x, x.rpartition(".")[0])}
    for path in filter(is_there, (folder / each for each in names if each.lower().endswith(SUFFIXES))):
        found[name := path.stem.casefold()].append(path)
        while name not in videos and "." in name and _LABEL.fullmatch(name.rpartition(".")[2]):
            found[name := name.rpartition(".")[0]].append(path)
    return found


def read(video: Path, files: Sequence[Path], duration_s: float) -> Subtitles:
    """A track or a file that cannot be read costs only its own words."""
    tracks: list[list[Word]] = []
    is_whole = are_forced = True
    for path in [video] * kinds.is_video(video) + list(files):
        try:
            with naming(path, KIND):
                found = _inside(video) if path == video else [Track(_of_file(path), _is_named_forced(path, video))]
        except TbsgError as error:
            log.warning("%s Its words are left out.", error)
            is_whole = False
            continue
        for cues, is_forced in found:
            if cues and min(cues).start >= duration_s:
                log.warning("The subtitles in %s start after the video has ended, so they are left out.", path)
            if words := list(_words(cues, duration_s)):
                tracks.append(words)
                are_forced &= is_forced
    return Subtitles(tracks, is_whole, are_forced and bool(tracks))


def _is_named_forced(path: Path, video: Path) -> bool:
    return "forced" in path.stem.casefold().removeprefix(video.stem.casefold())


def _inside(video: Path) -> list[Track]:
    from av.stream import Disposition

    from tbsg_runtime.io.video.clock import Clock
    from tbsg_runtime.io.video.container import open_video

    with open_video(video) as container:
        if not _texts(container):
            return []
        clock = Clock(video, container)
    with open_video(video) as container:
        forced = [Disposition.forced in stream.disposition for stream in _texts(container)]
        return list(map(Track, _cues(container, clock.sound_s), forced))


def _of_file(path: Path) -> list[Cue]:
    """Its times are a player's, which count from the video's start whatever the first stamp."""
    import av
    import chardet

    check_bytes(path.stat().st_size, MAX_SUBTITLE_BYTES)
    data = path.read_bytes()
    guesses = chardet.detect_all(data, True, max_bytes=len(data) + 1, include_encodings=ENCODINGS.split() + CODE_PAGES)
    best = max(guesses, key=lambda each: each["confidence"] * ITS_ODDS ** (each["encoding"] == USUAL_ENCODING))
    text = "\n".join(_UNPRINTED.sub("", data.decode(best["encoding"] or "utf-8", "replace")).strip().splitlines())
    if "\n[Events]" in text:
        with parsing():
            container = av.open(io.BytesIO(f"{text}\n".encode()), "r", "ass")
        with container:
            return _cues(container, lambda stamp_s, _: stamp_s)[0]
    return _typed_cues(path, text)


def _typed_cues(path: Path, text: str) -> list[Cue]:
    """SubRip or WebVTT. People edit them by hand, and FFmpeg would silently stop at the first slip."""
    head, *parts = _TIMING.split(text)
    is_webvtt, cues, unread = head.startswith("WEBVTT") or path.suffix.lower() == ".vtt", [], []
    for timing, body in zip(parts[::2], parts[1::2], strict=True):
        if not (times := _TIMES.match(timing)):
            unread.append(timing.strip())
            continue
        # After a cue's text come the next one's number, and in WebVTT its name and any notes.
        said = body.partition("\n\n")[0] if is_webvtt else _NUMBER.sub("", body)
        cues.append(Cue(_seconds(*times.groups()[:2]), _seconds(*times.groups()[2:]), said))
    if not cues and text and ("->" in text or not head.startswith("WEBVTT")):
        raise FileFault("it has no cue with a start and an end, such as 00:01:02,500 --> 00:01:04,000")
    if unread:
        log.warning("%s: cues whose times cannot be read are left out (%d, first %.60r).", path, len(unread), unread[0])
    return cues


def _seconds(clock: str, fraction: str | None) -> float:
    return sum(int(part) * 60**place for place, part in enumerate(reversed(clock.split(":")))) + float(
        f"0.{fraction or 0}"
    )


def _texts(container: "av.container.InputContainer") -> list[Any]:
    """The tracks that are not pictures of text."""
    return [x for x in container.streams.subtitles if x.codec_context and x.codec_context.codec.text_sub]


def _cues(container: "av.container.InputContainer", time_s: Callable[[float, int], float]) -> list[list[Cue]]:
    import av

    from tbsg_runtime.io.video.clock import seconds
    from tbsg_runtime.io.video.container import Damage, packets

    tracks: dict[int, list[Cue]] = {stream.index: [] for stream in _texts(container)}
    for packet in packets(container, Damage(), *_texts(container)):
        if packet.pts is not None:
            start = time_s(seconds(packet, packet.pts), packet.pos or 0)
            with suppress(av.FFmpegError):  # one bad cue
                for each in packet.decode():
                    text = each.ass.decode(errors="replace").split(",", 8)[-1]
                    tracks[packet.stream_index].append(Cue(start, start + seconds(packet, packet.duration or 0), text))
    return list(tracks.values())


def _lines(text: str) -> list[list[str]]:
    plain = _UNPRINTED.sub("", html.unescape(_MARKUP.sub("", text))).replace("\\h", " ")
    return list(filter(None, map(split, re.split(r"\\[Nn]|\n", plain))))


def _words(cues: Iterable[Cue], duration_s: float) -> Iterator[Word]:
    """Rolling captions repeat the lines that are still on screen. Those count once, when they first come."""
    shown: list[list[str]] = []
    shown_until_s = 0.0
    for start, end, text in sorted(cues, key=lambda cue: cue.start):
        if not (lines := _lines(text)):
            continue
        words = [word for line in lines for word in line]
        if start <= shown_until_s + TOUCHING_S:
            ends = ([word for line in shown[first:] for word in line] for first in range(len(shown)))
            words = words[next((len(each) for each in ends if words[: len(each)] == each), 0) :]
        shown, shown_until_s = lines[-4:], end
        end, letters = max(end, start + LEEWAY_S), [0, *accumulate(map(len, words))]
        for word, before, after in zip(words, letters, letters[1:], strict=False):
            first, last = (start + (end - start) * count / letters[-1] for count in (before, after))
            first, last = max(0.0, start, first - LEEWAY_S), min(duration_s, end, last + LEEWAY_S)
            if first < last:
                yield Word(word, first, last)
