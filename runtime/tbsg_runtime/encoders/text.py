"""Sentences to embeddings, for training and serving alike."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from tbsg_runtime.base.console import progress
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.encoders.tokeniser import Tokeniser

QUIET_CALLS = 8  # up to this many, a progress bar would cost more than it tells


def embed(
    sentences: Sequence[str],
    tokeniser: Tokeniser,
    run: Callable[[Mapping[str, np.ndarray]], np.ndarray],
    limit: Mapping[str, int],
    width: int,
) -> np.ndarray:
    """[sentences, width]. `run` is the text graph, whose output may be padded. Equal sentences are computed once."""
    if isinstance(sentences, str):
        raise TbsgError("Pass a list of sentences, not one string.")
    for sentence in sentences:
        if not isinstance(sentence, str):
            raise TbsgError(f"A query must be a string, not {type(sentence).__name__}.")
    places = {sentence: place for place, sentence in enumerate(dict.fromkeys(sentences))}
    calls, embeddings = list(tokeniser.calls(list(places), limit)), np.empty((len(places), width), np.float32)
    for taken, inputs in calls if len(calls) <= QUIET_CALLS else progress(calls, "Embedding text"):
        embeddings[taken] = run(inputs)[: len(taken)]
    return embeddings[[places[sentence] for sentence in sentences]]
