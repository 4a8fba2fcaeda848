"""Work that releases the GIL, on several cores."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")


def spread(work: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
    """`map`, in order. The caller's thread takes part, since an item may take less time than handing it over."""
    waiting, results = iter(range(len(items))), {}

    def drain() -> None:
        for index in waiting:
            results[index] = work(items[index])

    with ThreadPoolExecutor(threads) as pool:
        others = [pool.submit(drain) for _ in range(min(threads, len(items)) - 1)]
        drain()
        for other in others:
            other.result()
    return [results[index] for index in range(len(items))]
