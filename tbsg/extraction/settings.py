"""What an extraction is asked to do. It is stored with its output, so that it can be skipped or repeated exactly."""

import re
from pathlib import Path
from typing import Literal

from pydantic import Field

from tbsg.action_genome import OBJECTS
from tbsg.data.annotations import read_text
from tbsg.retriever import DETECTOR_SOURCE
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.io.storage import Frozen

MOST_WORDS = 1000


class DetectorSettings(Frozen):
    words: tuple[str, ...] = OBJECTS
    fps: float = Field(1.0, gt=0, le=60)


class Settings(Frozen):
    backbone: Literal["clip", "vgg"] = "clip"
    step_s: float = Field(1.0, ge=0.01)
    graph: Literal["none", "clip", "detector"] = "clip"
    detector: DetectorSettings = DetectorSettings()


class MadeFrom(Frozen):
    sha256: str  # of the video
    settings: Settings


def from_options(backbone: str, step_s: float, graph: str | None, words: Path | None, fps: float | None) -> Settings:
    detector = ({"words": read_words(words)} if words else {}) | ({} if fps is None else {"fps": fps})
    graph = graph or ("clip" if backbone == "clip" else "none")
    if detector and graph != DETECTOR_SOURCE:
        raise TbsgError("--words and --fps are for --graph detector. The time between feature rows is --step.")
    if graph == "clip" and backbone != "clip":
        raise TbsgError("The clip graph source needs CLIP rows. Choose --graph detector or --graph none.")
    return Settings.checked({"backbone": backbone, "step_s": step_s, "graph": graph, "detector": detector})


def read_words(path: Path) -> tuple[str, ...]:
    """One thing to a line or to a spreadsheet's cell. Relations are with a person, so one is always looked for."""
    entries = re.split(r"[,;\t\n]", read_text(path, "a word list").lower().replace('"', ""))
    names = ((" ".join(name.replace("_", " ").split()) for name in entry.split("/")) for entry in entries)
    listed = ("/".join(filter(None, each)) for each in names)
    words = tuple(dict.fromkeys(["person", *filter(None, listed)]))
    if not 1 <= len(words) - 1 <= MOST_WORDS:
        raise TbsgError(f"{path} must list from 1 to {MOST_WORDS} things to look for, and lists {len(words) - 1}.")
    if unreadable := next((word for word in words if not word.isprintable()), None):
        raise TbsgError(f"{path} lists {unreadable[:40]!r}, which is not a word. Save it as plain UTF-8 text.")
    return words
