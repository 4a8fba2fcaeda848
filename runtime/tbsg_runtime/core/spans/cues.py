"""Which spans of rows could be a moment, and the cues that each is judged by. No cue looks far beyond its span.

A span runs from border `first` to border `last`, where border b lies just before row b.
Bundles hold a weight for each cue, so a change to the cues needs a migration.
"""

import math
from typing import NamedTuple

import numpy as np

from tbsg_runtime.base.compiling import compiled

CUES = (
    *("mean", "peak", "spread"),  # the match inside
    *("length", "long", "short", "instant", "at edge", "whole"),
    *("cuts at ends", "cuts inside", "change at ends", "change inside", "motion"),
    *("above scene", "steadily above scene"),
    # Its IoU with each run around its best row.
    *("near peak", "fairly near peak", "loosely near peak", "plateau", "peak's shot"),
    *("ragged ends", "stray ends", "above flanks", "above like flanks", "flanks above scene", "unlike flanks"),
    *("strong spread", "strong long", "strong above flanks", "strong above like flanks", "strong change inside"),
)
COUNT = len(CUES)
TYPICAL_S = 7.0
REACH_S, FADE_S = 30.0, 15.0  # of a row's scene
NOVELTY_S = 4.0
SAME_SCENE, SAME_SHOT = 0.8, 0.9  # distances between looks
DROPS = (0.7, 1.4, 2.6)  # below a peak's match, where its runs end
PLATEAU = 0.3  # of a peak's match, where its plateau ends
EVERY_SPAN_UP_TO = 12  # rows; spans twice as long use half of the borders, and so on


class Signals(NamedTuple):
    """One sentence in a stretch of video."""

    match: np.ndarray  # [rows]
    looks: np.ndarray  # [rows, width]: short vectors that lie about 1.4 apart for unrelated pictures
    cuts: np.ndarray  # [rows + 1], 1 at each border that holds a cut
    step_s: float


class Spans(NamedTuple):
    """In order of `first`."""

    first: np.ndarray
    last: np.ndarray
    peak: np.ndarray  # the match of its best row
    cues: np.ndarray  # [spans, cues]


@compiled
def _squash(x: float) -> float:
    """Like tanh, and far quicker."""
    return x / math.sqrt(1 + x * x)


@compiled
def _sums(values: np.ndarray) -> np.ndarray:
    sums = np.zeros(len(values) + 1)
    for row in range(len(values)):
        sums[row + 1] = sums[row] + values[row]
    return sums


@compiled
def _mean(sums: np.ndarray, first: int, last: int) -> float:
    return (sums[last] - sums[first]) / (last - first)


@compiled
def _distance(looks: np.ndarray, one: int, other: int) -> float:
    total = np.float32(0)
    for column in range(looks.shape[1]):
        total += (looks[one, column] - looks[other, column]) ** 2
    return math.sqrt(total)


@compiled
def _against_scene(signals: Signals) -> tuple[np.ndarray, np.ndarray]:
    """Each row's match less that of the rows nearby that look like it; and the same in units of its usual size."""
    match, rows = signals.match, len(signals.match)
    reach = max(1, int(REACH_S / signals.step_s))
    weights, totals = np.empty((rows, reach + 1), np.float32), np.zeros(rows)
    for apart in range(min(rows, reach + 1)):
        fade = math.exp(-((apart * signals.step_s / FADE_S) ** 2) / 2)
        for row in range(rows - apart):
            alike = (1 + _squash(8 * (SAME_SCENE - _distance(signals.looks, row, row + apart)))) / 2
            weights[row, apart] = fade * alike * alike
    _smooth(weights, np.ones(rows), totals)
    above, squares, scene = np.empty(rows), np.empty(rows), np.zeros(rows)
    _smooth(weights, match.astype(np.float64), scene)
    for row in range(rows):
        above[row] = match[row] - scene[row] / totals[row]
        squares[row], scene[row] = above[row] ** 2, 0
    _smooth(weights, squares, scene)
    for row in range(rows):
        scene[row] = above[row] / math.sqrt(scene[row] / totals[row] + 0.01)
    return above, scene


@compiled
def _smooth(weights: np.ndarray, values: np.ndarray, out: np.ndarray) -> None:
    """Add to `out` the product of `values` with the symmetric matrix whose bands are `weights`."""
    for row in range(len(values)):
        out[row] += weights[row, 0] * values[row]
        for apart in range(1, min(weights.shape[1], len(values) - row)):
            out[row] += weights[row, apart] * values[row + apart]
            out[row + apart] += weights[row, apart] * values[row]


