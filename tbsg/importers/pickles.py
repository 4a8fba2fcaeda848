"""Pickles of containers, arrays and tensors. They cannot run code, or claim more memory than they hold."""

import io
import math
import mmap
import pickle
import struct
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from tbsg_runtime.base.errors import FileFault, parsing
from tbsg_runtime.io.features.torch_files import BFLOAT16, REBUILD, STORAGES, TORCH_STAND_INS, widened
from tbsg_runtime.io.pickles import unpickle

REFUSAL = "which is not on the list of safe types"
TORCH_MAGIC = 0x1950A86A20F9469CFC6C
Storage = tuple[str, bytes]  # with torch's name for its type


def load_torch(path: Path) -> Any:
    if not zipfile.is_zipfile(path):
        return _unzipped_torch(path.read_bytes())
    import torch

    with parsing():
        try:
            return torch.load(path, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise FileFault(
                "it holds something other than tensors, numbers and containers, which is not loaded"
            ) from error


def _unzipped_torch(data: bytes) -> Any:
    """A file of PyTorch before 1.6, or the numbers of a pickled tensor. Torch loads these only if they may run code.

    Three pickles of its header, one of its object and one of its storages' keys are followed by those storages.
    """
    stream, kinds, storages = io.BytesIO(data), dict[str, str](), dict[str, Storage]()
    if unpickle(stream, {}, REFUSAL) != TORCH_MAGIC:
        raise FileFault("it is cut short, or was not written by torch.save")
    for _ in range(2):
        unpickle(stream, {}, REFUSAL)
    start, without_tensors = stream.tell(), _STAND_INS | {REBUILD: lambda *_: None}
    unpickle(stream, without_tensors, REFUSAL, lambda saved: kinds.update({saved[2]: saved[1]}))
    with parsing():
        for key in unpickle(stream, {}, REFUSAL):
            dtype = np.dtype(STORAGES[kind := kinds[key]])
            size = struct.unpack("<Q", stream.read(8))[0] * dtype.itemsize
            if len(numbers := stream.read(size)) < size:
                raise FileFault("it is cut short")
            if kind == BFLOAT16:
                kind, numbers = "FloatStorage", widened(np.frombuffer(numbers, dtype)).tobytes()
            storages[key] = kind, numbers
    stream.seek(start)
    return unpickle(stream, _STAND_INS, REFUSAL, lambda saved: storages[saved[2]])


def _tensor(storage: Storage, offset: int, shape: tuple[int, ...], strides: tuple[int, ...], *_: object) -> np.ndarray:
    """NumPy checks that it lies inside the bytes, unless there are none."""
    dtype, numbers = np.dtype(STORAGES[storage[0]]), storage[1]
    if not isinstance(numbers, bytes) or not (numbers or 0 in shape):
        raise FileFault("its description of a tensor is damaged")
    steps = [int(stride) * dtype.itemsize for stride in strides]
    return np.ndarray(shape, dtype, numbers, int(offset) * dtype.itemsize, steps)


class _Dtype:
    """NumPy trusts a pickled type's flags and an array's shape, and can crash on wrong ones. So it sees neither."""

    def __init__(self, name: str, *_: object) -> None:
        self.checked = np.dtype(name)
        if self.checked.kind not in "biufSU":
            raise FileFault(f"it holds an array of {self.checked}, and only numbers and text are loaded")

    def __setstate__(self, state: tuple[Any, ...]) -> None:
        self.checked = self.checked.newbyteorder(state[1])


def _array(data: bytes, dtype: _Dtype, shape: tuple[int, ...], order: Any, axes: Any = None) -> np.ndarray:
    if math.prod(map(int, shape)) * dtype.checked.itemsize != len(data):
        raise FileFault(f"an array claims shape {shape}, and holds {len(data):,} bytes")
    flat = np.frombuffer(data, dtype.checked)
    return flat.reshape(shape, order=order) if axes is None else flat.reshape(shape).transpose(axes)


class _Array(np.ndarray):
    def __setstate__(self, state: Any) -> None:
        *_, shape, dtype, is_fortran, data = state
        array = _array(data, dtype, shape, "C")
        checked: Any = (1, array.shape, array.dtype, bool(is_fortran), data)
        super().__setstate__(checked)


_STAND_INS: dict[tuple[str, str], Any] = {
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): None,  # only ever named, as the class to rebuild
    ("numpy._core.multiarray", "_reconstruct"): lambda *_: _Array(0),
    ("numpy._core.multiarray", "scalar"): lambda dtype, data: _array(data, dtype, (), "C").item(),
    ("numpy._core.numeric", "_frombuffer"): lambda *parts: _array(*parts).view(_Array),
    ("builtins", "bytes"): lambda: b"",  # as protocol 2 writes an empty array's data
    **TORCH_STAND_INS,
    REBUILD: _tensor,
    ("builtins", "set"): set,
    ("builtins", "frozenset"): frozenset,
    ("_codecs", "encode"): lambda text, _: text.encode("latin-1"),  # as protocol 2 writes bytes
}


def load_pickle(path: Path) -> Any:
    if not path.stat().st_size:
        raise FileFault("it is empty")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        return unpickle(mapped, _STAND_INS | {("torch.storage", "_load_from_bytes"): _unzipped_torch}, REFUSAL)
