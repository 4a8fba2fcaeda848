"""The candidates of the `fast` and training-free localisers: a window of each of a few lengths from every point.

`at` [videos, points, 1] counts real points from 1, and is 0 on padding.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tbsg.model.layers import MASKED

LENGTHS = (1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 12, 14, 17, 20, 24, 30, 38, 48)  # in points
TYPICAL_LENGTH = 7
WINDOW_POINTS = 80


class Grid(nn.Module):
    kernel: Tensor
    lengths: Tensor
    reach: Tensor

    def __init__(self, rows_per_point: int) -> None:
        super().__init__()
        self.rows_per_point = rows_per_point
        kernel = torch.zeros(3, max(LENGTHS), len(LENGTHS))
        for index, length in enumerate(LENGTHS):
            kernel[0, 0, index] = kernel[1, length - 1, index] = 1
            kernel[2, :length, index] = 1 / length
        self.register_buffer("kernel", kernel, persistent=False)
        self.register_buffer("reach", torch.arange(max(LENGTHS), dtype=torch.int32), persistent=False)
        self.register_buffer("lengths", torch.tensor(LENGTHS).float(), persistent=False)

    def sizes(self, rows: int) -> tuple[int, int]:
        return rows // self.rows_per_point, rows // self.rows_per_point * len(LENGTHS)

    def pool(self, parts: Tensor, at: Tensor) -> Tensor:
        """The first part at a window's first point, plus the second at its last, plus the third's mean over it.

        parts [queries, points, 3] -> [queries, points, lengths]. As a Conv node it would cost a cuDNN plan per bucket.
        """
        index = (at if len(at) == 1 else at.amax(0)).reshape(-1, 1).int() + self.reach
        covered = F.pad(parts, (0, 0, 1, max(LENGTHS) - 1)).transpose(1, 2)[:, :, index]
        return (covered @ self.kernel).sum(1)

    def fits(self, at: Tensor) -> Tensor:
        """1 for the windows that lie inside the video: [videos, points, lengths]"""
        mask = (at > 0).float()
        return (at + self.lengths <= mask.sum(1, keepdim=True) + 1).float() * mask

    def spans(self, at: Tensor, fits: Tensor) -> tuple[Tensor, Tensor]:
        start = (at - 1) * self.rows_per_point - 0.5
        return start * fits, (start + self.lengths * self.rows_per_point) * fits

    def candidates(self, logits: Tensor, presence: Tensor, at: Tensor) -> Tensor:
        """A softmax over the windows, their starts and ends, and the presence logit [queries, 1, 1] beside each."""
        fits = self.fits(at)
        score = (logits + (1 - fits) * MASKED).flatten(1).softmax(-1)
        return torch.stack([score, *(each.flatten(1) + 0 * score for each in (*self.spans(at, fits), presence))], -1)
