"""A model's text encoder: an encoder's tower, the vectors of a GloVe file, or a tower made from a seed."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import lru_cache
from pathlib import Path

import numpy as np
import safetensors.numpy
import torch

from tbsg.config import TextConfig
from tbsg.data import annotations
from tbsg.data.annotations import Query
from tbsg.encoders import towers, vocabularies
from tbsg.encoders.text_towers import TextEncoder, WordVectors
from tbsg.encoders.vocabularies import END, UNKNOWN
from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import FileFault, naming
from tbsg_runtime.core.encoder import CLIP, Encoder
from tbsg_runtime.encoders.text import embed
from tbsg_runtime.encoders.tokeniser import Tokeniser
from tbsg_runtime.io.storage import cache_folder, digest, write_bytes

LIMIT = {"tokens": 256, "sentences": 32}  # of one call


@dataclass(frozen=True)
class Text:
    encoder: TextEncoder
    tokeniser: Tokeniser
    identity: str | None = None  # of its weights, unless they are the user's own
    _known: dict[str, np.ndarray] = field(default_factory=dict)

    @property
    def logit_scale(self) -> float:
        return self.encoder.logit_scale

    def embed_queries(self, queries: Sequence[Query]) -> np.ndarray:
        return self.embed(annotations.sentences(self.tokeniser, queries))

    def embed(self, sentences: Sequence[str]) -> np.ndarray:
        """Embeddings [sentences, width]. Each distinct sentence is computed once in a process."""
        new = [sentence for sentence in sentences if sentence not in self._known]
        self._known.update(zip(new, embed(new, self.tokeniser, self._run, LIMIT, self.encoder.width), strict=True))
        return np.stack([self._known[sentence] for sentence in sentences])

    def embed_kept(self, sentences: Sequence[str]) -> np.ndarray:
        """The same for a fixed list that takes seconds, which is kept in the cache folder."""
        if self.identity is None:
            return self.embed(sentences)
        kept = cache_folder() / f"sentences-{digest([self.identity, sentences])}.safetensors"
        with suppress(OSError, safetensors.SafetensorError):
            embeddings = safetensors.numpy.load_file(kept)["embeddings"]
            self._known.update(zip(sentences, embeddings, strict=True))
            return embeddings
        embeddings = self.embed(sentences)
        with suppress(OSError):
            write_bytes(kept, safetensors.numpy.save({"embeddings": embeddings}))
        return embeddings

    @torch.no_grad()
    def _run(self, inputs: Mapping[str, np.ndarray]) -> np.ndarray:
        return self.encoder(**{name: torch.from_numpy(array) for name, array in inputs.items()}).numpy()


def load_text(config: TextConfig, encoder: Encoder | None = None) -> Text:
    """`encoder` is that of the model's rows. Rows with none are given CLIP's tower."""
    return _load_text(config, (encoder or CLIP).seeing("whole"))


@lru_cache(maxsize=4)
def _load_text(config: TextConfig, encoder: Encoder) -> Text:
    if config.vectors is not None:
        return glove_text(*read_glove(Path(config.vectors)))
    is_random = config.encoder == "random"
    tower, description = towers.random_text_tower(config, encoder) if is_random else towers.text_tower(encoder)
    seeded = f" {config.random_layers} {config.random_width} {torch.__version__}" * is_random
    return Text(tower, Tokeniser(description, encoder), encoder.name + seeded)


def read_glove(path: Path) -> tuple[list[str], np.ndarray]:
    """Words and their vectors [words, width]. Queries are lower-cased, so entries with capitals are left out."""
    log.info("Reading word vectors from %s.", path)
    vectors: dict[str, np.ndarray] = {}
    width = 0
    with naming(path, "GloVe vectors"), path.open(encoding="utf-8-sig", errors="replace") as file:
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
                raise FileFault(f"line {number} is not a word and {width} numbers")
            if word == word.lower() and word not in (UNKNOWN, END):
                vectors.setdefault(word, vector)
        if not vectors:
            raise FileFault("it holds no vectors")
    return list(vectors), np.stack(list(vectors.values()))


def glove_text(words: list[str], vectors: np.ndarray) -> Text:
    table = torch.from_numpy(np.pad(vectors, ((2, 0), (0, 0))))
    return Text(WordVectors(table), Tokeniser(vocabularies.whole_words(words)))
