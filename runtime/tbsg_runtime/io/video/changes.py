"""Leave out pictures that have not changed, since an image encoder would give the same row for them."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

LOCAL_CHANGE = 10  # of 255, in any 2 x 2 pixels: a small thing that moves
OVERALL_CHANGE = 1.5  # on average: the light, or a slow drift
MOST_ROWS = 256  # in a batch, so that a still scene shows progress too


@dataclass(frozen=True)
class Batch:
    pixels: np.ndarray  # [pictures, height, width, 3] in bytes. There may be none.
    rows: np.ndarray  # For each next row of the video, the number of its picture, counted over all batches.


def changed_only(pictures: Iterable[np.ndarray], most: int) -> Iterator[Batch]:
    """Each picture is compared with the last that was kept, so small changes cannot add up unseen."""
    kept: list[np.ndarray] = []
    rows: list[int] = []
    last, count = None, 0
    for picture in pictures:
        if last is None or differs(last, picture):
            kept.append(last := picture)
            count += 1
        rows.append(count - 1)
        if len(kept) == most or len(rows) == MOST_ROWS:
            yield _batch(kept, rows, picture.shape)
            kept, rows = [], []
    if rows:
        yield _batch(kept, rows, picture.shape)


def _batch(kept: list[np.ndarray], rows: list[int], shape: tuple[int, ...]) -> Batch:
    return Batch(np.array(kept, np.uint8).reshape(-1, *shape), np.array(rows))


def differs(old: np.ndarray, new: np.ndarray) -> bool:
    if old is new:
        return False
    change = new.astype(np.int16) - old
    pairs = change[1:] + change[:-1]
    fours = np.abs(pairs[:, 1:] + pairs[:, :-1])  # Noise cancels out in these.
    return bool(fours.max() > 4 * LOCAL_CHANGE or fours.mean() > 4 * OVERALL_CHANGE)
