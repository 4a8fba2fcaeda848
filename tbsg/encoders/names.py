"""From a backbone's name to its encoder's record. Only a name that is not built in loads torch."""

import difflib
from functools import cache

from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.core.encoder import NAMES, Encoder, built_in, usual_name
from tbsg_runtime.core.spec import ASSUMED

PLAIN_TEXT = {"context_length", "vocab_size", "width", "heads", "layers", "mlp_ratio"}  # the keys of CLIP's own kind


@cache
def published(backbone: str) -> Encoder:
    """With the view that its makers gave it, which rows from other tools are taken to have."""
    if known := built_in(backbone):
        return ASSUMED[known.backbone] or known
    if "/" not in backbone:
        raise TbsgError(f"There is no encoder '{backbone}'. {NAMES} Rows from any other extractor need no --backbone.")
    import open_clip

    backbone = usual_name(backbone)
    names = {f"{name}/{tag}".lower(): (name, tag) for name, tag in open_clip.list_pretrained()}
    if backbone.lower() not in names:
        near = ["/".join(names[each]) for each in difflib.get_close_matches(backbone.lower(), names)]
        raise TbsgError(f"open_clip has no model {backbone}.{f' The nearest are {near}.' * bool(near)}")
    name, tag = names[backbone.lower()]
    weights = open_clip.get_pretrained_cfg(name, tag)
    if weights.get("quick_gelu"):  # open_clip lists these under both names, and computes them wrongly under the other.
        name = f"{name.removesuffix('-quickgelu')}-quickgelu"
    config = open_clip.get_model_config(name) or {}
    text, side = config.get("text_cfg"), config.get("vision_cfg", {}).get("image_size")
    options = dict((text or {}).get("tokenizer_kwargs", {}))
    cleaning = options.pop("clean", "whitespace" if text and text.get("hf_tokenizer_name") else "lower")
    if not text or options or text.get("tokenizer_type") or not isinstance(side, int):
        raise TbsgError(f"{backbone} needs a tokeniser or pictures of a kind that tbsg cannot serve without torch.")
    return Encoder.checked(
        {
            "name": f"{name}/{tag}",
            "width": config["embed_dim"],
            "context": text.get("context_length", 77),
            "causal": text.keys() <= PLAIN_TEXT,
            "cleaning": cleaning,
            "side": side,
            "view": "whole" if weights.get("resize_mode") == "squash" else "centre",
        }
    )


def encoder_named(backbone: str) -> Encoder:
    """As tbsg runs it: on the whole frame."""
    return published(backbone).seeing("whole")
