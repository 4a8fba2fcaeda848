"""A trained model's keys in 8 bits, scanned in full with a sentence's probe.

Points are not pooled: a moment can rest on one.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

TINY = np.finfo(float).tiny


def _quantise(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """vectors [count, width] -> flat codes, and a scale for each vector"""
    scales = np.abs(vectors).max(axis=1).astype(np.float32) / 127
    return (vectors / np.maximum(scales, 1e-30)[:, None]).round().astype(np.int8).ravel(), scales


def _window_codes(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Less the padding of zeros. A tensor that is alike at every point is kept once."""
    real = keys[keys.any(axis=1)] if keys.any() else keys
    return _quantise(real[:1] if (real == real[0]).all() else real)


class Keys(NamedTuple):
    """One tensor of many windows, end to end."""

    codes: np.ndarray
    scales: np.ndarray
    borders: np.ndarray  # [windows + 1], into `scales`

    @classmethod
    def of(cls, windows: Sequence[np.ndarray]) -> "Keys":
        codes, scales = zip(*map(_window_codes, windows), strict=True)
        return cls(np.concatenate(codes), np.concatenate(scales), np.cumsum([0, *map(len, scales)]))

    def scores(self, probe: np.ndarray) -> np.ndarray:
        """For each window, the log of the mean over its points of exp(key · probe)."""
        import numkong

        code, scale = _quantise(probe[None])
        products = np.asarray(numkong.cdist(self.codes.reshape(-1, len(code)), code[None], "dot"))[:, 0]
        products *= self.scales * scale
        products -= (peak := products.max())
        means = np.add.reduceat(np.exp(products, out=products), self.borders[:-1]) / np.diff(self.borders)
        return peak + np.log(means + TINY)
