"""Which windows are worth localising in, by what a model lets a library probe: its keys, its rows, or both.

Rows go through three sieves. Every window's best row is estimated from the codes in memory. The best windows are
judged by how long they keep their match up. Then the best of those are judged again, from the rows on disk.
"""

from bisect import bisect_right
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from tbsg_runtime.base.threads import spread
from tbsg_runtime.core.spans import MOST_MATCH
from tbsg_runtime.library.catalogue import Block, Catalogue
from tbsg_runtime.library.records import UNITS

JUDGED, RESCORED = 10, 3  # windows in the second sieve and in the third, for each that is wanted
DOUBT = 0.2  # how far the codes may understate a promise
NEAR_PEAK = 0.5  # The rows between a window's first and last that come this close to its best match best.
AROUND_PEAK = 6  # rows on either side of those that are rescored too
DOUBLINGS, DOUBLING_BONUS, PADDING_MATCH = 3, 0.16, -2.0


class Size(NamedTuple):
    most: int
    sure: int  # So many are always kept,
    margin: float = np.inf  # and then those that come within this of the last of them.

    def best(self, scores: np.ndarray) -> np.ndarray:
        """Their places, best first."""
        near = np.argpartition(-scores, self.most)[: self.most] if self.most < len(scores) else np.arange(len(scores))
        near = near[np.argsort(-scores[near], kind="stable")]
        return near[scores[near] >= scores[near[: self.sure][-1]] - self.margin]

    def longer(self, by: int) -> "Size":
        return Size(self.most + by, self.sure + by, self.margin)

    def widened(self, factor: int, doubt: float) -> "Size":
        return Size(factor * self.most, self.sure, self.margin + doubt)


def shortlist(
    catalogue: Catalogue, probes: Mapping[str, np.ndarray], size: Size, allowed: np.ndarray, threads: int
) -> dict[int, slice | None]:
    """Of the `allowed` windows, which are in order, those whose scores have the highest sum.

    If rows were probed, they come best first, each with the part of its rows that matches best.
    """
    if size.sure >= len(allowed):
        return dict.fromkeys(allowed.tolist())
    blocks = [x for x in catalogue.blocks(threads) if np.ptp(allowed.searchsorted([x.rows.start, x.rows.stop]))]
    by_keys = np.zeros(len(catalogue.ids))

    def scan(block: Block) -> None:
        by_keys[block.rows.start : block.rows.stop] = sum(x.scores(probes[name]) for name, x in block.keys.items())

    if set(probes) - {UNITS}:
        spread(scan, blocks, threads)
    if UNITS not in probes:
        return dict.fromkeys(allowed[size.best(by_keys[allowed])].tolist())
    peaks, estimates = (scanned := _Scan(catalogue, blocks, probes[UNITS], threads)).peaks, scanned.estimates
    rows = allowed[
        size.widened(JUDGED, DOUBT + DOUBLINGS * DOUBLING_BONUS).best(_level(peaks[allowed]) + by_keys[allowed])
    ]
    rows = rows[size.widened(RESCORED, DOUBT).best(promise(list(map(estimates, rows.tolist()))) + by_keys[rows])]
    best = rows[size.best(promise(scanned.rescored(rows.tolist())) + by_keys[rows])].tolist()
    return {row: _near_peak(estimates(row)) for row in best}


def _level(matches: np.ndarray) -> np.ndarray:
    return MOST_MATCH * np.tanh(matches / MOST_MATCH)


def _near_peak(match: np.ndarray) -> slice:
    near = np.flatnonzero(match >= match.max() - NEAR_PEAK)
    return slice(int(near[0]), int(near[-1]) + 1)


def promise(matches: Sequence[np.ndarray]) -> np.ndarray:
    """For each window, about the match of its best moment: halfway from a run's mean to its peak, and more if long."""
    padded = np.full((len(matches), max(2**DOUBLINGS, *map(len, matches))), PADDING_MATCH, np.float32)
    for target, match in zip(padded, matches, strict=True):
        target[: len(match)] = match
    means = peaks = _level(padded)
    best = peaks.max(axis=1)
    for doubling in range(DOUBLINGS):
        early, late = np.s_[:, : -(2**doubling)], np.s_[:, 2**doubling :]
        means, peaks = (means[early] + means[late]) / 2, np.maximum(peaks[early], peaks[late])
        best = np.maximum(best, (means + peaks).max(axis=1) / 2 + DOUBLING_BONUS * (doubling + 1))
    return best


class _Scan:
    """The match of one probe with every row of some blocks."""

    def __init__(self, catalogue: Catalogue, blocks: Sequence[Block], probe: np.ndarray, threads: int) -> None:
        from tbsg_runtime.library.row_codes import Probe  # Numba takes a third of a second to load.

        self._catalogue, self._probe, coded = catalogue, probe, Probe.of(probe)
        self._firsts, self._codes = [x.rows.start for x in blocks], [x.codes for x in blocks if x.codes]
        self._matches, peaks = zip(*spread(lambda codes: codes.matches(coded), self._codes, threads), strict=True)
        self.peaks = np.zeros(len(catalogue.ids), np.float32)
        for first, each in zip(self._firsts, peaks, strict=True):
            self.peaks[first : first + len(each)] = each

    def _place(self, row: int) -> tuple[int, slice]:
        block = bisect_right(self._firsts, row) - 1
        borders, window = self._codes[block].borders, row - self._firsts[block]
        return block, slice(borders[window], borders[window + 1])

    def estimates(self, row: int) -> np.ndarray:
        block, place = self._place(row)
        return self._matches[block][place]

    def rescored(self, rows: Sequence[int]) -> list[np.ndarray]:
        matches = list(map(self.estimates, rows))
        parts = [slice(max(0, x.start - AROUND_PEAK), x.stop + AROUND_PEAK) for x in map(_near_peak, matches)]
        length = max(float(np.linalg.norm(self._probe)), 1e-12)
        exact = self._catalogue.cosines(rows, parts, self._probe / length)
        for row, match, part, cosines in zip(rows, matches, parts, exact, strict=True):
            block, place = self._place(row)
            match[part] = length * cosines - self._codes[block].hubs[place][part]
        return matches
