"""Where a text encoder's weights and vocabulary come from: open_clip, a GloVe file, or a seed."""

import json
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import torch

from tbsg.config import TextConfig
from tbsg.data import annotations
from tbsg.data.annotations import Query
from tbsg.encoders.pretrained import fetching
from tbsg.encoders.text_towers import HEAD_WIDTH, ClipText, TextEncoder, WordVectors
from tbsg_runtime.base.console import log, progress
from tbsg_runtime.base.errors import reading
from tbsg_runtime.core.spec import CLIP_WIDTH
from tbsg_runtime.encoders.tokeniser import Tokeniser, pack
from tbsg_runtime.io.storage import cache_folder, write_bytes

CLIP_MODEL, CLIP_WEIGHTS = "ViT-B-32-quickgelu", "openai"
CLIP_REPOSITORY, CLIP_FILE = "timm/vit_base_patch32_clip_224.openai", "open_clip_model.safetensors"
UNKNOWN, END = "<unknown>", "<end_of_text>"


@dataclass(frozen=True)
class Text:
    encoder: TextEncoder
    tokeniser: Tokeniser
    _known: dict[str, np.ndarray] = field(default_factory=dict)

    def embed_queries(self, queries: Sequence[Query]) -> np.ndarray:
        return self.embed(annotations.sentences(self.tokeniser, queries))

    @torch.no_grad()
    def embed(self, sentences: list[str]) -> np.ndarray:
        """Embeddings [sentences, width]. Each distinct sentence is computed once in a process."""
        new = [sentence for sentence in dict.fromkeys(sentences) if sentence not in self._known]
        calls = list(pack([self.tokeniser(sentence) for sentence in new], 256, 128))
        for taken, inputs in progress(calls, "Embedding text"):
            found = self.encoder(**{name: torch.from_numpy(array) for name, array in inputs.items()}).numpy()
            self._known.update(zip((new[index] for index in taken), found, strict=True))
        return np.stack([self._known[sentence] for sentence in sentences])


@lru_cache(maxsize=2)
def load_text(config: TextConfig) -> Text:
    if config.vectors is not None:
        return glove_text(*read_glove(Path(config.vectors)))
    weights = _clip_weights() if config.encoder == "clip" else _random_weights(config)
    return Text(ClipText(weights), Tokeniser(_clip_tokeniser()))


def _clip_weights(visual: bool = False) -> dict[str, torch.Tensor]:
    """open_clip's own file. Importing open_clip to fetch it would take seconds, and could fall back to a pickle."""
    from huggingface_hub import hf_hub_download

    with fetching("CLIP (600 MB)"):
        path = hf_hub_download(CLIP_REPOSITORY, CLIP_FILE)
    with reading(path, "CLIP's weights"), safetensors.safe_open(path, "pt") as file:
        names = [name for name in file.keys() if name.startswith("visual.") == visual]  # noqa: SIM118
        return {name.removeprefix("visual."): file.get_tensor(name).float() for name in names}


def image_weights(config: TextConfig) -> dict[str, torch.Tensor]:
    """CLIP's image tower; or, beside a random text encoder, a small random one."""
    if config.encoder != "random":
        return _clip_weights(visual=True)
    from open_clip.transformer import VisionTransformer

    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        return VisionTransformer(224, 32, width=64, layers=2, heads=1, mlp_ratio=4, output_dim=CLIP_WIDTH).state_dict()


def _random_weights(config: TextConfig) -> dict[str, torch.Tensor]:
    from open_clip.transformer import TextTransformer

    width = config.random_width
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        tower = TextTransformer(width=width, heads=width // HEAD_WIDTH, layers=config.random_layers, output_dim=width)
    weights = tower.state_dict()
    weights["token_embedding.weight"][-2:] = 0  # Otherwise the end mark, and where it stands, drown the words.
    weights["positional_embedding"] /= 10
    return weights


def _description(model: dict[str, Any], pre_tokenizer: dict[str, Any]) -> str:
    """A `tokenizers` description that appends the end mark."""
    sentence, end = {"Sequence": {"id": "A", "type_id": 0}}, {"SpecialToken": {"id": END, "type_id": 0}}
    post_processor = {
        "type": "TemplateProcessing",
        "single": [sentence, end],
        "pair": [sentence, {"Sequence": {"id": "B", "type_id": 0}}, end],
        "special_tokens": {END: {"id": END, "ids": [model["vocab"][END]], "tokens": [END]}},
    }
    parts = {"model": model, "pre_tokenizer": pre_tokenizer, "post_processor": post_processor}
    return json.dumps({"version": "1.0", "added_tokens": [], **parts})


def _split(pattern: str) -> dict[str, Any]:
    """A pre-tokeniser that keeps only what `pattern` matches."""
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}


def _clip_tokeniser() -> str:
    """Kept in the cache folder, because open_clip takes seconds to import."""
    kept = cache_folder() / f"clip-tokeniser-{version('tbsg')}-{version('open_clip_torch')}.json"
    with suppress(OSError, ValueError):
        return json.dumps(json.loads(kept.read_bytes()))
    description = _describe_clip_tokeniser()
    with suppress(OSError):
        write_bytes(kept, description.encode())
    return description


def _describe_clip_tokeniser() -> str:
    from open_clip import SimpleTokenizer

    source = SimpleTokenizer()
    merges = [list(pair) for pair in source.bpe_ranks]
    model = {"type": "BPE", "vocab": source.encoder, "merges": merges, "end_of_word_suffix": "</w>"}
    # Unlike open_clip, this reads a literal "<end_of_text>" in a query as ordinary text.
    words = _split(r"'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+")
    as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
    return _description(model, {"type": "Sequence", "pretokenizers": [words, as_bytes]})


def read_glove(path: Path) -> tuple[list[str], np.ndarray]:
    """Words and their vectors [words, width]. Queries are lower-cased, so entries with capitals are left out."""
    log.info("Reading word vectors from %s.", path)
    vectors: dict[str, np.ndarray] = {}
    width = 0
    with reading(path, "GloVe vectors"), path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            parts = line.rstrip().split(" ")
            if len(parts) == 1 or (number == 1 and len(parts) == 2):  # blank, or word2vec's header
                continue
            width = width or len(parts) - 1
            word = " ".join(parts[:-width])  # the 840B file has entries with spaces
            try:
                vector = np.array(parts[-width:], np.float16)
            except ValueError:
                vector = None
            if not word or vector is None or not np.isfinite(vector).all():
                raise ValueError(f"line {number} is not a word and {width} numbers")
            if word == word.lower() and word not in (UNKNOWN, END):
                vectors.setdefault(word, vector)
        if not vectors:
            raise ValueError("it holds no vectors")
    return list(vectors), np.stack(list(vectors.values()))


def glove_text(words: list[str], vectors: np.ndarray) -> Text:
    vocabulary = {word: index for index, word in enumerate([UNKNOWN, END, *words])}
    model = {"type": "WordLevel", "vocab": vocabulary, "unk_token": UNKNOWN}
    table = torch.from_numpy(np.pad(vectors, ((2, 0), (0, 0))))
    return Text(WordVectors(table), Tokeniser(_description(model, _split(r"[\p{L}\p{N}]+"))))
