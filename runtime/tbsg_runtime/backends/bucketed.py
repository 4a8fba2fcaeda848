"""A GPU backend: buckets, each with a CUDA graph over fixed slots. CUDA and TensorRT differ only in the `Executor`."""

from collections.abc import Callable, Mapping, Sequence
from operator import le
from threading import get_ident
from typing import NamedTuple, Protocol

import numpy as np

from tbsg_runtime.backends.base import ON_DEMAND, Backend, Precision, Signature
from tbsg_runtime.backends.cuda_device import CudaDevice
from tbsg_runtime.backends.memory import Memory
from tbsg_runtime.backends.slots import Slot, Slots
from tbsg_runtime.backends.worker import on_gpu
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.core.arrays import Array, Block, DeviceArray

READBACK_BYTES = 256 << 10  # at first


class Executor(Protocol):
    """One graph, with its weights loaded once."""

    library: str

    def bind(self, bucket: int, tensors: Mapping[str, DeviceArray]) -> Callable[[], None]:
        """Fix a bucket's shapes and addresses. Returns a function by which this thread queues one run."""

    def close(self) -> None:
        """Free the weights and the captured graphs."""


class _Bucket(NamedTuple):
    room: list[int]  # along each of the graph's axes
    tensors: dict[str, DeviceArray]
    inputs: list[tuple[str, Slot, int]]  # with their sizes in bytes
    outputs: list[tuple[str, Slot, tuple[int, ...], np.dtype, int]]


class _Graph:
    """All that a run needs, worked out beforehand."""

    def __init__(
        self, signature: Signature, inputs: dict[str, Slot], outputs: dict[str, Slot], executor: Executor
    ) -> None:
        self.executor, self.launches = executor, dict[tuple[int, int], Callable[[], None]]()  # by thread and bucket
        axes = {str(spec.shape[0]): name for name, spec in signature.inputs.items()}
        self.measured, self.buckets = list(axes.values()), list[_Bucket]()
        for sizes in signature.buckets:
            tensors = {
                name: DeviceArray(Block((inputs | outputs)[name].pointer), spec.at(sizes), np.dtype(spec.dtype))
                for name, spec in (signature.inputs | signature.outputs).items()
            }
            given = [(name, slot, tensors[name].nbytes) for name, slot in inputs.items()]
            made = [(name, outputs[name], x.shape, x.dtype, x.nbytes) for name, x in tensors.items() if name in outputs]
            self.buckets.append(_Bucket([sizes[axis] for axis in axes], tensors, given, made))

    def bucket_for(self, inputs: Mapping[str, Array], smallest: int) -> int:
        """The first bucket, from `smallest` on, that holds the inputs."""
        needed = [inputs[name].shape[0] for name in self.measured]
        for index in range(min(smallest, len(self.buckets) - 1), len(self.buckets)):
            if all(map(le, needed, self.buckets[index].room)):
                return index
        raise ValueError(f"No bucket holds {dict(zip(self.measured, needed, strict=True))}.")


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

        def start() -> None:
            self.device = open_device()
            self._memory = Memory(self.device)
            self._graphs: dict[str, _Graph] = {}
            try:
                self._slots, self._readback = Slots(signatures, self._memory), self._memory.pinned(READBACK_BYTES)
                self._readback_at = self._readback.ctypes.data
                self._mirrors = {
                    graph: {name: slot.mirror for name, slot in slots.items() if slot.mirror is not None}
                    for graph, slots in self._slots.inputs.items()
                }
                for graph in signatures:
                    if graph not in ON_DEMAND:
                        self._open(graph)
            except BaseException:
                self._stop()  # The next backend to be tried needs the memory.
                raise

        on_gpu(start)

    def _open(self, graph: str) -> _Graph:
        slots = self._slots.inputs[graph], self._slots.outputs[graph]
        self._graphs[graph] = _Graph(self.signatures[graph], *slots, self._load(graph, self.device))
        return self._graphs[graph]

    @property
    def identity(self) -> str:
        return f"{self._graphs['video'].executor.library} on {self.device.name}, driver {self.device.driver}"

    def call[Result](self, work: Callable[[], Result]) -> Result:
        def job() -> Result:
            if not self._graphs:  # Another thread closed it while this call waited.
                raise TbsgError("This retriever is closed.")
            self._memory.free_collected()
            try:
                return work()
            finally:
                self._slots.finish()
                self._memory.synchronise()  # The caller may change its arrays as soon as we return.

        return on_gpu(job, self.device.is_only_one)

    def use_buckets_from(self, index: int) -> None:
        self._smallest = index

    def synchronise(self) -> None:
        self._memory.synchronise()

    def run(self, graph: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        state, slots = self._graphs.get(graph) or self._open(graph), self._slots
        index = state.bucket_for(inputs, self._smallest)
        bucket = state.buckets[index]
        for name, slot, size in bucket.inputs:
            slots.fill(slot, inputs[name], size)
        slots.send()
        for output in bucket.outputs:
            slots.vacate(output[1])
        try:
            if (key := (get_ident(), index)) not in state.launches:
                self._memory.synchronise()
                state.launches[key] = state.executor.bind(index, bucket.tensors)
            self._memory.is_busy = True
            state.launches[key]()
        finally:  # Even a run that fails may have written there.
            outputs: dict[str, Array] = {
                name: slots.lend(slot, shape, dtype, size) for name, slot, shape, dtype, size in bucket.outputs
            }
        return outputs

    def upload(self, array: Array) -> Array:
        if not isinstance(array, DeviceArray):
            return self._copy([array])
        if array.producer is not None:
            self.device.synchronise(array.producer)
        return array

    def place(self, graph: str, name: str, array: Array) -> Array:
        if isinstance(array, DeviceArray):
            return self.upload(array)
        slot = self._slots.inputs[graph].get(name)
        return self._slots.place(slot, array) if slot else array

    def staging(self, graph: str) -> Mapping[str, np.ndarray]:
        return self._mirrors[graph]

    def fetch(self, array: Array) -> np.ndarray:
        if isinstance(array, np.ndarray):
            return array
        if (size := array.nbytes) > len(self._readback):
            self._readback = self._memory.pinned(2 * size)
            self._readback_at = self._readback.ctypes.data
        self._memory.copy(self._readback_at, array.pointer, size)
        self._memory.synchronise()
        return np.ndarray(array.shape, array.dtype, self._readback.data).copy()

    def pin(self, array: np.ndarray) -> np.ndarray:
        pinned = self._memory.pinned(array.nbytes).view(array.dtype).reshape(array.shape)
        pinned[...] = array
        return pinned

    def join(self, arrays: Sequence[Array]) -> Array:
        return arrays[0] if len(arrays) == 1 else self._copy(arrays)

    def _copy(self, arrays: Sequence[Array]) -> DeviceArray:
        """The arrays, end to end, in new device memory."""
        block = self._memory.allocate(sum(array.nbytes for array in arrays))
        pointer = block.pointer
        for array in arrays:
            self._memory.write(pointer, array)
            pointer += array.nbytes
        return DeviceArray(block, (sum(map(len, arrays)), *arrays[0].shape[1:]), arrays[0].dtype)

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
            graph.launches.clear()
            graph.executor.close()
        self._graphs.clear()
        for holder in ("_slots", "_mirrors"):
            vars(self).pop(holder, None)
        self._memory.close()

    def close(self) -> None:
        on_gpu(self._stop)
