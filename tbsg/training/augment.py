"""Time augmentation. A video is rewritten as a list of row numbers, so that rows and clips move together."""

import math
from dataclasses import dataclass, replace

import numpy as np

from tbsg.config import TrainConfig

KEPT_SHARE = 0.7  # a moment that loses more than the rest to a crop is no longer trained on
SPLICE_S = (5.0, 20.0)


@dataclass(frozen=True)
class Example:
    rows: np.ndarray  # into the batch's table of rows
    queries: np.ndarray
    spans: np.ndarray  # [queries, most, 2], in this example's rows; zero-length ones are padding
    is_right: np.ndarray  # [queries, most]; the sentence is known not to be in the other spans


def crop(example: Example, first: int, last: int) -> Example:
    """Keep rows `first` to `last`, and the queries whose moments mostly survive."""
    spans = example.spans.clip(first - 0.5, last - 0.5)
    before, after = (each[..., 1] - each[..., 0] for each in (example.spans, spans))
    kept = (after > 0) & (after >= KEPT_SHARE * np.minimum(before, last - first))
    queries = kept.any(axis=1)
    spans = (spans - first) * kept[..., None]
    return Example(example.rows[first:last], example.queries[queries], spans[queries], example.is_right[queries])


def _around_a_moment(example: Example, rng: np.random.Generator) -> tuple[int, int]:
    """The rows that one of the moments covers."""
    spans = example.spans[example.spans[..., 1] > example.spans[..., 0]]
    start, end = spans[rng.integers(len(spans))]
    first = min(max(math.floor(start + 0.5), 0), len(example.rows) - 1)
    return first, min(max(math.ceil(end + 0.5), first + 1), len(example.rows))


def augment(
    example: Example,
    others: list[np.ndarray],
    config: TrainConfig,
    step_s: float,
    window_rows: int,
    rng: np.random.Generator,
) -> Example:
    """Crop, stretch and splice in part of one of `others`, by chance; then cut to a window if it is longer."""
    whole = example
    if rng.random() < config.crop:
        first, last = _around_a_moment(example, rng)
        example = crop(example, int(rng.integers(first + 1)), int(rng.integers(last, len(example.rows) + 1)))
        example = example if len(example.queries) else whole
    if config.stretch:
        count = len(example.rows)
        stretched = max(1, round(count * math.exp(rng.uniform(-config.stretch, config.stretch))))
        source = ((np.arange(stretched) + 0.5) * count / stretched + rng.uniform(-0.5, 0.5)).astype(int)
        spans = (example.spans + 0.5) * stretched / count - 0.5
        example = replace(example, rows=example.rows[source.clip(0, count - 1)], spans=spans)
    if others and rng.random() < config.splice:
        other = others[rng.integers(len(others))]
        count = min(len(other), max(1, round(rng.uniform(*SPLICE_S) / step_s)))
        piece = other[rng.integers(len(other) - count + 1) :][:count]
        if rng.random() < 0.6:
            example = replace(example, rows=np.concatenate([piece, example.rows]), spans=example.spans + count)
        else:
            example = replace(example, rows=np.concatenate([example.rows, piece]))
    if len(example.rows) > window_rows:
        first, last = _around_a_moment(example, rng)
        low, high = sorted((first, last - window_rows))
        first = min(max(int(rng.integers(low, high + 1)), 0), len(example.rows) - window_rows)
        example = crop(example, first, first + window_rows)
    return example
