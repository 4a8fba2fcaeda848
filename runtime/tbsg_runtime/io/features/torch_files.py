"""The tensors in files from `torch.save`, read with NumPy alone, since bundles are served without torch.

Such a file is a zip archive. Its `data.pkl` describes each tensor as a view of a block of bytes in `data/`. The
unpickler here imports nothing: the few names that such a description uses are answered with stand-ins.
"""

import io
import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tbsg_runtime.io.features.stored import Stored, check_size, open_member, read_exactly
from tbsg_runtime.io.pickle_check import check_pickle

MAX_DESCRIPTION_BYTES = 4 << 20  # A tensor takes about 150.
BFLOAT16 = "BFloat16Storage"  # NumPy has no such type. It is the upper half of a float32.
STORAGES = {
    "HalfStorage": "f2",
    "FloatStorage": "f4",
    "DoubleStorage": "f8",
    BFLOAT16: "u2",
    "BoolStorage": "?",
    "ByteStorage": "u1",
    "CharStorage": "i1",
    "ShortStorage": "i2",
    "IntStorage": "i4",
    "LongStorage": "i8",
}


class _Tensor(NamedTuple):
    storage: tuple[str, str]  # its type, and its name in data/
    offset: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        match module, name:
            case "torch", _ if name in STORAGES:
                return name
            case "torch._utils", "_rebuild_tensor_v2":
                return lambda storage, offset, shape, strides, *_: _Tensor(storage, offset, shape, strides)
            case "torch._utils", "_rebuild_parameter":
                return lambda tensor, *_: tensor
            case "collections", "OrderedDict":
                return OrderedDict
        raise ValueError(f"it asks for {module}.{name}, which is not loaded. Save a plain tensor, or a dict of them")

    def persistent_load(self, saved: Any) -> tuple[str, str]:
        _, kind, key, *_ = saved
        return kind, key


@contextmanager
def arrays(path: Path) -> Iterator[dict[str, Stored]]:
    size = path.stat().st_size
    if not zipfile.is_zipfile(path):
        raise ValueError(
            "it is cut short, or is not in the zip format that torch.save has written since PyTorch 1.6. Save it again"
        )
    with zipfile.ZipFile(path) as archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}

        def read(name: str, most: int) -> bytes:
            with open_member(archive, members[name]) as stream:
                return stream.read(most)

        saved = _unpickle(read("data.pkl", MAX_DESCRIPTION_BYTES + 1))
        order = ">" if "byteorder" in members and read("byteorder", 8) == b"big" else "<"
        named = saved.items() if isinstance(saved, dict) else [("features", saved)]
        yield {
            name: _stored(tensor, order, archive, members[f"data/{tensor.storage[1]}"], size)
            for name, tensor in named
            if isinstance(name, str) and isinstance(tensor, _Tensor)
        }


def _unpickle(data: bytes) -> Any:
    if len(data) > MAX_DESCRIPTION_BYTES:
        raise ValueError(f"it holds over {MAX_DESCRIPTION_BYTES >> 20} MB that is not tensors. Save the rows as one")
    check_pickle(data)
    return _Unpickler(io.BytesIO(data)).load()


def _stored(tensor: _Tensor, order: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo, file_bytes: int) -> Stored:
    kind, shape, strides = tensor.storage[0], tuple(tensor.shape), tuple(tensor.strides)
    if not all(isinstance(value, int) and value >= 0 for value in (tensor.offset, *shape, *strides)):
        raise ValueError("its description of the tensors is damaged")
    dtype, disk_bytes = np.dtype(order + STORAGES[kind]), min(member.compress_size, file_bytes)

    def fetch() -> np.ndarray:
        count = tensor.offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        check_size((count,), dtype, disk_bytes)
        with open_member(archive, member) as stream:
            data = read_exactly(stream, count * dtype.itemsize)
        view: np.ndarray = np.ndarray(
            shape, dtype, data, tensor.offset * dtype.itemsize, [stride * dtype.itemsize for stride in strides]
        )
        return (view.astype(np.uint32) << 16).view(np.float32) if kind == BFLOAT16 else view

    return Stored(shape, np.dtype(np.float32) if kind == BFLOAT16 else dtype, disk_bytes, fetch)
