"""A library's words: their table, and its full-text search, which chooses the passages to be matched."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from tbsg_runtime.library.records import Entry, Record
from tbsg_runtime.results.hits import Hit
from tbsg_runtime.speech.matching import Asked, Passage, misheard, spoken
from tbsg_runtime.speech.words import Word, passages, stem, terms

if TYPE_CHECKING:
    from tbsg_runtime.library.store import Store

SPARE_PASSAGES = 20


def passage_records(content: str, tracks: Iterable[Sequence[Word]]) -> Iterator[Record]:
    for passage in (each for track in tracks for each in passages(track)):
        found = [term for word in passage for term in terms(word.text)]
        yield {
            "content": content,
            "words": [word.text for word in passage],
            "times": np.array([word[1:] for word in passage], "<f4").tobytes(),
            "terms": " ".join(found),
            "stems": " ".join(filter(None, map(stem, found))),
        }


class Spoken:
    """The words of one version of a library."""

    def __init__(self, store: "Store", known: Iterable[Entry], searched: Iterable[Entry]) -> None:
        self._store = store
        self._kept = {content for entry in known for content in (entry.subtitles, entry.transcript) if content}
        self._entries: dict[str, list[Entry]] = defaultdict(list)  # by the content of their words
        for entry in searched:
            if content := entry.words:
                self._entries[content].append(entry)

    def __bool__(self) -> bool:
        return bool(self._entries)

    @cached_property
    def _table(self) -> Any:
        return self._store.table("words")

    def find(self, asked: Asked, top_k: int, among: frozenset[str] | None) -> list[Hit]:
        entries, count = self._entries, 2 * top_k + SPARE_PASSAGES
        if among is not None:
            entries = {key: some for key, each in entries.items() if (some := [x for x in each if x.id in among])}
        if asked.topic:
            return spoken(asked, self._best(entries, count, "stems", sorted(asked.topic)))
        found = spoken(asked, [each for x in asked.phrases for each in self._best(entries, count, "terms", x, True)])
        if found or not asked.only_speech:
            return found
        near = [term for phrase in asked.phrases for term in (*phrase, *map("".join, pairwise(phrase)))]
        heard = {key: each for key, each in entries.items() if each[0].is_heard}
        return misheard(asked, self._best(heard, count, "terms", near))

    def _best(
        self, entries: dict[str, list[Entry]], count: int, column: str, wanted: Sequence[str], in_order: bool = False
    ) -> list[Passage]:
        if not entries:
            return []
        from lancedb.query import MatchQuery, PhraseQuery

        from tbsg_runtime.library.tables import among

        kind: Any = PhraseQuery if in_order else MatchQuery
        table, others = self._table, self._kept - entries.keys()
        where = (
            among("content", entries) if len(entries) < len(others) else others and f"NOT {among('content', others)}"
        )
        with self._store.reporting():
            search = table.search(kind(" ".join(wanted), column)).select(["content", "words", "times", "_score"])
            found = (search.where(where) if where else search).limit(count).to_arrow().to_pydict()
        return [
            Passage([x.video for x in each], words, np.frombuffer(times, "<f4").reshape(-1, 2), each[0].is_heard)
            for content, words, times in zip(found["content"], found["words"], found["times"], strict=True)
            if (each := entries.get(content))
        ]