@compiled
def _changes(signals: Signals) -> tuple[np.ndarray, np.ndarray]:
    """At each border, how far the look changes; and how that compares with the borders nearby."""
    rows, reach = len(signals.match), max(1, int(REACH_S / signals.step_s))
    change, motion = np.zeros(rows + 1), np.zeros(rows + 1)
    for border in range(1, rows):
        change[border] = _distance(signals.looks, border - 1, border)
    sums = _sums(change)
    for border in range(1, rows):
        usual = _mean(sums, max(1, border - reach), min(rows, border + reach))
        motion[border] = 2 * _squash(math.log((change[border] + 0.03) / (usual + 0.03)) / 2)
    return change, motion


@compiled
def _longest(signals: Signals, change: np.ndarray) -> np.ndarray:
    """The longest span that may end at each border: twice as long for the strongest of every 2, of every 4..."""
    match, rows = signals.match, len(signals.match)
    strength, longest = np.full(rows + 1, 1e9), np.full(rows + 1, EVERY_SPAN_UP_TO)
    for border in range(1, rows):
        strength[border] = abs(match[border] - match[border - 1]) + change[border] + signals.cuts[border] / 2
    cell = 2
    while EVERY_SPAN_UP_TO * cell < 2 * rows:
        for first in range(0, rows + 1, cell):
            longest[first + np.argmax(strength[first : first + cell])] = EVERY_SPAN_UP_TO * cell
        cell *= 2
    longest[0] = longest[rows] = rows
    return longest


@compiled
def _runs(signals: Signals, change: np.ndarray) -> np.ndarray:
    """The borders of the run within each of `DROPS` of a row, of its plateau and of its shot: [rows, runs, 2]"""
    match, rows = signals.match, len(signals.match)
    runs = np.empty((rows, len(DROPS) + 2, 2), np.int64)
    for side in range(2):
        onward = 2 * side - 1
        for index in range(rows):
            row = rows - 1 - index if side else index
            for run in range(len(DROPS) + 1):
                border, least = row + side, match[row] - DROPS[run] if run < len(DROPS) else PLATEAU * match[row]
                while 0 < border < rows and match[border + side - 1] >= least and least < match[row]:
                    beyond = border + side - 1
                    border = runs[beyond, run, side] if match[beyond] >= match[row] else border + onward
                runs[row, run, side] = border
            border = row + side
            ends_shot = index == 0 or signals.cuts[border] > 0 or change[border] > SAME_SHOT
            runs[row, -1, side] = border if ends_shot else runs[row + onward, -1, side]
    return runs


