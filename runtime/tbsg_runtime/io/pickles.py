"""The one way that a pickle is loaded. It imports nothing, and cannot claim more memory than it holds."""

import io
import mmap
import pickle
import pickletools
from collections.abc import Callable, Mapping
from typing import Any

from tbsg_runtime.base.errors import FileFault, parsing

Names = Mapping[tuple[str, str], Any]  # what stands for each module and name that a pickle may ask for


def unpickle(
    data: bytes | io.BytesIO | mmap.mmap,
    names: Names,
    refusal: str,
    persistent_load: Callable[[Any], Any] | None = None,
) -> Any:
    """`refusal` ends the message about any other name. The stand-ins are called with whatever the file holds.

    A stream is read from where it stands, and left after the pickle.
    """

    class Unpickler(pickle.Unpickler):
        def find_class(self, module: str, name: str) -> Any:
            key = module.replace("numpy.core", "numpy._core").replace("__builtin__", "builtins"), name
            if key not in names:
                raise FileFault(f"it asks for {key[0]}.{name}, {refusal}")
            return names[key]

        def persistent_load(self, saved: Any) -> Any:
            if persistent_load is None:
                raise FileFault("it refers to data outside itself")
            return persistent_load(saved)

    stream: Any = io.BytesIO(data) if isinstance(data, bytes) else data
    start, size = stream.tell(), len(data.getvalue() if isinstance(data, io.BytesIO) else data)
    with parsing():  # `pickle` allocates whatever a memo index asks for. `genops` itself checks each length.
        for opcode, value, position in pickletools.genops(stream):
            if opcode.name in ("PUT", "LONG_BINPUT", "FRAME") and int(value or 0) > size:
                raise FileFault(f"it is damaged at byte {position}")
        stream.seek(start)
        return Unpickler(stream).load()
