"""Where a server listens, and how much it takes."""

import ipaddress
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tbsg_runtime.base import defaults
from tbsg_runtime.base.errors import TbsgError


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False


@dataclass(frozen=True)
class Settings:
    host: str = defaults.HOST
    port: int = defaults.PORT
    token: str | None = None
    max_body_bytes: int = defaults.MAX_UPLOAD_MB << 20
    queue: int = defaults.QUEUE  # requests that may wait, for each kind of work
    uploads: Path | None = None
    read_only: bool = False
    read_annotations: Callable[[list[Path]], Sequence[Any]] | None = None  # to import marks; the runtime has no reader
    watch: Sequence[Path] = ()  # folders to keep the library up to date with

    def __post_init__(self) -> None:
        for folder in self.watch:
            if not folder.is_dir():
                raise TbsgError(f"{folder} is not a folder.")
        if self.token == "":
            raise TbsgError("The token is empty. Give TBSG_TOKEN or --token a long secret, or leave both unset.")
        if self.token and not all("!" <= letter <= "~" for letter in self.token):
            raise TbsgError("A token travels in a header, so it takes ASCII letters, digits and signs, and no spaces.")
        if not (self.token or is_loopback(self.host)):
            raise TbsgError(
                f"On '{self.host}', other machines could watch the videos and add to them. "
                "Set TBSG_TOKEN to a long secret, or pass --token."
            )
