"""What the training-free localiser's weights are fitted on: a sentence's signals in a video, and the right spans."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import torch

from benchmarks.footage import FOLDS, fold_of
from tbsg.config import TextConfig
from tbsg.data.dataset import Dataset
from tbsg.data.query import Span
from tbsg.encoders.text_sources import load_text
from tbsg.model.zero_shot.evidence import GATES, Evidence
from tbsg_runtime.core.encoder import Encoder
from tbsg_runtime.core.spans.decode import Borders
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.features import FeatureFile


class Example(NamedTuple):
    fold: int
    match: np.ndarray
    looks: np.ndarray
    borders: Borders
    gates: np.ndarray
    spans: np.ndarray  # [occurrences, 2], in seconds; none if the sentence is absent


def simulated(seed: int) -> Example:
    """A synthetic curve with a plain answer, of lengths and strengths that the labelled videos do not have."""
    rng = np.random.default_rng(seed)
    time = TimeBase(step_s=rng.choice([0.25, 0.5, 1, 1, 1, 2]))
    length, repeats = round(float(np.exp(rng.uniform(0, np.log(400))))), rng.choice([1, 1, 3])
    gaps = np.exp(rng.uniform(1, np.log(100), repeats + 1)).astype(int)
    gaps[[0, -1]] *= rng.random(2) < 0.8
    ends = np.cumsum(np.column_stack([gaps, [*[length] * repeats, 0]]).ravel())
    rows, moments = int(ends[-1]), ends[:-2].reshape(-1, 2)
    inside = np.searchsorted(moments.ravel(), np.arange(rows), "right") % 2 == 1

    is_cut = rng.random(rows) < rng.choice([0, 0, 0.05, 0.2])
    is_cut[1:] |= np.diff(inside) & (rng.random() < 0.6)
    shot, noise = np.cumsum(is_cut), rng.uniform(0.05, 0.5)
    match = np.where(inside, rng.uniform(3, 7), rng.uniform(-2, 0)) + noise * rng.standard_normal(rows)
    match += rng.normal(0, 0.3, shot[-1] + 1)[shot]
    sizes = (rng.uniform(0.4, 1), noise * rng.uniform(0.3, 1), rng.uniform(0.2, 0.8))
    parts = (
        rng.standard_normal((shot[-1] + 1, 32))[shot],
        rng.standard_normal((rows, 32)),
        rng.standard_normal(32) * inside[:, None],
    )
    looks = sum(size * part for size, part in zip(sizes, parts, strict=True)) / 32**0.5

    cuts_s = tuple(time.to_seconds(np.flatnonzero(is_cut) - 0.5)) if rng.random() < 0.6 else None
    borders = Borders.of(rows, time, time.duration_s(rows), cuts_s)
    gates = np.array([1, *rng.uniform(-1, 1, len(GATES) - 1)], np.float32)
    return Example(
        seed % FOLDS, match.astype(np.float32), np.asarray(looks, np.float32), borders, gates, borders.starts_s[moments]
    )


class Maker:
    """Examples from one encoder's rows, through the same code as the localiser."""

    def __init__(self, encoder: Encoder) -> None:
        self.text, self.evidence = load_text(TextConfig(), encoder), Evidence(encoder.width)
        self.evidence.measure(self.text)

    def __call__(
        self, file: FeatureFile, sentences: Sequence[str], spans: Sequence[Sequence[Span]], fold: int
    ) -> list[Example]:
        assert file.time and file.duration_s
        encoded, text = self.evidence.encode(torch.from_numpy(file.rows)), torch.from_numpy(self.text.embed(sentences))
        borders = Borders.of(len(file.rows), file.time, file.duration_s, file.cuts_s)
        matches, gates = self.evidence.match(encoded["units"], encoded["hub"], text)[..., 0], self.evidence.gates(text)
        return [
            Example(fold, match, encoded["looks"].numpy(), borders, gate, np.reshape(each, (-1, 2)))
            for match, gate, each in zip(matches.numpy(), gates.numpy(), spans, strict=True)
        ]

    def annotated(self, data: Dataset) -> list[Example]:
        self.text.embed_kept([query.text for query in data.queries])
        asked = {video: [data.queries[index] for index in indices] for video, indices in data.by_video.items()}
        return [
            example
            for video, queries in asked.items()
            for example in self(
                data.features(video), [x.text for x in queries], [x.spans for x in queries], fold_of(video)
            )
        ]

    def spliced(self, clips: Mapping[str, FeatureFile], captions: Mapping[str, str], most_rows: int) -> list[Example]:
        """Each clip, or a few rows of it, between as much of four others."""
        self.text.embed_kept(list(captions.values()))
        rng, names, examples = np.random.default_rng(most_rows), list(clips), []
        for name in names:
            rows, cuts_s, starts = [], [], [0]
            for file in (clips[each] for each in np.insert(rng.choice(names, 4), 2, name)):
                count = min(len(file.rows), int(rng.integers(most_rows // 3, most_rows)) + 1)
                first = int(rng.integers(len(file.rows) - count + 1))
                rows.append(file.rows[first : first + count])
                cuts_s += [at_s - first + starts[-1] for at_s in file.cuts_s or () if first < at_s <= first + count - 1]
                starts.append(starts[-1] + count)
            joins_s = np.array(starts) - 0.5
            joined = replace(
                clips[name], rows=np.concatenate(rows), duration_s=joins_s[-1], cuts_s=(*cuts_s, *joins_s[1:-1])
            )
            examples += self(joined, [captions[name]], [[(joins_s[2], joins_s[3])]], fold_of(name))
        return examples
