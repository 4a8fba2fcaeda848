"""An array that is still on disk. Its header is judged before any memory is spent on it."""

import math
import zipfile
from collections.abc import Callable
from dataclasses import dataclass
from typing import IO

import numpy as np

from tbsg_runtime.base.errors import FileFault, parsing
from tbsg_runtime.base.limits import MAX_FEATURE_BYTES

SMALL_BYTES = 64 << 20  # up to this size, an array may be compressed to any degree
MAX_EXPANSION = 100  # real features compress to about a half


@dataclass(frozen=True)
class Stored:
    shape: tuple[int, ...]
    dtype: np.dtype
    disk_bytes: int
    fetch: Callable[[], np.ndarray]

    def read(self) -> np.ndarray:
        check_size(self.shape, self.dtype, self.disk_bytes)
        return self.fetch()


def check_size(shape: tuple[int, ...], dtype: np.dtype, disk_bytes: int) -> None:
    size = math.prod(shape) * max(dtype.itemsize, 4)  # Rows become float32.
    if size > max(SMALL_BYTES, MAX_EXPANSION * disk_bytes):
        raise FileFault(
            f"its header claims shape {list(shape)}, which is far more than the file holds ({disk_bytes:,} bytes)"
        )
    if size > MAX_FEATURE_BYTES:
        raise FileFault(f"shape {list(shape)} is past the limit of {MAX_FEATURE_BYTES >> 30} GB. Split the video")


def open_member(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> IO[bytes]:
    """Of the zip methods, only these two let Python stop unpacking after the bytes that were asked for."""
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise FileFault("it was packed again with a method that NumPy and PyTorch do not use. Save it with them")
    with parsing():
        return archive.open(member)


def read_some(stream: IO[bytes], size: int) -> bytes:
    with parsing():  # It may be unpacking a member of a zip file.
        return stream.read(size)


def read_exactly(stream: IO[bytes], size: int) -> bytearray:
    """In pieces, so that memory is taken only for bytes that are really there."""
    data = bytearray()
    while len(data) < size and (piece := read_some(stream, min(size - len(data), 1 << 22))):
        data += piece
    if len(data) < size:
        raise FileFault("its header claims more than the file holds, so it was cut short. Copy or extract it again")
    return data
