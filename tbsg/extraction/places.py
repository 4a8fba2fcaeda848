"""Where in the output folder each video's files go. One video's files never replace another's."""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from tbsg_runtime.base.console import log, progress
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.io.folders import each_once, is_there, note_left_out, walk
from tbsg_runtime.io.identity import Listed
from tbsg_runtime.io.storage import checksum
from tbsg_runtime.io.video.kinds import is_video

SUFFIX = ".npz"


def find_videos(paths: Sequence[Path]) -> list[Listed]:
    """The files named, and the videos anywhere under the folders named."""
    found: dict[Path, Listed] = {}
    others: list[Path] = []
    for path in paths:
        if not path.exists():
            raise TbsgError(f"{path} does not exist.")
        for file in walk(path) if path.is_dir() else [path]:
            if file == path or is_video(file):
                found.setdefault(file, Listed.video(file, path.parent if file == path else path))
            else:
                others.append(file)
    note_left_out(others, "videos")
    if not found:
        raise TbsgError(f"There are no videos in {', '.join(map(str, paths))}.")
    return [found[file] for file in each_once(found)]


def origin(video: Listed) -> Path:
    """Where the video is. Links are followed as far as the folder that was given, so the path ends in its name."""
    return video.path.absolute().parents[video.name.count("/")].resolve() / video.name


def places(videos: Sequence[Listed], out: Path) -> list[Path]:
    """Each video's feature file: the one that it has already, or else a free one with as short a name as will do."""
    files = [Listed.companion(path, out) for path in (walk(out) if out.is_dir() else ()) if path.suffix == SUFFIX]
    stored = [file for file in files if file.sha256]
    found, taken = _earlier(videos, stored), {str(file.path).casefold(): file for file in stored}
    wanted = Counter(name.casefold() for video in videos for name in set(_short_names(video)))
    for video in (video for video in videos if video not in found):
        for name in _names(video, wanted):
            if (holder := taken.setdefault(str(path := out / f"{name}{SUFFIX}").casefold(), video)) is video:
                found[video] = path
                break
            if holder.sha256 and not is_there(holder.origin):
                log.warning("%s is kept. Delete it if it is of an earlier version of %s.", holder.path, video.path)
    return [found[video] for video in videos]


def _earlier(videos: Sequence[Listed], stored: Sequence[Listed]) -> dict[Listed, Path]:
    """A file is a video's if it came from the same place, or has the same checksum and no other video's name."""
    by_origin = {file.origin: file for file in stored}
    found = {video: by_origin[place].path for video in videos if (place := origin(video)) in by_origin}
    spare: dict[str, dict[str | None, list[Listed]]] = defaultdict(lambda: defaultdict(list))  # by stem and checksum
    claimed = set(found.values())
    for file in (file for file in stored if file.path not in claimed):
        spare[(file.origin or file.path).stem][file.sha256].append(file)
    for video in progress([each for each in videos if each not in found and each.path.stem in spare], "Comparing"):
        with suppress(OSError):  # It is reported when its turn comes.
            same = spare[video.path.stem][checksum(video.path)]
            free = [file for file in same if file.name == video.name or not is_there(file.origin)]
            if free:
                same.remove(file := min(free, key=lambda file: file.name != video.name))
                found[video] = file.path
    return found


def _short_names(video: Listed) -> list[str]:
    name = video.name.removesuffix(video.path.suffix)
    folder = origin(video).parents[name.count("/")].name.lstrip(".") or "other"
    return [video.path.stem, name, f"{folder}/{name}", video.name]


def _names(video: Listed, wanted: Counter[str]) -> Iterator[str]:
    yield from (name for name in dict.fromkeys(_short_names(video)) if wanted[name.casefold()] == 1)
    yield from (f"{number}/{video.name}" for number in itertools.count(1))
