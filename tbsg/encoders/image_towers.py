"""open_clip's image tower, in a form that exports with a free batch size and reads bytes."""

from collections.abc import Mapping

import torch
import torch.nn.functional as F
from open_clip import OPENAI_DATASET_MEAN, OPENAI_DATASET_STD
from torch import Tensor, nn

from tbsg.encoders.text_towers import HEAD_WIDTH, ClipLayer, dense_from, norm_from
from tbsg.model.layers import unit


class ClipImage(nn.Module):
    mean: Tensor
    spread: Tensor
    start: Tensor

    def __init__(self, weights: Mapping[str, Tensor]) -> None:
        super().__init__()
        self.width, _, self.patch, _ = weights["conv1.weight"].shape
        self.tokens = len(weights["positional_embedding"])
        self.patches = dense_from(weights["conv1.weight"].permute(2, 3, 1, 0).reshape(-1, self.width), None)
        start = weights["positional_embedding"].clone()
        start[0] += weights["class_embedding"]
        self.register_buffer("start", start)
        self.register_buffer("mean", 255 * torch.tensor(OPENAI_DATASET_MEAN))
        self.register_buffer("spread", 255 * torch.tensor(OPENAI_DATASET_STD))
        self.first_norm, self.last_norm = norm_from(weights, "ln_pre"), norm_from(weights, "ln_post")
        count = sum(name.endswith("ln_1.weight") for name in weights)
        self.layers = nn.ModuleList(ClipLayer(weights, f"transformer.resblocks.{index}") for index in range(count))
        self.projection = dense_from(weights["proj"], None)
        self.requires_grad_(False).eval()

    def forward(self, pixels: Tensor) -> Tensor:
        """[pictures, side, side, 3] in bytes -> [pictures, width], of unit length"""
        across, heads = int(pixels.shape[1]) // self.patch, self.width // HEAD_WIDTH
        x = ((pixels.float() - self.mean) / self.spread).reshape(-1, self.patch, across, 3 * self.patch)
        x = self.patches(x.transpose(1, 2).reshape(-1, self.tokens - 1, 3 * self.patch**2))
        x = self.first_norm(F.pad(x, (0, 0, 1, 0)) + self.start)
        for layer in self.layers:
            assert isinstance(layer, ClipLayer)
            qkv = layer.qkv(layer.attention_norm(x)).reshape(-1, self.tokens, 3 * heads, HEAD_WIDTH)
            queries, keys, values = qkv.transpose(1, 2).split(heads, 1)
            mixed = ((queries @ keys.transpose(2, 3)).softmax(-1) @ values).transpose(1, 2)
            x = x + layer.out(mixed.reshape(-1, self.tokens, self.width))
            x = layer.mlp(x[:, 0] if layer is self.layers[-1] else x)  # Only the class token is read at the end.
        return unit(self.projection(self.last_norm(x)))
