"""Reading other tools' files safely, and working out when their frames were taken."""

import re
import zipfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tbsg.data.annotations import numbered_lines, read_text
from tbsg.data.plain_text import field
from tbsg.importers.pickles import load_pickle, load_torch
from tbsg_runtime.base.errors import FileFault, TbsgError, naming, parsing
from tbsg_runtime.base.limits import MAX_GRAPH_BYTES, MAX_GRAPH_FRAMES, MAX_GRAPH_NODES, check_bytes, check_count
from tbsg_runtime.io.features.numpy_files import npz_arrays
from tbsg_runtime.io.storage import stays_inside
from tbsg_runtime.io.video.frames import Frames
from tbsg_runtime.io.video.kinds import is_video


def load(path: Path, kind: str) -> dict[Any, Any]:
    """The dictionary in a .npz, a torch file or a pickle."""
    with naming(path, kind):
        check_bytes(path.stat().st_size, MAX_GRAPH_BYTES)
        with parsing():
            members = zipfile.ZipFile(path).infolist() if zipfile.is_zipfile(path) else []
        check_count(sum(member.file_size for member in members), MAX_GRAPH_BYTES, "bytes unpacked")
        if path.suffix.lower() == ".npz":
            with npz_arrays(path) as arrays:
                return {name: array.fetch() for name, array in arrays.items()}
        found = load_torch(path) if members or path.suffix.lower() in (".pt", ".pth") else load_pickle(path)
        if not isinstance(found, dict):
            raise FileFault(f"it holds a {type(found).__name__}, and a dictionary was expected")
        return found


def numbers(record: Any, key: str, width: int = 0) -> np.ndarray:
    """A field's finite numbers. With `width`, they are made rows of that many."""
    value = field(record, key)
    with parsing():
        array = np.asarray(value.detach() if hasattr(value, "detach") else value)
    # A tensor can repeat one stored number to any shape, so the size of its file says nothing.
    check_count(len(array) if array.ndim else 0, MAX_GRAPH_NODES, f"rows of {key}")
    check_count(array.nbytes, MAX_GRAPH_BYTES, f"bytes of {key}")
    if array.dtype.kind not in "biuf" or not array.ndim or not np.isfinite(array).all():
        raise FileFault(f"{key} must be an array of finite numbers")
    if width and array.size % width:
        raise FileFault(f"{key} has shape {list(array.shape)}, which does not make rows of {width}")
    return array.reshape(-1, width) if width else array


def frame_size(record: Any, key: str) -> np.ndarray:
    """Width, height, width and height, to divide a box by."""
    if (size := numbers(record, key)).shape != (2,) or not (size > 0).all():
        raise FileFault(f"{key} must be a width and a height")
    return np.tile(size, 2)


def frame_key(key: object) -> tuple[str, int]:
    """ "001YG.mp4/000089.png" is frame 89 of 001YG, counted from 1."""
    match = re.fullmatch(r"([^/\\]{1,200}?)(?:\.\w+)?[/\\](\d{1,99})\.\w+", key := str(key).strip().strip('"'))
    if not match or not stays_inside(match[1]):
        raise FileFault(f"{key[:80]!r} is not of the form VIDEO.mp4/000089.png")
    check_count(int(match[2]), MAX_GRAPH_FRAMES, "frames")
    return match[1], int(match[2])


def read_frame_list(path: Path) -> dict[str, np.ndarray]:
    listed = defaultdict(set)
    for where, line in numbered_lines(path, read_text(path, "a frame list")):
        with naming(where, "a frame list"):
            video, number = frame_key(line)
        listed[video].add(number)
    if not listed:
        raise TbsgError(f"{path} lists no frames. It needs one to a line, such as VIDEO.mp4/000089.png.")
    return {video: np.array(sorted(each)) for video, each in listed.items()}


@dataclass
class Rates:
    """Each video's own frame rate, in which frame numbers count. Charades' videos differ."""

    fps: float | None
    videos: Path | None

    def __post_init__(self) -> None:
        if self.fps is None and self.videos is None:
            raise TbsgError(
                "Frame numbers count at each video's own rate. Pass --videos DIR, or --fps if all share one."
            )
        with naming(self.videos or "", "a folder of videos"):
            self._files = {file.stem: file for file in self.videos.iterdir() if is_video(file)} if self.videos else {}

    def size(self, video: str) -> tuple[int, int] | None:
        return Frames(self._files[video]).at(0).size if video in self._files else None

    def times_s(self, video: str, frames: np.ndarray) -> np.ndarray:
        if self.fps is None and video not in self._files:
            raise TbsgError(f"{self.videos} has no video {video} to take the frame rate from.")
        return (frames - 1) / (self.fps or Frames(self._files[video]).rate)
