"""What an extraction is asked to do. It is stored with its output, so that it can be skipped or repeated exactly."""

import re
from pathlib import Path
from typing import Any, Literal

from pydantic import Field, ValidationError, model_validator

from tbsg.data.plain_text import read_text
from tbsg_runtime.backends.base import Precision
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.core.encoder import View
from tbsg_runtime.detection.settings import SOURCE, DetectorSettings
from tbsg_runtime.io.storage import Frozen

MOST_WORDS = 1000


class Settings(Frozen):
    backbone: str
    view: View = "centre"  # Version 1 had no other, and did not say so.
    precision: Precision | None = None
    step_s: float = Field(1.0, ge=0.01)
    graph: Literal["none", "clip", "detector"] = "clip"
    detector: DetectorSettings | None = None

    @model_validator(mode="before")
    @classmethod
    def _only_what_counts(cls, values: Any) -> Any:
        """Version 1 recorded the detector's settings even where it did not run."""
        return values | {"detector": None} if isinstance(values, dict) and values.get("graph") != SOURCE else values


class MadeFrom(Frozen):
    sha256: str  # of the video
    settings: Settings

    @classmethod
    def of(cls, record: dict[str, Any]) -> "MadeFrom | None":
        """From a feature file's record. None if `extract` did not write the file."""
        try:
            return cls.model_validate({key: record.get(key) for key in cls.model_fields})
        except ValidationError:
            return None


def read_words(path: Path) -> tuple[str, ...]:
    """One thing to a line or to a spreadsheet's cell. A person is always looked for."""
    entries = re.split(r"[,;\t\n]", read_text(path, "a word list").lower().replace('"', ""))
    names = ((" ".join(name.replace("_", " ").split()) for name in entry.split("/")) for entry in entries)
    listed = ("/".join(filter(None, each)) for each in names)
    words = tuple(dict.fromkeys(["person", *filter(None, listed)]))
    if not 1 <= len(words) - 1 <= MOST_WORDS:
        raise TbsgError(f"{path} must list from 1 to {MOST_WORDS} things to look for, and lists {len(words) - 1}.")
    if unreadable := next((word for word in words if not word.isprintable()), None):
        raise TbsgError(f"{path} lists {unreadable[:40]!r}, which is not a word. Save it as plain UTF-8 text.")
    return words
