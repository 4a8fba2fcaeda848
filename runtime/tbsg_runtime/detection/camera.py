"""How the whole picture moves from one frame to the next, by phase correlation."""

import numpy as np

SIDE = 64  # of the grey thumbnails
LEAST_PEAK = (
    0.15  # Under this, no one shift explains the change: a zoom, a turn, a fade, or a thing that fills the view.
)
_WINDOW = np.outer(np.hanning(SIDE), np.hanning(SIDE)) ** 0.5


def shift(before: np.ndarray, after: np.ndarray) -> np.ndarray:
    """Across and down, as fractions of the picture. NaN where it cannot be told."""
    first, second = (np.fft.rfft2((each - each.mean()) * _WINDOW) for each in (before, after))
    cross = second * first.conj()
    match = np.fft.irfft2(cross / (np.abs(cross) + 1e-6))
    down, across = np.unravel_index(match.argmax(), match.shape)
    if match[down, across] < LEAST_PEAK:
        return np.full(2, np.nan)
    return (np.array([across, down]) / SIDE + 0.5) % 1 - 0.5
