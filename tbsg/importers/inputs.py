"""Reading other tools' files safely, and working out when their frames were taken."""

import re
import zipfile
from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tbsg.data.annotations import numbered_lines, read_text
from tbsg.importers.pickles import load_pickle, load_torch
from tbsg_runtime.base.errors import TbsgError, reading
from tbsg_runtime.base.limits import MAX_GRAPH_BYTES, MAX_GRAPH_FRAMES, check_bytes, check_count
from tbsg_runtime.io.features.numpy_files import npz_arrays
from tbsg_runtime.io.storage import stays_inside
from tbsg_runtime.io.video.frames import Frames, is_video


def load(path: Path, kind: str) -> Any:
    """A .npz, a torch file or a pickle."""
    with reading(path, kind):
        check_bytes(path.stat().st_size, MAX_GRAPH_BYTES)
        if is_zip := zipfile.is_zipfile(path):
            with zipfile.ZipFile(path) as archive:
                check_count(sum(member.file_size for member in archive.infolist()), MAX_GRAPH_BYTES, "bytes unpacked")
        if path.suffix.lower() == ".npz":
            with npz_arrays(path) as arrays:
                return {name: array.fetch() for name, array in arrays.items()}
        return load_torch(path) if is_zip or path.suffix.lower() in (".pt", ".pth") else load_pickle(path)


def frame_key(key: str) -> tuple[str, int]:
    """ "001YG.mp4/000089.png" is frame 89 of 001YG, counted from 1."""
    match = re.fullmatch(r"([^/\\]{1,200}?)(?:\.\w+)?[/\\](\d+)\.\w+", key := key.strip().strip('"'))
    if not match or not stays_inside(match[1]):
        raise ValueError(f"{key[:80]!r} is not of the form VIDEO.mp4/000089.png")
    check_count(int(match[2]), MAX_GRAPH_FRAMES, "frames")
    return match[1], int(match[2])


def read_frame_list(path: Path) -> dict[str, np.ndarray]:
    numbers = defaultdict(set)
    for where, line in numbered_lines(path, read_text(path, "a frame list")):
        with reading(where, "a frame list"):
            video, number = frame_key(line)
        numbers[video].add(number)
    if not numbers:
        raise TbsgError(f"{path} lists no frames. It needs one to a line, such as VIDEO.mp4/000089.png.")
    return {video: np.array(sorted(each)) for video, each in numbers.items()}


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
        with reading(self.videos or "", "a folder of videos"):
            self._files = {file.stem: file for file in self.videos.iterdir() if is_video(file)} if self.videos else {}

    def size(self, video: str) -> tuple[int, int] | None:
        return Frames(self._files[video]).at(0).size if video in self._files else None

    def times_s(self, video: str, numbers: np.ndarray) -> np.ndarray:
        if self.fps is None and video not in self._files:
            raise TbsgError(f"{self.videos} has no video {video} to take the frame rate from.")
        return (numbers - 1) / (self.fps or Frames(self._files[video]).rate)
