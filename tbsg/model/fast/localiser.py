"""The `fast` localiser. It scores every window of a few lengths, from how well the sentence matches along the video.

Rows are pooled to points, about seven to a typical moment. It sees no absolute position, only what lies around a
point, and it runs in FP32 throughout: it is too small to gain from less.
"""

import math
from collections.abc import Callable, Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tbsg.config import FastConfig, LossConfig
from tbsg.model.fast.grid import LENGTHS, TYPICAL_LENGTH, WINDOW_POINTS, Grid
from tbsg.model.fast.matching import Matching, Piece, nearness, soft_max
from tbsg.model.layers import MASKED, Dense, Fusion, neighbours, unit, unit_streams
from tbsg.model.localiser import Encoded, Localiser, Targets, TrainingVideo, lies_in, span_iou
from tbsg_runtime.core.spec import RowSpec
from tbsg_runtime.scene.vocabulary import TRIPLETS

NEIGHBOURS = (-6, -3, -2, -1, 1, 2, 3, 6)
REACHES = (1.5, 5.0, 15.0)
CONTEXT_REACH = 6.0
TARGET_TEMPERATURE = 0.1  # the training target is a softmax over windows of IoU / this
SHARPEN = 1.5  # undoes some of that smoothing before decoding
ABSENT_WEIGHT = 0.3
KEY_WEIGHT, KEY_SHARPNESS = 5.0, 30.0  # of the dot-product head, in the logit for a query's being present


def _sides(distance: Tensor, reach: float) -> list[Tensor]:
    """Weights that fade over the points after, and before, a point."""
    return [side * torch.exp(-distance.abs() / reach) / reach for side in (distance > 0, distance < 0)]


class Block(nn.Module):
    def __init__(self, width: int, dilation: int) -> None:
        super().__init__()
        self.dilation = dilation
        self.norm = nn.LayerNorm(width)
        self.mix, self.out = Dense(3 * width, width), Dense(width, width, gain=0.5)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        y = F.relu(self.mix(neighbours(self.norm(x) * mask, self.dilation), mask))
        return x + self.out(F.dropout(y, 0.1, self.training), mask)


