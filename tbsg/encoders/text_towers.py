"""Frozen text encoders over packed sentences (see the tokeniser's `pack`). Both give unit-length embeddings."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tbsg.model.layers import MASKED, Dense, unit

HEAD_WIDTH = 64


class TextEncoder(nn.Module):
    width: int
    dtype = torch.float32
    table: nn.Parameter  # [vocabulary, width]


def _visible(readers: Tensor, reach: Tensor) -> Tensor:
    """Whether a token is a reader itself or comes before it. [readers, 2], [tokens, 2] -> [readers, tokens]"""
    place, (first, last) = readers[:, :1], reach.T.split(1)
    return (first <= place) & (place <= last)


def dense_from(weight: Tensor, bias: Tensor | None) -> Dense:
    with torch.device("meta"):
        layer = Dense(1, 1, bias=False)
    layer.weight = nn.Parameter(weight.T.contiguous().T)  # in the order that `affine` is fastest with
    layer.bias = None if bias is None else nn.Parameter(bias.clone())
    return layer


def norm_from(weights: Mapping[str, Tensor], name: str) -> nn.LayerNorm:
    layer = nn.LayerNorm(len(weights[f"{name}.weight"]))
    layer.load_state_dict({part: weights[f"{name}.{part}"] for part in ("weight", "bias")})
    return layer


class ClipLayer(nn.Module):
    start: Tensor

    def __init__(self, weights: Mapping[str, Tensor], prefix: str) -> None:
        super().__init__()
        self.width = len(weights[f"{prefix}.ln_1.weight"])
        scale = torch.ones(3 * self.width)
        scale[: self.width] = HEAD_WIDTH**-0.5  # folded into the queries' weights
        self.attention_norm, self.mlp_norm = norm_from(weights, f"{prefix}.ln_1"), norm_from(weights, f"{prefix}.ln_2")
        self.qkv = dense_from(
            weights[f"{prefix}.attn.in_proj_weight"].T * scale, weights[f"{prefix}.attn.in_proj_bias"] * scale
        )
        self.out, self.expand, self.contract = (
            dense_from(weights[f"{prefix}.{name}.weight"].T, weights[f"{prefix}.{name}.bias"])
            for name in ("attn.out_proj", "mlp.c_fc", "mlp.c_proj")
        )

    def remember_start(self, x: Tensor) -> Tensor:
        """Keep the start mark's keys and values, and return its output. It attends only to itself."""
        self.register_buffer("start", self.qkv(self.attention_norm(x)))
        return self.mlp(x + self.out(self.start[:, 2 * self.width :]))

    def attend(self, x: Tensor, mask: Tensor) -> Tensor:
        """x [tokens, width], mask [tokens, 1 + tokens]"""
        qkv = torch.cat([self.start, self.qkv(self.attention_norm(x))])
        heads = self.width // HEAD_WIDTH
        queries, keys, values = qkv.reshape(-1, 3 * heads, HEAD_WIDTH).transpose(0, 1).split(heads)
        mixed = (queries[:, 1:] @ keys.transpose(1, 2) + mask).softmax(-1) @ values
        return x + self.out(mixed.transpose(0, 1).reshape(-1, self.width))

    def mlp(self, x: Tensor) -> Tensor:
        hidden = self.expand(self.mlp_norm(x))
        return x + self.contract(hidden * torch.sigmoid(1.702 * hidden))


class ClipText(TextEncoder):
    """open_clip's text tower, computed on only the tokens that a sentence has.

    The tower is causal, so the start mark's activations are the same for every sentence and are computed once, here.
    They are also hundreds of times the size of any others, so leaving them out is what lets INT8 ranges be tight.
    """

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.table = nn.Parameter(weights["token_embedding.weight"])
        self.positions = nn.Parameter(weights["positional_embedding"])
        count = sum(name.endswith("ln_1.weight") for name in weights)
        layers = [ClipLayer(weights, f"transformer.resblocks.{index}") for index in range(count)]
        self.layers = nn.ModuleList(layers)
        self.norm, self.projection = norm_from(weights, "ln_final"), dense_from(weights["text_projection"], None)
        self.width = weights["text_projection"].shape[1]
        self.requires_grad_(False).eval()
        start = (self.table[-2] + self.positions[0])[None]
        for layer in layers:
            start = layer.remember_start(start)

    def forward(self, tokens: Tensor, positions: Tensor, reach: Tensor, ends: Tensor) -> Tensor:
        x = F.embedding(tokens, self.table).to(self.dtype) + F.embedding(positions, self.positions)
        mask = F.pad((1 - _visible(reach, reach).to(self.dtype)) * MASKED, (1, 0))
        for layer in self.layers:
            assert isinstance(layer, ClipLayer)
            x = layer.attend(x, mask)
            x = layer.mlp(F.embedding(ends, x) if layer is self.layers[-1] else x)
        return unit(self.projection(self.norm(x)))


class WordVectors(TextEncoder):
    """The mean of a sentence's GloVe vectors. Unknown words and the end mark are rows of zeros."""

    def __init__(self, vectors: Tensor) -> None:
        super().__init__()
        self.table = nn.Parameter(vectors.float(), requires_grad=False)
        self.width = vectors.shape[1]
        self.eval()

    def forward(self, tokens: Tensor, positions: Tensor, reach: Tensor, ends: Tensor) -> Tensor:
        members = _visible(F.embedding(ends, reach), reach) & (positions[None] > 0)
        return unit(members.float() @ F.embedding(tokens, self.table).float())
