"""The paper's localiser, which it inherits from UniMD: ConvNeXt stages, a BiFPN neck and two query-dependent heads."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tbsg.config import LossConfig, PaperConfig
from tbsg.model.layers import MASKED, ConvNeXtBlock, ConvNorm, Dense, Fusion, Taps, along_time, neighbours, unit_streams
from tbsg.model.localiser import Encoded, Localiser, Targets, lies_in
from tbsg.model.paper import losses
from tbsg_runtime.core.spec import RowSpec

NECK_KERNEL = 7
TEXT_LENGTH = 10.0  # about that of CLIP's embeddings before they are normalised, which is how UniMD takes them
PROBE_SHARPNESS = 20.0  # A video scores as its best point does, and this makes a mean of exponentials nearly that.
WINDOW_S = 200.0  # holds the longest Charades video


class Level(NamedTuple):
    """Where one level of the pyramid is padded."""

    mask: Tensor
    sunk: Tensor  # MASKED on padding, and 0 elsewhere
    taps: Taps | None  # of the widest kernel, if the blocks are to gather


class Stage(nn.Module):
    """A block, then a kernel-2, stride-2 convolution that halves the length."""

    def __init__(self, width: int, drop_path: float) -> None:
        super().__init__()
        self.width = width
        self.block = ConvNeXtBlock(width, 3, drop_path)
        self.norm = nn.LayerNorm(width)
        self.halve = Dense(2 * width, width)

    def forward(self, x: Tensor, level: Level, next_mask: Tensor) -> Tensor:
        x = self.norm(self.block(x, level.mask, level.taps)) * level.mask
        return self.halve(x.reshape(len(x), -1, 2 * self.width), next_mask)


class FusionNode(nn.Module):
    """A BiFPN node: a normalised weighted sum, swish, and a block."""

    def __init__(self, width: int, inputs: int) -> None:
        super().__init__()
        self.weights = nn.Parameter(torch.ones(inputs))
        self.block = ConvNeXtBlock(width, NECK_KERNEL)
        self.folded: list[Any] | None = None

    def _shares(self) -> Tensor:
        weights = F.relu(self.weights)
        return weights / (weights.sum() + 1e-4)

    def fold(self) -> None:
        """Work the shares out once. In FP16, ONNX Runtime would run their small kernels on every call."""
        self.folded = self._shares().tolist()

    def forward(self, inputs: list[Tensor], level: Level) -> Tensor:
        """Of two inputs, the second may have one row for each pair of the first's."""
        batch, width = len(inputs[0]), int(inputs[0].shape[-1])
        if level.taps and inputs[0].ndim == 3:  # On a GPU, one product is quicker than the chain of sums.
            total = inputs[0].new_tensor([self.folded]) @ torch.cat(inputs).reshape(len(inputs), -1)
        else:
            first, *others = self.folded or self._shares().unbind()
            total = first * inputs[0]
            for weight, x in zip(others, inputs[1:], strict=True):
                total = total + weight * x
        return self.block(F.silu(total.reshape(batch, -1, width)), level.mask, level.taps)


