"""Pickles of containers, arrays and tensors. They cannot run code, or claim more memory than they hold."""

import io
import math
import mmap
import pickle
from collections import OrderedDict
from pathlib import Path
from typing import Any

import numpy as np

from tbsg_runtime.base.errors import FileFault, parsing
from tbsg_runtime.io.pickles import unpickle


def load_torch(file: Any) -> Any:
    import torch

    with parsing():
        try:
            return torch.load(file, map_location="cpu", weights_only=True)
        except pickle.UnpicklingError as error:
            raise FileFault(
                "it holds something other than tensors, numbers and containers, which is not loaded"
            ) from error


def _tensor(*parts: Any) -> Any:
    import torch

    return torch._utils._rebuild_tensor_v2(*parts)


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


_STAND_INS = {
    ("numpy", "dtype"): _Dtype,
    ("numpy", "ndarray"): None,  # only ever named, as the class to rebuild
    ("numpy._core.multiarray", "_reconstruct"): lambda *_: _Array(0),
    ("numpy._core.multiarray", "scalar"): lambda dtype, data: _array(data, dtype, (), "C").item(),
    ("numpy._core.numeric", "_frombuffer"): lambda *parts: _array(*parts).view(_Array),
    ("builtins", "bytes"): lambda: b"",  # as protocol 2 writes an empty array's data
    ("torch.storage", "_load_from_bytes"): lambda data: load_torch(io.BytesIO(data)),  # Its own unpickles freely.
    ("torch._utils", "_rebuild_tensor_v2"): _tensor,
    ("collections", "OrderedDict"): OrderedDict,
    ("builtins", "set"): set,
    ("builtins", "frozenset"): frozenset,
    ("_codecs", "encode"): lambda text, _: text.encode("latin-1"),  # as protocol 2 writes bytes
}


def load_pickle(path: Path) -> Any:
    if not path.stat().st_size:
        raise FileFault("it is empty")
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as mapped:
        return unpickle(mapped, _STAND_INS, "which is not on the list of safe types")
