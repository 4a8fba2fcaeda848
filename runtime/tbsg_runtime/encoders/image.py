"""CLIP rows from a video file, with a bundle's own image encoder and no torch."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
from PIL import Image

from tbsg_runtime.backends.cpu import cpu_session, default_threads
from tbsg_runtime.backends.ort_cuda import cuda_session
from tbsg_runtime.base.errors import TbsgError, describe
from tbsg_runtime.bundles.bundle import Bundle
from tbsg_runtime.core.encoder import CLIP
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.features import FeatureFile
from tbsg_runtime.io.video.frames import Frames

IMAGE_GRAPH = "onnx/image.onnx"
IMAGE_REFERENCE = "reference/image.safetensors"
SIDE = 224
BATCH = 8
TOLERANCE = 0.01


def centre_square(image: Image.Image, side: int = SIDE) -> np.ndarray:
    """CLIP's view of a picture: its middle square, [side, side, 3] in bytes."""
    short = min(image.size)
    left, top = (image.width - short) / 2, (image.height - short) / 2
    box = (left, top, left + short, top + short)
    return np.asarray(image.resize((side, side), Image.Resampling.BICUBIC, box, reducing_gap=3))


class ImageEncoder:
    """Like every backend, it first has to reproduce PyTorch's output for the bundle's reference picture."""

    def __init__(self, bundle: Bundle, on_gpu: bool = False, threads: int | None = None) -> None:
        path = bundle.file(IMAGE_GRAPH)
        self._session = cuda_session(path, None) if on_gpu else cpu_session(path, "fp32", threads or default_threads())
        reference = bundle.arrays(IMAGE_REFERENCE)
        if not np.linalg.norm(self(list(reference["pixels"])) - reference["embeddings"], axis=1).max() <= TOLERANCE:
            raise TbsgError("The image encoder does not reproduce the bundle's reference output on this machine.")

    def __call__(self, squares: Sequence[np.ndarray]) -> np.ndarray:
        """Unit-length embeddings [pictures, 512]"""
        pixels = np.stack(squares)
        try:
            return self._session.run(None, {"pixels": pixels})[0]
        except Exception as error:  # ONNX Runtime's errors, such as a GPU out of memory, share no narrower class.
            raise TbsgError(f"ONNX Runtime could not run the image encoder: {describe(error)}") from error

    def rows(self, path: Path, time: TimeBase) -> FeatureFile:
        """A video's rows, rounded as they are when stored."""
        frames = Frames(path)
        rows = [self(batch).astype(np.float16) for batch in frames.batches(time, centre_square, BATCH, "Reading")]
        found = np.concatenate(rows).astype(np.float32)
        return FeatureFile(path, found, time, frames.duration_s, CLIP.name, frames.cuts_s, None, CLIP.seeing("centre"))
