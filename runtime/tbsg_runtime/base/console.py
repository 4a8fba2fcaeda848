"""Notes and progress. Both go to stderr, so that stdout holds only results."""

import logging
import sys
import time
from collections.abc import Callable, Iterable, Iterator, Sequence, Sized
from contextlib import contextmanager
from contextvars import ContextVar
from datetime import timedelta
from functools import cache
from typing import Any

log = logging.getLogger("tbsg")

QUIET_S = 15.0
# If set, it is told the share of the work that is done, and nothing is shown.
watcher: ContextVar[Callable[[float], None] | None] = ContextVar("watcher", default=None)


@cache
def _console() -> Any:
    """One for all bars, so that nested ones stack."""
    from rich.console import Console

    return Console(stderr=True)


@contextmanager
def meter(description: str, total: float | None, counted: bool = True) -> Iterator[Callable[[float], None]]:
    """Tell it how much is done. It shows a bar on a terminal; elsewhere, it logs a line once in a while."""
    if tell := watcher.get():
        yield lambda done: tell(min(1.0, done / total) if total else 0.0)
    elif sys.stderr.isatty() and log.isEnabledFor(logging.INFO):
        from rich.markup import escape
        from rich.progress import Progress

        with Progress(console=_console(), transient=True, speed_estimate_period=600) as bar:
            task = bar.add_task(escape(description), total=total or None)
            yield lambda done: bar.update(task, completed=done)
    else:
        started = last = time.monotonic()

        def note(done: float) -> None:
            nonlocal last
            if (now := time.monotonic()) - last > QUIET_S:
                last = now
                log.info("%s: %s", description, _state(done, total, counted, now - started))

        yield note


def _state(done: float, total: float | None, counted: bool, took_s: float) -> str:
    if not total:
        return f"{done:.0f}"
    left = f", about {timedelta(seconds=round(took_s * (total / done - 1)))} left" if 0 < done < total else ""
    return (f"{done} of {total}" if counted else f"{done / total:.0%}") + left


def progress[Item](items: Iterable[Item], description: str, total: int | None = None) -> Iterator[Item]:
    with meter(description, len(items) if isinstance(items, Sized) else total) as tell:
        for done, item in enumerate(items):
            tell(done)
            yield item


def table(header: Sequence[str], rows: Sequence[Sequence[str]], texts: int = 0) -> str:
    """A Markdown table, which reads well in a terminal and pastes into docs.

    Columns align right, but for the first and for the last `texts`.
    """
    from tabulate import tabulate

    alignment = ["left", *["right"] * (len(header) - 1 - texts), *["left"] * texts]
    return tabulate(rows, header, tablefmt="pipe", disable_numparse=True, colalign=alignment if rows else None)
