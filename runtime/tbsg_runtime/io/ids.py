"""Video ids, which annotations, durations and file names may each spell in their own way."""

import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal

from tbsg_runtime.io.video.kinds import SUFFIXES

STREAM_SUFFIXES = ("_rgb_flow", "_rgb", "_flow")  # what feature sets add to an id
KEEP_AS_TEXT = "Format that column as text and enter the ids again."


def split_extension(video: str) -> tuple[str, str]:
    """The id without a video's file extension, and that extension. Accents are composed: macOS splits them."""
    video = unicodedata.normalize("NFC", video).replace("\u00a0", " ")
    stem, dot, extension = video.rpartition(".")
    return (stem, extension.lower()) if stem and dot + extension.lower() in SUFFIXES else (video, "")


def plain_id(video: str) -> str:
    return split_extension(video)[0]


class Ids:
    """The ids that one file or folder has, for looking up those of another."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_plain: dict[str, list[str]] = defaultdict(list)
        for name in dict.fromkeys(names):
            self._by_plain[plain_id(name)].append(name)

    def find(self, video: str) -> list[str]:
        """The id itself; or else those that differ by having or lacking an extension. a.mov is never a.mp4."""
        stem, extension = split_extension(video)
        names = self._by_plain.get(stem, [])
        if video in names:
            return [video]
        return [name for name in names if not extension or split_extension(name)[1] in ("", extension)]

    def near_miss(self, videos: Iterable[str]) -> str:
        """A sentence on why one of `videos` was not found, if it nearly was. It begins with a space."""
        loose = {_loose(stem): names[0] for stem, names in self._by_plain.items()}
        for video in videos:
            key = _loose(plain_id(video))
            if (name := loose.get(key)) is None:
                continue
            if isinstance(key, Decimal):
                return f" '{video}' and '{name}' are the same number, so a spreadsheet has changed one. {KEEP_AS_TEXT}"
            return f" '{video}' is not '{name}': ids must be spelt alike, capitals included."
        return ""


def _loose(video: str) -> Decimal | str:
    is_number = re.fullmatch(r"[0-9]+([.,][0-9]+)?(e[-+]?[0-9]{1,4})?", video, re.IGNORECASE)
    return Decimal(video.replace(",", ".")) if is_number else " ".join(video.casefold().split())
