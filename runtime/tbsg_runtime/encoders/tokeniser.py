"""Sentences to token ids, and token ids to inputs for the text graph."""

import html
import string
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property

import ftfy
import numpy as np
from tokenizers import Tokenizer

from tbsg_runtime.base.errors import LongQueryError, TbsgError
from tbsg_runtime.base.limits import MAX_QUERY_CHARACTERS
from tbsg_runtime.core.encoder import CLIP, Encoder

Call = tuple[list[int], dict[str, np.ndarray]]  # the indices of some sentences, and the text graph's inputs for them
WITHOUT_PUNCTUATION = str.maketrans("_", " ", string.punctuation.replace("_", ""))


class Tokeniser:
    """A `tokenizers` description, behind the cleaning that the encoder was trained with."""

    def __init__(self, description: str, encoder: Encoder = CLIP) -> None:
        self.description, self.encoder = description, encoder

    @cached_property
    def _tokenizer(self) -> Tokenizer:
        """SigLIP 2's takes half a second to load, and indexing needs none."""
        tokenizer = Tokenizer.from_str(self.description)
        tokenizer.encode_special_tokens = True  # A mark that is written in a query is only text.
        return tokenizer

    def __call__(self, sentence: str) -> list[int]:
        """The sentence's tokens and marks: padded, or else without the start mark, which a causal graph holds."""
        if not isinstance(sentence, str):
            raise TbsgError(f"A query must be a string, not {type(sentence).__name__}.")
        if len(sentence) > MAX_QUERY_CHARACTERS:
            raise TbsgError(f"The query has {len(sentence):,} characters; the limit is {MAX_QUERY_CHARACTERS:,}.")
        if not (sentence.isascii() and sentence.isprintable() and "&" not in sentence):  # or these change nothing
            sentence = html.unescape(html.unescape(ftfy.fix_text(sentence)))
        if self.encoder.cleaning == "canonicalize":
            sentence = sentence.translate(WITHOUT_PUNCTUATION)
        cleaned = " ".join((sentence if self.encoder.cleaning == "whitespace" else sentence.lower()).split())
        if not cleaned:
            raise TbsgError("The query is empty. Describe the moment in a sentence.")
        tokens = self._tokenizer.encode(cleaned).ids
        if (count := len(tokens) + self.encoder.causal) > self.encoder.context:
            raise LongQueryError(
                f"The query '{sentence[:40]}...' takes {count} tokens, and the text encoder reads "
                f"{self.encoder.context}. Shorten it."
            )
        return tokens

    def calls(self, sentences: Sequence[str], limit: Mapping[str, int]) -> Iterator[Call]:
        """As few calls of the text graph as `limit` allows."""
        tokens, most = list(map(self, sentences)), limit["sentences"]
        if self.encoder.causal:
            yield from pack(tokens, limit["tokens"], most)
            return
        for first in range(0, len(tokens), most):
            part = np.array(tokens[first : first + most], np.int32)
            yield list(range(first, first + len(part))), {"tokens": part}


def pack(sentences: Sequence[list[int]], max_tokens: int, max_sentences: int) -> Iterator[Call]:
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
