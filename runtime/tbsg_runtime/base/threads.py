"""Work that releases the GIL, on several cores."""

import threading
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor, as_completed
from contextlib import contextmanager

from tbsg_runtime.base.console import meter, watcher


def spread[Item, Result](work: Callable[[Item], Result], items: Sequence[Item], threads: int) -> list[Result]:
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


def ahead[Item, Result](work: Callable[[Item], Result], items: Iterable[Item], threads: int) -> Iterator[Result]:
    """`map`, in order, over items that take time to come. It takes them only as threads fall free."""
    pending: deque[Future[Result]] = deque()
    with ThreadPoolExecutor(threads) as pool:
        for item in items:
            pending.append(pool.submit(work, item))
            while pending and (len(pending) > threads or pending[0].done()):
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()


@contextmanager
def as_finished[Item, Result](
    work: Callable[[Item], Result], items: Sequence[Item], sizes: Sequence[int], description: str, threads: int
) -> Iterator[Iterator[Result]]:
    """Long jobs side by side, with one measure of progress for all. Leaving the block stops each at its next report."""
    lock, has_left, done = threading.Lock(), threading.Event(), 0.0

    def run(item: Item, size: int) -> Result:
        reached = 0.0

        def report(share: float) -> None:
            nonlocal reached, done
            if has_left.is_set():
                raise CancelledError
            with lock:
                done, reached = done + size * max(0.0, share - reached), max(share, reached)
                tell(done)

        watcher.set(report)
        result = work(item)
        report(1.0)
        return result

    with meter(description, sum(sizes), counted=False) as tell, ThreadPoolExecutor(threads) as pool:
        try:
            jobs = [pool.submit(run, item, size) for item, size in zip(items, sizes, strict=True)]
            yield (each.result() for each in as_completed(jobs))
        finally:
            has_left.set()
            pool.shutdown(cancel_futures=True)
