"""What a query asks of speech, where a passage has it, and how that ranks beside what the picture shows."""

import math
import re
from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, chain, product
from typing import NamedTuple

import numpy as np

from tbsg_runtime.base.console import log
from tbsg_runtime.base.defaults import MIN_SCORE
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.base.extras import needing
from tbsg_runtime.base.limits import MAX_QUERY_CHARACTERS
from tbsg_runtime.core.encoded import Moment
from tbsg_runtime.results.hits import Hit
from tbsg_runtime.results.occurrences import is_new
from tbsg_runtime.speech.words import OVERLAP, Word, stem, terms

CONTEXT = 4  # words shown on either side of those that matched
MOST_WEIGHT, SURE_WEIGHT = 8, 12.0  # of a term; and of terms that make a sentence's score 63%
LEAST_SHARE = 0.6  # of a sentence's weight, which must be said close together
NEAR_SHARE, NEAR_LETTERS = 0.75, 8  # of a misheard phrase's letters, which must be right; and the fewest that it has

_MARKS = '"\u201c\u201d\u201e\u00ab\u00bb\u300c\u300d\uff02'
_QUOTED = re.compile(f"(?<!\\d)[{_MARKS}]([^{_MARKS}]*)[{_MARKS}]|^\\s*['\u2018](.*)['\u2019]\\s*$")
_LEAD_IN = re.compile(
    r"^.*?\b(?:(?:talk(?:s|ed|ing)?|speak(?:s|ing)?|spoke) about|say(?:s|ing)?|said"
    r"|(?:mention|discuss|explain)(?:e?s|ed|ing)?)\b",
    re.IGNORECASE,
)
Terms = tuple[str, ...]


class Asked(NamedTuple):
    """What a query looks for in speech."""

    phrases: tuple[Terms, ...]  # each to be found word for word
    topic: frozenset[str]  # stems, to be found close together in any order
    only_speech: bool  # It is all in quotes.

    @classmethod
    def of(cls, query: str) -> "Asked":
        if not isinstance(query, str) or len(query) > MAX_QUERY_CHARACTERS:
            return cls((), frozenset(), False)  # The text encoder says what is wrong with it.
        quoted = [terms(one or other)[:OVERLAP] for one, other in _QUOTED.findall(query)]
        if phrases := tuple(filter(None, quoted)):
            return cls(phrases, frozenset(), not terms(_QUOTED.sub(" ", query)))
        if quoted and not terms(query):
            raise TbsgError("There are no words between the quotes.")
        said = terms(_LEAD_IN.sub("", query)) or terms(query)
        return cls((said[:OVERLAP],) if said else (), frozenset(filter(None, map(stem, said))), False)


class Passage:
    """Words in a row, with their `times` [words, 2]. Copies of a video share them. What Whisper heard may be wrong."""

    def __init__(self, videos: Sequence[str], words: Sequence[str], times: np.ndarray, is_heard: bool) -> None:
        self._videos, self._words, self._times, self.is_heard = videos, words, times, is_heard
        each = list(map(terms, words))
        self.terms, self._ends = tuple(chain.from_iterable(each)), list(accumulate(map(len, each)))

    @classmethod
    def of(cls, video: str, words: Sequence[Word], is_heard: bool) -> "Passage":
        return cls([video], [word.text for word in words], np.array([word[1:] for word in words], "<f4"), is_heard)

    def hits(self, first: int, last: int, score: float) -> Iterator[Hit]:
        """For the terms from `first` to `last`, both included."""
        first, last = bisect_right(self._ends, first), bisect_right(self._ends, last) + 1
        starts, ends = self._times[first:last].T.tolist()
        shown = "".join(self._words[max(0, first - CONTEXT) : last + CONTEXT]).strip()
        return (Hit(video, round(min(starts), 2), round(max(ends), 2), score).saying(shown) for video in self._videos)


def _weight(found: Iterable[str]) -> int:
    """Longer words are rarer, in any language, and so say more."""
    return sum(min(MOST_WEIGHT, len(term.encode())) or 1 for term in found)


def _sureness(found: Iterable[str]) -> float:
    return 1 - math.exp(-_weight(found) / SURE_WEIGHT)


def spoken(asked: Asked, passages: Iterable[Passage]) -> list[Hit]:
    found: list[Hit] = []
    for passage in passages:
        for phrase in asked.phrases:
            score = 1.0 if asked.only_speech else _sureness(map(stem, phrase))
            for at, term in enumerate(passage.terms):
                if term == phrase[0] and passage.terms[at : at + len(phrase)] == phrase:
                    found += passage.hits(at, at + len(phrase) - 1, score)
        found += _on_topic(asked.topic, passage) if asked.topic else ()
    return found


def _on_topic(topic: frozenset[str], passage: Passage) -> Iterator[Hit]:
    places = [(at, each) for at, each in enumerate(map(stem, passage.terms)) if each in topic]
    reach, whole = min(OVERLAP, 4 * len(topic)), _weight(topic)
    for index, (first, _) in enumerate(places):
        near = {each: at for at, each in reversed(places[index : index + reach]) if at < first + reach}
        if (share := _weight(near) / whole) >= LEAST_SHARE and len(near) >= min(2, len(topic)):
            last = max(near.values())
            yield from passage.hits(first, last, _sureness(near) * share**3 * (len(near) / (last + 1 - first)) ** 0.2)


def misheard(asked: Asked, passages: Iterable[Passage]) -> list[Hit]:
    """For phrases that are nowhere word for word: where a transcript has nearly their letters."""
    found: list[Hit] = []
    for passage, phrase in product((each for each in passages if each.is_heard), asked.phrases):
        with needing("speech", "Searching a transcript"):
            from rapidfuzz import fuzz, process

        if len(wanted := "".join(phrase)) >= NEAR_LETTERS:
            text, ends = "".join(passage.terms), [0, *accumulate(map(len, passage.terms))]
            counts = range(max(1, len(phrase) - 2), len(phrase) + 3)
            runs = {(at, at + n - 1): text[ends[at] : ends[at + n]] for n in counts for at in range(len(ends) - n)}
            for _, percent, run in process.extract(wanted, runs, scorer=fuzz.ratio, score_cutoff=100 * NEAR_SHARE):
                found += passage.hits(*run, 0.9 * (percent / 100) ** 3)
    return found


def ranked(seen: Sequence[Hit], said: Iterable[Hit], top_k: int, min_score: float) -> list[Hit]:
    """Each occurrence once. One that is both seen and said has both chances, and the times of the better."""
    kept: dict[str, list[Moment]] = defaultdict(list)
    seen, found = list(seen), []
    for hit in sorted(said, key=lambda each: (-each.score, each.video, each.start, -len(each.words))):
        if not is_new(moment := Moment(*hit[1:]), kept[hit.video]):
            continue
        kept[hit.video].append(moment)
        twin = next((x for x in seen if x.video == hit.video and not is_new(moment, [Moment(*x[1:])])), None)
        if twin and twin.score >= min(MIN_SCORE, hit.score):
            better, score = max(twin, hit, key=lambda each: each.score), 1 - (1 - twin.score) * (1 - hit.score)
            hit = better._replace(score=score).saying(hit.words, "both")
        if twin:
            seen.remove(twin)
        found.append(hit)
    return sorted((hit for hit in [*seen, *found] if hit.score >= min_score), key=lambda hit: -hit.score)[:top_k]


def note_unsaid(query: str, has_words: bool) -> None:
    reason = (
        "Nobody says %s." if has_words else "There are no words to find %s in. They come from subtitles or --speech."
    )
    log.info(f"{reason} Without the quotes, the picture is searched too.", query.strip())
