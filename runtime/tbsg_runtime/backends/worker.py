"""Which thread uses the GPU. One call at a time does, in the whole process.

ONNX Runtime replays a CUDA graph only on the thread that captured it, and its capture fails if any other thread
allocates meanwhile. So the main thread has captures of its own, and all other threads hand their work to one more.
"""

import os
import sys
import threading
from collections.abc import Callable
from functools import cache
from queue import SimpleQueue
from typing import Any

_starting, _using = threading.Lock(), threading.RLock()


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
        with _using:
            outcome[:] = work(), None
    except BaseException as error:
        outcome[:] = None, error
    done.release()


def on_gpu[Result](work: Callable[[], Result], is_only_gpu: bool = False) -> Result:
    """A thread has one current CUDA context. With several GPUs, or PyCUDA, the caller's may not be ours to change."""
    if is_only_gpu and threading.current_thread() is threading.main_thread() and "pycuda" not in sys.modules:
        with _using:
            return work()
    with _starting:
        jobs = _start(os.getpid())
    outcome, done = list[Any](), threading.Lock()  # They cost a fraction of what a future does.
    done.acquire()
    jobs.put((work, outcome, done))
    done.acquire()
    if outcome[1] is not None:
        raise outcome.pop()
    return outcome.pop(0)
