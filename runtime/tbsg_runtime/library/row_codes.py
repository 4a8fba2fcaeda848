"""Rows in two bits a column, and their products with a probe. These loops are compiled by Numba.

A row is mostly like the one before it. So a window keeps its mean in 8 bits, and for each row only what the code of
the last one fails to predict. A product is linear, so it follows the same recurrence, and no row is ever rebuilt.
"""

import hashlib
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numba.extending import intrinsic

from tbsg_runtime.core.spans.cues import compiled

MIXED = 256  # columns that are rotated together
PLANES, PROBE_PLANES = 2, 4  # bits for a column of a row, and of a probe
PROBE_STEP = 0.335  # in standard deviations: the best for 16 even levels and a bell curve
KEPT = 0.88  # the share of a bell curve's variance that four levels keep
ROWS_AT_ONCE = 512  # whose sums stay in the nearest cache


def _rotated(vectors: np.ndarray) -> np.ndarray:
    """An encoder's few large columns would swamp so few levels. Fixed signs and a Hadamard transform spread them."""
    width = -(-vectors.shape[1] // MIXED) * MIXED
    signs = np.frombuffer(hashlib.shake_128(b"tbsg").digest(width), np.uint8) % 2 * 2.0 - 1
    columns = np.zeros((width, len(vectors)), np.float32)
    columns[: vectors.shape[1]] = vectors.T
    columns *= (signs / MIXED**0.5).astype(np.float32)[:, None]
    _hadamard(columns)
    return np.ascontiguousarray(columns.T)


@compiled
def _hadamard(columns: np.ndarray) -> None:
    apart = 1
    while apart < MIXED:
        for column in range(len(columns)):
            if not column & apart:
                one, other = columns[column], columns[column + apart]
                for row in range(len(one)):
                    one[row], other[row] = one[row] + other[row], one[row] - other[row]
        apart *= 2


def _words(levels: np.ndarray, planes: int) -> np.ndarray:
    """levels [count, width] -> [count, planes, words], the lowest bit first"""
    return np.stack([np.packbits(levels & (1 << plane), axis=1) for plane in range(planes)], axis=1).view("<u8")


@compiled
def _quantise(rows: np.ndarray, levels: np.ndarray, terms: np.ndarray) -> None:
    """Each row is about `carry` times the last one as decoded, plus `step` times (2 * level - 3)."""
    decoded, left = np.zeros(rows.shape[1], np.float32), np.empty(rows.shape[1], np.float32)
    tiny = np.float32(1e-12)
    for index in range(len(rows)):
        row, level = rows[index], levels[index]
        along, size, spread, fit, squares = np.float32(0), tiny, tiny, np.float32(0), tiny
        for column in range(len(row)):
            along += row[column] * decoded[column]
            size += decoded[column] * decoded[column]
        carry = np.float32(min(1.0, max(-1.0, float(along / size))))
        for column in range(len(row)):
            left[column] = row[column] - carry * decoded[column]
            spread += left[column] * left[column]
        spread = np.float32(np.sqrt(spread / len(row)))
        for column in range(len(row)):
            level[column] = np.uint8(left[column] > -spread) + (left[column] > 0) + (left[column] > spread)
        for column in range(len(row)):
            value = np.float32(2) * np.float32(level[column]) - np.float32(3)
            fit += value * left[column]
            squares += value * value
        step = fit / squares
        for column in range(len(row)):
            value = np.float32(2) * np.float32(level[column]) - np.float32(3)
            decoded[column] = carry * decoded[column] + step * value
        terms[index, 0], terms[index, 1] = carry, step


def _layouts(width: int) -> tuple[np.dtype, np.dtype]:
    """A window's bytes are one of the first, and one of the second for each row."""
    head = np.dtype([("mean", "i1", width), ("scale", "<f4")])
    return head, np.dtype([("words", "<u8", PLANES * width // 64), ("terms", "<f4", 3)])


def encode(units: np.ndarray, hubs: np.ndarray) -> bytes:
    """One window's rows [rows, width], and what to take from each one's product."""
    rows = _rotated(units)
    head, body = map(np.zeros, (1, len(rows)), _layouts(rows.shape[1]))
    head["scale"] = max(np.abs(mean := rows.mean(axis=0)).max(), 1e-30) / 127
    head["mean"] = (mean / head["scale"]).round()
    levels, terms = np.empty(rows.shape, np.uint8), np.empty((len(rows), 3), np.float32)
    _quantise(rows - head["mean"] * head["scale"], levels, terms)
    terms[:, 2] = hubs
    body["words"], body["terms"] = _words(levels, PLANES).reshape(len(rows), -1), terms
    return head.tobytes() + body.tobytes()


class Probe(NamedTuple):
    exact: np.ndarray  # rotated
    words: np.ndarray  # [planes, words]
    step: float

    @classmethod
    def of(cls, probe: np.ndarray) -> "Probe":
        exact, half = _rotated(probe[None]), 1 << (PROBE_PLANES - 1)
        spread = max(float(np.sqrt(np.mean(exact**2))), 1e-30)
        levels = (np.floor(exact / (PROBE_STEP * spread)) + half).clip(0, 2 * half - 1).astype(np.uint8)
        values = 2.0 * levels - (2 * half - 1)
        step = float(np.sum(exact**2) / max(np.sum(values * exact), 1e-30))
        return cls(exact[0], _words(levels, PROBE_PLANES)[0], step)


class RowCodes(NamedTuple):
    """Many windows, end to end."""

    means: np.ndarray  # [windows, width]
    scales: np.ndarray
    borders: np.ndarray  # [windows + 1], in rows
    words: np.ndarray  # [runs of rows, planes * words, rows]
    terms: np.ndarray  # [rows, 3]: the carry, the step and the hub

    @classmethod
    def of(cls, stored: Sequence[Any], width: int) -> "RowCodes":
        head, body = _layouts(-(-width // MIXED) * MIXED)
        heads = np.frombuffer(b"".join([each[: head.itemsize] for each in stored]), head)
        borders = np.cumsum([0, *((len(each) - head.itemsize) // body.itemsize for each in stored)])
        padding = bytes(-borders[-1] % ROWS_AT_ONCE * body.itemsize)
        rows = np.frombuffer(b"".join([*(each[head.itemsize :] for each in stored), padding]), body)
        words = rows["words"].reshape(-1, ROWS_AT_ONCE, rows["words"].shape[1]).swapaxes(1, 2)
        return cls(heads["mean"].copy(), heads["scale"].copy(), borders, words.copy(), rows["terms"].copy())

    @property
    def hubs(self) -> np.ndarray:
        return self.terms[:, 2]

    def matches(self, probe: Probe) -> tuple[np.ndarray, np.ndarray]:
        """For each row, an unbiased estimate of its product with the probe, less its hub; and each window's best."""
        return _matches(self, probe)


def _count_ones(_: Any, word: Any) -> Any:
    return word(word), lambda _context, builder, _signature, values: builder.ctpop(values[0])


_ones: Any = intrinsic(_count_ones)  # Numba has no bit count of its own.


@compiled
def _products(words: np.ndarray, probe: np.ndarray) -> np.ndarray:
    """Of the levels, as odd numbers. Each bit stands for 1 or -1, so the bits that differ are counted."""
    count = probe.shape[1]
    products, differing = np.empty((len(words), ROWS_AT_ONCE), np.float32), np.empty(ROWS_AT_ONCE, np.uint64)
    most = 64 * count * (2**PLANES - 1) * (2**PROBE_PLANES - 1)
    for run in range(len(words)):
        differing[:] = 0
        for word in range(count):
            lows, highs = words[run, word], words[run, count + word]
            a, b, c, d = probe[0, word], probe[1, word], probe[2, word], probe[3, word]
            for row in range(ROWS_AT_ONCE):
                low, high = lows[row], highs[row]
                total = _ones(high ^ d)
                total += total + _ones(high ^ c) + _ones(low ^ d)
                total += total + _ones(high ^ b) + _ones(low ^ c)
                total += total + _ones(high ^ a) + _ones(low ^ b)
                differing[row] += total + total + _ones(low ^ a)
        for row in range(ROWS_AT_ONCE):
            products[run, row] = most - 2 * np.int32(differing[row])
    return products.ravel()


@compiled
def _matches(codes: RowCodes, probe: Probe) -> tuple[np.ndarray, np.ndarray]:
    matches, peaks = _products(codes.words, probe.words), np.empty(len(codes.means), np.float32)
    exact, scale, lost = probe.exact, np.float32(probe.step), np.float32(1 / KEPT - 1)
    for window in range(len(peaks)):
        mean, base, decoded, peak = codes.means[window], np.float32(0), np.float32(0), np.float32(-1e30)
        for column in range(len(mean)):
            base += np.float32(mean[column]) * exact[column]
        base *= codes.scales[window]
        rows = slice(codes.borders[window], codes.borders[window + 1])
        own, terms = matches[rows], codes.terms[rows]
        for row in range(len(own)):
            change = terms[row, 1] * scale * own[row]
            decoded = terms[row, 0] * decoded + change
            own[row] = match = base + decoded + lost * change - terms[row, 2]
            peak = max(peak, match)
        peaks[window] = peak
    return matches, peaks
