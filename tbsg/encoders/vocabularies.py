"""Descriptions of tokenisers for the `tokenizers` library, which is all that serving needs of them."""

import json
import string
from collections.abc import Callable
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer
from tokenizers.processors import TemplateProcessing

from tbsg.encoders.pretrained import download
from tbsg_runtime.io.storage import cache_folder, write_bytes

UNKNOWN, START, END = "<unknown>", "<start_of_text>", "<end_of_text>"
PUNCTUATION = frozenset(string.punctuation)


def _kept(name: str, make: Callable[[], Any]) -> Any:
    """In the cache folder, because each takes seconds to make."""
    path = cache_folder() / f"{name}-vocabulary-{version('tbsg')}-{version('open_clip_torch')}.json"
    with suppress(OSError, ValueError):
        return json.loads(path.read_bytes())
    made = make()
    with suppress(OSError):
        write_bytes(path, json.dumps(made).encode())
    return made


def _describe(model: dict[str, Any], pre_tokenizer: dict[str, Any]) -> str:
    """One that appends the end mark."""
    tokenizer = Tokenizer.from_str(json.dumps({"version": "1.0", "model": model, "pre_tokenizer": pre_tokenizer}))
    tokenizer.post_processor = TemplateProcessing(f"$A {END}", special_tokens=[(END, model["vocab"][END])])
    return tokenizer.to_str()


def _split(pattern: str) -> dict[str, Any]:
    """A pre-tokeniser that keeps only what `pattern` matches."""
    return {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Removed", "invert": True}


def whole_words(words: list[str]) -> str:
    vocabulary = {word: index for index, word in enumerate([UNKNOWN, END, *words])}
    return _describe({"type": "WordLevel", "vocab": vocabulary, "unk_token": UNKNOWN}, _split(r"[\p{L}\p{N}]+"))


def clip(padded_to: int | None = None) -> str:
    """open_clip's own. A packed tower holds the start mark itself; a padded one is given it."""

    def make() -> str:
        from open_clip import SimpleTokenizer

        source = SimpleTokenizer()
        merges = [list(pair) for pair in source.bpe_ranks]
        model = {"type": "BPE", "vocab": source.encoder, "merges": merges, "end_of_word_suffix": "</w>"}
        # Unlike open_clip, this reads a literal "<end_of_text>" in a query as ordinary text.
        words = _split(r"'s|'t|'re|'ve|'m|'ll|'d|[\p{L}]+|[\p{N}]|[^\s\p{L}\p{N}]+")
        as_bytes = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False, "use_regex": False}
        return _describe(model, {"type": "Sequence", "pretokenizers": [words, as_bytes]})

    if padded_to is None:
        return _kept("clip", make)
    tokenizer = Tokenizer.from_str(clip())
    marks = [(mark, tokenizer.token_to_id(mark)) for mark in (START, END)]
    tokenizer.post_processor = TemplateProcessing(f"{START} $A {END}", special_tokens=marks)
    tokenizer.enable_padding(length=padded_to, pad_id=0)
    return tokenizer.to_str()


def published(repository: str, context: int) -> str:
    """A Hugging Face repository's, padded as open_clip pads it."""
    tokenizer = Tokenizer.from_file(download(repository, "tokenizer.json"))
    pad = json.loads(Path(download(repository, "tokenizer_config.json")).read_bytes()).get("pad_token")
    pad = pad["content"] if isinstance(pad, dict) else pad
    tokenizer.no_truncation()
    tokenizer.enable_padding(length=context, pad_id=tokenizer.token_to_id(pad or "<pad>") or 0)
    return tokenizer.to_str()


def siglip2(repository: str, context: int) -> tuple[str, list[int]]:
    """With only the tokens that can occur, and the ids that they had."""
    description, ids = _kept("siglip2", lambda: without_unreachable(published(repository, context)))
    return description, ids


def without_unreachable(description: str) -> tuple[str, list[int]]:
    """Cleaning leaves no capitals and no punctuation, so a third of a BPE vocabulary can go, and no token changes."""
    parts = json.loads(description)
    model, marks = parts["model"], {each["content"] for each in parts["added_tokens"] if each["special"]}

    def reachable(token: str) -> bool:
        is_byte = len(token) == 6 and token.startswith("<0x")
        return is_byte or token in marks or (token == token.lower() and PUNCTUATION.isdisjoint(token))

    kept = sorted((index, token) for token, index in model["vocab"].items() if reachable(token))
    vocabulary = model["vocab"] = {token: index for index, (_, token) in enumerate(kept)}
    model["merges"] = [
        [a, b] for a, b in model["merges"] if a in vocabulary and b in vocabulary and a + b in vocabulary
    ]
    added = (each for each in parts["added_tokens"] if each["content"] in vocabulary)
    parts["added_tokens"] = [each | {"id": vocabulary[each["content"]]} for each in added]
    for mark in parts["post_processor"]["special_tokens"].values():
        mark["ids"] = [vocabulary[token] for token in mark["tokens"]]
    ids = [index for index, _ in kept]
    parts["padding"]["pad_id"] = ids.index(parts["padding"]["pad_id"])
    return json.dumps(parts, ensure_ascii=False, separators=(",", ":")), ids
