"""A moment in a named video, and what matched there."""

from typing import Literal, NamedTuple, Self

Matched = Literal["picture", "speech", "both"]


class _Place(NamedTuple):
    video: str  # the file's path
    start: float  # seconds
    end: float
    score: float


class Hit(_Place):
    """It unpacks as `video, start, end, score`. If speech `matched`, `words` has what was said there.

    In a search by picture, `at` is the time that looks most like it.
    """

    matched: Matched = "picture"
    words: str = ""
    at: float | None = None

    def saying(self, words: str, matched: Matched = "speech") -> Self:
        hit = self._replace()
        hit.matched, hit.words = matched, words
        return hit

    def as_json(self, query: str) -> dict[str, object]:
        found = {"video": self.video, "query": query, **self._asdict(), "matched": self.matched, "words": self.words}
        return found if self.at is None else {**found, "at": self.at}

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, matched={self.matched!r}, words={self.words!r})"