class WindowLocaliser(Localiser):
    takes_half = False
    by_distance: Tensor
    by_position: Tensor

    def __init__(
        self,
        config: FastConfig,
        rows: RowSpec,
        scene_width: int,
        text_width: int,
        clip_text: bool,
        derived_graph: bool,
    ) -> None:
        super().__init__()
        width = self.width = config.width
        self.stream_widths = rows.widths
        stride = self.row_multiple = max(1, round((config.point_s or 1.0) / rows.time.step_s))
        self.slots = math.ceil(config.window_s / rows.time.step_s / stride) if config.window_s else WINDOW_POINTS
        self.window_rows = self.slots * stride
        shared_space = clip_text and rows.shared_columns is not None
        self.matching = Matching(rows, text_width, config.row_rank, config.query_rank, len(TRIPLETS) * shared_space)

        # A graph derived from the rows is easy to memorise, so it starts faint and is often hidden.
        self.fusion = Fusion(0.1 if derived_graph else 1.0) if scene_width else None
        self.scene_dropout = 0.5 if derived_graph else 0.0
        self.embed = Dense(scene_width + self.matching.row_axes.shape[1], width, gain=0.5)
        self.surroundings = Dense(len(NEIGHBOURS) + 2 * len(REACHES) + 2, width)
        self.video_block = Block(width, 1)
        self.condition = Dense(self.matching.query_axes.shape[1], 2 * width + len(LENGTHS), gain=0.2)
        self.channels = Dense(4 * (3 if shared_space else 1), width)
        self.blocks = nn.ModuleList(Block(width, dilation) for dilation in (1, 2, 4))
        self.context_norm, self.context = nn.LayerNorm(width), Dense(3 * width, width, gain=0.5)
        self.out_norm, self.out = nn.LayerNorm(width), Dense(width, 4, gain=0.3)
        self.direct = nn.Parameter(torch.tensor(0.5))  # With few labels, the answer stays near the plain match.
        self.length_bias = nn.Parameter(-2 * (torch.tensor(LENGTHS) / TYPICAL_LENGTH).log() ** 2)
        self.grid = Grid(stride)
        self._register_tables()

    def _register_tables(self) -> None:
        distance = torch.arange(-self.slots, self.slots + 1).float()
        columns = [nearness(distance), *((distance == each).float() for each in NEIGHBOURS)]
        columns += [side for reach in REACHES for side in _sides(distance, reach)]
        # The query graph can have only one axis of points, so matrices between points cross to it with one side
        # spread over a fixed number of slots. A point's row here is its slot, then its context on either side.
        distance = (torch.arange(1, self.slots + 1) - torch.arange(self.slots + 1)[:, None]).float()
        by_position = torch.cat([(distance == 0).float(), *_sides(distance, CONTEXT_REACH)], 1)
        for name, table in {"by_distance": torch.stack(columns, 1), "by_position": by_position}.items():
            self.register_buffer(name, table, persistent=False)

    def sizes(self, rows: int) -> tuple[int, int]:
        return self.grid.sizes(rows)

    def _pool(self, x: Tensor, real: Tensor) -> Tensor:
        """The mean of each point's real rows."""
        if self.row_multiple == 1:
            return x
        real = real.reshape(len(x), -1, 1, self.row_multiple)
        grouped = x.reshape(len(x), -1, self.row_multiple, int(x.shape[-1]))
        return ((real / real.sum(-1, keepdim=True).clamp(min=1)) @ grouped).reshape(len(x), -1, int(x.shape[-1]))

    def prepare(
        self, videos: Callable[[], Iterable[TrainingVideo]], text: Tensor, phrases: Tensor | None, fine_tuning: bool
    ) -> Tensor:
        def pieces() -> Iterator[Piece]:
            for rows, queries, spans in videos():
                padding = (0, 0, 0, -len(rows) % self.row_multiple)
                real = F.pad(torch.ones(1, len(rows), 1), padding)
                points = self._pool(F.pad(unit_streams(rows, self.stream_widths)[None], padding), real)[0]
                yield Piece(points, queries, (spans / self.row_multiple).round().clamp(0, len(points) - 1))

        return self.matching.fit(pieces, text, phrases, keep_axes=fine_tuning)

    def encode(self, rows: Tensor, scene: Tensor | None, positions: Tensor) -> dict[str, Tensor]:
        real_rows, matching = (positions > 0).float(), self.matching
        at = ((positions[:, :: self.row_multiple] + (self.row_multiple - 0.5)) / self.row_multiple).int()  # from 1
        mask = (at > 0).float()[..., None]
        pairs = F.embedding(at[:, None] - at[..., None] + self.slots, self.by_distance)
        near, neighbour, sides = pairs.split([1, len(NEIGHBOURS), 2 * len(REACHES)], -1)
        centred = matching.centre(self._pool(unit_streams(rows, self.stream_widths), real_rows), mask, near.sum(-1))

        change = centred.rows - centred.background
        typical = (centred.background_weights * centred.cosine).sum(-1, keepdim=True)
        surroundings = [
            (((centred.cosine - typical) * mask.transpose(1, 2))[..., None] * neighbour).sum(2) * 5,
            ((centred.same_scene[..., None] * sides).sum(2) - 0.5) * 4,  # how much of this scene lies on either side
            (typical - 0.6) * 5,
            ((change * change).sum(-1, keepdim=True).sqrt() - 0.6) * 5,
        ]
        x = F.dropout(change @ (matching.row_axes * (0.6 * matching.row_axes.shape[1] ** 0.5)), 0.3, self.training)
        if self.fusion is not None and scene is not None:
            scene = self._pool(scene.float(), real_rows)
            if self.training:
                scene = scene * F.dropout(scene.new_ones(len(scene), 1, 1), self.scene_dropout)
            x = self.fusion(scene, x)
        hidden = self.video_block(self.embed(x, mask) + self.surroundings(torch.cat(surroundings, -1), mask), mask)

        placed = F.embedding(at, self.by_position)
        weights = centred.background_weights @ placed[..., : self.slots]
        encoded = {
            "hidden": hidden,
            "keys": centred.keys,
            "at": at.float()[..., None],
            "mixing": torch.cat([placed, weights], -1),
        }
        if matching.shared_columns:
            encoded["clip_rows"] = centred.rows[..., matching.shared_columns]
            encoded["standout"] = matching.standout(matching.phrase_peaks(centred.keys, mask)) * mask
        return encoded

    def _matches(self, encoded: Encoded, query: Tensor, correction: Tensor | None) -> Tensor:
        """Cosines along the video [queries, points, kinds]: the dot-product head's first, then CLIP's own."""
        matching = self.matching
        vector = query @ matching.key_map
        matches = encoded["keys"] @ unit(vector if correction is None else vector - correction)[..., None]
        if not matching.shared_columns:
            return matches
        paraphrase = unit((query @ (7 * matching.phrases.T)).softmax(-1) @ matching.phrases)
        return torch.cat([matches, encoded["clip_rows"] @ torch.stack([query, paraphrase], -1)], -1)

    def _read(self, encoded: Encoded, query: Tensor, matches: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """What each point adds to a window, as `Grid.pool` takes it; to each length; and to the sentence's presence."""
        at, axes = encoded["at"], self.matching.query_axes
        mask = (at > 0).float()
        count = mask.sum(1, keepdim=True)
        slot, *mixing = encoded["mixing"].split(self.slots, -1)
        after, before, background = (each @ slot.transpose(1, 2) for each in mixing)

        raw = matches * 12
        centred = raw - background @ raw
        relative = centred / (background @ (centred * centred) + 0.02).sqrt()
        channels = torch.cat(
            [raw, 2 * centred, relative, raw - (raw * mask).sum(1, keepdim=True) / count.clamp(min=1)], -1
        )
        condition = self.condition(F.dropout(query @ (axes * axes.shape[1] ** 0.5), 0.2, self.training))
        scale, shift, length_shift = condition[:, None].split([self.width, self.width, len(LENGTHS)], -1)

        x = self.blocks[0](encoded["hidden"] * (1 + scale) + shift + self.channels(channels), mask)
        y = self.context_norm(x) * mask
        x = x + self.context(torch.cat([y, after @ y, before @ y], -1))
        for block in self.blocks[1:]:
            x = block(x, mask)
        edges, inside, evidence = self.out(self.out_norm(x)).split([2, 1, 1], -1)

        parts = torch.cat([edges, 2 * inside + (4 * self.direct) * centred.mean(-1, keepdim=True)], -1) * mask
        return parts, length_shift, evidence

    def _windows(self, encoded: Encoded, query: Tensor, matches: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [queries, points, lengths], and presence [queries, 1, 1]."""
        parts, length_shift, evidence = self._read(encoded, query, matches)
        logits = self.grid.pool(parts, encoded["at"]) + (0.3 * length_shift + self.length_bias)
        return logits, soft_max(2 * evidence, (encoded["at"] > 0).float(), 1)

    def candidates(self, encoded: Encoded, text: Tensor) -> Tensor:
        matching = self.matching
        query = unit(text - matching.query_mean)
        matches = self._matches(encoded, query, None)
        logits, presence = self._windows(encoded, query, matches)
        # These two terms were fitted on the training pairs, so they stay out of the loss.
        presence = 0.34 * presence + KEY_WEIGHT * soft_max(matches[..., :1], (encoded["at"] > 0).float(), KEY_SHARPNESS)
        if matching.shared_columns:
            presence = presence + encoded["standout"][:, :1] @ self._wanted_phrases(query)[..., None]
        return self.grid.candidates(logits * SHARPEN, presence, encoded["at"])

    def _wanted_phrases(self, query: Tensor) -> Tensor:
        return 0.4 * (query @ self.matching.phrase_map + (query @ (12 * self.matching.phrases.T)).softmax(-1))

    def probe(self, text: Tensor) -> dict[str, Tensor]:
        query = unit(text - self.matching.query_mean)
        keys = {"keys": KEY_SHARPNESS * unit(query @ self.matching.key_map)}
        if not self.matching.shared_columns:
            return keys
        return {**keys, "standout": KEY_SHARPNESS / KEY_WEIGHT * self._wanted_phrases(query)}

    def loss(self, encoded: Encoded, targets: Targets, config: LossConfig) -> Tensor:
        """Each query is also asked of another video of the batch, where it is taken to be absent."""
        video, text, spans = targets.video, targets.text, targets.right
        count, videos = len(text), len(encoded["at"])
        if videos > 1:
            other = (video + torch.randint_like(video, 1, videos)) % videos
            video, text = torch.cat([video, other]), text.repeat(2, 1)
        width = len(self.matching.query_mean)
        query = unit(text[:, :width] - self.matching.query_mean)
        encoded = {name: tensor.index_select(0, video) for name, tensor in encoded.items() if name != "standout"}
        matches = self._matches(encoded, query, text[:, width:] if text.shape[1] > width else None)
        logits, presence = self._windows(encoded, query, matches)

        fits = self.grid.fits(encoded["at"][:count])
        start, end = (each.flatten(1)[..., None] for each in self.grid.spans(encoded["at"][:count], fits))
        outside = (1 - fits.flatten(1)) * MASKED
        overlap = span_iou(start, end, spans[:, None, :, 0], spans[:, None, :, 1])[0].amax(-1)
        target = (overlap / TARGET_TEMPERATURE + outside).softmax(-1)
        chances = (logits[:count].flatten(1) + outside).log_softmax(-1)
        placing = -(target * chances).sum(-1) @ targets.has_right.float()
        is_wrong = lies_in(start, end, targets.wrong) & (overlap < 0.5)
        wrong = presence[:count].flatten().sigmoid() * (chances.exp() * is_wrong).sum(-1)
        telling = (
            F.softplus(-presence[:count]).flatten() @ targets.has_right.float() + F.softplus(presence[count:]).sum()
        )
        telling = ABSENT_WEIGHT * telling - torch.log1p(-0.999 * wrong).sum()
        return (config.regression_weight * placing + config.classification_weight * telling) / count
