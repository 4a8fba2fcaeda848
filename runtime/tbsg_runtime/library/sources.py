"""Which files in a folder make up each video."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.io import features
from tbsg_runtime.io.folders import walk
from tbsg_runtime.io.ids import STREAM_SUFFIXES, Ids
from tbsg_runtime.io.storage import checksum, digest
from tbsg_runtime.io.video import frames
from tbsg_runtime.library.records import video_id
from tbsg_runtime.scene import graph as scene_graph


@dataclass(frozen=True)
class Companions:
    """What lies outside the folder. Files are matched by their names without the extension."""

    streams: Sequence[Path | str] = ()  # further folders of features, joined side by side
    graphs: Path | str | None = None
    videos: Path | str | None = None  # what the features were extracted from
    durations_s: Mapping[str, float] = field(default_factory=dict)


@dataclass(frozen=True)
class Source:
    video: Path  # what a hit names
    files: tuple[Path, ...]  # the video, or its streams of features
    graph: Path | None = None
    duration_s: float | None = None
    fault: str | None = None  # why it cannot be indexed

    @property
    def id(self) -> str:
        return video_id(self.video)

    @property
    def _inputs(self) -> list[Path]:
        return [*self.files, *filter(None, [self.graph])]

    def stamp(self) -> str:
        """Quick to take. The change time moves with every write, even if a copy keeps the size and the date."""
        states = [(str(path), (s := path.stat()).st_size, s.st_mtime_ns, s.st_ctime_ns) for path in self._inputs]
        return digest([states, self.duration_s])

    def content(self) -> str:
        """The first file's checksum, a space, and a digest of the rest."""
        first, *others = map(checksum, self._inputs)
        return f"{first} {digest([others, self.duration_s])}"


def _names_of(stem: str) -> list[str]:
    """What a feature file's video, graph or other stream may be called."""
    for suffix in STREAM_SUFFIXES:
        if stem.endswith(suffix):
            return [stem, *(stem.removesuffix(suffix) + each for each in ("", *STREAM_SUFFIXES))]
    return [stem]


class _Named:
    """A folder's files of one kind, by name. Where a name repeats, the same place in the tree decides."""

    def __init__(self, folder: Path, paths: Sequence[Path], suffixes: Sequence[str]) -> None:
        self.folder = folder
        self.paths = [path for path in paths if path.suffix.lower() in suffixes]
        self._by_place: dict[tuple[Path | None, str], list[Path]] = {}
        for path in self.paths:
            for place in (path.parent.relative_to(folder), None):
                self._by_place.setdefault((place, path.stem), []).append(path)

    def match(self, relative: Path, anywhere: bool) -> Path | None:
        for place in (relative.parent, None)[: 1 + anywhere]:
            for stem in _names_of(relative.stem):
                if len(found := self._by_place.get((place, stem), [])) > 1:
                    raise TbsgError(f"Both {found[0]} and {found[1]} could belong with {relative}. Rename one.")
                if found:
                    return found[0]
        return None


def scan(folder: Path, companions: Companions, wants_graph: bool) -> list[Source]:
    """Every video under the resolved `folder`. One with features beside it is encoded from those."""
    paths = list(walk(folder))

    def named(elsewhere: Path | str | None, suffixes: Sequence[str]) -> _Named:
        root = Path(elsewhere).resolve() if elsewhere else folder
        return _Named(root, list(walk(root)) if elsewhere else paths, suffixes)

    videos, graphs = named(companions.videos, frames.SUFFIXES), named(companions.graphs, [scene_graph.SUFFIX])
    streams = [named(each, features.SUFFIXES) for each in companions.streams]

    timed = Ids(companions.durations_s)

    def source(path: Path) -> Source:
        relative, is_video = path.relative_to(folder), frames.is_video(path)
        try:
            if any(0xD800 <= ord(letter) <= 0xDFFF for letter in str(path)):
                raise TbsgError(f"The name of {str(path)!a} is not UTF-8. Rename it.")
            graph = graphs.match(relative, bool(companions.graphs)) if wants_graph else None
            if is_video:
                return Source(path, (path,), graph)
            if wants_graph and not graph:
                raise TbsgError(f"{path} has no {path.stem}{scene_graph.SUFFIX} in {graphs.folder}. Pass --graphs DIR.")
            files = [path]
            for stream in streams:
                if not (other := stream.match(relative, True)):
                    raise TbsgError(f"{path} has no second stream in {stream.folder}.")
                files.append(other)
            durations = (companions.durations_s[each] for name in _names_of(path.stem) for each in timed.find(name))
            video = videos.match(relative, bool(companions.videos))
            return Source(video or path, tuple(files), graph, next(durations, None))
        except TbsgError as error:
            return Source(path, (path,), fault=str(error))

    found: dict[Path, Source] = {}
    for each in map(source, named(None, features.SUFFIXES).paths):
        if (other := found.setdefault(each.video, each)) is not each:
            path = each.files[0]
            found[path] = Source(path, (path,), fault=f"{path} and {other.files[0]} are both of {each.video}.")
    return [*found.values(), *(source(path) for path in named(None, frames.SUFFIXES).paths if path not in found)]
