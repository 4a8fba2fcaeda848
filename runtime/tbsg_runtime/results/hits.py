"""A moment in a named video, and what matched there."""

from typing import Literal, NamedTuple, Self

Matched = Literal["picture", "speech", "both"]


class _Place(NamedTuple):
    video: str  # the file's path
    start: float  # seconds
    end: float
    score: float


class Hit(_Place):
    """It unpacks as `video, start, end, score`. If speech `matched`, `words` has what was said there."""

    matched: Matched = "picture"
    words: str = ""

    def saying(self, words: str, matched: Matched = "speech") -> Self:
        hit = self._replace()
        hit.matched, hit.words = matched, words
        return hit

    def as_json(self, query: str) -> dict[str, object]:
        return {"video": self.video, "query": query, **self._asdict(), "matched": self.matched, "words": self.words}

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, matched={self.matched!r}, words={self.words!r})"
