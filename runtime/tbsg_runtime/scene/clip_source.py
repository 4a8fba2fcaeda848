"""The `clip` graph source: scene graphs from an encoder's rows alone. They have no boxes and no visual features."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import safetensors.numpy

from tbsg_runtime.base.errors import reading
from tbsg_runtime.core.arrays import unit_rows
from tbsg_runtime.core.spec import CLIP_SOURCE, RowSpec
from tbsg_runtime.io.storage import write_bytes
from tbsg_runtime.scene.graph import SceneGraph
from tbsg_runtime.scene.vocabulary import SENTENCES, TRIPLETS

PHRASES_FILE = "phrases.safetensors"
TRIPLETS_PER_FRAME = 2
BACKGROUND_S = 25.0  # a row is compared with the mean of those this near, which takes the room out of it
SHARPNESS = 25.0  # from centred similarity to a logit
THRESHOLD = 0.5


@dataclass(frozen=True, eq=False)
class Phrases:
    """Triplets and their embeddings. A model keeps the ones that it was trained with."""

    labels: tuple[str, ...]
    triplets: np.ndarray  # [phrases, 3], into labels
    embeddings: np.ndarray  # [phrases, width], centred on their mean, of unit length

    @classmethod
    def embed(cls, embed: Callable[[list[str]], np.ndarray]) -> "Phrases":
        embeddings = embed(SENTENCES)
        labels, triplets = np.unique(TRIPLETS, return_inverse=True)
        return cls(tuple(labels.tolist()), triplets.reshape(-1, 3), unit_rows(embeddings - embeddings.mean(axis=0)))

    def save(self, path: Path) -> None:
        arrays = {"triplets": self.triplets, "embeddings": self.embeddings}
        write_bytes(path, safetensors.numpy.save(arrays, {"labels": json.dumps(self.labels)}))

    @classmethod
    def load(cls, path: Path) -> "Phrases":
        with reading(path, "phrase embeddings"), safetensors.safe_open(path, "numpy") as file:
            return cls(tuple(json.loads(file.metadata()["labels"])), *map(file.get_tensor, ("triplets", "embeddings")))


def derive(rows: np.ndarray, spec: RowSpec, phrases: Phrases) -> SceneGraph:
    """One frame per row, holding the triplets whose phrases stand out most against the video around it."""
    count, each = len(rows), TRIPLETS_PER_FRAME
    # einsum stays on this thread. A matrix product would wake BLAS's, which then spin on the model's cores.
    similarity = np.einsum("td,pd->tp", unit_rows(rows[:, spec.shared_columns]), phrases.embeddings)
    reach, index = round(BACKGROUND_S / spec.time.step_s), np.arange(count)
    first, last = np.maximum(index - reach, 0), np.minimum(index + reach + 1, count)
    sums = np.zeros((count + 1, similarity.shape[1]))
    np.cumsum(similarity, axis=0, out=sums[1:])
    similarity = similarity - (sums[last] - sums[first]) / (last - first)[:, None]

    best = np.argpartition(-similarity, each, axis=1)[:, :each]
    score = (1 / (1 + np.exp(-SHARPNESS * similarity[index[:, None], best]))).ravel()
    subject, predicate, thing = phrases.triplets[best.ravel()].T
    relations = np.arange(count * each)
    return SceneGraph(
        frame_times_s=spec.time.centres_s(count),
        labels=phrases.labels,
        object_frame=np.repeat(index, 2 * each),
        object_label=np.stack([subject, thing], axis=1).ravel(),
        object_score=np.repeat(score, 2),
        relation_subject=2 * relations,
        relation_predicate=predicate,
        relation_object=2 * relations + 1,
        relation_score=score,
        source=CLIP_SOURCE,
        object_threshold=THRESHOLD,
        relation_threshold=THRESHOLD,
    )
