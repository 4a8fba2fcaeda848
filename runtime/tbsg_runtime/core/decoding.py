"""Candidate windows to ranked moments: top-k, consensus, soft-NMS and confidence, for all queries at once."""

from typing import NamedTuple

import numpy as np

from tbsg_runtime.core.spec import Decoding

SCORE, START, END = range(3)  # columns of a candidate; a fourth, if any, is a logit for the query's being present
TINY = np.float32(1e-6)


class Ranked(NamedTuple):
    """Each query's moments, best first. Where a query has fewer than the others, `merit` is 0."""

    start: np.ndarray  # [queries, k]
    end: np.ndarray
    merit: np.ndarray  # what they were ranked by, after suppression
    evidence: np.ndarray  # [queries, kinds], for the best moment: what the confidence model reads


def iou(start_a: np.ndarray, end_a: np.ndarray, start_b: np.ndarray, end_b: np.ndarray) -> np.ndarray:
    overlap = np.maximum(np.minimum(end_a, end_b) - np.maximum(start_a, start_b), 0)
    return overlap / np.maximum(np.maximum(end_a, end_b) - np.minimum(start_a, start_b), 1e-12)


def soft_nms(
    merit: np.ndarray, start: np.ndarray, end: np.ndarray, top_k: int, sigma: float
) -> tuple[np.ndarray, np.ndarray]:
    """Gaussian soft-NMS on [queries, candidates]. Returns the picks' indices and their merit when picked."""
    merit, firsts = merit.copy(), np.arange(len(merit))[:, None] * merit.shape[1]
    picks, merits = [], []
    for left in reversed(range(min(top_k, merit.shape[1]))):
        picks.append(merit.argmax(axis=1, keepdims=True))
        best = picks[-1] + firsts  # `take` on the flat array is several times as fast as indexing by two axes.
        merits.append(merit.take(best))
        if left:
            overlap = iou(start, end, start.take(best), end.take(best))
            merit *= np.exp(overlap * overlap / -sigma) * (overlap < 0.999)  # A moment is never listed twice.
            merit.put(best, 0)
    return np.concatenate(picks, axis=1), np.concatenate(merits, axis=1)


def agreement(score: np.ndarray, start: np.ndarray, end: np.ndarray) -> np.ndarray:
    """How likely each window is to count as right, if the candidates' scores are the chances of the true moment.

    The credit for an overlap rises evenly from nothing at IoU 0.4 to full at 0.8.
    """
    # `iou` in place, since this is most of decoding. Windows that lie apart come out negative, which the clip hides.
    overlap, hull = np.minimum(end[:, :, None], end[:, None]), np.maximum(start[:, :, None], start[:, None])
    overlap -= hull
    length = end - start + TINY
    np.add(length[:, :, None], length[:, None], out=hull)
    hull -= overlap
    overlap /= hull
    overlap -= 0.4
    overlap.clip(0, 0.4, out=overlap)
    return np.einsum("qij,qj->qi", overlap, score) * 2.5


def rank(candidates: np.ndarray, decoding: Decoding, top_k: int) -> Ranked:
    """candidates [queries, points, columns], already in seconds and inside the video."""
    queries = np.arange(len(candidates))[:, None]
    score = candidates[..., SCORE] * (candidates[..., END] - candidates[..., START] > 1e-3)
    order = np.argsort(-score, axis=1, kind="stable")[:, : decoding.candidates]
    score, candidates = score[queries, order], candidates[queries, order]
    start, end = np.ascontiguousarray(candidates[..., START]), np.ascontiguousarray(candidates[..., END])
    merit = agreement(score, start, end) * (score > 0) if decoding.consensus else score
    picks, merit = soft_nms(merit, start, end, top_k, decoding.sigma)
    picked = candidates[queries, picks]
    chance = np.clip(merit[:, :1], TINY, 1 - TINY)
    presence = picked[:, 0, END + 1 :]
    evidence = [presence, -np.logaddexp(0, -presence)] if presence.size else [np.log(chance / (1 - chance))]
    return Ranked(picked[..., START], picked[..., END], merit, np.concatenate(evidence, axis=1))


def confidence(ranked: Ranked, weights: tuple[float, ...] | None) -> np.ndarray:
    """The chance that each moment is right, by the logistic model that `tbsg_calibration.confidence` fitted.

    That model is for the best moment, and the others follow in proportion to their merit, so the order is unchanged.
    With no fitted model, the confidence is the merit itself.
    """
    if weights is None:
        return ranked.merit
    return ranked.merit / np.maximum(ranked.merit[:, :1], 1e-30) * chance(ranked.evidence, weights)[:, None]


def chance(evidence: np.ndarray, weights: tuple[float, ...]) -> np.ndarray:
    """evidence [moments, kinds]; an intercept, then a weight for each kind"""
    logit = (evidence * weights[1:]).sum(axis=1) + weights[0]  # `@` rounds one row unlike several.
    return 1 / (1 + np.exp(np.minimum(-logit, 80)))
