"""A GPU backend's buffers, buckets and worker thread. CUDA and TensorRT differ only in the `Executor`."""

import math
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Protocol

import numpy as np

from tbsg_runtime.backends.base import ON_DEMAND, Backend, Precision, Result, Signature, TensorSpec
from tbsg_runtime.backends.cuda_device import CudaDevice
from tbsg_runtime.backends.memory import Memory
from tbsg_runtime.core.arrays import Array, DeviceArray

ALIGNMENT = 256
STAGED_BYTES = 256 << 10  # inputs up to this size travel together, in one copy
PREFETCH_BYTES = 32 << 20  # a larger input is copied chunk by chunk instead, so that device memory stays flat


class Executor(Protocol):
    """One graph, with its weights loaded once."""

    library: str

    def bind(self, bucket: int, tensors: Mapping[str, DeviceArray]) -> Callable[[], None]:
        """Fix a bucket's shapes and addresses. Returns a function that queues one run on the device's stream."""

    def close(self) -> None:
        """Free the weights and the captured graphs."""


def _sizes(tensors: Mapping[str, TensorSpec], bucket: Mapping[str, int]) -> dict[str, int]:
    """Each tensor's aligned size in bytes, smallest first."""
    sizes = {name: math.prod(spec.at(bucket)) * np.dtype(spec.dtype).itemsize for name, spec in tensors.items()}
    return {name: -(-sizes[name] // ALIGNMENT) * ALIGNMENT for name in sorted(sizes, key=sizes.__getitem__)}


def _lay_out(
    tensors: Mapping[str, TensorSpec], bucket: Mapping[str, int], arena: DeviceArray
) -> dict[str, DeviceArray]:
    views, pointer = {}, arena.pointer
    for name, size in _sizes(tensors, bucket).items():
        views[name] = DeviceArray(pointer, tensors[name].at(bucket), np.dtype(tensors[name].dtype), arena)
        pointer += size
    return views


@dataclass(frozen=True)
class _Bucket:
    inputs: dict[str, DeviceArray]
    staged: dict[str, np.ndarray]  # the small inputs' places in pinned memory
    staged_bytes: int
    outputs: dict[str, DeviceArray]
    output_bytes: int
    launch: Callable[[], None]


class _Graph:
    """One graph's fixed addresses. Only one bucket runs at a time, so they all share the largest one's memory."""

    def __init__(self, signature: Signature, executor: Executor, memory: Memory) -> None:
        self.signature, self.executor, self.memory = signature, executor, memory
        largest, byte = signature.buckets[-1], np.dtype(np.uint8)
        self.input_arena = memory.empty((sum(_sizes(signature.inputs, largest).values()),), byte)
        self.output_arena = memory.empty((sum(_sizes(signature.outputs, largest).values()),), byte)
        self.staging = memory.pinned(min(self.input_arena.nbytes, STAGED_BYTES * len(signature.inputs)))
        self.staging_busy = False
        self.buckets: dict[int, _Bucket] = {}

    def bucket_for(self, inputs: Mapping[str, Array], smallest: int) -> _Bucket:
        index = self.signature.bucket_for(inputs, smallest)
        if index not in self.buckets:
            self.buckets[index] = self._prepare(index)
        return self.buckets[index]

    def _prepare(self, index: int) -> _Bucket:
        sizes = self.signature.buckets[index]
        inputs = _lay_out(self.signature.inputs, sizes, self.input_arena)
        outputs = _lay_out(self.signature.outputs, sizes, self.output_arena)
        staged, staged_bytes = {}, 0
        for name, view in inputs.items():
            if view.nbytes <= STAGED_BYTES:
                offset = view.pointer - self.input_arena.pointer
                staged_bytes = offset + view.nbytes
                staged[name] = self.staging[offset:staged_bytes].view(view.dtype).reshape(view.shape)
        # Binding runs the graph, and another bucket's leftovers would be read as gather indices.
        self.memory.device.zero(self.input_arena.pointer, self.input_arena.nbytes)
        self.memory.synchronise()
        launch = self.executor.bind(index, inputs | outputs)
        return _Bucket(
            inputs, staged, staged_bytes, outputs, sum(_sizes(self.signature.outputs, sizes).values()), launch
        )


class BucketedBackend(Backend):
    """Pads each call to a bucket, whose CUDA graph is captured on first use and replayed after that."""

    def __init__(
        self,
        name: str,
        precision: Precision,
        signatures: Mapping[str, Signature],
        open_device: Callable[[], CudaDevice],
        load: Callable[[str, CudaDevice], Executor],
    ) -> None:
        self.name, self.precision, self.signatures = name, precision, signatures
        self.bucket_count = max(len(signature.buckets) for signature in signatures.values())
        self._smallest, self._load = 0, load
        # ONNX Runtime keeps captured graphs per thread, so one thread does all the capturing and replaying.
        self._worker = ThreadPoolExecutor(1, thread_name_prefix="tbsg-gpu")

        def start() -> None:
            self.device = open_device()
            self._memory = Memory(self.device)
            self._graphs: dict[str, _Graph] = {}
            try:
                for graph in signatures:
                    if graph not in ON_DEMAND:
                        self._open(graph)
                self._readback = self._memory.pinned(STAGED_BYTES)
            except BaseException:
                self._stop()  # The next backend to be tried needs the memory.
                raise

        try:
            self._worker.submit(start).result()
        except BaseException:
            self._worker.shutdown()
            raise

    def _open(self, graph: str) -> _Graph:
        self._graphs[graph] = _Graph(self.signatures[graph], self._load(graph, self.device), self._memory)
        return self._graphs[graph]

    @property
    def identity(self) -> str:
        return f"{self._graphs['video'].executor.library} on {self.device.name}, driver {self.device.driver}"

    def call(self, work: Callable[[], Result]) -> Result:
        def job() -> Result:
            self._memory.free_collected()
            try:
                return work()
            finally:
                self.synchronise()  # The caller may change its arrays as soon as we return.

        return self._worker.submit(job).result()

    def use_buckets_from(self, index: int) -> None:
        self._smallest = index

    def synchronise(self) -> None:
        self._memory.synchronise()
        for graph in self._graphs.values():
            graph.staging_busy = False

    def run(self, graph: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        state = self._graphs.get(graph) or self._open(graph)
        inputs = {name: inputs[name] for name in state.signature.inputs}
        bucket = state.bucket_for(inputs, self._smallest)
        if state.staging_busy:  # The last call's copy may still be reading it.
            self.synchronise()
        direct = {}
        for name, array in inputs.items():
            if name in bucket.staged and isinstance(array, np.ndarray):
                bucket.staged[name][: len(array)] = array
                bucket.staged[name][len(array) :] = 0
            else:
                direct[name] = array
        if len(direct) < len(inputs):
            self._memory.write(state.input_arena.pointer, state.staging[: bucket.staged_bytes])
            state.staging_busy = True
        for name, array in direct.items():
            target = bucket.inputs[name]
            self._memory.write(target.pointer, array)
            if target.nbytes > array.nbytes:
                self.device.zero(target.pointer + array.nbytes, target.nbytes - array.nbytes)
        bucket.launch()

        # A CUDA graph always writes to the same addresses, so the caller gets a copy.
        copy = self._copy([state.output_arena[: bucket.output_bytes]])
        shift = copy.pointer - state.output_arena.pointer
        return {name: DeviceArray(x.pointer + shift, x.shape, x.dtype, copy) for name, x in bucket.outputs.items()}

    def upload(self, array: Array) -> Array:
        if isinstance(array, DeviceArray):
            if array.producer is not None:
                self.device.synchronise(array.producer)
            return array
        return array if array.nbytes > PREFETCH_BYTES else self._copy([array])

    def fetch(self, array: Array) -> np.ndarray:
        if isinstance(array, np.ndarray):
            return array
        if array.nbytes > len(self._readback):
            self._readback = self._memory.pinned(2 * array.nbytes)
        self.device.copy(self._readback.ctypes.data, array.pointer, array.nbytes)
        self.synchronise()
        return self._readback[: array.nbytes].view(array.dtype).reshape(array.shape).copy()

    def pin(self, array: np.ndarray) -> np.ndarray:
        pinned = self._memory.pinned(array.nbytes).view(array.dtype).reshape(array.shape)
        pinned[...] = array
        return pinned

    def join(self, arrays: Sequence[Array]) -> Array:
        return arrays[0] if len(arrays) == 1 else self._copy(arrays)

    def _copy(self, arrays: Sequence[Array]) -> DeviceArray:
        """The arrays, end to end, in new device memory."""
        joined = self._memory.empty((sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)
        pointer = joined.pointer
        for array in arrays:
            self._memory.write(pointer, array)
            pointer += array.nbytes
        return joined

    def take(self, array: Array, rows: np.ndarray) -> Array:
        if isinstance(array, np.ndarray):
            return array[rows]
        runs = np.split(rows, np.flatnonzero(np.diff(rows) != 1) + 1)
        return self.join([array[int(run[0]) : int(run[-1]) + 1] for run in runs])

    def pad(self, array: Array, length: int) -> Array:
        return array  # `run` pads to the bucket, and every bucket is a length that the model takes.

    def device_bytes(self) -> int:
        return self.call(self.device.used_bytes)

    def _stop(self) -> None:
        for graph in self._graphs.values():
            graph.buckets.clear()
            graph.executor.close()
        self._graphs.clear()
        self._memory.close()

    def close(self) -> None:
        self._worker.submit(self._stop).result()
        self._worker.shutdown()
