"""Keep a library up to date with a folder, taking each file in once it has stopped changing."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from threading import Event
from typing import TYPE_CHECKING, Any

from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import TbsgError, explain
from tbsg_runtime.io import features
from tbsg_runtime.io.arrivals import Arrivals, State
from tbsg_runtime.io.notices import ticks
from tbsg_runtime.io.video.kinds import is_video
from tbsg_runtime.library.indexer import IsReady, Outcome
from tbsg_runtime.library.sources import COMPANION_SUFFIXES

if TYPE_CHECKING:
    from tbsg_runtime.library.library import Library

POLL_S = 2.0
SWEEP_S = 60.0  # A watch misses some things, such as a disk that is mounted inside the folder.
IDLE = 4  # times as long as a look at every file took, before the next
RETRY_S = 30.0


def _is_footage(path: Path) -> bool:
    return path.suffix.lower() in features.SUFFIXES or is_video(path)


def _matters(path: Path) -> bool:
    return path.suffix.lower() in COMPANION_SUFFIXES or is_video(path)


def watch(library: "Library", folder: Path, stop: Event, options: Mapping[str, Any]) -> Iterator[Outcome]:
    """`options` are those of `Library.index`."""
    if options.get("purge"):
        raise TbsgError("A watch never purges, since a disk that is unplugged looks like videos that were deleted.")
    others = [options.get("videos"), options.get("graphs"), *options.get("streams", ())]
    folders = [Path(each).resolve() for each in (folder, *others) if each]
    if missing := [each for each in folders if not each.is_dir()]:
        raise TbsgError(f"{missing[0]} is not a folder.")

    def index(is_ready: IsReady) -> Outcome:
        return library.index(folders[0], is_ready=is_ready, **options)

    return Watch(index, folders, library.store.folder).outcomes(stop)


class Watch:
    """The first folder is the one that `index` takes in. The others hold files that go with its own."""

    def __init__(
        self,
        index: Callable[[IsReady], Outcome],
        folders: Sequence[Path],
        library: Path | None,
        leaving_out: Path | None = None,
    ) -> None:
        """What is in `leaving_out` is indexed by somebody else."""
        self._index, self._folders = index, folders
        library = None if library and folders[0].is_relative_to(library) else library
        self._apart = [each for each in (library, leaving_out) if each]
        self._arrivals = Arrivals(folders, lambda path: not self._is_apart(path) and _matters(path), library)
        self._failed: set[tuple[tuple[Path, State], ...]] = set()  # These are tried again only once they have changed.
        self._swept_s = self._rested_s = self._due_s = -math.inf
        self._has_news = self._is_away = False

    def outcomes(self, stop: Event) -> Iterator[Outcome]:
        log.info("Watching %s.", self._folders[0])
        while not stop.is_set():
            self._failed.clear()
            self._swept_s = self._rested_s = self._due_s = -math.inf
            for changed in ticks(self._folders, stop):
                if outcome := self.tick(changed, time.monotonic()):
                    yield outcome

    def tick(self, changed: set[Path] | None, now_s: float) -> Outcome | None:
        """Do what is due. `changed` has the paths that the system has told of, and is None where it cannot."""
        arrivals = self._arrivals
        self._has_news |= any(path not in arrivals.changing and not self._is_apart(path) for path in changed or ())
        is_stale = self._has_news or now_s - self._swept_s >= (POLL_S if changed is None else SWEEP_S)
        if is_stale and now_s >= self._rested_s:
            self._sweep(now_s)
        if self._is_away:
            return None
        if arrivals.settle(now_s):
            self._due_s = now_s
        if now_s < self._due_s:
            return None
        self._due_s = math.inf
        if not any(path.is_relative_to(self._folders[0]) and _is_footage(path) for path in arrivals.at_rest):
            return None  # A disk that is not mounted looks the same, so nothing is removed.
        try:
            outcome = self._index(self._is_ready)
        except (TbsgError, OSError, MemoryError) as error:
            log.error("%s", explain(error))
            self._due_s = now_s + RETRY_S
            return None
        self._failed.update(map(self._version, outcome.failed))
        return outcome if outcome.counts.total() > outcome.counts["unchanged"] else None

    def _sweep(self, now_s: float) -> None:
        started_s, self._has_news = time.monotonic(), False
        try:
            self._arrivals.sweep(now_s)
            self._is_away = False
        except OSError as error:
            if not self._is_away:
                log.warning(
                    "%s Its videos stay in the library, and it is watched again when it is back.", explain(error)
                )
            self._is_away = True
        self._swept_s, self._rested_s = now_s, now_s + IDLE * (time.monotonic() - started_s)

    def _is_apart(self, path: Path) -> bool:
        return any(map(path.is_relative_to, self._apart))

    def _version(self, files: Sequence[Path]) -> tuple[tuple[Path, State], ...]:
        return tuple((path, self._arrivals.at_rest.get(path)) for path in files)

    def _is_ready(self, files: Sequence[Path]) -> bool:
        return all(map(self._arrivals.is_at_rest, files)) and self._version(files) not in self._failed
