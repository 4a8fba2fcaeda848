"""Candidate windows to ranked moments: top-k, consensus, soft-NMS and confidence. These loops are compiled by Numba."""

import math

import numpy as np

from tbsg_runtime.base.compiling import compiled
from tbsg_runtime.core.decoding import END, SCORE, START

TINY, ZERO, ONE = np.float32(1e-6), np.float32(0), np.float32(1)
SHORTEST_S = 1e-3
SAME_IOU = 0.999  # A moment is never listed twice.


@compiled
def _best(score: np.ndarray, most: int, chosen: np.ndarray) -> int:
    """Put the indices of the highest positive scores in `chosen`, unsorted. Earlier ones win a tie."""
    bits, least = score.view(np.int32), np.int32(0)  # Positive floats are in the order of their bits.
    above = np.int32(0)
    for bit in range(30, -1, -1):  # Bisection has no branch to guess wrong, as a sort has.
        trial, count = np.int32(least | 1 << bit), np.int32(0)
        for index in range(len(bits)):
            count = np.int32(count + (bits[index] >= trial))
        least, above = (trial, above) if count >= most else (least, count)
    ties, found = (most - above) * (least > 0), 0
    for index in range(len(bits)):
        is_tie = (bits[index] == least) & (ties > 0)
        chosen[found], ties = index, ties - is_tie
        found += (bits[index] > least) | is_tie
    return found


@compiled
def _agreement(score: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """How likely each window is to count as right, if the candidates' scores are the chances of the true moment.

    The credit for an overlap rises evenly from nothing at IoU 0.4 to full at 0.8.
    """
    merit = np.zeros(len(score), np.float32)
    for other in range(len(score)):
        first, last, weight = start[other], end[other], score[other]
        for one in range(len(score)):
            overlap = (min(end[one], last) - max(start[one], first)) / (max(end[one], last) - min(start[one], first))
            merit[one] += weight * min(ONE, max(ZERO, np.float32(2.5) * overlap - ONE))
    return merit


@compiled
def soft_nms(
    merit: np.ndarray, score: np.ndarray, start: np.ndarray, end: np.ndarray, sigma: float, out: np.ndarray
) -> int:
    """Gaussian soft-NMS, which uses `merit` up, and settles a tie by `score`. Returns the first pick.

    `out` [k, 3] gets each pick's start, end and merit, until it is full or no merit is left.
    """
    top = 0
    for pick in range(len(out) * (len(merit) > 0)):
        best = 0
        for one in range(len(merit)):
            if merit[one] >= merit[best] and (merit[one] > merit[best] or score[one] > score[best]):
                best = one
        if merit[best] <= 0:
            break
        if pick == 0:
            top = best
        first, last = start[best], end[best]
        out[pick, 0], out[pick, 1], out[pick, 2], merit[best] = first, last, merit[best], 0
        for one in range(len(merit) * (pick + 1 < len(out))):
            shared = min(end[one], last) - max(start[one], first)
            if shared > 0:
                overlap = shared / (max(end[one], last) - min(start[one], first))
                merit[one] *= math.exp(overlap * overlap / np.float32(-sigma)) * (overlap < SAME_IOU)
    return top


@compiled
def rank(
    candidates: np.ndarray,
    clock: tuple[float, float, float],
    decoding: tuple[int, bool, float],
    top_k: int,
    weights: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    """Each query's moments [queries, k, 3], best first, as start, end and score; and the best one's evidence.

    `candidates` [queries, points, columns] are in rows, and `clock` is the step, row 0's time and the duration.
    Where a query has fewer than k, the score is 0. `weights` are those of `decoding.chance`. That model is for the best
    moment, and the others follow in proportion to their merit. With no weights, the score is the merit itself.
    """
    (queries, points, columns), (step_s, offset_s, duration_s) = candidates.shape, clock
    most, consensus, sigma = min(decoding[0], points), decoding[1], decoding[2]
    moments = np.zeros((queries, max(1, min(top_k, most)), 3))
    evidence = np.zeros((queries, 2 if columns > END + 1 else 1))
    every, few, chosen = (
        np.empty((3, points), np.float32),
        np.empty((3, most), np.float32),
        np.zeros(most + 1, np.int64),
    )
    for query in range(queries):
        for point in range(points):
            first = min(max(candidates[query, point, START] * step_s + offset_s, 0.0), duration_s)
            last = min(max(candidates[query, point, END] * step_s + offset_s, 0.0), duration_s)
            every[START, point], every[END, point] = first, last
            every[SCORE, point] = candidates[query, point, SCORE] if last - first > SHORTEST_S else ZERO
        count = _best(every[SCORE], most, chosen)
        for index in range(count):
            for column in range(3):
                few[column, index] = every[column, chosen[index]]
        score, start, end = few[SCORE, :count], few[START, :count], few[END, :count]
        merit = _agreement(score, start, end) if consensus else score.copy()
        top, picked = soft_nms(merit, score, start, end, sigma, moments[query]), moments[query]

        best = picked[0, 2]
        if columns > END + 1:
            presence = candidates[query, chosen[top], END + 1]
            evidence[query, 0], evidence[query, 1] = presence, min(presence, 0) - math.log1p(math.exp(-abs(presence)))
        else:
            odds = min(max(best, TINY), 1 - TINY)
            evidence[query, 0] = math.log(odds / (1 - odds))
        scale = 1.0
        if len(weights):
            logit = weights[0]
            for kind in range(min(evidence.shape[1], len(weights) - 1)):
                logit += evidence[query, kind] * weights[kind + 1]
            scale = 1 / (1 + math.exp(min(-logit, 80.0))) / max(best, 1e-30)
        for pick in range(len(picked)):
            picked[pick, 1], picked[pick, 2] = min(picked[pick, 1], duration_s), picked[pick, 2] * scale
    return moments, evidence
