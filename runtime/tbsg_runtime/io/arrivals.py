"""Which files in some folders have stopped changing. The caller says when to look, and what time it is."""

import os
import time
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from tbsg_runtime.io.folders import walk
from tbsg_runtime.io.video.kinds import is_video

QUIET_S = 5.0  # A file is at rest when it has not changed for so long,
INCOMPLETE_S = 60.0  # or so long, if it is a video that lacks its end,
OPEN_S = 600.0  # or so long, while a program has it open for writing.
State = tuple[int, int, int] | None  # None where there is no file


class _Change(NamedTuple):
    state: State
    since_s: float
    is_whole: bool | None = None  # once that has been looked into


def state_of(path: Path) -> State:
    """The change time moves with every write, even to a file that was given its whole size first."""
    try:
        found = path.stat()
    except OSError:
        return None
    return found.st_size, found.st_mtime_ns, found.st_ctime_ns


class Arrivals:
    def __init__(self, folders: Sequence[Path], matters: Callable[[Path], bool], leaving_out: Path | None) -> None:
        self._folders, self._matters, self._leaving_out = folders, matters, leaving_out
        self.at_rest: dict[Path, State] = {}
        self.changing: dict[Path, _Change] = {}
        self._is_first = True

    def sweep(self, now_s: float) -> None:
        """Look at every file. At the first look, those that were last written long ago are at rest already."""
        paths = {path for each in self._folders for path in walk(each, self._leaving_out, quiet=True)}
        for path in set(filter(self._matters, paths)) | self.at_rest.keys():
            state = state_of(path) if path in paths else None
            if self._is_first and state and time.time() - max(state[1:]) / 1e9 > OPEN_S:
                self.at_rest[path] = state
            elif path not in self.changing and state != self.at_rest.get(path):
                self.changing[path] = _Change(state, now_s)
        self._is_first = False

    def settle(self, now_s: float) -> bool:
        """Look at the files that were changing. Returns whether any has come to rest, or is gone for good."""
        for path, change in self.changing.items():
            with suppress(OSError), path.open("rb"):  # NFS asks its server for the size only when a file is opened.
                pass
            if (state := state_of(path)) != change.state:
                self.changing[path] = _Change(state, now_s)
        quiet = {path: change for path, change in self.changing.items() if now_s - change.since_s >= QUIET_S}
        written, has_news = _being_written(quiet), False
        for path, (state, since_s, is_whole) in quiet.items():
            if path in written and now_s - since_s < OPEN_S:
                continue
            if is_whole is None:
                self.changing[path] = _Change(state, since_s, is_whole := not state or _is_whole(path))
            if is_whole or now_s - since_s >= INCOMPLETE_S:
                has_news |= self.at_rest.pop(path, None) != self.changing.pop(path).state
                self.at_rest |= {path: state} if state else {}
        return has_news

    def is_at_rest(self, path: Path) -> bool:
        """Even now. A file that has come or gone since the last look is not."""
        return path not in self.changing and state_of(path) == self.at_rest.get(path)


def _being_written(paths: Iterable[Path]) -> set[Path]:
    """By a program on this machine that we may look into. Only Linux says how a file was opened."""
    real = {os.path.realpath(path): path for path in paths}
    files = []
    for program in psutil.process_iter() if real else ():
        with suppress(psutil.Error, OSError):  # Another's file on a dead mount must not end the watch.
            files += program.open_files()
    return {real[file.path] for file in files if file.path in real and getattr(file, "mode", "r") != "r"}


def _is_whole(path: Path) -> bool:
    from tbsg_runtime.io.video.ending import has_its_end

    return not is_video(path) or has_its_end(path)
