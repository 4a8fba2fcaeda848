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
            if content := entry.subtitles or entry.transcript:
                self._entries[content].append(entry)

    def __bool__(self) -> bool:
        return bool(self._entries)

    @cached_property
    def _table(self) -> Any:
        return self._store.table("words")

    def find(self, asked: Asked, top_k: int, among: frozenset[str] | None) -> list[Hit]:
        if not (entries := self._entries):
            return []
        if among is not None:
            entries = {key: some for key, each in entries.items() if (some := [x for x in each if x.id in among])}

        def best(column: str, wanted: Iterable[str], in_order: bool = False) -> list[Passage]:
            from lancedb.query import MatchQuery, PhraseQuery

            kind: Any = PhraseQuery if in_order else MatchQuery
            query = kind(" ".join(wanted), column)
            return self._passages(query, 2 * top_k + SPARE_PASSAGES, entries) if entries else []

        if asked.topic:
            return spoken(asked, best("stems", sorted(asked.topic)))
        found = spoken(asked, [each for x in asked.phrases for each in best("terms", x, in_order=True)])
        if found or not asked.only_speech or all(each[0].subtitles for each in entries.values()):
            return found
        near = [term for phrase in asked.phrases for term in (*phrase, *map("".join, pairwise(phrase)))]
        return misheard(asked, best("terms", near))

    def _passages(self, query: Any, count: int, entries: dict[str, list[Entry]]) -> list[Passage]:
        from tbsg_runtime.library.tables import among

        search = self._table.search(query).select(["content", "words", "times", "_score"]).limit(count)
        if len(entries) < len(self._kept):
            others = self._kept - entries.keys()
            search = search.where(
                among("content", entries) if len(entries) <= len(others) else f"NOT {among('content', others)}"
            )
        with self._store.reporting():
            records = search.to_arrow().to_pylist()
        return [
            Passage(
                [entry.video for entry in each],
                list(map(Word, record["words"], *np.frombuffer(record["times"], "<f4").reshape(-1, 2).T.tolist())),
                not each[0].subtitles,
            )
            for record in records
            if (each := entries.get(record["content"]))
        ]
