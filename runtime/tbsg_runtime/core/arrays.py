"""Arrays that may live on the host or on a GPU."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from tbsg_runtime.base.errors import TbsgError


@dataclass(eq=False, slots=True, weakref_slot=True)
class Block:
    """GPU memory, which lives as long as this or its `owner`. A backend may move it."""

    pointer: int
    owner: object = None


@dataclass(eq=False, slots=True)
class DeviceArray:
    """A C-contiguous array in GPU memory."""

    block: Block
    shape: tuple[int, ...]
    dtype: np.dtype
    offset: int = 0
    producer: int | None = None  # the caller's stream, which must finish before the array is read

    @property
    def pointer(self) -> int:
        return self.block.pointer + self.offset

    def __len__(self) -> int:
        return self.shape[0]

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape[1:]) * self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def __getitem__(self, rows: slice) -> "DeviceArray":
        first, last, _ = rows.indices(self.shape[0])
        offset = self.offset + first * self.row_bytes if first else self.offset
        return DeviceArray(self.block, (last - first, *self.shape[1:]), self.dtype, offset, self.producer)


Array = np.ndarray | DeviceArray
EVERY_STREAM = -1  # for an array that names none, as torch's never do


def as_array(value: Any, dtype: type, name: object) -> Array:
    """Take numbers from the user. Host arrays are converted and checked; GPU arrays are used where they lie."""
    if isinstance(value, DeviceArray):
        return value
    if getattr(value, "requires_grad", False):  # Torch lends out no tensor that has a gradient.
        value = value.detach()
    if hasattr(value, "__cuda_array_interface__"):
        return _borrow(value, np.dtype(dtype), name)
    try:
        array = np.asarray(value)
    except (TypeError, ValueError) as error:
        raise TbsgError(f"{name} must be an array of numbers.") from error
    if array.dtype.kind not in "fiu":
        raise TbsgError(f"{name} must hold real numbers, not {array.dtype}.")
    if not (array.dtype == dtype and array.ndim and array.flags.c_contiguous):
        with np.errstate(over="ignore"):
            array = np.ascontiguousarray(array, dtype)
    if not all_finite(array):
        row = np.argwhere(~np.isfinite(array))[0, 0]
        raise TbsgError(f"{name} has NaN, infinity or a value too large for {array.dtype} in row {row}.")
    return array


def all_finite(array: np.ndarray) -> bool:
    if array.dtype == np.float16 and array.size:  # NumPy's float16 loops are not vectorised; its integer ones are.
        return bool(array.view(np.int16).max() < 0x7C00 and array.view(np.uint16).max() < 0xFC00)
    return math.isfinite(np.einsum("i->", array.ravel())) or bool(np.isfinite(array).all())  # A sum is quicker.


def _borrow(value: Any, dtype: np.dtype, name: object) -> DeviceArray:
    interface = value.__cuda_array_interface__
    shape = tuple(map(int, interface["shape"]))
    if np.dtype(interface["typestr"]) != dtype:
        raise TbsgError(f"{name} is on the GPU as {np.dtype(interface['typestr'])}. Convert it to {dtype} there first.")
    packed = [math.prod(shape[axis + 1 :]) * dtype.itemsize for axis in range(len(shape))]
    strides = interface.get("strides") or packed
    if any(size > 1 and found != wanted for size, found, wanted in zip(shape, strides, packed, strict=True)):
        raise TbsgError(f"{name} is on the GPU but not C-contiguous. Make a contiguous copy there first.")
    block = Block(int(interface["data"][0]), value)
    return DeviceArray(block, shape, dtype, producer=interface.get("stream") or EVERY_STREAM)


def unit_rows(rows: np.ndarray) -> np.ndarray:
    return rows / np.maximum(np.linalg.norm(rows, axis=-1, keepdims=True), 1e-12)


def ranges(first: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The concatenation of `arange(f, f + c)` over both arrays."""
    return np.arange(counts.sum()) + (first - (counts.cumsum() - counts)).repeat(counts)
