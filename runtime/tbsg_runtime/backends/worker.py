"""The one thread on which this process uses the GPU.

ONNX Runtime replays a CUDA graph only on the thread that captured it, and its capture fails if any other thread
allocates meanwhile. So all backends share this one.
"""

import os
import threading
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue
from typing import Any

from tbsg_runtime.backends.base import Result

_starting = threading.Lock()


@cache
def _start(process: int) -> SimpleQueue:
    jobs: SimpleQueue = SimpleQueue()

    def serve() -> None:
        while True:
            _do(*jobs.get())

    threading.Thread(target=serve, name="tbsg-gpu", daemon=True).start()
    return jobs


def _do(work: Callable[[], object], outcome: list[Any], done: "threading.Lock") -> None:
    try:
        outcome[:] = work(), None
    except BaseException as error:
        outcome[:] = None, error
    done.release()


def on_gpu_thread(work: Callable[[], Result]) -> Result:
    """Wait for `work` there. A queue and a lock cost a fraction of what a future does."""
    with _starting:
        jobs = _start(os.getpid())
    outcome, done = list[Any](), threading.Lock()
    done.acquire()
    jobs.put((work, outcome, done))
    done.acquire()
    if outcome[1] is not None:
        raise outcome.pop()
    return outcome.pop(0)
