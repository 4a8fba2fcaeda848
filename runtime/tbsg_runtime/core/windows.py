"""Windows over a video that is longer than a model takes at once."""

import math
from typing import NamedTuple

import numpy as np


class Window(NamedTuple):
    """Rows `first` to `last`. It answers for the moments centred from row `owns_from` up to `owns_to`."""

    first: int
    last: int
    owns_from: float
    owns_to: float

    @property
    def owned(self) -> slice:
        """The rows that it answers for, counted from its first."""
        first, last = math.ceil(max(self.owns_from, self.first)), math.ceil(min(self.owns_to, self.last))
        return slice(first - self.first, last - self.first)

    def weight(self, centre: np.ndarray) -> np.ndarray:
        """How far to trust this window about moments centred at these rows."""
        return np.where((self.owns_from <= centre) & (centre < self.owns_to), 1, 0.5)


def split(rows: int, window_rows: int, overlap: bool = True) -> list[Window]:
    """With `overlap`, evenly spaced windows that share at least a third, so that no moment is judged from an edge."""
    if rows <= window_rows:
        return [Window(0, rows, -math.inf, math.inf)]
    if not overlap:
        firsts = range(0, rows, window_rows)
        borders = [-math.inf, *(first - 0.5 for first in firsts[1:]), math.inf]
        return [Window(first, min(first + window_rows, rows), *borders[i : i + 2]) for i, first in enumerate(firsts)]
    count = math.ceil((rows - window_rows) / max(1, window_rows * 2 // 3)) + 1
    starts = np.linspace(0, rows - window_rows, count).round().astype(int)
    borders = [-math.inf, *((starts[:-1] + starts[1:] + window_rows - 1) / 2).tolist(), math.inf]
    return [Window(first, first + window_rows, borders[i], borders[i + 1]) for i, first in enumerate(starts.tolist())]
