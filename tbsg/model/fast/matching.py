"""The windows localiser's closed-form half: how rows are centred, and how a sentence is matched against them.

All of it is fitted once, before the first step, by PCA and ridge regression. With a few thousand annotations,
learning these wide maps by gradient descent only memorises the training videos.
"""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tbsg.model.layers import MASKED, unit
from tbsg_runtime.core.spec import RowSpec

SAME_SCENE_COSINE, SAME_SCENE_SHARPNESS = 0.3, 15.0
BACKGROUND_POINTS = 15.0  # sigma of the moving mean
KEY_CENTRING = 0.6  # keys keep some of the background, because the room hints at whether a moment is there at all
RIDGE = 10.0
LEARNED_SHARE = 0.8  # the size of the regressed query vector, beside CLIP's own at 1


class Piece(NamedTuple):
    """A training video, in points."""

    points: Tensor  # [points, width]
    queries: Tensor  # the indices of its queries
    spans: Tensor  # [queries, 2], the first and last point of each one's moment


class Centred(NamedTuple):
    rows: Tensor  # [videos, points, width]: less the training mean, of unit length
    cosine: Tensor  # [videos, points, points]
    same_scene: Tensor  # [videos, points, points]
    background_weights: Tensor  # [videos, points, points]: near points of the same scene
    background: Tensor  # [videos, points, width]
    keys: Tensor  # [videos, points, width]: what the dot-product head compares a query with


def soft_max(scores: Tensor, mask: Tensor, sharpness: float) -> Tensor:
    """The log of the mean exponential over real points. scores [videos, points, n] -> [videos, 1, n]"""
    scores = scores * sharpness + (1 - mask) * MASKED
    peak = scores.amax(1, keepdim=True)
    return (
        peak + ((scores - peak).exp().sum(1, keepdim=True) / mask.sum(1, keepdim=True).clamp(min=1)).log()
    ) / sharpness


def _main_axes(moments: Tensor, count: int) -> Tensor:
    return torch.linalg.eigh(moments)[1][:, -count:]


def _whitened(values: Tensor, moments: Tensor, ridge: float) -> Tensor:
    return torch.linalg.solve(moments + ridge * torch.eye(len(moments)), values.T).T


