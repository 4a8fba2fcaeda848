"""Building blocks. Sequences are [batch, time, channels], and masks are [batch, time, 1] with 1 for real rows."""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

MASKED = -1e4  # stands for minus infinity, and fits in FP16


class Dense(nn.Module):
    """A linear layer: the unit that INT8 calibration observes and replaces.

    `real` marks the rows of `x` that are not padding. Only calibration reads it.
    """

    def __init__(self, inputs: int, outputs: int, bias: bool = True, gain: float = 1.0) -> None:
        super().__init__()
        bound = gain / math.sqrt(inputs)
        self.weight = nn.Parameter(torch.empty(inputs, outputs).uniform_(-bound, bound))
        self.bias = nn.Parameter(torch.zeros(outputs)) if bias else None

    def forward(self, x: Tensor, real: Tensor | None = None) -> Tensor:
        return F.linear(x, self.weight.T, self.bias) if self.training else affine(x, self.weight, self.bias)


def affine(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if not torch.jit.is_tracing() and _suits_onednn(x, weight):
        return F.linear(x.contiguous().to_mkldnn(), weight.T, bias).to_dense()
    return x @ weight if bias is None else x @ weight + bias


def _suits_onednn(x: Tensor, weight: Tensor) -> bool:
    """An encoder's frozen FP32 layers on a CPU. On AMD's, oneDNN is twice as fast as the BLAS that torch picks."""
    frozen = not (weight.requires_grad or x.requires_grad) and weight.T.is_contiguous()
    return frozen and x.is_cpu and x.dtype == weight.dtype == torch.float32 and torch.backends.mkldnn.is_available()


def unit(x: Tensor) -> Tensor:
    """L2-normalise the last axis, in FP32. Zeros stay zeros."""
    x = x.float()
    return x / ((x * x).sum(-1, keepdim=True) + 1e-12).sqrt()


def unit_streams(rows: Tensor, widths: Sequence[int]) -> Tensor:
    if len(widths) == 1:
        return unit(rows)
    return torch.cat([unit(stream) for stream in rows.split(list(widths), -1)], -1)


def neighbours(x: Tensor, distance: int = 1) -> Tensor:
    """Each row joined with the rows `distance` before and after it: a kernel-3 convolution's input, as a matrix."""
    padded = F.pad(x, (0, 0, distance, distance))
    return torch.cat([padded[:, : -2 * distance], x, padded[:, 2 * distance :]], -1)


def along_time(operation: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    """Apply a convolution or pooling to x as an image one pixel high. ONNX Runtime's fast CPU kernels are 2-D only."""
    return operation(x[:, None].permute(0, 3, 1, 2)).permute(0, 2, 3, 1).reshape(len(x), -1, int(x.shape[-1]))


class Taps(NamedTuple):
    """The rows that a kernel covers from each row of one sequence."""

    rows: Tensor  # [time, kernel]
    real: Tensor  # [time, 1, kernel], 0 where the kernel lies over padding or past an end


class ConvNorm(nn.Module):
    """Masked kernel-3 convolution, LayerNorm, ReLU."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.conv = Dense(3 * inputs, outputs, bias=False)
        self.norm = nn.LayerNorm(outputs)

    def forward(self, x: Tensor, mask: Tensor) -> Tensor:
        return F.relu(self.norm(self.conv(neighbours(x * mask), mask)))


class ConvNeXtBlock(nn.Module):
    def __init__(self, width: int, kernel: int, drop_path: float = 0.0) -> None:
        super().__init__()
        self.depthwise = nn.Conv2d(width, width, (1, kernel), padding=(0, kernel // 2), groups=width)
        self.norm = nn.LayerNorm(width)
        self.expand = Dense(width, 4 * width)
        self.contract = Dense(4 * width, width)
        self.scale: Tensor | None = nn.Parameter(torch.full((width,), 1e-6))
        self.drop_path = drop_path

    def forward(self, x: Tensor, mask: Tensor, taps: Taps | None = None) -> Tensor:
        y = along_time(self.depthwise, x * mask) if taps is None else self._gathered(x, taps)
        y = self.contract(F.gelu(self.expand(self.norm(y), mask)), mask)
        if self.scale is not None:
            y = y * self.scale
        if self.training and self.drop_path:
            y = y * F.dropout(y.new_ones(len(y), 1, 1), self.drop_path)
        return x + y

    def _gathered(self, x: Tensor, taps: Taps) -> Tensor:
        """The same convolution, with no Conv node: on a GPU, cuDNN compiles a plan for each of those in each bucket."""
        assert self.depthwise.bias is not None
        width, spare = self.depthwise.in_channels, (int(taps.rows.shape[1]) - self.depthwise.kernel_size[1]) // 2
        weight = F.pad(self.depthwise.weight.reshape(width, -1).T, (0, 0, spare, spare))
        products = F.embedding(taps.rows, x.reshape(-1, width)) * weight
        return (taps.real @ products).reshape(1, -1, width) + self.depthwise.bias

    @torch.no_grad()
    def hide_bias(self) -> None:
        """Let hidden units that are always on add the last bias, which saves a kernel. Eight keep the rows aligned."""
        assert self.expand.bias is not None and self.contract.bias is not None
        self.expand.weight = nn.Parameter(F.pad(self.expand.weight, (0, 8)))
        self.expand.bias = nn.Parameter(F.pad(self.expand.bias, (0, 8), value=8))  # GELU leaves 8 as it is.
        rows = F.pad(self.contract.bias[None] / 8, (0, 0, 0, 7))
        self.contract.weight, self.contract.bias = nn.Parameter(torch.cat([self.contract.weight, rows])), None

    @torch.no_grad()
    def fold(self) -> None:
        """Move the layer scale into the weights before it, which saves a kernel when serving."""
        assert self.scale is not None and self.contract.bias is not None
        self.contract.weight.mul_(self.scale)
        self.contract.bias.mul_(self.scale)
        self.scale = None


class Fusion(nn.Module):
    """Weighted concatenation of the graph stream and the backbone's rows (Eq. 4)."""

    def __init__(self, scene_weight: float = 1.0) -> None:
        super().__init__()
        self.scene_weight = nn.Parameter(torch.tensor(scene_weight))
        self.rows_weight = nn.Parameter(torch.tensor(1.0))

    def forward(self, scene: Tensor, rows: Tensor) -> Tensor:
        return torch.cat([self.scene_weight * scene, self.rows_weight * rows], -1)
