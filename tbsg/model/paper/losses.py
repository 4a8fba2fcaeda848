"""The pyramid localiser's targets and losses (Eq. 14 to 16), with UniMD's focal and DIoU as switches."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tbsg.config import LossConfig
from tbsg.model.localiser import span_iou

CENTRE_RADIUS = 1.5  # strides
FOCAL_ALPHA, FOCAL_GAMMA = 0.25, 2.0


def assign(centre: Tensor, stride: Tensor, spans: Tensor, top_stride: int) -> tuple[Tensor, Tensor]:
    """Which points answer for a moment, and their distances to its ends.

    A point must lie in the moment and near its middle, on the level whose range holds the larger distance: 0 to 4
    rows at stride 1, 4 to 8 at stride 2, and so on. If it could answer for several moments it takes the shortest.

    centre and stride [queries, points], spans [queries, most, 2] -> [queries, points], [queries, points, 2]
    """
    centre, stride, start, end = centre[..., None], stride[..., None], spans[:, None, :, 0], spans[:, None, :, 1]
    distances = torch.stack([centre - start, end - centre], -1)
    reach = distances.amax(-1)
    fits = (distances.amin(-1) >= 0) & ((centre - (start + end) / 2).abs() <= CENTRE_RADIUS * stride)
    fits &= ((reach >= 2 * stride) | (stride == 1)) & ((reach <= 4 * stride) | (stride == top_stride))
    fits &= (stride > 0) & (end > start)
    shortest = torch.where(fits, end - start, torch.inf).argmin(-1)
    return fits.any(-1), distances.take_along_dim(shortest[..., None, None], 2).squeeze(2)


def classification(logits: Tensor, positive: Tensor, kind: str) -> Tensor:
    entropy = F.binary_cross_entropy_with_logits(logits, positive.float(), reduction="none")
    if kind == "bce":
        return entropy
    return entropy * (1 - torch.exp(-entropy)) ** FOCAL_GAMMA * torch.where(positive, FOCAL_ALPHA, 1 - FOCAL_ALPHA)


def regression(found: Tensor, wanted: Tensor, kind: str) -> Tensor:
    """Both are distances from one point to a start and an end, [..., 2]."""
    iou, hull = span_iou(-found[..., 0], found[..., 1], -wanted[..., 0], wanted[..., 1])
    if kind == "iou":
        return 1 - iou
    centre_gap = (found[..., 1] - found[..., 0] - wanted[..., 1] + wanted[..., 0]) / 2
    return 1 - iou + (centre_gap / hull) ** 2


def total(
    logits: Tensor, distances: Tensor, positive: Tensor, wanted: Tensor, real: Tensor, config: LossConfig
) -> Tensor:
    """Eq. 14, divided by the number of positive points."""
    per_point = config.classification_weight * classification(logits, positive, config.classification) * real
    per_point = per_point + config.regression_weight * regression(distances, wanted, config.regression) * positive
    return per_point.sum() / positive.sum().clamp(min=1)
