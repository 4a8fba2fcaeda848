"""Words with their times, and the terms by which they are compared. Libraries store those terms."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from typing import NamedTuple

STRIDE, OVERLAP = 96, 32  # in words: a passage's own, and those that it repeats of the next
PAUSE_S = 10.0  # No phrase runs across a longer one.

# Thai, Lao, Burmese, Khmer, kana and Han have no spaces, so each character counts as a word.
_UNSPACED = "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff\uf900-\ufaff\U00020000-\U000323af"
_WORD = re.compile(f" ?(?:[{_UNSPACED}]|[^ {_UNSPACED}]+)")
_UNSAID = re.compile("[\u0300-\u036f\u0591-\u05bd\u064b-\u0652'\u2018\u2019\u02bc`\u00ad]|(?<=\\d),(?=\\d{3})")
_SMALL = (
    "zero one two three four five six seven eight nine ten "
    "eleven twelve thirteen fourteen fifteen sixteen seventeen eighteen nineteen"
)
_TENS = "twenty thirty forty fifty sixty seventy eighty ninety"
_SPELT = {"mr": "mister", "dr": "doctor", "ok": "okay"}
_COMMON = """a an the this that these those some any each all both no not and or but if so as than then too very just
of in on at to for from by with without into onto about over under up down out off through while during
i me my we us our you your he him his she her it its they them their who whom whose what which when where why how
there here am is are was were be been being do does did has have had will would can could shall should may might
im ive id youre hes shes theyre thats theres dont doesnt didnt isnt someone somebody something"""
STOP_WORDS = frozenset(_COMMON.split())


class Word(NamedTuple):
    text: str  # as it is written, with its punctuation and the space before it
    start: float  # seconds
    end: float


def split(text: str) -> list[str]:
    """Into the texts of words, which join up again."""
    return _WORD.findall(unicodedata.normalize("NFC", " ".join(["", *text.split()])))


@lru_cache(maxsize=1 << 16)
def terms(text: str) -> tuple[str, ...]:
    """Without case, accents and punctuation, and with small numbers spelt out."""
    plain = _UNSAID.sub("", unicodedata.normalize("NFKD", text.casefold()))
    plain = plain.replace("%", " percent ").replace("&", " and ")
    spaced = "".join(each if unicodedata.category(each)[0] in "LMN" else " " for each in plain)
    return tuple(term for word in split(spaced) for term in _spelt(word.strip()))


def _spelt(term: str) -> list[str]:
    if not (term.isdecimal() and len(term) <= 3):
        return [_SPELT.get(term, term)]
    if (number := int(term)) < 20:
        return [_SMALL.split()[number]]
    if number < 100:
        head, rest = [_TENS.split()[number // 10 - 2]], number % 10
    else:
        head, rest = [_SMALL.split()[number // 100], "hundred"], number % 100
    return head + _spelt(str(rest)) * bool(rest)


@lru_cache(maxsize=1 << 16)
def stem(term: str) -> str:
    """What English forms of one word share. A stop word has none."""
    from Stemmer import Stemmer

    return "" if term in STOP_WORDS else Stemmer("english", 0).stemWord(term)


def passages(words: Sequence[Word]) -> Iterator[Sequence[Word]]:
    """They overlap, so that any `OVERLAP` words in a row lie within one."""
    pauses = [at for at in range(1, len(words)) if words[at].start - words[at - 1].end > PAUSE_S]
    for first, last in pairwise([0, *pauses, len(words)] if words else []):
        for at in range(first, max(first + 1, last - OVERLAP), STRIDE):
            yield words[at : min(last, at + STRIDE + OVERLAP)]
