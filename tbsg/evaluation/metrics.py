"""Recall, mean IoU and mean average precision, as the Moment-DETR scorer defines them. All are percentages."""

from collections.abc import Sequence

import numpy as np

from tbsg.data.annotations import Query
from tbsg_runtime.core.decoding import iou

Window = Sequence[float]  # start, end, score
Predictions = Sequence[Sequence[Window]]
RECALL_THRESHOLDS = (0.3, 0.5, 0.7)
AP_THRESHOLDS = np.linspace(0.5, 0.95, 10).round(2)
AP_WINDOWS = 10


def _overlaps(windows: Sequence[Window], query: Query) -> np.ndarray:
    """[windows, moments]"""
    found, wanted = np.array(windows, float).reshape(-1, 3), np.array(query.spans, float).reshape(-1, 2)
    return iou(found[:, :1], found[:, 1:2], wanted[:, 0], wanted[:, 1])


def average_precision(windows: Sequence[Window], query: Query) -> np.ndarray:
    """Detection AP of one query at each of AP_THRESHOLDS. Each moment can be claimed by one window."""
    overlaps = _overlaps(sorted(windows[:AP_WINDOWS], key=lambda window: -window[2]), query)
    if not overlaps.size:
        return np.zeros(len(AP_THRESHOLDS))
    each = np.arange(len(AP_THRESHOLDS))
    free = np.ones((len(each), overlaps.shape[1]), bool)
    hits = np.zeros((len(overlaps), len(each)), bool)
    for rank, row in enumerate(overlaps):
        open_overlaps = np.where(free, row, -1)
        best = open_overlaps.argmax(axis=1)
        hits[rank] = open_overlaps[each, best] >= AP_THRESHOLDS
        free[each, best] &= ~hits[rank]
    precision = hits.cumsum(axis=0) / np.arange(1, len(hits) + 1)[:, None]
    interpolated = np.maximum.accumulate(precision[::-1], axis=0)[::-1]
    return (interpolated * hits).sum(axis=0) / overlaps.shape[1]


def per_query(predictions: Predictions, queries: Sequence[Query]) -> dict[str, np.ndarray]:
    """Each metric's value for each query. Recall takes windows in the order listed."""
    best = np.zeros((len(queries), 2))
    precision = np.zeros(len(queries))
    for index, (windows, query) in enumerate(zip(predictions, queries, strict=True)):
        overlaps = _overlaps(windows[:5], query)
        best[index] = overlaps[:1].max(initial=0), overlaps.max(initial=0)
        precision[index] = average_precision(windows, query).mean()
    recalls = {
        f"R{k}@{at}": 100.0 * (best[:, column] >= at) for column, k in enumerate((1, 5)) for at in RECALL_THRESHOLDS
    }
    return {**recalls, "mIoU": 100 * best[:, 0], "mAP": 100 * precision}


def summarise(values: dict[str, np.ndarray]) -> dict[str, float]:
    return {"queries": len(values["mIoU"]), **{name: round(float(each.mean()), 2) for name, each in values.items()}}


def score(predictions: Predictions, queries: Sequence[Query]) -> dict[str, float]:
    return summarise(per_query(predictions, queries))


def intervals(values: dict[str, np.ndarray], queries: Sequence[Query], draws: int = 1000) -> dict[str, list[float]]:
    """95% bootstrap intervals. Whole videos are resampled, since one video's queries often share a moment."""
    _, video = np.unique([query.video for query in queries], return_inverse=True)
    totals = np.stack([np.bincount(video, each) for each in (np.ones(len(video)), *values.values())], axis=1)
    rng = np.random.default_rng(0)
    sums = np.stack([totals[rng.integers(len(totals), size=len(totals))].sum(axis=0) for _ in range(draws)])
    bounds = np.percentile(sums[:, 1:] / sums[:, :1], [2.5, 97.5], axis=0).T
    return {name: pair.round(2).tolist() for name, pair in zip(values, bounds, strict=True)}


def by_length(values: dict[str, np.ndarray], queries: Sequence[Query]) -> dict[str, dict[str, float]]:
    """The metrics for queries grouped by the length of their first moment."""
    length_s = np.array([query.spans[0][1] - query.spans[0][0] if query.spans else 0 for query in queries])
    group = np.digitize(length_s, [5, 10, 30], right=True)
    return {
        name: summarise({metric: each[group == index] for metric, each in values.items()})
        for index, name in enumerate(("up to 5 s", "5 to 10 s", "10 to 30 s", "over 30 s"))
        if (group == index).any()
    }
