"""`pickle` allocates whatever a length or a memo index asks for, so those are checked before anything is loaded."""

import pickletools
from typing import Any


def check_pickle(data: Any) -> None:
    """`data` is bytes or a mapped file. `genops` itself checks each length against it."""
    for opcode, value, position in pickletools.genops(data):
        if opcode.name in ("PUT", "LONG_BINPUT", "FRAME") and int(value or 0) > len(data):
            raise ValueError(f"it is damaged at byte {position}")
