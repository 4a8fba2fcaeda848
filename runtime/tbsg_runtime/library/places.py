"""Where a library's videos lie: short names that tell them apart, and which of them a path means."""

import os
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.library.catalogue import Catalogue


def short_names(paths: Iterable[str]) -> dict[str, str]:
    """For each path, the shortest end of it that no other has."""
    found: dict[str, str] = {}
    left, depth = {path: path.split(os.sep) for path in paths}, 0  # noqa: PTH206
    while left:
        depth += 1
        ends = {path: "/".join(parts[-depth:]) for path, parts in left.items()}
        counts = Counter(ends.values())
        found |= {path: end for path, end in ends.items() if counts[end] == 1}
        left = {path: parts for path, parts in left.items() if path not in found}
    return found


def chosen(catalogue: Catalogue, folder: Path | str | None, video: Path | str | None = None) -> frozenset[str]:
    """The ids of the videos in a folder, or of one video. Each is a path, or else the end of one."""
    paths = {id: entry.video for id, entry in catalogue.entries.items()}
    if folder:
        starts, end = (tuple(each.rstrip(os.sep) + os.sep for each in _absolute(folder)), _end(folder) + os.sep)
        under = {id: path for id, path in paths.items() if path.startswith(starts)}
        if not (paths := under or {id: path for id, path in paths.items() if end in path}):
            raise TbsgError(f"The library has no videos in {folder}.")
    if video:
        whole, end = _absolute(video), _end(video)
        same = {id: path for id, path in paths.items() if path in whole or id == video}
        if not (paths := same or {id: path for id, path in paths.items() if path.endswith(end)}):
            raise TbsgError(f"The library has no video {video}{f' in {folder}' if folder else ''}.")
        if len(paths) > 1:
            raise TbsgError(f"{video} could be {' or '.join(sorted(paths.values())[:2])}. Give more of its path.")
    return frozenset(paths)


def _absolute(path: Path | str) -> set[str]:
    return set() if "\0" in str(path) else {os.path.realpath(path), os.path.normpath(Path(path).absolute())}


def _end(path: Path | str) -> str:
    return os.sep + os.path.normpath(path)
