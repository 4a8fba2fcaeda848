"""Loops that Numba compiles. It takes a third of a second to load, so import them only where they are about to run."""

from collections.abc import Callable
from typing import Any, TypeVar

from numba import njit

Function = TypeVar("Function", bound=Callable[..., Any])


def compiled(function: Function) -> Function:
    """It runs without the GIL, and checks no index. Only the first process to call it waits for the compiler."""
    options: dict[str, Any] = {"nogil": True, "fastmath": True, "error_model": "numpy"}
    try:
        return njit(cache=True, **options)(function)
    except RuntimeError:  # No folder is writable, as in a read-only container.
        return njit(**options)(function)
