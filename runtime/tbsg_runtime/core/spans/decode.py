"""A query graph's output for each row, to moments in seconds with the evidence for each."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from tbsg_runtime.core.spans.cues import Signals, Spans, describe
from tbsg_runtime.core.spans.picking import pick
from tbsg_runtime.core.timebase import TimeBase

# The output's columns. Two after the match give the row's own extent, which is empty on padding.
MATCH, OPENS, CLOSES, INSIDE, PRESENT, WEIGHTS = 0, 3, 4, 5, 6, 7
ROUNDING_S = 0.002
OTHER_READING = 0.5  # the most that it scores, as a share of the first
LENGTH_BONUS = 0.1  # A match that lasts is less likely to be chance.


class Borders(NamedTuple):
    """The borders of a stretch of rows. A moment that starts or ends at one does so on its cut, if it holds any."""

    starts_s: np.ndarray
    ends_s: np.ndarray
    cuts: np.ndarray
    step_s: float

    @classmethod
    def of(cls, rows: int, time: TimeBase, duration_s: float, cuts_s: Sequence[float] | None) -> "Borders":
        starts_s = time.to_seconds(np.arange(rows + 1) - 0.5).clip(0, duration_s)
        starts_s[[0, -1]] = 0, duration_s
        ends_s, cuts = starts_s.copy(), np.zeros(rows + 1, np.float32)
        times_s = np.sort(np.asarray(cuts_s or (), float))
        times_s = times_s[(times_s > 0) & (times_s < duration_s)]
        border = np.ceil(time.to_rows(times_s - ROUNDING_S)).astype(int).clip(0, rows)
        starts_s[border], ends_s[border[::-1]], cuts[border] = times_s, times_s[::-1], 1
        cuts[[0, -1]] = 0
        return cls(starts_s, ends_s, cuts, time.step_s)

    def between(self, first: int, last: int) -> "Borders":
        part = slice(first, last + 1)
        return Borders(self.starts_s[part], self.ends_s[part], self.cuts[part], self.step_s)


class Found(NamedTuple):
    """Occurrences that cover the rows, and other readings of them."""

    start: np.ndarray  # seconds
    end: np.ndarray
    evidence: np.ndarray  # [moments, 3], of the occurrence: its own match, its merit, and the sentence's presence
    share: np.ndarray  # of the occurrence's score that this reading gets


def spans_of(match: np.ndarray, looks: np.ndarray, borders: Borders) -> Spans:
    return describe(Signals(np.ascontiguousarray(match), looks, borders.cuts, borders.step_s))


def decode(columns: np.ndarray, looks: np.ndarray, borders: Borders) -> Found:
    """columns [rows, columns] for one sentence, looks [rows, width]"""
    spans = spans_of(columns[:, MATCH], looks, borders)
    first, last = spans.first, spans.last
    sums = np.zeros((len(columns) + 1, 2))
    np.cumsum(columns[:, INSIDE : PRESENT + 1], axis=0, dtype=float, out=sums[1:])
    inside, present = ((each.take(last) - each.take(first)) / (last - first) for each in sums.T)
    # einsum stays on this thread. A matrix product would wake BLAS's, which then spin on the model's cores.
    logits = np.einsum("sc,c->s", spans.cues, columns[0, WEIGHTS:]) + inside
    logits += columns[:, OPENS].take(first) + columns[:, CLOSES].take(last - 1)
    start, end = borders.starts_s.take(first), borders.ends_s.take(last)
    picks = pick(logits, np.argsort(-logits), spans, start, end)

    own, merit = picks.span.take(picks.parent), picks.merit.take(picks.parent)
    mean, length = spans.cues[own, 0], spans.cues[own, 3]
    match = (mean + spans.peak.take(own)) / 2 + LENGTH_BONUS * length
    share = np.where(own == picks.span, 1, OTHER_READING * np.exp(picks.merit - merit))
    start, end = start.take(picks.span), end.take(picks.span)
    return Found(start, end, np.stack([match, merit, present.take(own)], axis=1), share * (end > start))
