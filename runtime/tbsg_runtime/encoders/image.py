"""Rows from a video file, with a bundle's own image encoder and no torch."""

from collections.abc import Callable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
from PIL import Image

from tbsg_runtime.backends.base import Backend
from tbsg_runtime.core.encoder import Encoder
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.features import FeatureFile

BATCH = 8


def centre_square(image: Image.Image, side: int) -> np.ndarray:
    """[side, side, 3] in bytes"""
    short = min(image.size)
    left, top = (image.width - short) / 2, (image.height - short) / 2
    box = (left, top, left + short, top + short)
    return np.asarray(image.resize((side, side), Image.Resampling.BICUBIC, box, reducing_gap=3))


class ImageEncoder:
    """The `image` graph of a backend. `call` is its pipeline's, which knows whether it has been closed."""

    def __init__(
        self, backend: Backend, encoder: Encoder, call: Callable[[Callable[[], np.ndarray]], np.ndarray]
    ) -> None:
        self.backend, self.encoder, self._call = backend, encoder, call

    def __call__(self, squares: Sequence[np.ndarray] | np.ndarray) -> np.ndarray:
        """Unit-length embeddings [pictures, width]. Other callers get their turns between the batches."""
        size, embeddings = self.backend.limit("image")["pictures"], [np.empty((0, self.encoder.width), np.float32)]
        for first in range(0, len(squares), size):
            embeddings.append(self._call(partial(self._run, np.ascontiguousarray(squares[first : first + size]))))
        return np.concatenate(embeddings)

    def _run(self, pixels: np.ndarray) -> np.ndarray:
        return self.backend.fetch(self.backend.run("image", {"pixels": pixels})["embeddings"][: len(pixels)])

    def rows(self, path: Path, time: TimeBase, encoder: Encoder | None = None) -> FeatureFile:
        """A video's rows, rounded as they are when stored. `encoder` asks for another view than the model's."""
        from tbsg_runtime.io.video.frames import Frames  # A search need not load the decoders.

        frames, encoder, parts, shown = Frames(path), encoder or self.encoder, [], []
        if encoder.view == "whole":
            for batch in frames.pictures(time, (encoder.side, encoder.side), BATCH, "Reading"):
                parts.append(self(batch.pixels).astype(np.float16))
                shown.append(batch.rows)
            rows = np.concatenate(parts)[np.concatenate(shown)]
        else:
            batches = frames.batches(time, partial(centre_square, side=encoder.side), BATCH, "Reading")
            rows = np.concatenate([self(squares).astype(np.float16) for squares in batches])
        return FeatureFile(
            path, rows.astype(np.float32), time, frames.duration_s, encoder.name, frames.cuts_s, encoder=encoder
        )
