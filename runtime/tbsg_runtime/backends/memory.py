"""Owned GPU and pinned memory, over a device's raw calls."""

import ctypes
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial

import numpy as np

from tbsg_runtime.backends.cuda_device import CudaDevice
from tbsg_runtime.core.arrays import Array, Block, DeviceArray


class Memory:
    """Allocation and copies. Call it only inside `on_gpu`.

    The garbage collector can run on any thread, and a CUDA call made there during a graph capture would spoil the
    capture. So collected memory waits in a queue until the next call frees it.
    """

    def __init__(self, device: CudaDevice) -> None:
        self.device = device
        self._collected: deque[Callable[[], None]] = deque()
        self._closed = False
        self.is_busy, self.waits = False, 0  # whether anything was queued since the last wait; how many there were
        self._in_flight: list[Array] = []

    def _own(self, owner: object, free: Callable[[], None]) -> None:
        weakref.finalize(owner, self._release, free).atexit = False

    def _release(self, free: Callable[[], None]) -> None:
        if self._closed:
            free()
        else:
            self._collected.append(free)

    def free_collected(self) -> None:
        while self._collected:
            self.is_busy = True
            self._collected.popleft()()

    def allocate(self, size: int) -> Block:
        block = Block(self.device.allocate(max(1, size)))
        self._own(block, partial(self.device.free, block.pointer))
        return block

    def pinned(self, size: int) -> np.ndarray:
        """Page-locked bytes, which the GPU copies about three times as fast and without blocking the host."""
        pointer = self.device.allocate_pinned(max(1, size))
        buffer = (ctypes.c_uint8 * size).from_address(pointer)
        self._own(buffer, partial(self.device.free_pinned, pointer))
        return np.ctypeslib.as_array(buffer)

    def write(self, target: int, array: Array) -> None:
        """Queue a copy of `array`, from wherever it is, to a device address."""
        if isinstance(array, DeviceArray):
            source = array.pointer
        else:
            array = np.ascontiguousarray(array)
            source = array.ctypes.data
            self._in_flight.append(array)
        self.copy(target, source, array.nbytes)

    def copy(self, target: int, source: int, size: int) -> None:
        if size:
            self.is_busy = True
            self.device.copy(target, source, size)

    def zero(self, pointer: int, size: int) -> None:
        self.is_busy = True
        self.device.zero(pointer, size)

    def synchronise(self) -> None:
        if self.is_busy:
            self.device.synchronise()
            self.is_busy, self.waits = False, self.waits + 1
            self._in_flight.clear()

    def close(self) -> None:
        self._closed = True
        self.free_collected()
        self.synchronise()
