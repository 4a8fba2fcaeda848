"""Which video a file is of, and which files a name means. `extract`, `train`, `index` and marks all ask here.

A video's identity is its path under the folder that was given, and its checksum. People may name one by any end of its
path, with or without the extension, as long as that fits no other.
"""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath
from typing import Any, Literal, NamedTuple

from tbsg_runtime.base.errors import TbsgError, reading
from tbsg_runtime.io.features import NUMPY_SUFFIXES, numpy_files
from tbsg_runtime.io.ids import STREAM_SUFFIXES, plain_id, split_extension

DIGITS = 16  # of a checksum, in an identity's text


class Identity(NamedTuple):
    name: str  # with "/" between its parts
    sha256: str | None = None  # None where the video itself was never seen

    def __str__(self) -> str:
        return f"{self.name}@{self.sha256[:DIGITS]}" if self.sha256 else self.name

    @classmethod
    def parse(cls, text: str) -> "Identity":
        match = re.fullmatch(rf"(.+)@([0-9a-f]{{{DIGITS}}})", text, re.DOTALL)
        return cls(*match.groups()) if match else cls(text)


@dataclass(frozen=True)
class Listed:
    """A video, its features or its scene graph."""

    path: Path
    name: str  # of the video, as `extract` recorded it; or else the file's own path under its folder
    sha256: str | None = None  # of the video, if recorded
    origin: Path | None = None  # where the video was, if recorded
    kind: Literal["video", "companion", "member"] = "companion"  # A member of an HDF5 file has no suffix.

    @classmethod
    def video(cls, path: Path, folder: Path) -> "Listed":
        return cls(path, path.relative_to(folder).as_posix(), kind="video")

    @classmethod
    def companion(cls, path: Path, folder: Path) -> "Listed":
        """Features or a scene graph. A graph is of the same video as the extracted features of its name."""
        plain = cls(path, path.relative_to(folder).with_suffix("").as_posix())
        record = made_from(path.with_suffix(".npz")) if path.suffix in (".npz", ".safetensors") else {}
        sha256, name, origin = (record.get(key) for key in ("sha256", "name", "path"))
        if isinstance(name, str) and isinstance(origin, str) and PurePosixPath(name).name:
            plain = replace(plain, name=name, origin=Path(origin))
        return replace(plain, sha256=sha256) if isinstance(sha256, str) else plain

    @property
    def identity(self) -> Identity:
        return Identity(self.name if self.origin or self.kind == "video" else without_stream(self.name), self.sha256)

    @property
    def is_numpy(self) -> bool:
        """A .pt beside a NumPy file of the same name is often something else, such as detections."""
        return self.path.suffix.lower() in NUMPY_SUFFIXES

    def spellings(self) -> Iterator[str]:
        """The paths whose ends name it."""
        if video := self.path.absolute() if self.kind == "video" else self.origin:
            yield video.as_posix()
            if not split_extension(video.name)[1]:  # an extension that is not known as one
                yield video.as_posix().removesuffix(video.suffix)
        if not (video and video.stem == self.path.stem):  # Features that were renamed answer to both names.
            own = self.path.absolute().as_posix().removesuffix(self.path.suffix if self.kind == "companion" else "")
            yield from (own, without_stream(own))


def made_from(features: Path) -> dict[str, Any]:
    """What `extract` recorded of the video in a feature file. It is empty for any other file, or none."""
    try:
        with reading(features, "features"), numpy_files.npz_arrays(features) as arrays:
            metadata = json.loads(arrays["metadata_json"].read().item())
    except TbsgError:
        return {}
    record = metadata.get("made_from") if isinstance(metadata, dict) else None
    return record if isinstance(record, dict) else {}


def without_stream(name: str) -> str:
    return next((name.removesuffix(each) for each in STREAM_SUFFIXES if name.endswith(each)), name)


class Listing:
    """Files of one kind, to be looked up by the videos that they are of."""

    def __init__(self, files: Iterable[Listed]) -> None:
        self.files = list(files)
        self._by_checksum: dict[str, list[Listed]] = defaultdict(list)
        self._by_end: dict[str, list[tuple[str, Listed]]] = defaultdict(list)  # with the extension that each has
        self._by_place: dict[Path, list[Listed]] = defaultdict(list)
        for file in self.files:
            self._by_place[file.path.with_suffix("")].append(file)
            if file.sha256:
                self._by_checksum[file.sha256[:DIGITS]].append(file)
            for stem, extension in set(map(split_extension, file.spellings())):
                parts = stem.split("/")
                for first in range(len(parts)):
                    self._by_end["/".join(parts[first:])].append((extension, file))

    @classmethod
    def companions(cls, folder: Path, paths: Iterable[Path], suffixes: Iterable[str]) -> "Listing":
        return cls(Listed.companion(path, folder) for path in paths if path.suffix.lower() in suffixes)

    def find(self, video: Identity, anywhere: bool = False) -> list[Listed]:
        """The files that could be meant, so more than one is an error. None is of a video with another checksum.

        With `anywhere`, a file that does not know its video's folder may be found by its last name.
        """
        if video.sha256 and (same := self._by_checksum.get(video.sha256[:DIGITS])):
            return [min(same, key=lambda file: file.name != video.name)]
        names = [video.name, *[video.name.rpartition("/")[2]] * anywhere]
        for name in names:
            files = [file for file in self.named(name) if not (video.sha256 and file.sha256)]
            if files := [file for file in files if name == video.name or not file.origin]:
                return _narrowed(files, name)
        return []

    def beside(self, file: Listed) -> list[Listed]:
        """The files of its name in its own folder."""
        own = file.path.absolute().as_posix().removesuffix(file.path.suffix if file.kind == "companion" else "")
        if same := self._by_place.get(file.path.with_suffix("")):
            return same
        return [each for each in self.named(without_stream(own)) if each.path.parent == file.path.parent]

    def named(self, name: str) -> list[Listed]:
        """Every file that a name fits. a.mov is never a.mp4, and ActivityNet's v_ is often dropped from features."""
        stem, extension = split_extension(name.replace("\\", "/").removeprefix("./"))
        found = (each for end in {stem: 0, stem.removeprefix("v_"): 0} for each in self._by_end.get(end, ()))
        return list(dict.fromkeys(file for theirs, file in found if not extension or theirs in ("", extension)))


def _narrowed(files: list[Listed], name: str) -> list[Listed]:
    def prefer(test: Callable[[Listed], bool]) -> None:
        files[:] = list(filter(test, files)) or files

    if any(file.sha256 for file in files):  # These are different videos, and only a whole name tells them apart.
        prefer(lambda file: bool(file.origin) and split_extension(file.name) == split_extension(name))
    else:
        prefer(lambda file: file.name.count("/") == name.count("/"))
    if len({file.path.parent for file in files}) == 1:
        prefer(lambda file: file.is_numpy)
        if not any(file.sha256 for file in files):
            prefer(lambda file: plain_id(without_stream(file.name)).endswith(plain_id(name)))
            prefer(lambda file: file.name == without_stream(file.name))
            prefer(lambda file: file.name == name)
    return files
