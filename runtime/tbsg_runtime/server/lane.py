"""A bounded queue in front of worker threads, each of which takes what is waiting as one batch."""

import asyncio
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from starlette.exceptions import HTTPException


def busy() -> HTTPException:
    return HTTPException(429, "The server's queue is full. Try again in a moment.", {"Retry-After": "1"})


class Lane[Item, Result]:
    """A lone request starts at once: batches form only from those that arrive while the workers are busy."""

    def __init__(
        self, work: Callable[[list[Item]], list[Result]], capacity: int, batch: int = 1, workers: int = 1
    ) -> None:
        self._work, self._capacity, self._batch, self._workers = work, capacity, batch, workers
        self.waiting: deque[tuple[Item, asyncio.Future[Result]]] = deque()
        self._threads = ThreadPoolExecutor(workers, thread_name_prefix="tbsg-lane")
        self._draining: set[asyncio.Task[None]] = set()

    def submit(self, item: Item) -> "asyncio.Future[Result]":
        if len(self.waiting) >= self._capacity:
            raise busy()
        loop = asyncio.get_running_loop()
        self.waiting.append((item, future := loop.create_future()))
        self._draining = {task for task in self._draining if not task.done()}
        if len(self._draining) < self._workers:
            self._draining.add(loop.create_task(self._drain()))
        return future

    async def _drain(self) -> None:
        while self.waiting:
            items, futures = zip(
                *(self.waiting.popleft() for _ in range(min(self._batch, len(self.waiting)))), strict=True
            )
            done = asyncio.get_running_loop().run_in_executor(self._threads, self._work, list(items))
            await asyncio.wait([done])
            for index, future in enumerate(futures):
                if future.cancelled():
                    continue
                if error := done.exception():
                    future.set_exception(error)
                else:
                    future.set_result(done.result()[index])

    async def finish(self) -> None:
        """Do all that was accepted, then stop."""
        await asyncio.gather(*self._draining)
        self._threads.shutdown()


def one_by_one(capacity: int, workers: int = 1) -> Lane[Callable[[], Any], Any]:
    return Lane(lambda jobs: [jobs[0]()], capacity, workers=workers)
