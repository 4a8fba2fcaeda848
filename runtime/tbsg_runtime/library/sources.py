"""Which files in a folder make up each video."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from tbsg_runtime.base.console import log, progress
from tbsg_runtime.base.errors import TbsgError, explain
from tbsg_runtime.io import features
from tbsg_runtime.io.folders import each_once, is_there, note_left_out, walk
from tbsg_runtime.io.identity import Identity, Listed, Listing
from tbsg_runtime.io.ids import Ids
from tbsg_runtime.io.storage import checksum, digest
from tbsg_runtime.io.video.kinds import is_video
from tbsg_runtime.library.records import Entry
from tbsg_runtime.scene import graph as scene_graph
from tbsg_runtime.speech import subtitles

COMPANION_SUFFIXES = (*features.SUFFIXES, scene_graph.SUFFIX, *subtitles.SUFFIXES)


class WrongVideo(TbsgError):
    """Features are not of the video that has their name, so the library's moments for it cannot stand either."""


@dataclass(frozen=True)
class Companions:
    """What lies outside the folder."""

    streams: Sequence[Path | str] = ()  # further folders of features, joined side by side
    graphs: Path | str | None = None
    videos: Path | str | None = None  # what the features were extracted from
    durations_s: Mapping[str, float] = field(default_factory=dict)


def file_state(path: Path) -> tuple[str, int, int, int]:
    """The change time moves with every write, even if a copy keeps the size and the date."""
    return str(path), (state := path.stat()).st_size, state.st_mtime_ns, state.st_ctime_ns


class Checksums:
    """Of files, each read only if it may have changed since the library last read it."""

    def __init__(self, entries: Iterable[Entry]) -> None:
        self._by_stamp = {entry.video_stamp: entry.sha256 for entry in entries if entry.video_stamp and entry.sha256}

    def __call__(self, path: Path) -> str:
        return self.stamped(path)[0]

    def stamped(self, path: Path) -> tuple[str, str]:
        if (stamp := digest(file_state(path))) not in self._by_stamp:
            self._by_stamp[stamp] = checksum(path)
        return self._by_stamp[stamp], stamp


@dataclass(frozen=True)
class Source:
    video: Path  # what a hit names
    identity: Identity  # with the checksum that its features record
    files: tuple[Path, ...]  # the video, or its streams of features
    graph: Path | None = None
    duration_s: float | None = None
    fault: TbsgError | None = None  # why it cannot be indexed
    instead: "Source | None" = None  # the video itself, should the features beside it turn out not to be its own

    @property
    def is_raw(self) -> bool:
        return self.files[0].suffix.lower() not in features.SUFFIXES

    @property
    def is_paired(self) -> bool:
        return self.video != self.files[0]

    @property
    def _inputs(self) -> list[Path]:
        return [*self.files, *filter(None, [self.graph])]

    def stamp(self) -> str:
        """Quick to take."""
        return digest([list(map(file_state, self._inputs + [self.video] * self.is_paired)), self.duration_s])

    def content(self, checksums: Checksums) -> str:
        """The first file's checksum, a space, and a digest of the rest."""
        first, *others = map(checksums, self._inputs)
        return f"{first} {digest([others, self.duration_s])}"


@dataclass(frozen=True)
class Wants:
    """What the model takes."""

    graph: bool  # It cannot do without one for features.
    video: bool  # It can make rows from a video.


class _Folder:
    def __init__(self, root: Path, leaving_out: Path | None = None) -> None:
        self.root, self.paths = root, list(walk(root, leaving_out))

    def videos(self) -> Listing:
        return Listing(Listed.video(path, self.root) for path in each_once(filter(is_video, self.paths)))

    def companions(self, suffixes: Sequence[str]) -> Listing:
        return Listing.companions(self.root, self.paths, suffixes)


