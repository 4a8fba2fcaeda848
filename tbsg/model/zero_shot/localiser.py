"""The training-free localiser: each row's match, and the weights that the runtime's span decoder gives its cues."""

import torch
from torch import Tensor

from tbsg.model.localiser import Encoded, Localiser
from tbsg.model.zero_shot.evidence import CONFIDENCE, Evidence

WINDOW_ROWS = 128


def row_columns(match: Tensor, at: Tensor, marks: Tensor, weights: Tensor) -> Tensor:
    """The query graph's output, as `tbsg_runtime.core.spans.decode` reads it.

    match [queries, rows, 1], marks [queries, rows, 4], weights [queries, cues and presence]
    """
    real, zeros = (at > 0).float(), 0 * match
    cues, present = (weights[:, None] + zeros).split([int(weights.shape[1]) - 1, 1], -1)
    edges, seen = marks.split([3, 1], -1)
    return torch.cat([match, (at - 1.5) * real + zeros, (at - 0.5) * real + zeros, edges, seen + present, cues], -1)


class TrainingFreeLocaliser(Localiser):
    takes_half, decodes_spans = False, True
    row_multiple, window_rows = 1, WINDOW_ROWS

    def __init__(self, width: int) -> None:
        super().__init__()
        self.evidence = Evidence(width)

    @property
    def confidence(self) -> tuple[float, ...]:
        return CONFIDENCE

    def sizes(self, rows: int) -> tuple[int, int]:
        return rows, rows

    def encode(self, rows: Tensor, scene: Tensor | None, positions: Tensor) -> dict[str, Tensor]:
        return {**self.evidence.encode(rows), "at": positions[..., None] + 0}

    def probe(self, text: Tensor) -> dict[str, Tensor]:
        return {"units": self.evidence.probe(text)}

    def candidates(self, encoded: Encoded, text: Tensor) -> Tensor:
        match = self.evidence.match(encoded["units"], encoded["hub"], text)
        weights = self.evidence.gates(text) @ self.evidence.weights
        return row_columns(match, encoded["at"], match * match.new_zeros(4), weights)
