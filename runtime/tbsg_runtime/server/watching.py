"""Folders that a server keeps its library up to date with, each on a thread."""

from collections.abc import Sequence
from concurrent.futures import CancelledError
from contextlib import suppress
from pathlib import Path
from threading import Event, Thread

from tbsg_runtime.base.console import log, watcher
from tbsg_runtime.library.indexer import IsReady, Outcome
from tbsg_runtime.library.library import Library
from tbsg_runtime.library.watching import Watch


class Watched:
    def __init__(self, library: Library, folders: Sequence[Path], uploads: Path | None) -> None:
        self._library, self._uploads, self._stop = library, uploads, Event()
        self._threads = [Thread(target=self._follow, args=[each.resolve()], daemon=True) for each in folders]
        self._shares: dict[Path, float] = {}

    @property
    def progress(self) -> float | None:
        """From 0 to 1, while files are being taken in."""
        return min(self._shares.copy().values(), default=None)

    def start(self) -> None:
        for thread in self._threads:
            thread.start()

    def stop(self) -> None:
        """A video that is half read is left for the next start."""
        self._stop.set()
        for thread in self._threads:
            thread.join()

    def _follow(self, folder: Path) -> None:
        def report(share: float) -> None:
            if self._stop.is_set():
                raise CancelledError
            self._shares[folder] = share

        def index(is_ready: IsReady) -> Outcome:
            try:
                return self._library.index(folder, is_ready=is_ready)
            finally:
                self._shares.pop(folder, None)

        watcher.set(report)
        with suppress(CancelledError):
            for outcome in Watch(index, [folder], self._library.store.folder, self._uploads).outcomes(self._stop):
                log.info("%s: %s", folder, outcome)
