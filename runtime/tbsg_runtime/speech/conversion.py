"""Whisper as Hugging Face publishes it, rewritten once for CTranslate2. It needs NumPy, and no torch."""

import json
import re
import shutil
from pathlib import Path
from typing import Any

import numpy as np

from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import TbsgError, describe, reading
from tbsg_runtime.io.hub import limit_wait
from tbsg_runtime.io.storage import atomic_folder, cache_folder, digest

WEIGHTS, CONVERTED, TOKENISER = "model.safetensors", "model.bin", "tokenizer.json"
SETTINGS = ("config.json", "generation_config.json")
KIND = "a Whisper model"


def converted(model: str) -> Path:
    """The folder that CTranslate2 opens. `model` is a name on the hub, or a folder in either form."""
    from filelock import FileLock

    if Path(model, CONVERTED).is_file():
        return Path(model)
    weights = Path(model, WEIGHTS)
    version = weights.is_file() and weights.stat().st_mtime_ns
    folder = cache_folder() / re.sub(r"[^\w.-]", "-", f"{Path(model).name}-{digest([model, version])}")
    if not (folder / CONVERTED).is_file():
        source = Path(model) if Path(model).is_dir() else _downloaded(model)
        if (source / CONVERTED).is_file():
            return source
        folder.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(f"{folder}.lock"):
            if not (folder / CONVERTED).is_file():  # Another process may have made it meanwhile.
                shutil.rmtree(folder, ignore_errors=True)
                with atomic_folder(folder) as scratch:
                    _convert(source, scratch)
    return folder


def _downloaded(name: str) -> Path:
    from huggingface_hub import snapshot_download

    if Path(name).is_absolute():
        raise TbsgError(f"The speech model {name} is not a folder.")
    log.info("Fetching %s. This happens once.", name)
    limit_wait()
    try:
        return Path(snapshot_download(name, allow_patterns=[WEIGHTS, CONVERTED, TOKENISER, "vocabulary.*", *SETTINGS]))
    except Exception as error:  # The hub's client has many types, and passes on those of its own client.
        raise TbsgError(
            f"The speech model {name} is not a folder, and could not be downloaded: {describe(error).rstrip('.')}. "
            "Name a copy of it with --speech-model DIR."
        ) from error


def _convert(source: Path, target: Path) -> None:
    from ctranslate2.specs import WhisperSpec
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    with reading(source, KIND):  # All that can go wrong here is a missing or misshapen part of the model.
        config, generation = (json.loads((source / name).read_bytes()) for name in SETTINGS)
        layers, heads = config["decoder_layers"], config["decoder_attention_heads"]
        spec = WhisperSpec(config["encoder_layers"], config["encoder_attention_heads"], layers, heads)
        _fill(spec, load_file(source / WEIGHTS))
        tokeniser = Tokenizer.from_file(str(source / TOKENISER))
        tokens = list(map(tokeniser.id_to_token, range(tokeniser.get_vocab_size())))
        spec.register_vocabulary(tokens + [f"<|{at / 50:.2f}|>" for at in range(config["vocab_size"] - len(tokens))])
        spec.config.suppress_ids = generation["suppress_tokens"]
        spec.config.suppress_ids_begin = generation["begin_suppress_tokens"]
        spec.config.lang_ids = sorted(generation.get("lang_to_id", {}).values())
        later = [(layer, head) for layer in range(layers // 2, layers) for head in range(heads)]
        spec.config.alignment_heads = generation.get("alignment_heads", later)
        spec.validate()
    spec.optimize("int8")
    spec.save(str(target))
    shutil.copyfile(source / TOKENISER, target / TOKENISER)


def _fill(spec: Any, weights: dict[str, np.ndarray]) -> None:
    def put(part: Any, *names: str, fields: tuple[str, str] = ("weight", "bias")) -> None:
        """Several projections of one input become one. That of the keys has no bias."""
        matrices = [weights[f"model.{name}.weight"] for name in names]
        biases = [weights.get(f"model.{x}.bias", np.zeros(len(m))) for x, m in zip(names, matrices, strict=True)]
        for field, arrays in zip(fields, (matrices, biases), strict=True):
            setattr(part, field, np.concatenate(arrays).astype(np.float32))

    def norm(part: Any, name: str) -> None:
        put(part.layer_norm, name, fields=("gamma", "beta"))

    def attention(part: Any, name: str, *groups: str) -> None:
        norm(part, f"{name}_layer_norm")
        for linear, group in zip(part.linear, [*groups, "out"], strict=True):
            put(linear, *(f"{name}.{each}_proj" for each in group.split()))

    for side, half in (("encoder", spec.encoder), ("decoder", spec.decoder)):
        half.position_encodings.encodings = weights[f"model.{side}.embed_positions.weight"].astype(np.float32)
        norm(half, f"{side}.layer_norm")
        for index, layer in enumerate(half.layer):
            name = f"{side}.layers.{index}"
            attention(layer.self_attention, f"{name}.self_attn", "q k v")
            if side == "decoder":
                attention(layer.attention, f"{name}.encoder_attn", "q", "k v")
            norm(layer.ffn, f"{name}.final_layer_norm")
            put(layer.ffn.linear_0, f"{name}.fc1")
            put(layer.ffn.linear_1, f"{name}.fc2")
    put(spec.encoder.conv1, "encoder.conv1")
    put(spec.encoder.conv2, "encoder.conv2")
    table = weights["model.decoder.embed_tokens.weight"].astype(np.float32)
    spec.decoder.embeddings.weight = spec.decoder.projection.weight = table
