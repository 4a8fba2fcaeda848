"""The vector search: every point's keys in 8 bits, scanned in full with a sentence's probe.

Points are not pooled: a moment can rest on one, and means of even two lose a sixth of zero-shot's top ten.
"""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

TINY = np.finfo(float).tiny


def quantise(vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """vectors [count, width] -> flat codes, and a scale for each vector"""
    scales = np.abs(vectors).max(axis=1).astype(np.float32) / 127
    return (vectors / np.maximum(scales, 1e-30)[:, None]).round().astype(np.int8).ravel(), scales


def window_codes(keys: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The same for one tensor of a window, less its padding of zeros. One that is alike at every point is kept once."""
    real = keys[keys.any(axis=1)] if keys.any() else keys
    return quantise(real[:1] if (real == real[0]).all() else real)


@dataclass(frozen=True)
class Vectors:
    """One tensor of all the windows, end to end."""

    codes: np.ndarray
    scales: np.ndarray
    borders: np.ndarray  # [windows + 1], into `scales`
    hubs: np.ndarray  # what to take from each point's product; empty unless the keys are a video's rows

    @classmethod
    def joined(cls, pieces: Sequence["Vectors"]) -> "Vectors":
        counts = np.concatenate([[0], *(np.diff(piece.borders) for piece in pieces)])
        codes, scales, hubs = (
            np.concatenate([getattr(x, name) for x in pieces]) for name in ("codes", "scales", "hubs")
        )
        return cls(codes, scales, counts.cumsum(), hubs)

    def scores(self, probe: np.ndarray) -> np.ndarray:
        """For each window, the log of the mean over its points of exp(key · probe); or, of rows, the best match."""
        import numkong

        code, scale = quantise(probe[None])
        products = np.asarray(numkong.cdist(self.codes.reshape(-1, len(code)), code[None], "dot"))[:, 0]
        products *= self.scales * scale
        if len(self.hubs):
            return np.maximum.reduceat(products - self.hubs, self.borders[:-1])
        products -= (peak := products.max())
        means = np.add.reduceat(np.exp(products, out=products), self.borders[:-1]) / np.diff(self.borders)
        return peak + np.log(means + TINY)


def nearest(tensors: Sequence[Vectors], probes: Sequence[np.ndarray], size: int, allowed: np.ndarray) -> list[int]:
    """Those of the allowed windows whose scores have the highest sum."""
    scores = np.sum([each.scores(probe) for each, probe in zip(tensors, probes, strict=True)], axis=0)[allowed]
    return (allowed[np.argpartition(-scores, size)[:size]] if size < len(scores) else allowed).tolist()
