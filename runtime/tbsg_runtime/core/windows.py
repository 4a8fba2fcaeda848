"""Overlapping windows over a video that is longer than a model takes at once."""

import math
from typing import NamedTuple

import numpy as np


class Window(NamedTuple):
    """Rows `first` to `last`. It answers for the moments centred from row `owns_from` up to `owns_to`."""

    first: int
    last: int
    owns_from: float
    owns_to: float

    def weight(self, centre: np.ndarray) -> np.ndarray:
        """How far to trust this window about moments centred at these rows."""
        return np.where((self.owns_from <= centre) & (centre < self.owns_to), 1, 0.5)


def split(rows: int, window_rows: int) -> list[Window]:
    """Evenly spaced windows that overlap by at least a third, so that no moment is judged from a window's edge."""
    if rows <= window_rows:
        return [Window(0, rows, -math.inf, math.inf)]
    count = math.ceil((rows - window_rows) / max(1, window_rows * 2 // 3)) + 1
    firsts = np.linspace(0, rows - window_rows, count).round().astype(int)
    borders = [-math.inf, *((firsts[:-1] + firsts[1:] + window_rows - 1) / 2).tolist(), math.inf]
    return [Window(first, first + window_rows, borders[i], borders[i + 1]) for i, first in enumerate(firsts.tolist())]
