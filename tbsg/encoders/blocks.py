"""A frozen transformer block, made from open_clip's or timm's weights, in a form that exports to few kernels."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from tbsg.encoders.fused import attention
from tbsg.model.layers import Dense

Weights = Mapping[str, Tensor]

# The two norms, then the four linear layers, up to "weight" or "bias".
OPEN_CLIP_PARTS = ("ln_1.", "ln_2.", "attn.in_proj_", "attn.out_proj.", "mlp.c_fc.", "mlp.c_proj.")
TIMM_PARTS = ("norm1.", "norm2.", "attn.qkv.", "attn.proj.", "mlp.fc1.", "mlp.fc2.")


class Style(NamedTuple):
    """What the weights do not say."""

    activation: Callable[[Tensor], Tensor]
    epsilon: float = 1e-5
    head_width: int = 64


def quick_gelu(x: Tensor) -> Tensor:
    return x * torch.sigmoid(1.702 * x)


def dense_from(weight: Tensor, bias: Tensor | None) -> Dense:
    """`weight` is [inputs, outputs]."""
    with torch.device("meta"):
        layer = Dense(1, 1, bias=False)
    layer.weight = nn.Parameter(weight.T.contiguous().T)  # in the order that `affine` is fastest with
    layer.bias = None if bias is None else nn.Parameter(bias.clone())
    return layer


def linear_from(weights: Weights, prefix: str) -> Dense:
    return dense_from(weights[f"{prefix}weight"].T, weights[f"{prefix}bias"])


def norm_from(weights: Weights, prefix: str, style: Style) -> nn.LayerNorm:
    layer = nn.LayerNorm(len(weights[f"{prefix}weight"]), style.epsilon)
    layer.load_state_dict({part: weights[f"{prefix}{part}"] for part in ("weight", "bias")})
    return layer


class Block(nn.Module):
    def __init__(self, weights: Weights, prefix: str, parts: tuple[str, ...], style: Style) -> None:
        super().__init__()
        first_norm, second_norm, qkv, *rest = (prefix + part for part in parts)
        self.attention_norm, self.mlp_norm = (norm_from(weights, name, style) for name in (first_norm, second_norm))
        self.width, self.style = len(weights[f"{first_norm}weight"]), style
        self.heads = self.width // style.head_width
        scale = torch.ones(3 * self.width)
        scale[: self.width] = style.head_width**-0.5  # folded into the queries' weights
        self.qkv = dense_from(weights[f"{qkv}weight"].T * scale, weights[f"{qkv}bias"] * scale)
        self.out, self.expand, self.contract = (linear_from(weights, name) for name in rest)

    def forward(self, x: Tensor, only: slice | None = None) -> Tensor:
        """x [items, tokens, width], which all see each other. A last block computes `only` the token that is read."""
        queries, keys, values = self.qkv(self.attention_norm(x)).split(self.width, -1)
        if only:
            x, queries = x[:, only], queries[:, only]
        return self.mlp(x + self.out(attention(queries, keys, values, self.heads)))

    def mlp(self, x: Tensor) -> Tensor:
        return x + self.contract(self.style.activation(self.expand(self.mlp_norm(x))))


class Stack(nn.ModuleList):
    """All the blocks of a tower."""

    def __init__(self, weights: Weights, style: Style, kind: type[Block] = Block) -> None:
        in_timm = "blocks.0.norm1.weight" in weights
        prefix, parts = ("blocks.", TIMM_PARTS) if in_timm else ("transformer.resblocks.", OPEN_CLIP_PARTS)
        count = sum(name.startswith(prefix) and name.endswith(f"{parts[0]}weight") for name in weights)
        super().__init__(kind(weights, f"{prefix}{index}.", parts, style) for index in range(count))

    def forward(self, x: Tensor, only: slice | None = None) -> Tensor:
        for block in self:
            x = block(x, only if block is self[-1] else None)
        return x
