"""Frozen image towers: [pictures, side, side, 3] in bytes -> [pictures, width], of unit length."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tbsg.encoders.blocks import Stack, Style, Weights, dense_from, linear_from, norm_from, quick_gelu
from tbsg.model.layers import unit

CLIP_MEAN, CLIP_SPREAD = (0.48145466, 0.4578275, 0.40821073), (0.26862954, 0.26130258, 0.27577711)


class ImageTower(nn.Module):
    mean: Tensor
    spread: Tensor

    def __init__(self, mean: Sequence[float], spread: Sequence[float]) -> None:
        super().__init__()
        self.register_buffer("mean", 255 * torch.tensor(mean))
        self.register_buffer("spread", 255 * torch.tensor(spread))

    def forward(self, pixels: Tensor) -> Tensor:
        return unit(self.embed(self.normalised(pixels)))

    def normalised(self, pixels: Tensor) -> Tensor:
        side = int(pixels.shape[1])  # Whole lines are scaled, since a last axis of three is slow.
        lines = pixels.to(self.mean.dtype).reshape(-1, 3 * side)
        return ((lines - self.mean.repeat(side)) / self.spread.repeat(side)).reshape(-1, side, side, 3)

    def embed(self, x: Tensor) -> Tensor:
        raise NotImplementedError


class TracedImage(ImageTower):
    """Any open_clip model's tower, as it is."""

    def __init__(self, visual: nn.Module, mean: Sequence[float], spread: Sequence[float]) -> None:
        super().__init__(mean, spread)
        self.visual = visual
        self.requires_grad_(False).eval()

    def embed(self, x: Tensor) -> Tensor:
        output = self.visual(x.permute(0, 3, 1, 2))
        return output[0] if isinstance(output, tuple) else output  # CoCa's also gives its tokens.


class Patches(nn.Module):
    """A convolution whose stride is its size, as a matrix product."""

    def __init__(self, kernel: Tensor) -> None:
        super().__init__()
        self.size = kernel.shape[-1]
        self.dense = dense_from(kernel.permute(2, 3, 1, 0).flatten(0, 2), None)

    def forward(self, x: Tensor) -> Tensor:
        across = int(x.shape[1]) // self.size
        strips = x.reshape(-1, self.size, across, 3 * self.size)
        return self.dense(strips.transpose(1, 2).reshape(-1, across**2, 3 * self.size**2))


class ClipImage(ImageTower):
    start: Tensor

    def __init__(self, weights: Weights) -> None:
        super().__init__(CLIP_MEAN, CLIP_SPREAD)
        style = Style(quick_gelu)
        self.patches = Patches(weights["conv1.weight"])
        start = weights["positional_embedding"].clone()
        start[0] += weights["class_embedding"]
        self.register_buffer("start", start)
        self.first_norm, self.last_norm = norm_from(weights, "ln_pre.", style), norm_from(weights, "ln_post.", style)
        self.blocks, self.projection = Stack(weights, style), dense_from(weights["proj"], None)
        self.requires_grad_(False).eval()

    def embed(self, x: Tensor) -> Tensor:
        x = self.first_norm(F.pad(self.patches(x), (0, 0, 1, 0)) + self.start)
        return self.projection(self.last_norm(self.blocks(x, slice(0, 1))[:, 0]))


class SiglipImage(ImageTower):
    """Its head attends to the patches with one fixed query, so no patch needs a key or a value of its own."""

    start: Tensor
    probes: Tensor
    values: Tensor
    value_bias: Tensor

    def __init__(self, weights: Weights) -> None:
        super().__init__([0.5] * 3, [0.5] * 3)
        style = Style(F.gelu, 1e-6)
        self.patches = Patches(weights["patch_embed.proj.weight"])
        self.register_buffer("start", weights["pos_embed"][0] + weights["patch_embed.proj.bias"])
        self.blocks, self.norm = Stack(weights, style), norm_from(weights, "norm.", style)

        self.width = self.start.shape[1]
        query = F.linear(weights["attn_pool.latent"], weights["attn_pool.q.weight"], weights["attn_pool.q.bias"])
        keys, values = weights["attn_pool.kv.weight"].reshape(2, -1, style.head_width, self.width)
        probes = (query.reshape(-1, 1, style.head_width) @ keys)[:, 0] * style.head_width**-0.5
        self.register_buffer("probes", probes.T.contiguous())  # [width, heads]
        self.register_buffer("values", values.transpose(1, 2).contiguous())  # [heads, width, head width]
        self.register_buffer("value_bias", weights["attn_pool.kv.bias"][self.width :].clone())
        self.head_norm = norm_from(weights, "attn_pool.norm.", style)
        self.out, self.expand, self.contract = (
            linear_from(weights, f"attn_pool.{name}.") for name in ("proj", "mlp.fc1", "mlp.fc2")
        )
        self.requires_grad_(False).eval()

    def embed(self, x: Tensor) -> Tensor:
        x = self.norm(self.blocks(self.patches(x) + self.start))
        seen = (x @ self.probes).transpose(1, 2).softmax(-1) @ x
        x = self.out((seen.transpose(0, 1) @ self.values).transpose(0, 1).reshape(-1, self.width) + self.value_bias)
        return x + self.contract(F.gelu(self.expand(self.head_norm(x))))