@compiled
def _novelty(signals: Signals) -> np.ndarray:
    """At each border, the least distance between a look just before it and one just after: large if a scene ends."""
    rows, reach = len(signals.match), max(1, round(NOVELTY_S / signals.step_s))
    novelty = np.zeros(rows + 1)
    for border in range(1, rows):
        novelty[border] = _distance(signals.looks, border - 1, border)
        for before in range(max(0, border - reach), border, max(1, reach // 4)):
            for after in range(border, min(rows, border + reach), max(1, reach // 4)):
                novelty[border] = min(novelty[border], _distance(signals.looks, before, after))
    return novelty


@compiled
def _propose(match: np.ndarray, longest: np.ndarray, novelty: np.ndarray) -> np.ndarray:
    """Each span's two borders, its best row, and its most novel inner border, or 0: [spans, 4]"""
    rows, spans = len(match), np.empty((0, 4), np.int64)
    for filling in range(2):  # The first pass counts them.
        count = 0
        for first in range(rows):
            best, novel = first, 0
            for last in range(first + 1, min(rows, first + longest[first]) + 1):
                best = last - 1 if match[last - 1] > match[best] else best
                if last - first <= longest[last]:
                    if filling:
                        _put(spans[count], 0, (first, last, best, novel))
                    count += 1
                novel = last if novelty[last] > novelty[novel] else novel
        if not filling:
            spans = np.empty((count, 4), np.int64)
    return spans


@compiled
def _look_sums(looks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    sums, squares = np.zeros((len(looks) + 1, looks.shape[1])), np.zeros(len(looks))
    for row in range(len(looks)):
        for column in range(looks.shape[1]):
            sums[row + 1, column] = sums[row, column] + looks[row, column]
            squares[row] += looks[row, column] ** 2
    return sums, _sums(squares)


@compiled
def _apart(sums: np.ndarray, first: int, last: int, other_first: int, other_last: int) -> float:
    """The distance between the mean looks of two spans. An empty span's is zero."""
    share, other_share, total = 1 / (last - first), 1 / max(1, other_last - other_first), 0.0
    for column in range(sums.shape[1]):
        other = (sums[other_last, column] - sums[other_first, column]) * other_share
        total += ((sums[last, column] - sums[first, column]) * share - other) ** 2
    return math.sqrt(total)


@compiled
def _height(matches: np.ndarray, first: int, last: int) -> float:
    """From 0 to 1: how plainly a run rises above the two rows on each side of it. Beyond the video, the match is 1."""
    rows, around = len(matches) - 1, 1.0 if last - first == len(matches) - 1 else -99.0
    if first:
        around = max(around, _mean(matches, max(0, first - 2), first))
    if last < rows:
        around = max(around, _mean(matches, last, min(rows, last + 2)))
    return _squash(max(0.0, _mean(matches, first, last) - around - 2.5) / 2)


@compiled
def _put(cue: np.ndarray, at: int, values: tuple[float, ...], factor: float = 1.0) -> int:
    for offset in range(len(values)):
        cue[at + offset] = factor * values[offset]
    return at + len(values)


@compiled
def describe(signals: Signals) -> Spans:
    """About twenty spans for each row, of every length up to all of them."""
    match, rows, cuts = signals.match, len(signals.match), signals.cuts
    change, motion = _changes(signals)
    above, steadily = _against_scene(signals)
    runs, novelty = _runs(signals, change), _novelty(signals)
    spans = _propose(match, _longest(signals, change + novelty), novelty)
    matches, squares, cut_sums = _sums(match), _sums(match * match), _sums(cuts)
    aboves, steady, motions = _sums(above), _sums(steadily), _sums(motion)
    looks, look_squares = _look_sums(signals.looks)
    cues, peaks = np.empty((len(spans), COUNT), np.float32), np.empty(len(spans), np.float32)

    for index in range(len(spans)):
        first, last, best = spans[index, 0], spans[index, 1], spans[index, 2]
        inner = novelty[spans[index, 3]]
        seconds, mean, peak = (last - first) * signals.step_s, _mean(matches, first, last), float(match[best])
        spread = math.sqrt(max(0.0, _mean(squares, first, last) - mean * mean))
        variety = math.sqrt(max(0.0, _mean(look_squares, first, last) - _apart(looks, first, last, 0, 0) ** 2))
        length = math.log(seconds / TYPICAL_S)
        long, strong = _squash(max(0.0, length - 0.4)), _squash((peak - 1.5) / 1.5)

        ragged = stray = above_flanks = above_like = flanks_above = unlike = 0.0
        width = max(2, (last - first) // 2)
        for side in range(2):
            border, inside = (last, last - 1) if side else (first, first)
            low, high = (last, min(rows, last + width)) if side else (max(0, first - width), first)
            shot = runs[inside, -1]
            if shot[side] != border and first < shot[1 - side] < last:  # It takes in only part of one more shot.
                ragged += 1
                stray += _squash(max(0.0, mean - match[inside]))
            if high > low:
                flank = _mean(matches, low, high)
                apart = _apart(looks, first, last, low, high)
                above_flanks += _squash((mean - flank) / 1.5)
                above_like += _squash((mean - flank) / (2 * apart + 0.1))
                flanks_above += _squash(_mean(aboves, low, high))
                unlike += apart / (apart + variety + 0.1)

        cue, count = cues[index], last - first
        at = _put(cue, 0, (mean, _squash((peak - mean) / 2), _squash(spread)))
        at = _put(cue, at, (2 * _squash(length / 2), long, _squash(max(0.0, -length - 0.3))))
        at = _put(
            cue, at, (1.0 * (count == 1 or seconds < 1.5), 1.0 * (first == 0) + (last == rows), 1.0 * (count == rows))
        )
        at = _put(cue, at, (1.0 * cuts[first] + cuts[last], _squash((cut_sums[last] - cut_sums[first + 1]) / 2)))
        at = _put(cue, at, (novelty[first] + novelty[last], inner, _mean(motions, first, last + 1)))
        steadiness = _mean(steady, first, last) * math.sqrt(min(seconds, REACH_S) / TYPICAL_S)
        at = _put(cue, at, (_squash(_mean(aboves, first, last)), steadiness))
        for run in range(runs.shape[1]):
            low, high = runs[best, run, 0], runs[best, run, 1]
            cue[at + run] = (min(last, high) - max(first, low)) / (max(last, high) - min(first, low))
        cue[at + len(DROPS)] *= _height(matches, runs[best, len(DROPS), 0], runs[best, len(DROPS), 1])
        at = _put(cue, at + runs.shape[1], (ragged, stray, above_flanks, above_like, flanks_above, unlike))
        _put(cue, at, (_squash(spread), long, above_flanks, above_like, inner), strong)
        peaks[index] = peak
    return Spans(spans[:, 0].copy(), spans[:, 1].copy(), peaks, cues)
