"""One annotation, and what the text encoder reads of it."""

import re
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from tbsg.data.plain_text import number, number_lists
from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import FileFault, LongQueryError, TbsgError
from tbsg_runtime.io.ids import plain_id, split_extension

Span = tuple[float, float]
LAYOUTS = """These layouts are read:
  CSV or .xlsx         the columns video, start, end, query
  Charades-STA text    VIDEO START END##sentence
  Moment-DETR jsonl    vid, query, relevant_windows
  ActivityNet JSON     video > duration, timestamps, sentences (Charades-CD: video_duration)
  TACoS JSON           video > fps, num_frames, timestamps in frames, sentences
  UniMD or SnAG JSON   database or split > video > annotations, each with a segment and a label or sentence"""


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
        raise FileFault("an id must be text in quotes, or a whole number")
    return value


def make_query(qid: Any, video: Any, text: Any, spans: Any, duration_s: Any, where: str, wrong: Any = None) -> Query:
    """From the values in a file. With neither `spans` nor `wrong`, it says that the sentence is not in the video."""
    if not isinstance(text, str):
        raise FileFault("the sentence is missing, or is not text")
    if not (text := " ".join(text.split())):
        raise FileFault("the sentence is empty")
    if not (video := str(as_id(video)).strip()):
        raise FileFault("the video's id is empty")
    if re.search("[\\ud800-\\udfff]", f"{qid}{video}{text}"):  # JSON can spell these, and nothing can print them.
        raise FileFault("it has half a character: surrogates must come in pairs")
    if duration_s is not None and (duration_s := number(duration_s)) < 0:
        raise FileFault(f"the video's duration is {duration_s}")
    right, wrong = _spans(spans), _spans([] if wrong is None else wrong)
    return Query(as_id(qid), video, text, right, duration_s, where, wrong, absent=not right and not wrong)


def _spans(value: Any) -> tuple[Span, ...]:
    return tuple((start, end) for start, end in number_lists(value, "start", "end"))


def spelt_one_way(queries: list[Query]) -> list[Query]:
    """`holiday` and `holiday.mp4` are one video, which must not fall on both sides of a validation split."""
    spellings = defaultdict(list)
    for video in dict.fromkeys(query.video for query in queries):
        spellings[plain_id(video)].append(video)
    first = {
        other: videos[0]
        for videos in spellings.values()
        for other in videos[1:]
        if len({split_extension(video)[1] for video in videos} - {""}) <= 1
    }
    return [replace(query, video=first[query.video]) if query.video in first else query for query in queries]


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
