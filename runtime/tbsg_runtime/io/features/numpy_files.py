"""The arrays in .npy and .npz files."""

import io
import math
import threading
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from tbsg_runtime.base.errors import FileFault, parsing
from tbsg_runtime.io.features.stored import Stored, open_member, read_exactly, read_some

HEADER_BYTES = 4096  # NumPy would read a header of any length before it judged it. A matrix's takes 128.
# NumPy reads a header with `ast`, which before Python 3.12.2 fails if two threads are in it.
_PARSER = threading.Lock()


@contextmanager
def npy_arrays(path: Path) -> Iterator[dict[str, Stored]]:
    yield {"features": _stored(lambda: path.open("rb"), path.stat().st_size)}


@contextmanager
def npz_arrays(path: Path) -> Iterator[dict[str, Stored]]:
    size = path.stat().st_size
    with parsing():
        archive = zipfile.ZipFile(path)
    with archive:
        yield {
            member.filename.removesuffix(".npy"): _stored(
                partial(open_member, archive, member), min(member.compress_size, size)
            )
            for member in archive.infolist()
        }


def _stored(open_stream: Callable[[], IO[bytes]], disk_bytes: int) -> Stored:
    with open_stream() as stream:
        head = io.BytesIO(read_some(stream, HEADER_BYTES))
    with _PARSER, parsing():
        is_first = np.lib.format.read_magic(head) == (1, 0)
        read_header = np.lib.format.read_array_header_1_0 if is_first else np.lib.format.read_array_header_2_0
        shape, fortran_order, dtype = read_header(head)
    if min(shape, default=0) < 0:
        raise FileFault(f"its header claims shape {list(shape)}")

    def fetch() -> np.ndarray:
        with open_stream() as stream:
            data = read_exactly(stream, head.tell() + math.prod(shape) * dtype.itemsize)
        with parsing():
            values = np.frombuffer(data, dtype, offset=head.tell())  # This refuses objects, so nothing is unpickled.
            return values.reshape(shape, order="F" if fortran_order else "C")

    return Stored(shape, dtype, disk_bytes, fetch)