class Scan:
    """Every video under the resolved `folder`. One that has features of its own is encoded from those."""

    def __init__(
        self, folder: Path, library: Path | None, companions: Companions, wants: Wants, checksums: Checksums
    ) -> None:
        self._given, self._wants, self._checksums = companions, wants, checksums
        self._folder = _Folder(folder, None if library and folder.is_relative_to(library) else library)
        elsewhere = cache(lambda place: _Folder(Path(place).resolve()) if place else self._folder)
        self._here = self._folder.videos()
        self._videos = elsewhere(companions.videos).videos() if companions.videos else self._here
        any_graphs = wants.graph or bool(companions.graphs)
        self._graphs = elsewhere(companions.graphs).companions([scene_graph.SUFFIX] * any_graphs)
        self._streams = {place: elsewhere(place).companions(features.SUFFIXES) for place in companions.streams}
        self._timed, self._features = Ids(companions.durations_s), self._folder.companions(features.SUFFIXES)
        places = {file.path.with_suffix("") for file in (*self._features.files, *self._here.files)}
        self._namesakes = Counter(place.name for place in places)

    def sources(self) -> list[Source]:
        listing = self._features
        once = set(each_once(file.path for file in listing.files))
        # Where a name has a NumPy file and another kind, the other is not its features.
        numpy_names = {file.path.with_suffix("") for file in listing.files if file.is_numpy}
        files = [
            x for x in listing.files if x.path in once and (x.is_numpy or x.path.with_suffix("") not in numpy_names)
        ]
        claims: dict[Path, list[tuple[Listed, Source]]] = defaultdict(list)
        for file in progress(files, "Matching features to videos"):
            source = self._from_features(file)
            claims[source.video].append((file, source))
        raw = {video.path: self._from_video(video) for video in self._here.files}
        found = [source for each in claims.values() for source in self._settled(each)]
        found = [replace(x, instead=raw.get(x.video)) if self._wants.video else x for x in found]
        others = (x for x in self._folder.paths if x.suffix.lower() not in COMPANION_SUFFIXES and not is_video(x))
        note_left_out(others, "videos or features")
        taken = {source.video for source in found}
        return found + [source for path, source in raw.items() if path not in taken]

    def _settled(self, claims: list[tuple[Listed, Source]]) -> list[Source]:
        """Of several files that bear one video's name, those with its checksum come first, and outdated ones last."""
        (best, first), *rest = sorted(claims, key=lambda x: (isinstance(x[1].fault, WrongVideo), not x[0].sha256))
        found = [first]
        for file, source in rest:
            if file.origin not in (None, first.video) and source.fault:  # of another video, which is not here
                found.append(self._from_features(file, alone=True))
            elif best.sha256 or source.fault:
                log.info("%s is left out: %s has the features of %s.", file.path, best.path, first.video)
            else:
                fault = TbsgError(f"{file.path} and {best.path} are both of {first.video}.")
                found.append(Source(file.path, file.identity, (file.path,), fault=fault))
        return found

    def _from_video(self, video: Listed) -> Source:
        source = Source(video.path, video.identity, (video.path,))
        try:
            _check_name(video.path)
            return replace(source, graph=self._graph_of(video))
        except (TbsgError, OSError) as error:
            return replace(source, fault=TbsgError(explain(error)))

    def _from_features(self, file: Listed, alone: bool = False) -> Source:
        source = Source(file.path, file.identity, (file.path,))
        try:
            _check_name(file.path)
            if video := None if alone else self._video_of(file):
                _check_name(video.path)
                source = replace(source, video=video.path)
                if file.sha256 and file.sha256 != self._checksums(video.path):
                    fault = f"{file.path} was not extracted from {video.path} as it is now. Run `tbsg extract` again."
                    return replace(source, fault=WrongVideo(fault))
            if not (graph := self._graph_of(file)) and self._wants.graph:
                place = self._given.graphs or file.path.parent
                raise TbsgError(
                    f"{file.path} has no {file.path.stem}{scene_graph.SUFFIX} in {place}. Pass --graphs DIR."
                )
            others = [self._stream_of(file, place) for place in self._streams]
            names = (file.name, file.identity.name, file.path.stem, file.identity.name.rpartition("/")[2])
            durations = (self._given.durations_s[each] for name in names for each in self._timed.find(name))
            return replace(source, files=(file.path, *others), graph=graph, duration_s=next(durations, None))
        except (TbsgError, OSError) as error:
            return replace(source, fault=TbsgError(explain(error)))

    def _video_of(self, file: Listed) -> Listed | None:
        """The one with the checksum that the features record. Failing that, the one that has their name."""
        near = self._videos.named(file.origin.as_posix()) if file.origin else []
        near = near or self._match(self._videos, Identity(file.identity.name), file, self._given.videos)
        if file.sha256:
            same = self._with_checksum(near, file.sha256)
            if same := same or self._with_checksum(self._videos.named((file.origin or file.path).stem), file.sha256):
                return same
            if file.origin and is_there(file.origin) and not any(x.path.samefile(file.origin) for x in near):
                return None
        return _only(near, file)

    def _with_checksum(self, videos: Iterable[Listed], sha256: str) -> Listed | None:
        return next((video for video in videos if self._checksums(video.path) == sha256), None)

    def _graph_of(self, file: Listed) -> Path | None:
        found = self._match(self._graphs, file.identity, file, self._given.graphs)
        if file.kind == "video":  # A graph that `extract` made of another version is not this one's.
            found = [graph for graph in found if not graph.sha256 or graph.sha256 == self._checksums(file.path)]
        return graph.path if (graph := _only(found, file)) else None

    def _stream_of(self, file: Listed, place: Path | str) -> Path:
        if not (other := _only(self._match(self._streams[place], file.identity, file, place), file)):
            raise TbsgError(f"{file.path} has no second stream in {place}.")
        return other.path

    def _match(self, listing: Listing, video: Identity, file: Listed, elsewhere: Path | str | None) -> list[Listed]:
        """In a folder that was named for them, files of a unique name may lie anywhere. Otherwise, side by side."""
        return listing.find(video, self._namesakes[file.path.stem] == 1) if elsewhere else listing.beside(file)


def _only(found: Sequence[Listed], file: Listed) -> Listed | None:
    if len(found) > 1:
        raise TbsgError(f"Both {found[0].path} and {found[1].path} could belong with {file.path}. Rename one.")
    return found[0] if found else None


def _check_name(path: Path) -> None:
    if any(0xD800 <= ord(letter) <= 0xDFFF for letter in str(path)):
        raise TbsgError(f"The name of {str(path)!a} is not UTF-8. Rename it.")
