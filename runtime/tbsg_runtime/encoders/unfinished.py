"""The rows of a long video so far, kept in the cache so that a kill loses only the last minute's work."""

import math
from contextlib import suppress
from contextvars import ContextVar
from pathlib import Path
from time import monotonic
from typing import Any

import numpy as np
import safetensors.numpy

from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.storage import cache_folder, digest, write_bytes

KEEP_EVERY_S = 60.0
READ_AGAIN_S = 3.0  # A cut is known only from the frames on both sides of it.
keeping: ContextVar[bool] = ContextVar("keeping", default=True)  # Off for a video that will never be seen again.


class Unfinished:
    """`how` is whatever else the rows depend on. A cache that cannot be used only costs the chance to resume."""

    def __init__(self, video: Path, time: TimeBase, how: Any) -> None:
        state, self._time, self._kept_s = video.stat(), time, monotonic()
        version = [str(video.resolve()), state.st_size, state.st_mtime_ns, state.st_ctime_ns]
        self._path = cache_folder() / "unfinished" / f"{digest([version, time.step_s, time.offset_s, how])}.safetensors"

    def load(self) -> tuple[np.ndarray, tuple[float, ...]] | None:
        """The rows, and the cuts up to the time of the next row."""
        with suppress(OSError, safetensors.SafetensorError):
            file = safetensors.numpy.load(self._path.read_bytes())
            rows = file["rows"][: -math.ceil(READ_AGAIN_S / self._time.step_s)]
            until_s = self._time.to_seconds(float(len(rows)))
            return (rows, tuple(x for x in file["cuts_s"].tolist() if x <= until_s)) if len(rows) else None
        return None

    @property
    def is_due(self) -> bool:
        return keeping.get() and monotonic() - self._kept_s >= KEEP_EVERY_S

    def keep(self, rows: np.ndarray, cuts_s: tuple[float, ...]) -> None:
        with suppress(OSError):
            write_bytes(self._path, safetensors.numpy.save({"rows": rows, "cuts_s": np.array(cuts_s)}))
        self._kept_s = monotonic()

    def discard(self) -> None:
        with suppress(OSError):
            self._path.unlink()
