"""The tensors in files from `torch.save`, read with NumPy alone, since bundles are served without torch.

Such a file is a zip archive. Its `data.pkl` describes each tensor as a view of a block of bytes in `data/`. The
few names that such a description uses are answered with stand-ins.
"""

import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tbsg_runtime.base.errors import FileFault, parsing
from tbsg_runtime.io.features.stored import Stored, check_size, open_member, read_exactly
from tbsg_runtime.io.pickles import unpickle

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


REBUILD = ("torch._utils", "_rebuild_tensor_v2")
TORCH_STAND_INS = {
    **{("torch", name): name for name in STORAGES},
    REBUILD: lambda *parts: _Tensor(*parts[:4]),
    ("torch._utils", "_rebuild_parameter"): lambda tensor, *_: tensor,
    ("collections", "OrderedDict"): OrderedDict,
}


@contextmanager
def arrays(path: Path) -> Iterator[dict[str, Stored]]:
    size = path.stat().st_size
    if not zipfile.is_zipfile(path):
        raise FileFault(
            "it is cut short, or is not in the zip format that torch.save has written since PyTorch 1.6. Save it again"
        )
    with parsing():
        archive = zipfile.ZipFile(path)
    with archive:
        members = {member.filename.partition("/")[2]: member for member in archive.infolist()}

        def member(name: str) -> zipfile.ZipInfo:
            if name not in members:
                raise FileFault(f"'{name}' is missing")
            return members[name]

        def read(name: str, most: int) -> bytes:
            with parsing(), open_member(archive, member(name)) as stream:
                return stream.read(most)

        saved = _unpickle(read("data.pkl", MAX_DESCRIPTION_BYTES + 1))
        order = ">" if "byteorder" in members and read("byteorder", 8) == b"big" else "<"
        named = saved.items() if isinstance(saved, dict) else [("features", saved)]
        tensors = {name: _checked(each) for name, each in named if isinstance(name, str) and isinstance(each, _Tensor)}
        yield {
            name: _stored(tensor, order, archive, member(f"data/{tensor.storage[1]}"), size)
            for name, tensor in tensors.items()
        }


def widened(bfloat16: np.ndarray) -> np.ndarray:
    return (bfloat16.astype(np.uint32) << 16).view(np.float32)


def _unpickle(data: bytes) -> Any:
    if len(data) > MAX_DESCRIPTION_BYTES:
        raise FileFault(f"it holds over {MAX_DESCRIPTION_BYTES >> 20} MB that is not tensors. Save the rows as one")
    refusal = "which is not loaded. Save a plain tensor, or a dict of them"
    return unpickle(data, TORCH_STAND_INS, refusal, persistent_load=lambda saved: (saved[1], saved[2]))


def _checked(tensor: _Tensor) -> _Tensor:
    match tensor:
        case _Tensor((str(kind), str()), offset, tuple(shape), tuple(strides)) if kind in STORAGES:
            is_whole = all(type(value) is int and 0 <= value < 2**48 for value in (offset, *shape, *strides))
            if is_whole and len(shape) == len(strides):
                return tensor
    raise FileFault("its description of the tensors is damaged")


def _stored(tensor: _Tensor, order: str, archive: zipfile.ZipFile, member: zipfile.ZipInfo, file_bytes: int) -> Stored:
    kind, shape, strides = tensor.storage[0], tensor.shape, tensor.strides
    dtype, disk_bytes = np.dtype(order + STORAGES[kind]), min(member.compress_size, file_bytes)

    def fetch() -> np.ndarray:
        count = tensor.offset + 1 + sum((size - 1) * stride for size, stride in zip(shape, strides, strict=True))
        check_size((count,), dtype, disk_bytes)
        with parsing(), open_member(archive, member) as stream:
            data = read_exactly(stream, count * dtype.itemsize)
            view: np.ndarray = np.ndarray(
                shape, dtype, data, tensor.offset * dtype.itemsize, [stride * dtype.itemsize for stride in strides]
            )
        return widened(view) if kind == BFLOAT16 else view

    return Stored(shape, np.dtype(np.float32) if kind == BFLOAT16 else dtype, disk_bytes, fetch)
