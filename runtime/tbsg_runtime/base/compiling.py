"""Loops that Numba compiles. It takes a third of a second to load, so import them only where they are about to run."""

from collections.abc import Callable
from typing import Any

from numba import njit


def compiled[Function: Callable[..., Any]](function: Function, **more: bool) -> Function:
    """It runs without the GIL, and checks no index. Only the first process to call it waits for the compiler."""
    options: dict[str, Any] = {"nogil": True, "fastmath": True, "error_model": "numpy", **more}
    try:
        return njit(cache=True, **options)(function)
    except RuntimeError:  # No folder is writable, as in a read-only container.
        return njit(**options)(function)


def inlined[Function: Callable[..., Any]](function: Function) -> Function:
    """A step of another compiled loop, so short that calling it would cost as much again."""
    return compiled(function, forceinline=True)


@compiled
def start() -> None:
    """The first loop that is called loads the rest of Numba, which takes twice as long again."""
