"""What every backend offers, and the description of a graph that they all work from."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Literal

import numpy as np

from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.core.arrays import Array, DeviceArray
from tbsg_runtime.io.storage import Frozen

Precision = Literal["fp32", "fp16", "int8"]
# How a precision is written. An encoder's INT8 has a form for CPUs beside the one that TensorRT takes.
Form = Literal[Precision, "int8-cpu"]
PICTURE_GRAPHS = ("image", "detector")
ON_DEMAND = (*PICTURE_GRAPHS, "words")  # graphs that are loaded when first run, since a search never runs them


def precision_of(form: Form) -> Precision:
    return "int8" if form == "int8-cpu" else form


class TensorSpec(Frozen):
    dtype: str
    shape: tuple[int | str, ...]  # an input's first axis is named, and no other is

    def at(self, bucket: Mapping[str, int]) -> tuple[int, ...]:
        return tuple(bucket[size] if isinstance(size, str) else size for size in self.shape)


class Signature(Frozen):
    """A graph's tensors, and the sizes that they are padded to. Zeros appended to an input change no result."""

    inputs: dict[str, TensorSpec]
    outputs: dict[str, TensorSpec]
    buckets: tuple[dict[str, int], ...]  # each fixes every named axis; the last is the largest on all of them


class Backend(ABC):
    """Runs a bundle's graphs, by their names. This base class suits arrays on the host."""

    name: str
    precision: Precision
    signatures: Mapping[str, Signature]
    bucket_count = 1  # the most buckets that any graph has; 1 where nothing is padded

    @abstractmethod
    def run(self, graph: str, inputs: Mapping[str, Array]) -> dict[str, Array]:
        """Run a graph. The outputs may be padded, and belong to the caller: no later call changes them."""

    @property
    @abstractmethod
    def identity(self) -> str:
        """The hardware and library versions, on which results depend."""

    def limit(self, graph: str) -> Mapping[str, int]:
        """The most that one call should be given along each axis."""
        return self.signatures[graph].buckets[-1]

    def call[Result](self, work: Callable[[], Result]) -> Result:
        """Do `work`, which uses the other methods, and wait for it. Safe from any thread."""
        return work()

    def use_buckets_from(self, index: int) -> None:  # noqa: B027
        """Skip the smaller buckets, so that a small input can check or warm a large one."""

    def synchronise(self) -> None:  # noqa: B027
        """Wait for all that has been started."""

    def upload(self, array: Array) -> Array:
        """The array, where the graphs run."""
        if isinstance(array, DeviceArray):
            raise TbsgError(f"An input is on the GPU, but the {self.name} backend reads host memory. Copy it first.")
        return array

    def place(self, graph: str, name: str, array: Array) -> Array:
        """Start moving an input to its graph, which this call is going to run. Returns what to give it."""
        return self.upload(array)

    def staging(self, graph: str) -> Mapping[str, np.ndarray]:
        """Arrays in which to make a graph's inputs for its first run in this call, if that saves copying them."""
        return {}

    def fetch(self, array: Array) -> np.ndarray:
        return np.asarray(array)

    def pin(self, array: np.ndarray) -> np.ndarray:
        """A copy in the kind of host memory that uploads fastest."""
        return array

    def join(self, arrays: Sequence[Array]) -> Array:
        return arrays[0] if len(arrays) == 1 else np.concatenate([np.asarray(array) for array in arrays])

    def take(self, array: Array, rows: np.ndarray) -> Array:
        return np.asarray(array)[rows]

    def pad(self, array: Array, length: int) -> Array:
        """Append zero rows up to `length`."""
        if len(array) == length:
            return array
        return np.concatenate([np.asarray(array), np.zeros((length - len(array), *array.shape[1:]), array.dtype)])

    def device_bytes(self) -> int | None:
        """GPU memory in use above the bare context, if this backend runs on one."""
        return None

    def close(self) -> None:  # noqa: B027
        """Free sessions and memory."""
