"""Sentences to token ids, and token ids to inputs for the text graph."""

import html
from collections.abc import Iterator, Sequence

import ftfy
import numpy as np
from tokenizers import Tokenizer

from tbsg_runtime.base.errors import LongQueryError, TbsgError
from tbsg_runtime.base.limits import MAX_QUERY_CHARACTERS, MAX_QUERY_TOKENS


class Tokeniser:
    """A `tokenizers` description, behind the cleaning that CLIP was trained with."""

    def __init__(self, description: str) -> None:
        self.description = description
        self._tokenizer = Tokenizer.from_str(description)

    def __call__(self, sentence: str) -> list[int]:
        """The sentence's tokens and an end mark. The text graph holds the start mark itself."""
        if not isinstance(sentence, str):
            raise TbsgError(f"A query must be a string, not {type(sentence).__name__}.")
        if len(sentence) > MAX_QUERY_CHARACTERS:
            raise TbsgError(f"The query has {len(sentence):,} characters; the limit is {MAX_QUERY_CHARACTERS:,}.")
        if not (sentence.isascii() and sentence.isprintable() and "&" not in sentence):  # or these change nothing
            sentence = html.unescape(html.unescape(ftfy.fix_text(sentence)))
        cleaned = " ".join(sentence.split()).lower()
        if not cleaned:
            raise TbsgError("The query is empty. Describe the moment in a sentence.")
        tokens = self._tokenizer.encode(cleaned).ids
        if len(tokens) > MAX_QUERY_TOKENS + 1:
            raise LongQueryError(
                f"The query '{sentence[:40]}...' takes {len(tokens) + 1} tokens, and the text encoder reads "
                f"{MAX_QUERY_TOKENS + 2}. Shorten it."
            )
        return tokens


def pack(
    sentences: Sequence[list[int]], max_tokens: int, max_sentences: int
) -> Iterator[tuple[list[int], dict[str, np.ndarray]]]:
    """Inputs for the text graph, as many sentences to a call as fit, each with the indices of its sentences.

    The encoder is causal, so sentences that begin alike share those tokens, and a call holds a tree, depth first.
    A token's `reach` is its own place and that of the last token beneath it. All count from 1, and 0 is padding.
    """
    waiting = sorted(range(len(sentences)), key=sentences.__getitem__, reverse=True)
    while waiting:
        taken, ends = list[int](), list[int]()
        nodes: list[list[int]] = []  # token, position, place, last place
        path: list[list[int]] = []  # the nodes of the sentence before
        while waiting and len(taken) < max_sentences:
            tokens = sentences[waiting[-1]]
            differs = (at for at, (node, token) in enumerate(zip(path, tokens, strict=False)) if node[0] != token)
            shared = next(differs, min(len(path), len(tokens)))
            if taken and len(nodes) + len(tokens) - shared > max_tokens:
                break
            path[shared:] = [[tokens[at], at + 1, len(nodes) + at - shared + 1, 0] for at in range(shared, len(tokens))]
            nodes += path[shared:]
            for node in path:
                node[3] = len(nodes)
            taken.append(waiting.pop())
            ends.append(path[-1][2] - 1)
        table = np.array(nodes, np.int32)
        columns = {"tokens": table[:, 0], "positions": table[:, 1], "reach": table[:, 2:]}
        yield taken, {**{name: each.copy() for name, each in columns.items()}, "ends": np.array(ends, np.int32)}
