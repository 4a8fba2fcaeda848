"""A linear layer in INT8: how its ranges are chosen, what it computes, and the Q/DQ nodes that it exports as."""

from typing import Any

import torch
from torch import Tensor, nn

from tbsg.model.layers import Dense, affine

LEVELS = 127
KEPT_ROWS = 1024
SMOOTHING_MUST_GAIN = 1.25  # to pay for its extra pass over the input


def weight_scales(weight: Tensor) -> Tensor:
    """For each output of [inputs, outputs].

    An x86 CPU without VNNI adds each two products in 16 bits, and saturates. So a pair's sum must fit too.
    """
    pairs = weight[:-1:2] + weight[1::2]
    return torch.maximum(weight.abs().amax(0), pairs.abs().amax(0)).clamp(min=1e-12) / LEVELS


class Observer:
    """A forward pre-hook that keeps each input channel's largest size, and a sample of rows. Padding is skipped."""

    def __init__(self) -> None:
        self.largest: Tensor | None = None
        self.rows = torch.empty(0)

    def __call__(self, _: nn.Module, arguments: tuple[Tensor, ...]) -> None:
        x, *real = arguments
        rows = x.reshape(-1, x.shape[-1])
        if real:
            rows = rows[real[0].reshape(-1) > 0]
        if len(rows):
            largest = rows.abs().amax(0)
            self.largest = largest if self.largest is None else torch.maximum(self.largest, largest)
            self.rows = torch.cat([self.rows, rows[:: -(-len(rows) // 128)]])
            self.rows = self.rows[::2] if len(self.rows) > 2 * KEPT_ROWS else self.rows


class _Dequantise(torch.autograd.Function):
    """INT8 weights [inputs, outputs] to floats, with a scale for each output."""

    @staticmethod
    def forward(_: Any, weight: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        return weight.float() * scale

    @staticmethod
    def symbolic(graph: Any, weight: Any, scale: Any, zero: Any) -> Any:
        return graph.op("DequantizeLinear", weight, scale, zero, axis_i=1).setType(
            weight.type().with_dtype(torch.float32)
        )


class _Round(torch.autograd.Function):
    """Activations to INT8 and back."""

    @staticmethod
    def forward(_: Any, x: Tensor, scale: Tensor, zero: Tensor) -> Tensor:
        return (x / scale).round().clamp(-128, LEVELS) * scale

    @staticmethod
    def symbolic(graph: Any, x: Any, scale: Any, zero: Any) -> Any:
        return graph.op("DequantizeLinear", graph.op("QuantizeLinear", x, scale, zero), scale, zero).setType(x.type())


class Int8Dense(nn.Module):
    """Symmetric, with a scale per output channel and a float bias: the form that TensorRT accepts.

    Its input range is fixed, so an answer never depends on what else is in the call. A few input channels are often
    far larger than the rest, so part of their size is moved into the weights first (as in SmoothQuant).
    """

    weight: Tensor
    weight_scale: Tensor
    weight_zero: Tensor
    input_scale: Tensor
    input_zero: Tensor
    smoothing: Tensor | None
    bias: Tensor | None

    def __init__(self, layer: Dense, seen: Observer, strength: float | None) -> None:
        """`strength` is the share of a channel's size that is moved. None moves nothing, and saves a kernel."""
        super().__init__()
        assert seen.largest is not None
        weight, largest = layer.weight.detach(), seen.largest.clamp(min=seen.largest.median() / 4 + 1e-8)
        size = torch.ones_like(largest)
        if strength is not None:
            size = largest**strength / weight.abs().amax(1).clamp(min=1e-8) ** (1 - strength)
        smoothed = weight * size[:, None]
        weight_scale = weight_scales(smoothed)
        self.register_buffer("smoothing", None if strength is None else 1 / size)
        self.register_buffer("input_scale", (largest / size).max() / LEVELS)
        self.register_buffer("input_zero", torch.zeros((), dtype=torch.int8))
        self.register_buffer("weight", (smoothed / weight_scale).round().to(torch.int8))
        self.register_buffer("weight_scale", weight_scale)
        self.register_buffer("weight_zero", torch.zeros(len(weight_scale), dtype=torch.int8))
        self.rounded = self.weight.float() * weight_scale
        # Rounding the weights shifts the mean output, which the bias can take back.
        shift = seen.rows.mean(0) / size @ (smoothed - self.rounded)
        self.register_buffer("bias", None if layer.bias is None else layer.bias.detach() + shift)

    def forward(self, x: Tensor, real: Tensor | None = None) -> Tensor:
        x = _Round.apply(x if self.smoothing is None else x * self.smoothing, self.input_scale, self.input_zero)
        if torch.jit.is_tracing():
            return affine(x, _Dequantise.apply(self.weight, self.weight_scale, self.weight_zero), self.bias)
        return affine(x, self.rounded, self.bias)


@torch.no_grad()
def quantise_layer(layer: Dense, seen: Observer) -> Int8Dense:
    """The best of a few settings, by the error of the layer's output on the rows seen."""
    rows = seen.rows[:: -(-len(seen.rows) // 256)]
    wanted = layer(rows)

    def cost(choice: Int8Dense) -> float:
        return float((choice(rows) - wanted).norm()) * (1 if choice.smoothing is None else SMOOTHING_MUST_GAIN)

    return min((Int8Dense(layer, seen, strength) for strength in (None, 0.5, 0.7, 0.9)), key=cost)
