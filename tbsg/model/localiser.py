"""What the localisers have in common."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tbsg.config import LossConfig

Encoded = Mapping[str, Tensor]
TrainingVideo = tuple[Tensor, Tensor, Tensor]  # its rows, the indices of its queries, and their spans [queries, 2]


class Targets(NamedTuple):
    """A batch's queries. Spans are [queries, most, 2], padded with zero-length ones."""

    video: Tensor  # which one each is about
    text: Tensor
    right: Tensor
    wrong: Tensor  # where the sentence is known not to be: all of its video, if it is absent
    shots: Tensor  # [videos, rows], a number that changes at each known cut

    @property
    def has_right(self) -> Tensor:
        return (self.right[..., 1] > self.right[..., 0]).any(-1)


class Localiser(nn.Module, ABC):
    """Turns rows into tensors that do not depend on the query, and those and a query into candidate windows.

    Times are in rows: row i is centred at i. `positions` [videos, rows] counts real rows from 1 and is 0 on padding.
    Encoded tensors are [videos, points, channels].
    """

    row_multiple: int
    window_rows: int
    takes_half = True  # whether it may run in 16 bits
    decodes_spans = False  # whether `candidates` describes rows, for the runtime's span decoder
    dtype = torch.float32

    @property
    def confidence(self) -> tuple[float, ...] | None:
        """The weights of its score, if they need no fitting."""
        return None

    @abstractmethod
    def encode(self, rows: Tensor, scene: Tensor | None, positions: Tensor) -> dict[str, Tensor]:
        """rows [videos, rows, width], scene [videos, rows, 2 * graph width]"""

    @abstractmethod
    def candidates(self, encoded: Encoded, text: Tensor) -> Tensor:
        """One video and text [queries, width] -> [queries, candidates, columns], as decoding takes them.

        A candidate that stands on padding has zero length, and every other has some.
        """

    @abstractmethod
    def probe(self, text: Tensor) -> dict[str, Tensor]:
        """The dot-product head's query side, for a library's shortlist. text [queries, width]

        Each result [queries, channels] is named after the encoded tensor that it multiplies, which is zero on padding.
        The log of the mean of exp(product) over the points, summed over the tensors, ranks videos much as scores do.
        """

    def loss(self, encoded: Encoded, targets: Targets, config: LossConfig) -> Tensor:
        raise NotImplementedError(f"{type(self).__name__} is not trained.")

    @abstractmethod
    def sizes(self, rows: int) -> tuple[int, int]:
        """How many points and candidates a padded video of this many rows has."""

    def prepare(
        self, videos: Callable[[], Iterable[TrainingVideo]], text: Tensor, phrases: Tensor | None, fine_tuning: bool
    ) -> Tensor | None:
        """Fit what needs no gradient, before the first step. `loss` gets any result joined to each query's text."""


def span_iou(start_a: Tensor, end_a: Tensor, start_b: Tensor, end_b: Tensor) -> tuple[Tensor, Tensor]:
    """The IoU of two spans, and the length of the smallest span that holds both."""
    hull = (torch.maximum(end_a, end_b) - torch.minimum(start_a, start_b)).clamp(min=1e-6)
    return (torch.minimum(end_a, end_b) - torch.maximum(start_a, start_b)).clamp(min=0) / hull, hull


def lies_in(start: Tensor, end: Tensor, spans: Tensor) -> Tensor:
    """Whether most of each candidate [queries, candidates, 1] lies in one of its query's spans."""
    shared = torch.minimum(end, spans[:, None, :, 1]) - torch.maximum(start, spans[:, None, :, 0])
    return (shared > 0.7 * (end - start)).any(-1)