class BiFpn(nn.Module):
    def __init__(self, width: int, levels: int) -> None:
        super().__init__()
        self.width = width
        self.pool = nn.MaxPool2d((1, NECK_KERNEL), (1, 2), (0, NECK_KERNEL // 2))
        self.down = nn.ModuleList(FusionNode(width, 2) for _ in range(levels - 1))
        self.up = nn.ModuleList(FusionNode(width, 3 if level < levels - 1 else 2) for level in range(1, levels))

    def forward(self, given: list[Tensor], levels: list[Level]) -> list[Tensor]:
        out, batch = list(given), len(given[0])
        for at in reversed(range(len(given) - 1)):
            pairs = given[at].reshape(batch, -1, 2, self.width)
            out[at] = self.down[at]([pairs, out[at + 1][:, :, None]], levels[at])
        for at in range(1, len(given)):
            pooled = self._pooled(out[at - 1], levels[at - 1])
            inputs = [given[at], pooled] if at == len(given) - 1 else [given[at], out[at], pooled]
            out[at] = self.up[at - 1](inputs, levels[at])
        return out

    def _pooled(self, x: Tensor, level: Level) -> Tensor:
        if not level.taps:
            return along_time(self.pool, x + level.sunk)
        return F.max_pool2d((x + level.sunk)[None], (NECK_KERNEL, 1), (2, 1), (NECK_KERNEL // 2, 0)).reshape(
            1, -1, self.width
        )


class PyramidLocaliser(Localiser):
    def __init__(self, config: PaperConfig, rows: RowSpec, scene_width: int, text_width: int) -> None:
        super().__init__()
        width, levels = config.width, config.levels
        self.width, self.stream_widths, self.row_multiple = width, rows.widths, 2 ** (levels - 1)
        self.window_rows = (
            math.ceil((config.window_s or WINDOW_S) / rows.time.step_s / self.row_multiple) * self.row_multiple
        )
        drop_path = torch.linspace(0, config.drop_path, levels + 1).tolist()
        self.fusion = Fusion() if scene_width else None
        self.embed = nn.ModuleList([ConvNorm(rows.width + scene_width, width), ConvNorm(width, width)])
        self.stem = nn.ModuleList(ConvNeXtBlock(width, 3, rate) for rate in drop_path[:2])
        self.stages = nn.ModuleList(Stage(width, rate) for rate in drop_path[2:])
        self.lateral = nn.ModuleList(Dense(width, width) for _ in range(levels))
        self.lateral_norm = nn.ModuleList(nn.LayerNorm(width) for _ in range(levels))
        self.neck = nn.ModuleList(BiFpn(width, levels) for _ in range(config.neck_repeats))

        self.class_tower = ConvNorm(width, width)
        self.class_out = Dense(3 * width, text_width, gain=0.1)
        self.class_scale = nn.Parameter(torch.tensor(1.0))
        self.class_bias = nn.Parameter(torch.tensor(-4.6))  # a prior of 0.01, which plain BCE needs to start well
        self.offset_tower = nn.ModuleList(ConvNorm(width, width) for _ in range(2))
        self.kernel_hidden = nn.ModuleList([Dense(text_width, width), Dense(width, width)])
        self.kernel_norm = nn.ModuleList(nn.LayerNorm(width) for _ in range(2))
        self.kernel_out = Dense(width, 2 * (3 * width + 1))
        self.level_scale = nn.Parameter(torch.ones(levels))
        self.gathers = False

    def unroll(self) -> None:
        """Become the form that a GPU runs in the fewest kernels, for one video at a time. It must be folded first."""
        self.gathers = True
        for block in self.modules():
            if isinstance(block, ConvNeXtBlock):
                block.hide_bias()

    def _levels(self, positions: Tensor, strides: Tensor) -> list[Level]:
        """All are worked out together, at every row, and each then takes its own."""
        mask = (positions > 0).to(self.dtype)[..., None]
        sunk, half = (1 - mask) * MASKED, NECK_KERNEL // 2
        steps = [2**at for at in range(len(strides))]
        taps: list[Taps | None] = [None] * len(steps)
        if self.gathers:
            offsets = torch.tensor([[step * tap - 1.0 for tap in range(-half, half + 1)] for step in steps])
            row = positions.reshape(-1, 1, 1) + offsets  # [time, levels, kernel]
            real = ((row > -1) & (row < positions.amax(1))).float()
            index, real = (row * real / strides[:, None]).int(), real.to(self.dtype)
            taps = [
                Taps(index[::step, at : at + 1].reshape(-1, NECK_KERNEL), real[::step, at : at + 1])
                for at, step in enumerate(steps)
            ]
        return [Level(mask[:, ::step], sunk[:, ::step], each) for step, each in zip(steps, taps, strict=True)]

    def sizes(self, rows: int) -> tuple[int, int]:
        points = sum(rows // 2**level + 1 for level in range(len(self.lateral)))
        return points, points

    def encode(self, rows: Tensor, scene: Tensor | None, positions: Tensor) -> dict[str, Tensor]:
        strides = positions.new_tensor([2**at for at in range(len(self.lateral))])
        levels = self._levels(positions, strides)
        x = (unit_streams(rows, self.stream_widths) * math.sqrt(max(self.stream_widths))).to(self.dtype)
        if self.fusion is not None and scene is not None:
            x = self.fusion(scene.to(self.dtype), x)
        for layer in self.embed:
            x = layer(x, levels[0].mask)
        for block in self.stem:
            x = block(x, levels[0].mask, levels[0].taps)
        pyramid = [x]
        for at, stage in enumerate(self.stages):
            pyramid.append(stage(pyramid[-1], levels[at], levels[at + 1].mask))
        pyramid = [
            norm(lateral(x, level.mask))
            for lateral, norm, x, level in zip(self.lateral, self.lateral_norm, pyramid, levels, strict=True)
        ]
        for repeat in self.neck:
            pyramid = repeat(pyramid, levels)

        # The towers share their weights, so all levels go through as one sequence, with a masked row between levels.
        def joined(parts: list[Tensor]) -> Tensor:
            gap = torch.zeros(len(rows), 1, int(parts[0].shape[-1]), dtype=parts[0].dtype, device=rows.device)
            return torch.cat([each for part in parts for each in (part, gap)], 1)

        x, mask = joined(pyramid), joined([level.mask for level in levels])
        classes = self.class_out(neighbours(self.class_tower(x, mask) * mask), mask)
        for layer in self.offset_tower:
            x = layer(x, mask)
        sizes = (positions > 0).float()[..., None] * torch.stack([strides, self.level_scale.float()], -1).flatten()
        centres = joined([(positions[..., None] - 1)[:, :: 2**at] for at in range(len(levels))])
        sizes = joined([sizes[:, :: 2**at, 2 * at : 2 * at + 2] for at in range(len(levels))])
        return {"classes": classes * mask, "offsets": x * mask, "points": torch.cat([centres, sizes], -1)}

    def heads(self, encoded: Encoded, text: Tensor) -> tuple[Tensor, Tensor]:
        """Logits [queries, points], and distances to start and end in rows [queries, points, 2].

        `encoded` holds one video for each query, or one for all.
        """
        text = (text * TEXT_LENGTH).to(self.dtype)
        match = (encoded["classes"].to(self.dtype) @ text[..., None]).flatten(1)
        logits = (match * self.class_scale + self.class_bias).float()

        hidden = text
        for layer, norm in zip(self.kernel_hidden, self.kernel_norm, strict=True):
            hidden = F.dropout(F.relu(norm(layer(hidden))), 0.1, self.training)
        kernel, bias = F.relu(self.kernel_out(hidden)).split([6 * self.width, 2], -1)
        # The generated kernel-3 convolution: a product with each tap, then three shifted sums.
        taps = encoded["offsets"].to(self.dtype) @ (kernel.reshape(-1, self.width, 6) / self.width)
        before, here, after = F.pad(taps.float(), (0, 0, 1, 1)).split(2, -1)
        distances = before[:, :-2] + here[:, 1:-1] + after[:, 2:] + bias[:, None].float()
        _, stride, scale = encoded["points"].split(1, -1)
        return logits, (F.relu(distances * scale) + 0.025) * stride

    def probe(self, text: Tensor) -> dict[str, Tensor]:
        return {"classes": text * (PROBE_SHARPNESS * TEXT_LENGTH * self.class_scale.float())}

    def candidates(self, encoded: Encoded, text: Tensor) -> Tensor:
        logits, distances = self.heads(encoded, text)
        centre, stride, _ = encoded["points"].split(1, -1)
        back, on = distances.split(1, -1)
        return torch.cat([logits.sigmoid()[..., None] * (stride > 0).float(), centre - back, centre + on], -1)

    def loss(self, encoded: Encoded, targets: Targets, config: LossConfig) -> Tensor:
        """A query with no right moment is judged only where it is known to be wrong."""
        encoded = {name: tensor[targets.video] for name, tensor in encoded.items()}
        logits, distances = self.heads(encoded, targets.text)
        centre, stride, _ = encoded["points"].detach().unbind(-1)
        positive, wanted = losses.assign(centre, stride, targets.right, self.row_multiple)
        known = targets.has_right[:, None] | lies_in(centre[..., None] - 0.5, centre[..., None] + 0.5, targets.wrong)
        return losses.total(logits, distances, positive, wanted, (stride > 0) & known, config)
