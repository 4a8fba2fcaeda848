"""From scored spans to occurrences that do not overlap, each with a few other readings of its ends."""

import math
from typing import NamedTuple

import numpy as np

from tbsg_runtime.base.compiling import compiled
from tbsg_runtime.core.spans.cues import Spans

VOTERS, CHOICES = 96, 24  # the best spans near an occurrence, and those of them that can stand for it
FAINTEST = 7.0  # a span whose logit is this far below the best nearby has no vote
OWN_WEIGHT = 0.02  # of a choice's own logit, so that a hedge between two answers does not beat one that ends on a cut
LONG_S, LONG_OWN_WEIGHT = 60.0, 0.1  # A hedge on a long moment would leave enough of it to be listed again.
READINGS = 3  # of one occurrence
LEAST_READING_IOU, SAME_READING_IOU = 0.25, 0.6


class Picks(NamedTuple):
    span: np.ndarray
    merit: np.ndarray  # the log of the odds of all the spans that would count as the same answer
    parent: np.ndarray  # the pick that it is another reading of, or else itself


@compiled
def _iou(start: np.ndarray, end: np.ndarray, one: int, other: int) -> float:
    shared = min(end[one], end[other]) - max(start[one], start[other])
    return max(0.0, shared) / (max(end[one], end[other]) - min(start[one], start[other]) + 1e-9)


@compiled
def _voters(logits: np.ndarray, spans: Spans, free_to: np.ndarray, best: int) -> np.ndarray:
    """The best free spans that overlap the best one, in order."""
    first, last = spans.first, spans.last
    span, earliest = best, first[best] - 4 * (last[best] - first[best]) - 8
    while span and first[span - 1] >= earliest:
        span -= 1
    voters, count, least = np.empty(VOTERS + 1, np.int64), 0, logits[best] - FAINTEST
    while span < len(first) and first[span] < last[best]:
        if logits[span] >= least and first[best] < last[span] <= free_to[first[span]]:
            place = count
            while place and logits[voters[place - 1]] < logits[span]:
                voters[place] = voters[place - 1]
                place -= 1
            voters[place], count = span, min(count + 1, VOTERS)
        span += 1
    return voters[:count]


@compiled
def _support(logits: np.ndarray, voters: np.ndarray, start_s: np.ndarray, end_s: np.ndarray) -> np.ndarray:
    """How far the voters agree with each choice. The credit rises evenly from nothing at IoU 0.4 to full at 0.8."""
    support = np.full(min(CHOICES, len(voters)), 1e-9)
    for voter in voters:
        odds = math.exp(logits[voter] - logits[voters[0]])
        for choice in range(len(support)):
            support[choice] += odds * min(1.0, max(0.0, 2.5 * _iou(start_s, end_s, voters[choice], voter) - 1))
    own_weight = LONG_OWN_WEIGHT if end_s[voters[0]] - start_s[voters[0]] > LONG_S else OWN_WEIGHT
    for choice in range(len(support)):
        support[choice] *= math.exp(own_weight * (logits[voters[choice]] - logits[voters[0]]))
    return support


@compiled
def pick(logits: np.ndarray, order: np.ndarray, spans: Spans, start_s: np.ndarray, end_s: np.ndarray) -> Picks:
    """Cover the rows, best first by `order`. Each occurrence is the span that most of those around it agree with."""
    first, last, rows = spans.first, spans.last, spans.last[-1]
    free_to = np.full(rows, rows)  # for each row, the border where the free rows from it end
    picks = Picks(np.empty(READINGS * rows, np.int64), np.empty(READINGS * rows), np.empty(READINGS * rows, np.int64))
    count = 0
    for best in order:
        while last[best] <= free_to[first[best]]:
            voters = _voters(logits, spans, free_to, best)
            support, parent = _support(logits, voters, start_s, end_s), count
            while count - parent < READINGS and support.max() > 0:
                choice = np.argmax(support)
                picks.span[count], picks.parent[count] = voters[choice], parent
                picks.merit[count], support[choice] = logits[best] + math.log(support[choice]), 0
                for other in range(len(support)):
                    too_like = _iou(start_s, end_s, voters[other], voters[choice]) > SAME_READING_IOU
                    if too_like or _iou(start_s, end_s, voters[other], picks.span[parent]) < LEAST_READING_IOU:
                        support[other] = 0
                count += 1

            taken = picks.span[parent]
            row = last[taken] - 1
            while row >= 0 and free_to[row] > first[taken]:
                free_to[row] = first[taken]
                row -= 1
    return Picks(picks.span[:count], picks.merit[:count], picks.parent[:count])