class Matching(nn.Module):
    row_mean: Tensor
    query_mean: Tensor
    row_axes: Tensor
    query_axes: Tensor
    key_map: Tensor
    phrases: Tensor
    phrase_mean: Tensor
    phrase_spread: Tensor
    phrase_map: Tensor

    def __init__(self, rows: RowSpec, text_width: int, row_rank: int, query_rank: int, phrases: int) -> None:
        """`phrases` is 0 unless rows and sentences share CLIP's space. Until `fit`, the maps are random."""
        super().__init__()
        self.shared_columns = rows.shared_columns if phrases else None
        width = rows.width
        buffers = {
            "row_mean": torch.zeros(width),
            "query_mean": torch.zeros(text_width),
            "row_axes": torch.randn(width, min(row_rank, width, text_width)) / width**0.5,
            "query_axes": torch.randn(text_width, min(query_rank, text_width)) / text_width**0.5,
            "key_map": torch.randn(text_width, width),
        }
        if phrases:
            buffers |= {"phrase_mean": torch.zeros(phrases), "phrase_spread": torch.ones(phrases)}
            buffers |= {
                "phrases": unit(torch.randn(phrases, text_width)),
                "phrase_map": torch.zeros(text_width, phrases),
            }
        for name, tensor in buffers.items():
            self.register_buffer(name, tensor)

    def centre(self, points: Tensor, mask: Tensor, nearness: Tensor) -> Centred:
        """Take from each point the mean of its own scene, so that a cut to another room does not disturb it."""
        rows = unit(points - self.row_mean) * mask
        cosine = rows @ rows.transpose(1, 2)
        same_scene = torch.sigmoid((cosine - SAME_SCENE_COSINE) * SAME_SCENE_SHARPNESS) * mask.transpose(1, 2)
        weights = same_scene * nearness
        weights = weights / (weights.sum(-1, keepdim=True) + 1e-6)
        background = weights @ rows
        return Centred(rows, cosine, same_scene, weights, background, unit(rows - KEY_CENTRING * background))

    def phrase_peaks(self, keys: Tensor, mask: Tensor) -> Tensor:
        """How well each phrase matches somewhere in each video: [videos, 1, phrases]"""
        return soft_max(keys[..., self.shared_columns] @ self.phrases.T, mask, 40)

    def standout(self, peaks: Tensor) -> Tensor:
        """The same, against other videos and other phrases."""
        scores = (peaks - self.phrase_mean) / self.phrase_spread
        return scores - scores.mean(-1, keepdim=True)

    @torch.no_grad()
    def fit(
        self, pieces: Callable[[], Iterable[Piece]], text: Tensor, phrases: Tensor | None, keep_axes: bool
    ) -> Tensor:
        """Returns what to subtract from each training query's vector to get the one that an unseen video would.

        Without that, the network would learn to trust a match that is far better on its training videos than on any
        other. `keep_axes` leaves the parts that a trained network depends on.
        """
        if not keep_axes:
            sums = [(piece.points.sum(0), len(piece.points)) for piece in pieces()]
            self.row_mean.copy_(torch.stack([total for total, _ in sums]).sum(0) / sum(count for _, count in sums))
            self.query_mean.copy_(text.mean(0))
        if self.shared_columns and phrases is not None:
            self.phrases.copy_(phrases)
        queries = unit(text - self.query_mean)

        width = len(self.row_mean)
        moments, count, groups = torch.zeros(width, width), 0, []
        inside, peaks = (
            torch.zeros(len(text), width),
            torch.zeros(len(text), len(self.phrases) if self.shared_columns else 0),
        )
        for piece in pieces():
            at, mask = torch.arange(len(piece.points)), torch.ones(1, len(piece.points), 1)
            centred = self.centre(piece.points[None], mask, nearness(at[:, None] - at))
            moments.addmm_(centred.rows[0].T, centred.rows[0])
            count += len(at)
            covered = ((at >= piece.spans[:, :1]) & (at <= piece.spans[:, 1:])).float()
            inside[piece.queries] = covered @ centred.keys[0] / covered.sum(1, keepdim=True).clamp(min=1)
            if self.shared_columns:
                peaks[piece.queries] = self.phrase_peaks(centred.keys, mask)[0]
            groups.append(piece.queries)
        moments /= count

        gram = queries.T @ queries
        if not keep_axes:
            self.query_axes.copy_(_main_axes(gram, self.query_axes.shape[1]))
            if self.shared_columns and width == len(gram):  # What the sentences talk about, not which room it is.
                self.row_axes.copy_(_main_axes(gram, self.row_axes.shape[1]))
            else:
                self.row_axes.copy_(_main_axes(moments, self.row_axes.shape[1]))

        # The dot-product head: from a sentence to how its moment's keys differ from other moments'.
        regress = torch.linalg.solve(gram + RIDGE * torch.eye(len(gram)), queries.T)
        target = _whitened(inside - inside.mean(0), moments, float(moments.diagonal().mean()) + 1e-9)
        target *= LEARNED_SHARE / ((queries @ (regress @ target)).norm(dim=1).mean() + 1e-6)
        self.key_map.copy_(regress @ target)
        residual, correction = target - queries @ self.key_map, torch.zeros_like(target)
        for group in groups:  # The ridge fit without one video, in closed form.
            hat = queries[group] @ regress[:, group]
            correction[group] = torch.linalg.solve(torch.eye(len(hat)) - hat, hat @ residual[group])

        if self.shared_columns:
            self.key_map[:, self.shared_columns] += torch.eye(len(gram))
            firsts = torch.stack([group[0] for group in groups])
            self.phrase_mean.copy_(peaks[firsts].mean(0))
            self.phrase_spread.copy_(peaks[firsts].std(0, correction=0).clamp(min=5e-3))
            standout = self.standout(peaks)
            videos = standout[firsts]
            phrase_map = _whitened(regress @ standout, videos.T @ videos / len(videos), 3.0)
            self.phrase_map.copy_(
                phrase_map / ((queries[:2000] @ phrase_map @ videos[:2000].T).std(correction=0) + 1e-3)
            )
        return correction


def nearness(distance: Tensor) -> Tensor:
    return torch.exp(-(distance**2) / (2 * BACKGROUND_POINTS**2))
