"""Rows from a video file, with a bundle's own image encoder and no torch."""

import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
from PIL import Image

from tbsg_runtime.backends.base import Backend
from tbsg_runtime.backends.cpu import CpuBackend
from tbsg_runtime.base.console import log
from tbsg_runtime.base.threads import ahead, spread
from tbsg_runtime.core.encoder import Encoder
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.encoders.unfinished import Unfinished
from tbsg_runtime.io.features import FeatureFile

if TYPE_CHECKING:
    from tbsg_runtime.io.video.frames import Frames, Tap

BATCH = 8
MOST_FILES = 8
Arrays = dict[str, np.ndarray]


def files_at_once(cores: int) -> int:
    """One file's decoder and encoder have threads of their own. Others fill the gaps between their jobs."""
    return min(MOST_FILES, 1 + cores // 2)


def centre_square(image: Image.Image, side: int) -> np.ndarray:
    """[side, side, 3] in bytes"""
    short = min(image.size)
    left, top = (image.width - short) / 2, (image.height - short) / 2
    box = (left, top, left + short, top + short)
    return np.asarray(image.resize((side, side), Image.Resampling.BICUBIC, box, reducing_gap=3))


class PictureGraphs:
    """Runs the graphs that read a video, each call on a core of its own.

    `call` is the backend's pipeline's, which knows whether it has been closed.
    """

    def __init__(self, backend: Backend, call: Callable[[Callable[[], Arrays]], Arrays]) -> None:
        self.backend, self._call = backend, call
        self.threads = backend.threads if isinstance(backend, CpuBackend) else 1
        self._running = threading.Semaphore(self.threads)

    def run(self, graph: str, inputs: Mapping[str, np.ndarray], count: int | None = None) -> Arrays:
        """The first `count` rows of each output."""

        def run() -> Arrays:
            return {name: self.backend.fetch(each[:count]) for name, each in self.backend.run(graph, inputs).items()}

        inputs = {name: np.ascontiguousarray(each) for name, each in inputs.items()}
        with self._running:
            return self._call(run)


class ImageEncoder:
    """The `image` graph of a backend."""

    def __init__(self, graphs: PictureGraphs, encoder: Encoder) -> None:
        self.backend, self.encoder, self._graphs = graphs.backend, encoder, graphs
        self._size, self._threads = self.backend.limit("image")["pictures"], graphs.threads

    def __call__(self, squares: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        """Unit-length embeddings [pictures, width]. Other callers get their turns between the batches."""
        batches = [squares[first : first + self._size] for first in range(0, len(squares), self._size)]
        embeddings = spread(self._embed, batches, self._threads)
        return np.concatenate([np.empty((0, self.encoder.width), np.float32), *embeddings])

    def _embed(self, squares: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        return self._graphs.run("image", {"pixels": np.asarray(squares)}, len(squares))["embeddings"]

    def rows(
        self, path: Path, time: TimeBase, encoder: Encoder | None = None, resume: bool = True, tap: "Tap | None" = None
    ) -> FeatureFile:
        """A video's rows, rounded as they are when stored. `encoder` asks for another view than the model's."""
        from tbsg_runtime.io.video.frames import Frames  # A search need not load the decoders.

        frames, encoder = Frames(path, tap), encoder or self.encoder
        if encoder.view == "whole":
            rows, cuts_s = self._whole(frames, time, resume and not tap)
        else:
            batches = frames.batches(time, partial(centre_square, side=encoder.side), self._size, "Reading")
            rows = np.concatenate(list(ahead(self, batches, self._threads)), dtype=np.float16)
            cuts_s = frames.cuts_s or ()
        return FeatureFile(
            path, rows.astype(np.float32), time, frames.duration_s, encoder.name, cuts_s, encoder=encoder
        )

    def _whole(self, frames: "Frames", time: TimeBase, resume: bool) -> tuple[np.ndarray, tuple[float, ...]]:
        unfinished = Unfinished(frames.path, time, [self.encoder.name, self.backend.precision])
        parts, cuts_s, first_row = [], tuple[float, ...](), 0
        if resume and (kept := unfinished.load()):
            parts, cuts_s, first_row = [kept[0]], kept[1], len(kept[0])
        from_s = time.to_seconds(float(first_row)) if first_row else 0.0
        if first_row:
            log.info("Going on with %s from %.0f s.", frames.path, from_s)
        for rows in self._rows_from(frames, time, first_row):
            parts.append(rows)
            if unfinished.is_due:
                unfinished.keep(np.concatenate(parts), (*cuts_s, *(x for x in frames.cuts_so_far() if x > from_s)))
        unfinished.discard()
        return np.concatenate(parts), (*cuts_s, *(frames.cuts_s or ()))

    def _rows_from(self, frames: "Frames", time: TimeBase, first_row: int) -> Iterator[np.ndarray]:
        batches = frames.pictures(time, (self.encoder.side, self.encoder.side), self._size, "Reading", first_row)
        recent, count = np.empty((0, self.encoder.width), np.float16), 0  # A batch may repeat the picture before it.
        for new, shown in ahead(lambda batch: (self(batch.pixels), batch.rows), batches, self._threads):
            recent, count = np.concatenate([recent[-1:], new], dtype=np.float16), count + len(new)
            yield recent[shown - count]
