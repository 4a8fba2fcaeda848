"""Host memory in place of a GPU, so that the buffer, bucket and binding code runs anywhere. It proves nothing of CUDA.

Like a GPU it is asynchronous: copies and launches wait in a queue until something synchronises, so code that reads
too early, or reuses a buffer too soon, gets wrong data. New and freed memory is filled with NaN.
"""

import ctypes
import threading
from functools import partial

import numpy as np

from tbsg_runtime.backends import selection
from tbsg_runtime.backends.cpu import cpu_session
from tbsg_runtime.backends.ort_cuda import OrtExecutor


class HostDevice:
    kind, name, driver, stream, is_only_one = "cpu", "host memory", 0, 0, True

    @staticmethod
    def present():
        return True

    def __init__(self):
        self.live, self.queue, self.threads, self.captures = {}, [], set(), 0
        self.calls, self.waited_for = 0, []

    def later(self, work):
        self.threads.add(threading.get_ident())
        self.queue.append(work)
        self.calls += 1

    def allocate(self, size):
        self.calls += 1
        memory = np.full(size, 0xFF, np.uint8)
        self.live[memory.ctypes.data] = memory
        return memory.ctypes.data

    def free(self, pointer):
        self.later(lambda: self.live.pop(pointer).fill(0xFF))

    allocate_pinned, free_pinned = allocate, free

    def copy(self, target, source, size):
        self.later(partial(ctypes.memmove, target, source, size))

    def zero(self, pointer, size):
        self.later(partial(ctypes.memset, pointer, 0, size))

    def synchronise(self, stream=None):
        self.calls += 1
        self.waited_for.append(stream)
        while stream is None and self.queue:
            self.queue.pop(0)()

    def used_bytes(self):
        return sum(memory.nbytes for memory in self.live.values())


class QueuedExecutor(OrtExecutor):
    def bind(self, bucket, tensors):
        self._device.captures += 1
        launch, thread = super().bind(bucket, tensors), threading.get_ident()

        def replay():
            assert threading.get_ident() == thread, "ONNX Runtime would capture it again"
            self._device.later(launch)

        return replay


class OnDevice:
    """An array that presents itself as CuPy's and PyCUDA's do."""

    def __init__(self, array):
        self._array = array
        self.__cuda_array_interface__ = array.__array_interface__


def install(monkeypatch):
    monkeypatch.setattr(selection, "CudaDevice", HostDevice)
    monkeypatch.setattr(selection, "OrtExecutor", QueuedExecutor)
    monkeypatch.setattr(selection, "installed_library", lambda: None)
    monkeypatch.setattr(selection, "cuda_session", lambda path, _: cpu_session(path, path.suffixes[0][1:], 1))
