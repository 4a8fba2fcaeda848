"""The built-in `zero-shot` model: CLIP's own similarity, centred within each scene. It is not the paper's model.

It has no trained weight. The handful of constants below were chosen by trying values on annotated Charades videos.
"""

import torch
from torch import Tensor

from tbsg.model.fast.grid import TYPICAL_LENGTH, WINDOW_POINTS, Grid
from tbsg.model.fast.matching import KEY_CENTRING, nearness, soft_max
from tbsg.model.layers import unit
from tbsg.model.localiser import Encoded, Localiser

SAME_SCENE_COSINE, SAME_SCENE_SHARPNESS = 0.75, 40.0
PARAPHRASE_SHARPNESS = 12.0
KEY_SHARPNESS = 50.0
EVIDENCE_WEIGHT = 2.0
EDGE_BONUS = 1.0  # A video that starts or stops in mid-action cuts the moment off there.
CONFIDENCE = (-0.35, 0.0, 1.3)  # levels off at how often it is right when the moment is there


class TrainingFreeLocaliser(Localiser):
    takes_half = False
    row_multiple, window_rows = 1, WINDOW_POINTS
    phrases: Tensor
    phrase_mean: Tensor
    slots: Tensor

    def __init__(self, phrases: int, width: int) -> None:
        super().__init__()
        self.grid = Grid(1)
        self.register_buffer("phrases", torch.zeros(phrases, width))
        self.register_buffer("phrase_mean", torch.zeros(width))
        self.register_buffer("slots", torch.arange(1.0, WINDOW_POINTS + 1), persistent=False)

    def set_phrases(self, embeddings: Tensor) -> None:
        """The `clip` source's phrases stand in for what all sentences about people have in common."""
        self.phrase_mean.copy_(embeddings.mean(0))
        self.phrases.copy_(unit(embeddings - self.phrase_mean))

    def sizes(self, rows: int) -> tuple[int, int]:
        return self.grid.sizes(rows)

    def encode(self, rows: Tensor, scene: Tensor | None, positions: Tensor) -> dict[str, Tensor]:
        at = positions[..., None]
        mask = (at > 0).float()
        rows = unit(rows) * mask
        same_scene = torch.sigmoid((rows @ rows.transpose(1, 2) - SAME_SCENE_COSINE) * SAME_SCENE_SHARPNESS)
        weights = same_scene * nearness(at - at.transpose(1, 2)) * mask.transpose(1, 2)
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-6)
        background = weights @ rows
        return {
            "change": rows - background,
            "keys": unit(rows - KEY_CENTRING * background),
            "at": at + 0,
            "mixing": weights @ (at == self.slots).float(),  # One side is spread over fixed slots, as in `fast`.
        }

    def probe(self, text: Tensor) -> dict[str, Tensor]:
        return {"keys": KEY_SHARPNESS * self._vector(text)}

    def _vector(self, text: Tensor) -> Tensor:
        query = unit(text - self.phrase_mean)
        paraphrase = unit((query @ (PARAPHRASE_SHARPNESS * self.phrases.T)).softmax(-1) @ self.phrases)
        return unit(query + paraphrase)

    def candidates(self, encoded: Encoded, text: Tensor) -> Tensor:
        at = encoded["at"]
        mask = (at > 0).float()
        vector = self._vector(text)[..., None]

        match = (encoded["change"] @ vector) * mask
        weights = encoded["mixing"] @ (at == self.slots).float().transpose(1, 2)
        standard = match / (weights @ (match * match) + 1e-4).sqrt()
        # A mean over more rows is better evidence, by the root of their number, so no one length is assumed.
        relative = self.grid.lengths / TYPICAL_LENGTH
        evidence = self.grid.pool(torch.cat([0 * standard, 0 * standard, standard], -1)) * relative.sqrt()
        at_edge = (at == 1) | (at + self.grid.lengths == mask.sum(1, keepdim=True) + 1)
        logits = EVIDENCE_WEIGHT * evidence + (EDGE_BONUS * at_edge.float() - relative.log() * relative.log())
        return self.grid.candidates(logits, 19 * (soft_max(encoded["keys"] @ vector, mask, KEY_SHARPNESS) - 0.06), at)
