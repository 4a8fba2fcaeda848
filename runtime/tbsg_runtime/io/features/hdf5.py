"""The arrays in HDF5 files. Nothing outside the named file is ever read."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from tbsg_runtime.base.errors import FileFault, naming, parsing
from tbsg_runtime.io.features.stored import Stored, check_size

SUFFIXES = (".h5", ".hdf5")


def members(path: Path) -> list[str]:
    """The names at the top of a file that holds many videos."""
    with naming(path, "HDF5 features"), _open(path) as file:
        return [name for name in _names(file) if isinstance(name, str)]


@contextmanager
def arrays(path: Path, member: str | None = None) -> Iterator[dict[str, Stored]]:
    """The datasets of a file, or of one member, which is a dataset or a group of them."""
    import h5py

    with _open(path) as file:
        if member is None and len(names := _names(file)) == 1:
            (member,) = names
        top = file if member is None else _child(file, member)
        nodes = {name: _child(top, name) for name in _names(top)} if isinstance(top, h5py.Group) else {member: top}
        size = path.stat().st_size
        yield {str(name): _stored(node, size) for name, node in nodes.items() if isinstance(node, h5py.Dataset)}


def _open(path: Path) -> Any:
    import h5py

    path.open("rb").close()  # for the system's own short message, where h5py would give a page
    with parsing():
        return h5py.File(path, "r")


def _names(group: Any) -> list[Any]:
    with parsing():
        return list(group)


def _child(group: Any, name: str) -> Any:
    import h5py

    with parsing():
        link = group.get(name, getlink=True)
    if not isinstance(link, h5py.HardLink):  # A soft link can lead through an external one.
        raise FileFault(f"'{name}' is a link, and links are not followed. Store the array itself under that name")
    with parsing():
        return group[name]


def _stored(dataset: Any, file_bytes: int) -> Stored:
    with parsing():  # h5py reads the file for each of these.
        name, shape, dtype, chunks = dataset.name, dataset.shape or (), dataset.dtype, dataset.chunks
        is_elsewhere, stored_bytes = dataset.is_virtual or dataset.external, dataset.id.get_storage_size()
    if is_elsewhere:
        raise FileFault(f"'{name}' keeps its data in other files, which are not read. Store it in this one")
    disk_bytes = min(stored_bytes, file_bytes)

    def fetch() -> np.ndarray:
        import h5py

        if chunks:  # One chunk is unpacked whole, and may be larger than its dataset.
            check_size(chunks, dtype, disk_bytes)
            with parsing():
                across = [-(-size // chunk) for size, chunk in zip(shape, chunks, strict=True)]
                written = dataset.id.get_num_chunks() >= np.prod(across)
        else:
            with parsing():
                written = dataset.id.get_space_status() == h5py.h5d.SPACE_STATUS_ALLOCATED
        if not written:  # HDF5 would fill the gaps with zeros.
            raise FileFault(f"'{name}' was created but not written in full. Extract it again")
        with parsing():
            return np.asarray(dataset[()])

    return Stored(shape, dtype, disk_bytes, fetch)
