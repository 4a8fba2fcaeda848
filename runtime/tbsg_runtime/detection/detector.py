"""Open-vocabulary boxes, from a backend's `detector` and `words` graphs."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from tbsg_runtime.base.errors import LongQueryError, TbsgError
from tbsg_runtime.core.encoder import Encoder
from tbsg_runtime.detection.boxes import Detection, iou
from tbsg_runtime.encoders.image import PictureGraphs
from tbsg_runtime.encoders.text import embed
from tbsg_runtime.encoders.tokeniser import Tokeniser

OWL = Encoder(name="google/owlvit-base-patch32", width=512, context=16, causal=True, cleaning="lower", side=768)
SCALE_UNIT = 32.0  # A box's logit scale is stored over this, which makes it about as large as its other features.
LEAST_SCORE = 0.04  # Kept for linking. Whether a detection counts is decided along its track.
MOST_PER_FRAME = 12
SAME_BOX_IOU = 0.4


class Names(NamedTuple):
    """A word list, with a row for each name of each class."""

    labels: np.ndarray
    embeddings: np.ndarray


def logits(visual: np.ndarray, embeddings: np.ndarray) -> np.ndarray:
    """How well boxes match phrases. [boxes, width + 2], [phrases, width] -> [boxes, phrases]"""
    # einsum stays on this thread. A matrix product would wake BLAS's, which then spin on the model's cores.
    cosines = np.einsum("bd,pd->bp", visual[:, :-2], embeddings)
    return (cosines + visual[:, -2:-1]) * (SCALE_UNIT * visual[:, -1:])


def _chance(logit: np.ndarray) -> np.ndarray:
    return (1 + np.tanh(logit / 2)) / 2


def best_boxes(outputs: Mapping[str, np.ndarray], names: Names, feature: str = "embeddings") -> list[Detection]:
    """One picture's detections, best first. A box that mostly repeats a better one of its class is left out."""
    matches = logits(outputs["embeddings"], names.embeddings)
    scores, found = _chance(matches.max(1)), list[Detection]()
    for at in np.argsort(-scores, kind="stable"):
        if not scores[at] >= LEAST_SCORE or len(found) == MOST_PER_FRAME:
            break
        label, box = str(names.labels[matches[at].argmax()]), outputs["boxes"][at].clip(0, 1)
        if not any(each.label == label and iou(each.box, box) > SAME_BOX_IOU for each in found):
            rival = float(_chance(matches[at, names.labels != label]).max(initial=0))
            found.append(Detection(label, float(scores[at]), box, outputs[feature][at].astype(np.float16), rival))
    return found


class Detector:
    def __init__(self, graphs: PictureGraphs, tokeniser: str) -> None:
        self.graphs, self._tokeniser = graphs, Tokeniser(tokeniser, OWL)
        self.signature = graphs.backend.signatures["detector"]
        self.names: Callable[[tuple[str, ...]], Names] = lru_cache(maxsize=4)(self._names)

    def __call__(self, picture: np.ndarray) -> dict[str, np.ndarray]:
        """The graph's outputs for one whole picture, squashed to [side, side, 3] in bytes."""
        return {name: each[0] for name, each in self.graphs.run("detector", {"pixels": picture[None]}, 1).items()}

    def embed(self, phrases: Sequence[str]) -> np.ndarray:
        """In the space of the boxes' embeddings."""
        limit, width = self.graphs.backend.limit("words"), OWL.width
        return embed(phrases, self._tokeniser, lambda x: self.graphs.run("words", x)["embeddings"], limit, width)

    def _names(self, words: tuple[str, ...]) -> Names:
        pairs = [(word, f"a photo of a {name}") for word in words for name in word.split("/")]
        for word, phrase in pairs:
            try:
                self._tokeniser(phrase)
            except LongQueryError:
                raise TbsgError(f"'{word}' is too long for the detector. Name things in a few words.") from None
        return Names(np.array([word for word, _ in pairs]), self.embed([phrase for _, phrase in pairs]))
