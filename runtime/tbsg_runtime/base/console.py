"""Notes and progress. Both go to stderr, so that stdout holds only results."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

log = logging.getLogger("tbsg")

Item = TypeVar("Item")
QUIET_S = 15.0
# If set, it is told the share of the work that is done, and nothing is shown.
watcher: ContextVar[Callable[[float], None] | None] = ContextVar("watcher", default=None)


@cache
def _console() -> Any:
    """One for all bars, so that nested ones stack."""
    from rich.console import Console

    return Console(stderr=True)


def progress(items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    """Iterate with a bar on a terminal; elsewhere, log a line whenever the work has been quiet for a while."""
    total = len(items) if isinstance(items, Sized) else total
    if tell := watcher.get():
        for done, item in enumerate(items):
            tell(min(1.0, done / total) if total else 0.0)
            yield item
        return
    if sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
        from rich.progress import track

        yield from track(items, description, total or None, console=_console(), transient=True)
        return
    last = time.monotonic()
    for done, item in enumerate(items):
        if time.monotonic() - last > QUIET_S:
            log.info("%s: %d%s", description, done, f" of {total}" if total else "")
            last = time.monotonic()
        yield item


def table(header: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    """A Markdown table, which reads well in a terminal and pastes into docs. Columns after the first align right."""
    from tabulate import tabulate

    alignment = ["left", *["right"] * (len(header) - 1)]
    return tabulate(rows, header, tablefmt="pipe", disable_numparse=True, colalign=alignment if rows else None)
