"""OWL-ViT (Minderer et al.): a tower that gives a box for each patch of a picture, and one that reads their names."""

import torch
import torch.nn.functional as F
from torch import Tensor

from tbsg.encoders.blocks import OPEN_CLIP_PARTS, Stack, Style, Weights, linear_from, norm_from, quick_gelu
from tbsg.encoders.image_towers import CLIP_MEAN, CLIP_SPREAD, ImageTower, Patches
from tbsg.encoders.text_towers import ClipText
from tbsg.encoders.towers import published_weights
from tbsg.model.layers import unit
from tbsg_runtime.detection.detector import OWL, SCALE_UNIT

PATCH, WIDTH = 32, 768
RANDOM_PATCH, RANDOM_WIDTH = 128, 64
STYLE = Style(quick_gelu)
VISION, TEXT = "owlvit.vision_model.", "owlvit.text_model."
_PARTS = ("layer_norm1.", "layer_norm2.", "self_attn.{}_proj.", "self_attn.out_proj.", "mlp.fc1.", "mlp.fc2.")


def weights() -> Weights:
    return published_weights(OWL.name, "model.safetensors")


def _blocks(weights: Weights, tower: str) -> dict[str, Tensor]:
    """Under open_clip's names, with queries, keys and values joined."""
    count = sum(name.startswith(tower) and name.endswith("mlp.fc1.bias") for name in weights)
    return {
        f"transformer.resblocks.{index}.{ours}{kind}": torch.cat(
            [
                weights[f"{tower}encoder.layers.{index}.{part}{kind}"]
                for part in dict.fromkeys(map(theirs.format, "qkv"))
            ]
        )
        for index in range(count)
        for ours, theirs in zip(OPEN_CLIP_PARTS, _PARTS, strict=True)
        for kind in ("weight", "bias")
    }


def word_tower(weights: Weights) -> ClipText:
    named = {
        "token_embedding.weight": weights[f"{TEXT}embeddings.token_embedding.weight"],
        "positional_embedding": weights[f"{TEXT}embeddings.position_embedding.weight"],
        "text_projection": weights["owlvit.text_projection.weight"].T,
        **{f"ln_final.{kind}": weights[f"{TEXT}final_layer_norm.{kind}"] for kind in ("weight", "bias")},
    }
    return ClipText(named | _blocks(weights, TEXT), STYLE)


class BoxTower(ImageTower):
    """For each patch: its box, the embedding that words are matched with, and the features that both come from."""

    start: Tensor
    prior: Tensor

    def __init__(self, weights: Weights) -> None:
        super().__init__(CLIP_MEAN, CLIP_SPREAD)
        self.patches = Patches(weights[f"{VISION}embeddings.patch_embedding.weight"])
        start = weights[f"{VISION}embeddings.position_embedding.weight"].clone()
        start[0] += weights[f"{VISION}embeddings.class_embedding"]
        self.register_buffer("start", start)
        self.blocks = Stack(_blocks(weights, VISION), STYLE)
        self.first_norm, self.last_norm, self.merged_norm = (
            norm_from(weights, name, STYLE)
            for name in (f"{VISION}pre_layernorm.", f"{VISION}post_layernorm.", "layer_norm.")
        )
        self.box_in, self.box_middle, self.box_out = (linear_from(weights, f"box_head.dense{i}.") for i in range(3))
        self.projection, self.shift, self.scale = (
            linear_from(weights, f"class_head.{name}.") for name in ("dense0", "logit_shift", "logit_scale")
        )
        across = OWL.side // self.patches.size  # A box starts at its patch's far corner, with its patch's size.
        corners = torch.cartesian_prod(*[torch.arange(1, across + 1) / across] * 2).flip(1)
        prior = F.pad(corners, (0, 2), value=1 / across)
        self.register_buffer("prior", (prior + 1e-4).log() - (1e-4 - prior).log1p())
        self.requires_grad_(False).eval()

    def forward(self, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:  # type: ignore[override]
        x = self.first_norm(F.pad(self.patches(self.normalised(pixels)), (0, 0, 1, 0)) + self.start)
        x = self.last_norm(self.blocks(x))
        x = self.merged_norm(x[:, 1:] * x[:, :1])
        boxes = self.box_out(F.gelu(self.box_middle(F.gelu(self.box_in(x))))) + self.prior
        centre, size = boxes.float().sigmoid().split(2, -1)
        shift, scale = self.shift(x).float(), (F.elu(self.scale(x).float()) + 1) / SCALE_UNIT
        embeddings = torch.cat([unit(self.projection(x)), shift, scale], -1)
        return torch.cat([centre - size / 2, centre + size / 2], -1), embeddings, x.float()


def random_weights() -> Weights:
    """Of small towers, so that nothing is downloaded."""
    width, generator = RANDOM_WIDTH, torch.Generator().manual_seed(0)
    layers = {f"box_head.dense{i}": (outputs, width) for i, outputs in enumerate((width, width, 4))}
    layers |= {f"class_head.{name}": (1, width) for name in ("logit_shift", "logit_scale")}
    layers |= {"class_head.dense0": (OWL.width, width), "owlvit.text_projection": (OWL.width, width)}
    norms = ["layer_norm", f"{VISION}pre_layernorm", f"{VISION}post_layernorm", f"{TEXT}final_layer_norm"]
    for block in (f"{tower}encoder.layers.0." for tower in (VISION, TEXT)):
        norms += [block + part[:-1] for part in _PARTS[:2]]
        layers |= {block + part.format(x)[:-1]: (width, width) for part in _PARTS[2:] for x in "qkv"}
    tables = {
        f"{VISION}embeddings.patch_embedding.weight": (width, 3, RANDOM_PATCH, RANDOM_PATCH),
        f"{VISION}embeddings.position_embedding.weight": ((OWL.side // RANDOM_PATCH) ** 2 + 1, width),
        f"{VISION}embeddings.class_embedding": (width,),
        f"{TEXT}embeddings.token_embedding.weight": (49408, width),
        f"{TEXT}embeddings.position_embedding.weight": (OWL.context, width),
    }
    shapes = tables | {f"{name}.weight": shape for name, shape in layers.items()}
    shapes |= {f"{name}.bias": shape[:1] for name, shape in layers.items()} | {f"{x}.bias": (width,) for x in norms}
    drawn = {name: torch.randn(shape, generator=generator) / width**0.5 for name, shape in shapes.items()}
    return drawn | {f"{name}.weight": torch.ones(width) for name in norms}
