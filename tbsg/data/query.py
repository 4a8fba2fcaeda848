"""One annotation, and what the text encoder reads of it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any

from tbsg.data.plain_text import number, number_lists
from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import LongQueryError, TbsgError

Span = tuple[float, float]


@dataclass(frozen=True)
class Query:
    qid: int | str  # not unique: the Len and Mom splits reuse ids
    video: str
    text: str
    spans: tuple[Span, ...]  # seconds; each is a right answer
    duration_s: float | None
    where: str  # file and line, for messages
    wrong: tuple[Span, ...] = ()  # where the sentence is known not to be
    absent: bool = False  # It is nowhere in the video.

    @property
    def is_negative(self) -> bool:
        """It only says where the sentence is not."""
        return not self.spans and (self.absent or bool(self.wrong))


def as_id(value: Any) -> int | str:
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53:  # as pandas writes whole numbers
        return int(value)
    if isinstance(value, bool) or not isinstance(value, str | int):
        raise ValueError("an id must be text in quotes, or a whole number")
    return value


def make_query(qid: Any, video: Any, text: Any, spans: Any, duration_s: Any, where: str) -> Query:
    """From the values in a file. A ValueError says which is wrong."""
    if not isinstance(text, str):
        raise ValueError("the sentence is missing, or is not text")
    if not (text := " ".join(text.split())):
        raise ValueError("the sentence is empty")
    if not (video := str(as_id(video)).strip()):
        raise ValueError("the video's id is empty")
    (video + text).encode()  # JSON can spell half a character, which nothing can print.
    if not (moments := tuple((start, end) for start, end in number_lists(spans, "start", "end"))):
        raise ValueError("it has no moment")
    if duration_s is not None and (duration_s := number(duration_s)) < 0:
        raise ValueError(f"the video's duration is {duration_s}")
    return Query(as_id(qid), video, text, moments, duration_s, where)


def sentences(tokenise: Callable[[str], object], queries: Sequence[Query]) -> list[str]:
    """What the text encoder reads of each query.

    Public data sets hold the odd sentence that is too long (ActivityNet's val_2 has one), and refusing it would refuse
    the set. So it loses its last words, with a warning that says where it is.
    """

    def readable(query: Query) -> str:
        words = query.text.split()
        for count in range(len(words), 0, -1):
            try:
                tokenise(sentence := " ".join(words[:count]))
            except TbsgError as error:
                if count > 1 and isinstance(error, LongQueryError):
                    continue
                raise TbsgError(f"{query.where}: {error}") from error
            if count < len(words):
                _warn_of_cut(query.where, count, len(words))
            break
        return sentence

    return [readable(query) for query in queries]


@cache
def _warn_of_cut(where: str, kept: int, words: int) -> None:
    log.warning("%s is too long for the text encoder. Only the first %d of its %d words are read.", where, kept, words)
