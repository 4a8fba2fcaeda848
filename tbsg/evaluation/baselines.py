"""Answers that need no trained model. A model that does not beat them has learned only the data set's habits."""

import warnings
from dataclasses import asdict, dataclass, fields
from pathlib import Path

import numpy as np
import safetensors.numpy

from tbsg.data.dataset import Dataset
from tbsg.evaluation.metrics import Predictions, Window
from tbsg_runtime.base.errors import reading
from tbsg_runtime.core.arrays import unit_rows
from tbsg_runtime.core.decoding import iou
from tbsg_runtime.io.storage import write_bytes

BASELINES_FILE = "baselines.safetensors"
NEIGHBOURS = 200
GROW_WITHIN = 0.04
GRID = np.array([(start, end) for start in range(20) for end in range(start + 1, 21)]) / 20


def whole_video(data: Dataset) -> dict[str, Predictions]:
    return {"blind: the whole video": [[(0.0, data.videos[query.video].duration_s, 1.0)] for query in data.queries]}


def grow(data: Dataset, embeddings: np.ndarray) -> dict[str, Predictions]:
    """The row with the best cosine, and its neighbours while theirs are within `GROW_WITHIN` of it."""
    found: list[list[Window]] = [[] for _ in data.queries]
    for video, indices in data.by_video.items():
        rows = unit_rows(data.read_rows(video)[:, data.spec.shared_columns])
        for index, cosines in zip(indices, embeddings[indices] @ rows.T, strict=True):
            below = np.concatenate([[-1], np.flatnonzero(cosines < cosines.max() - GROW_WITHIN), [len(rows)]])
            after = below.searchsorted(cosines.argmax())
            ends_s = data.spec.time.to_seconds(below[after - 1 : after + 1] + np.array([0.5, -0.5]))
            found[index] = [(*ends_s.clip(0, data.videos[video].duration_s).tolist(), float(cosines.max()))]
    return {"grow from the best frame": found}


@dataclass(frozen=True)
class Baselines:
    """Fitted on the training annotations. Windows are shares of the video's length."""

    window: np.ndarray  # [2], the one that is most often right
    topics: np.ndarray  # [topics, width]: centres of clusters of training sentences, which are not themselves kept
    topic_windows: np.ndarray  # [topics, 2], the best window for the sentences nearest each
    moment_s: np.ndarray  # [1], the mean moment

    @classmethod
    def fit(cls, data: Dataset, embeddings: np.ndarray) -> "Baselines":
        from scipy.cluster.vq import kmeans2

        spans = np.array([query.spans[0] for query in data.queries])
        shares = spans / np.array([[data.videos[query.video].duration_s] for query in data.queries])
        overlaps = iou(shares[:, :1], shares[:, 1:], GRID[:, 0], GRID[:, 1])
        credit = (overlaps >= 0.5) + overlaps
        with warnings.catch_warnings(action="ignore"):  # It warns of empty clusters, which do no harm here.
            topics, _ = kmeans2(embeddings, min(256, max(1, len(spans) // 20)), minit="points", seed=0)
        topics = unit_rows(topics)
        nearest = np.argsort(-topics @ embeddings.T, axis=1)[:, :NEIGHBOURS]
        moment_s = np.array([np.mean(spans[:, 1] - spans[:, 0])])
        return cls(
            GRID[credit.sum(axis=0).argmax()], topics, GRID[credit[nearest].sum(axis=1).argmax(axis=1)], moment_s
        )

    def save(self, path: Path) -> None:
        write_bytes(path, safetensors.numpy.save({name: np.ascontiguousarray(a) for name, a in asdict(self).items()}))

    @classmethod
    def load(cls, path: Path) -> "Baselines":
        with reading(path, "baselines"):
            arrays = safetensors.numpy.load_file(path)
            values = [arrays[each.name] for each in fields(cls)]
        return cls(*values)

    def predict(self, data: Dataset, embeddings: np.ndarray, clip_text: bool) -> dict[str, Predictions]:
        """One window per query from each baseline, by its name."""
        durations = np.array([[data.videos[query.video].duration_s] for query in data.queries])
        windows = {
            "blind: one fixed window": durations * self.window,
            "blind: query only": durations * self.topic_windows[(embeddings @ self.topics.T).argmax(axis=1)],
        }
        if clip_text and data.spec.shared_columns:
            windows["training-free CLIP"] = self._training_free(data, embeddings)
        return {name: [[(start, end, 1.0)] for start, end in each.tolist()] for name, each in windows.items()}

    def _training_free(self, data: Dataset, embeddings: np.ndarray) -> np.ndarray:
        """The window of the mean length whose rows, centred on the video's mean, are most like the sentence."""
        windows, time = np.zeros((len(embeddings), 2)), data.spec.time
        for video, indices in data.by_video.items():
            rows = unit_rows(data.read_rows(video)[:, data.spec.shared_columns])
            similarity = (rows - rows.mean(axis=0)) @ embeddings[indices].T
            length = min(len(rows), max(1, round(float(self.moment_s[0]) / time.step_s)))
            first = np.lib.stride_tricks.sliding_window_view(similarity, length, axis=0).sum(axis=2).argmax(axis=0)
            seconds = time.to_seconds(np.stack([first, first + length], axis=1).astype(float))
            windows[indices] = seconds.clip(0, data.videos[video].duration_s)
        return windows
