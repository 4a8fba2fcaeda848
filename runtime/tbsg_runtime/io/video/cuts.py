"""Hard cuts, found in thumbnails of a video's frames as they are decoded."""

from typing import NamedTuple

import numpy as np

WIDTH, HEIGHT = 48, 32  # of a thumbnail
NEIGHBOURS = 3  # changes on either side that a cut must stand out from
STANDS_OUT = 1.5
LEAST_CHANGE = 0.1


class _Look(NamedTuple):
    layout: np.ndarray  # the mean colours of a coarse grid
    colours: np.ndarray  # each quarter's values in order, which motion hardly changes
    contrast: float

    @classmethod
    def of(cls, thumbnail: np.ndarray) -> "_Look":
        pixels = thumbnail.transpose(2, 0, 1).astype(np.float32) / 255
        layout = pixels.reshape(3, HEIGHT // 4, 4, WIDTH).sum(2).reshape(3, -1, 4).sum(2) / 16
        quarters = pixels.reshape(3, 2, HEIGHT // 2, 2, WIDTH // 2).transpose(0, 1, 3, 2, 4).reshape(12, -1)
        return cls(layout, np.sort(quarters), float(np.sqrt(layout.var(axis=1).mean())))

    def change_to(self, other: "_Look") -> float:
        """Against the pictures' own contrast, so that a cut in a dark scene counts too."""
        both = np.abs(self.layout - other.layout).mean() * np.abs(self.colours - other.colours).mean()
        return float(np.sqrt(both)) / (self.contrast + other.contrast + 0.1)


class CutDetector:
    """Give it frames in order, at least about three a second. A cut's time is that of the first frame after it."""

    def __init__(self) -> None:
        self._last: _Look | None = None
        self._times_s: list[float] = []
        self._changes: list[float] = []

    def add(self, at_s: float, thumbnail: np.ndarray) -> None:
        """thumbnail [HEIGHT, WIDTH, 3] in bytes"""
        look = _Look.of(thumbnail)
        if self._last is not None:
            self._times_s.append(at_s)
            self._changes.append(self._last.change_to(look))
        self._last = look

    def cuts_s(self) -> tuple[float, ...]:
        """Motion changes many frames in a row. The two largest changes nearby are ignored: they may be cuts too."""
        if not self._changes:
            return ()
        around = np.lib.stride_tricks.sliding_window_view(np.pad(self._changes, NEIGHBOURS), 2 * NEIGHBOURS + 1)
        motion = np.sort(np.delete(around, NEIGHBOURS, axis=1))[:, -3]
        is_cut = np.array(self._changes) - STANDS_OUT * motion > LEAST_CHANGE
        return tuple(np.array(self._times_s)[is_cut].round(3).tolist())
