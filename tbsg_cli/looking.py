"""What `search` looks for, and how `index` goes on watching."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Annotated

from typer import Option

Image = Annotated[Path | None, Option(metavar="FILE", help="Find what looks like this picture instead.")]
Watch = Annotated[bool, Option("--watch", help="Go on, and take in files as they arrive or change, until Ctrl+C.")]
Watched = Annotated[
    list[Path] | None, Option("--watch", metavar="DIR", help="Keep the library up to date with this. Repeatable.")
]


def picture_meant(sentence: str | None, image: Path | None) -> Path | None:
    """A file's name in the sentence's place is never searched for as words."""
    from tbsg_runtime.base.errors import TbsgError
    from tbsg_runtime.io.folders import is_there
    from tbsg_runtime.io.pictures import SUFFIXES

    if (sentence is None) == (image is None):
        raise TbsgError("Give a SENTENCE or --image FILE to search with, and not both.")
    if sentence is None:
        return image
    suffix, is_one_word = Path(sentence).suffix.lower(), len(sentence.split()) == 1
    is_name = (suffix and is_there(sentence)) or (suffix in SUFFIXES and (is_one_word or "/" in sentence))
    return Path(sentence) if is_name else None


def print_until_stopped(outcomes: Iterable[object]) -> None:
    with suppress(KeyboardInterrupt):
        for outcome in outcomes:
            print(outcome, flush=True)
