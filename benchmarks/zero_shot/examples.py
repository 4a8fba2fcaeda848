"""What the training-free localiser's weights are fitted on: a sentence's signals in a video, and the right spans."""

from typing import NamedTuple

import numpy as np

from tbsg.model.zero_shot.evidence import GATES
from tbsg_runtime.core.spans.decode import Borders
from tbsg_runtime.core.timebase import TimeBase


class Example(NamedTuple):
    fold: int
    match: np.ndarray
    looks: np.ndarray
    borders: Borders
    gates: np.ndarray
    spans: np.ndarray  # [occurrences, 2], in seconds; none if the sentence is absent


def simulated(seed: int) -> Example:
    """A synthetic curve with a plain answer, of lengths and strengths that the labelled videos do not have."""
    rng = np.random.default_rng(seed)
    time = TimeBase(step_s=rng.choice([0.25, 0.5, 1, 1, 1, 2]))
    length, repeats = round(float(np.exp(rng.uniform(0, np.log(400))))), rng.choice([1, 1, 3])
    gaps = np.exp(rng.uniform(1, np.log(100), repeats + 1)).astype(int)
    gaps[[0, -1]] *= rng.random(2) < 0.8
    ends = np.cumsum(np.column_stack([gaps, [*[length] * repeats, 0]]).ravel())
    rows, moments = int(ends[-1]), ends[:-2].reshape(-1, 2)
    inside = np.searchsorted(moments.ravel(), np.arange(rows), "right") % 2 == 1

    is_cut = rng.random(rows) < rng.choice([0, 0, 0.05, 0.2])
    is_cut[1:] |= np.diff(inside) & (rng.random() < 0.6)
    shot, noise = np.cumsum(is_cut), rng.uniform(0.05, 0.5)
    match = np.where(inside, rng.uniform(3, 7), rng.uniform(-2, 0)) + noise * rng.standard_normal(rows)
    match += rng.normal(0, 0.3, shot[-1] + 1)[shot]
    sizes = (rng.uniform(0.4, 1), noise * rng.uniform(0.3, 1), rng.uniform(0.2, 0.8))
    parts = (
        rng.standard_normal((shot[-1] + 1, 32))[shot],
        rng.standard_normal((rows, 32)),
        rng.standard_normal(32) * inside[:, None],
    )
    looks = sum(size * part for size, part in zip(sizes, parts, strict=True)) / 32**0.5

    cuts_s = tuple(time.to_seconds(np.flatnonzero(is_cut) - 0.5)) if rng.random() < 0.6 else None
    borders = Borders.of(rows, time, time.duration_s(rows), cuts_s)
    gates = np.array([1, *rng.uniform(-1, 1, len(GATES) - 1)], np.float32)
    return Example(
        seed % 4, match.astype(np.float32), np.asarray(looks, np.float32), borders, gates, borders.starts_s[moments]
    )
