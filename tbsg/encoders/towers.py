"""An encoder's two towers: from the files of a built-in one, from open_clip, or from a seed."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import safetensors
import torch
import torch.nn.functional as F
from torch import Tensor

from tbsg.config import TextConfig
from tbsg.encoders import vocabularies
from tbsg.encoders.blocks import Style, quick_gelu
from tbsg.encoders.image_towers import ClipImage, ImageTower, SiglipImage, TracedImage
from tbsg.encoders.pretrained import download, fetching
from tbsg.encoders.text_towers import ClipText, SiglipText, TextEncoder, TracedText
from tbsg_runtime.base.errors import reading
from tbsg_runtime.core.encoder import CLIP, SIGLIP2, Encoder

REPOSITORIES = {CLIP.name: "timm/vit_base_patch32_clip_224.openai", SIGLIP2.name: "timm/ViT-B-16-SigLIP2"}
TOKEN_TABLE = "token_embedding.weight"


def _weights(encoder: Encoder, prefix: str) -> dict[str, Tensor]:
    """open_clip's own file. Importing open_clip and making its model would take ten seconds."""
    return published_weights(REPOSITORIES[encoder.name], "open_clip_model.safetensors", prefix)


def published_weights(repository: str, name: str, prefix: str = "") -> dict[str, Tensor]:
    path = download(repository, name)
    with reading(path, "an encoder's weights"), safetensors.safe_open(path, "pt") as file:
        names = [name for name in file.keys() if name.startswith(prefix)]  # noqa: SIM118
        return {name.removeprefix(prefix): file.get_tensor(name).float() for name in names}


def _open_clip(encoder: Encoder) -> tuple[Any, dict[str, Any]]:
    """The model, and its configuration."""
    import open_clip

    name, tag = encoder.name.split("/")
    with fetching(encoder.name):
        return open_clip.create_model(name, pretrained=tag).eval(), open_clip.get_model_config(name) or {}


def text_tower(encoder: Encoder) -> tuple[TextEncoder, str]:
    """With its tokeniser's description."""
    tower: TextEncoder
    if encoder.name not in REPOSITORIES:
        model, config = _open_clip(encoder)
        tower, description = _open_clip_text(encoder, model, config)
        scale = model.logit_scale.detach()
    else:
        scale = _weights(encoder, "logit_")["scale"]
        if encoder.name == CLIP.name:
            tower, description = ClipText(_weights(encoder, ""), Style(quick_gelu)), vocabularies.clip()
        else:
            weights = _weights(encoder, "text.")
            description, ids = vocabularies.siglip2(REPOSITORIES[encoder.name], encoder.context)
            table = torch.cat([weights[TOKEN_TABLE][part].half() for part in torch.tensor(ids).split(8192)])
            tower = SiglipText(weights | {TOKEN_TABLE: table})
    tower.logit_scale = float(scale.exp())
    return tower, description


def _open_clip_text(encoder: Encoder, model: Any, config: dict[str, Any]) -> tuple[TextEncoder, str]:
    text = config["text_cfg"]
    del model.visual
    if encoder.causal:
        style = Style(quick_gelu if config.get("quick_gelu") else F.gelu, head_width=text["width"] // text["heads"])
        return ClipText(getattr(model, "text", model).state_dict(), style), vocabularies.clip()
    if repository := text.get("hf_tokenizer_name"):
        return TracedText(model, encoder.width), vocabularies.published(repository, encoder.context)
    return TracedText(model, encoder.width), vocabularies.clip(encoder.context)


def image_tower(encoder: Encoder) -> ImageTower:
    if encoder.name == CLIP.name:
        return ClipImage(_weights(encoder, "visual."))
    if encoder.name == SIGLIP2.name:
        return SiglipImage(_weights(encoder, "visual.trunk."))
    visual = _open_clip(encoder)[0].visual
    return TracedImage(visual, visual.preprocess_cfg["mean"], visual.preprocess_cfg["std"])


@contextmanager
def _seeded() -> Iterator[None]:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        yield


def random_text_tower(config: TextConfig, encoder: Encoder) -> tuple[TextEncoder, str]:
    """Of the encoder's kind, with CLIP's vocabulary, so that nothing is downloaded."""
    from open_clip.transformer import TextTransformer

    width = config.random_width
    shape = {"width": width, "heads": width // 64, "layers": config.random_layers, "proj_bias": not encoder.causal}
    output = width if encoder.name == CLIP.name else encoder.width
    with _seeded():
        weights = TextTransformer(encoder.context, output_dim=output, **shape).state_dict()
    weights[TOKEN_TABLE][-2:] = 0  # Otherwise the end mark, and where it stands, drown the words.
    if encoder.causal:
        weights["positional_embedding"] /= 10
        return ClipText(weights, Style(quick_gelu)), vocabularies.clip()
    for name in (TOKEN_TABLE, "positional_embedding", "text_projection.bias"):  # So would the padding.
        weights[name][: 1 if name == TOKEN_TABLE else None] = 0
    return SiglipText(weights), vocabularies.clip(encoder.context)


def random_image_network(encoder: Encoder) -> Any:
    """A small one of the encoder's kind, as open_clip or timm makes it."""
    from open_clip.transformer import QuickGELU, VisionTransformer
    from timm.models import VisionTransformer as TimmTransformer

    side, width = encoder.side, encoder.width
    with _seeded():
        if encoder.causal:
            return VisionTransformer(side, 32, 64, 2, 1, 4, output_dim=width, act_layer=QuickGELU).eval()
        shape: dict[str, Any] = {"embed_dim": width, "num_heads": width // 64, "depth": 1, "mlp_ratio": 0.125}
        return TimmTransformer(side, 28, num_classes=0, global_pool="map", class_token=False, **shape).eval()


def random_image_tower(encoder: Encoder) -> ImageTower:
    return (ClipImage if encoder.causal else SiglipImage)(random_image_network(encoder).state_dict())
