"""Frozen text towers, over what a `Tokeniser`'s calls hold. All give unit-length embeddings."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tbsg.encoders.blocks import Block, Stack, Style, Weights, dense_from, linear_from, norm_from
from tbsg.encoders.fused import tanh_gelu
from tbsg.model.layers import MASKED, unit


class TextEncoder(nn.Module):
    width: int
    logit_scale = 100.0  # what its training multiplied a cosine by, where its weights say


def _visible(readers: Tensor, reach: Tensor) -> Tensor:
    """Whether a token is a reader itself or comes before it. [readers, 2], [tokens, 2] -> [readers, tokens]"""
    place, (first, last) = readers[:, :1], reach.T.split(1)
    return (first <= place) & (place <= last)


class _CausalBlock(Block):
    start: Tensor

    def remember_start(self, x: Tensor) -> Tensor:
        """Keep the start mark's keys and values, and return its output. It attends only to itself."""
        self.register_buffer("start", self.qkv(self.attention_norm(x)))
        return self.mlp(x + self.out(self.start[:, 2 * self.width :]))

    def attend(self, x: Tensor, mask: Tensor) -> Tensor:
        """x [tokens, width], mask [tokens, 1 + tokens]"""
        qkv = torch.cat([self.start, self.qkv(self.attention_norm(x))])
        queries, keys, values = qkv.reshape(-1, 3 * self.heads, self.style.head_width).transpose(0, 1).split(self.heads)
        mixed = (queries[:, 1:] @ keys.transpose(1, 2) + mask).softmax(-1) @ values
        return x + self.out(mixed.transpose(0, 1).reshape(-1, self.width))


class ClipText(TextEncoder):
    """open_clip's causal tower, computed on only the tokens that a sentence has (see the tokeniser's `pack`).

    The start mark's activations are the same for every sentence and are computed once, here. They are also hundreds
    of times the size of any others, so leaving them out is what lets INT8 ranges be tight.
    """

    def __init__(self, weights: Weights, style: Style) -> None:
        super().__init__()
        self.table = nn.Parameter(weights["token_embedding.weight"])
        self.positions = nn.Parameter(weights["positional_embedding"])
        self.blocks, self.norm = Stack(weights, style, _CausalBlock), norm_from(weights, "ln_final.", style)
        self.projection = dense_from(weights["text_projection"], None)
        self.width = weights["text_projection"].shape[1]
        self.requires_grad_(False).eval()
        start = (self.table[-2] + self.positions[0])[None]
        for block in self.blocks:
            assert isinstance(block, _CausalBlock)
            start = block.remember_start(start)

    def forward(self, tokens: Tensor, positions: Tensor, reach: Tensor, ends: Tensor) -> Tensor:
        x = F.embedding(tokens, self.table) + F.embedding(positions, self.positions)
        mask = F.pad((1 - _visible(reach, reach).to(x.dtype)) * MASKED, (1, 0))
        for block in self.blocks:
            assert isinstance(block, _CausalBlock)
            x = block.attend(x, mask)
            x = block.mlp(F.embedding(ends, x) if block is self.blocks[-1] else x)
        return unit(self.projection(self.norm(x)))


class SiglipText(TextEncoder):
    """Every token sees the padding, and the last place is read."""

    def __init__(self, weights: Weights) -> None:
        super().__init__()
        style = Style(tanh_gelu, 1e-6)
        self.table = nn.Parameter(weights["token_embedding.weight"].half())  # It is most of the tower's size.
        self.positions = nn.Parameter(weights["positional_embedding"])
        self.blocks, self.norm = Stack(weights, style), norm_from(weights, "ln_final.", style)
        self.projection = linear_from(weights, "text_projection.")
        self.width = self.projection.weight.shape[1]
        self.requires_grad_(False).eval()

    def forward(self, tokens: Tensor) -> Tensor:
        """[sentences, context]"""
        x = F.embedding(tokens, self.table).to(self.positions.dtype) + self.positions
        return unit(self.projection(self.norm(self.blocks(x, slice(-1, None))[:, 0])))


class TracedText(TextEncoder):
    """Any open_clip model's tower, as it is, on padded sentences."""

    def __init__(self, model: nn.Module, width: int) -> None:
        super().__init__()
        self.model, self.width = model, width
        self.requires_grad_(False).eval()

    def forward(self, tokens: Tensor) -> Tensor:
        return unit(self.model.encode_text(tokens.long()))  # type: ignore[operator]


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
