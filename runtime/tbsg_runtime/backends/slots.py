"""The fixed addresses that CUDA graphs read and write, and how arrays get into and out of them.

Each tensor has one slot, of its largest bucket's size, and a graph's output shares the slot of the input that it feeds.
A result stays in its slot, and is moved out only if somebody still holds it when the slot is needed again.
Small inputs are gathered in a pinned mirror of their slots, and travel in one copy.
"""

import math
import weakref
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from operator import attrgetter

import numpy as np

from tbsg_runtime.backends.base import Signature
from tbsg_runtime.backends.memory import Memory
from tbsg_runtime.core.arrays import Array, Block, DeviceArray

ALIGNMENT = 256
STAGED_BYTES = 128 << 10  # an input's slot up to this size has a mirror
TABLE_AXES = ("labels", "objects", "relations")  # These are only gathered from, so their padding may hold anything.

Key = tuple[str, str]  # a graph, and one of its tensors


def _nothing() -> None:
    return None


@dataclass(eq=False, slots=True)
class Slot:
    memory: Block
    pointer: int
    size: int
    is_table: bool = False
    mirror: np.ndarray | None = None
    mirrored: object = None  # the array that was put in the mirror ahead of its graph's run
    sent: int = -1  # how many waits there had been when the mirror was last copied
    holds: Callable[[], Block | None] = _nothing  # whose bytes are here, by a weak reference
    filled: int = 0  # how many they are
    dirty: int = 0  # From here on, all bytes are zero.


def _source(signatures: Mapping[str, Signature], graph: str, name: str) -> Key:
    """The output that an input is usually given, or else the input itself."""
    feeder = {"video": "scene", "query": "text" if name == "text" else "video"}.get(graph, "")
    output = "embeddings" if feeder == "text" else name
    return (feeder, output) if feeder in signatures and output in signatures[feeder].outputs else (graph, name)


class Slots:
    """Call it only inside `on_gpu`."""

    def __init__(self, signatures: Mapping[str, Signature], memory: Memory) -> None:
        self._memory, self._pending = memory, set[Slot]()
        self._early: list[Slot] = []
        sizes, inputs = dict[Key, int](), {}
        for graph, signature in signatures.items():
            for name, spec in (signature.inputs | signature.outputs).items():
                key = _source(signatures, graph, name) if name in signature.inputs else (graph, name)
                size = math.prod(spec.at(signature.buckets[-1])) * np.dtype(spec.dtype).itemsize
                sizes[key] = max(sizes.get(key, 0), -(-size // ALIGNMENT) * ALIGNMENT)
                if name in signature.inputs:
                    inputs[key] = spec, spec.at(signature.buckets[-1])
        staged = [key for key in inputs if sizes[key] <= STAGED_BYTES]
        # The inputs of one video's graphs lie side by side, and so can share a copy.
        staged.sort(key=lambda key: (key[0] not in ("scene", "video"), key[1] in signatures[key[0]].outputs))
        arena, pinned = memory.allocate(sum(sizes.values())), memory.pinned(sum(sizes[key] for key in staged))
        memory.zero(arena.pointer, sum(sizes.values()))
        self._to_mirror, slots, offset = pinned.ctypes.data - arena.pointer, dict[Key, Slot](), 0
        for key in dict.fromkeys([*staged, *sizes]):
            slot = slots[key] = Slot(arena, arena.pointer + offset, sizes[key])
            if key in inputs:
                spec, shape = inputs[key]
                slot.is_table = spec.shape[0] in TABLE_AXES
                slot.mirror = np.ndarray(shape, spec.dtype, pinned.data, offset) if key in staged else None
            offset += slot.size
        self.inputs = {
            graph: {name: slots[_source(signatures, graph, name)] for name in signature.inputs}
            for graph, signature in signatures.items()
        }
        self.outputs = {
            graph: {name: slots[graph, name] for name in each.outputs} for graph, each in signatures.items()
        }

    def vacate(self, slot: Slot) -> None:
        """Before it is overwritten."""
        block, slot.holds, slot.mirrored = slot.holds(), _nothing, None
        if block is not None and block.pointer == slot.pointer:
            block.owner = moved = self._memory.allocate(slot.filled)
            self._memory.copy(moved.pointer, slot.pointer, slot.filled)
            block.pointer = moved.pointer

    def lend(self, slot: Slot, shape: tuple[int, ...], dtype: np.dtype, size: int) -> DeviceArray:
        """What has just been queued into a vacated slot, as an array that no later call changes."""
        block = Block(slot.pointer, slot.memory)
        slot.holds, slot.filled, slot.dirty = weakref.ref(block), size, max(slot.dirty, size)
        return DeviceArray(block, shape, dtype)

    def place(self, slot: Slot, array: np.ndarray) -> Array:
        """Start on an input before its graph runs. Returns what to give that graph."""
        if slot.mirror is not None and len(array) <= len(slot.mirror):
            self.fill(slot, array, 0)
            slot.mirrored = array
            self._early.append(slot)
        elif slot.mirror is None and array.nbytes <= slot.size:
            self.vacate(slot)
            self._memory.write(slot.pointer, array)
            return self.lend(slot, array.shape, array.dtype, array.nbytes)
        return array

    def fill(self, slot: Slot, array: Array, padded: int) -> None:
        """Make the slot's first `padded` bytes the array, then zeros or the padding that its own graph gave it."""
        mirror, held = slot.mirror, slot.holds()
        if isinstance(array, DeviceArray):
            is_here = held is array.block and not array.offset
            if not (is_here and (array.block.pointer == slot.pointer or array.nbytes == slot.filled)):
                self._copy_in(slot, array)
                if array.producer is None and not array.offset:  # The caller may change an array of its own.
                    slot.holds = weakref.ref(array.block)
        elif mirror is None:
            self._copy_in(slot, array)
        else:
            if array is not slot.mirrored:
                if held is not None:
                    self.vacate(slot)
                if slot.sent == self._memory.waits:  # The last copy may still be reading it.
                    self._memory.synchronise()
                count = len(array)
                mirror[:count] = array  # NumPy skips this where the array was made in the mirror.
                mirror[count:] = 0
                slot.mirrored, slot.dirty = None, array.nbytes
                self._pending.add(slot)
            return
        if slot.dirty > slot.filled < padded and not slot.is_table:
            self._memory.zero(slot.pointer + slot.filled, slot.dirty - slot.filled)
            slot.dirty = slot.filled

    def _copy_in(self, slot: Slot, array: Array) -> None:
        self.vacate(slot)
        self._pending.discard(slot)
        self._memory.write(slot.pointer, array)
        slot.filled, slot.dirty = array.nbytes, max(slot.dirty, array.nbytes)

    def send(self) -> None:
        """Queue a copy for each run of mirrors that have changed."""
        if not self._pending:
            return
        first = last = 0
        for slot in sorted(self._pending, key=attrgetter("pointer")):
            if slot.pointer != last:
                self._memory.copy(first, first + self._to_mirror, last - first)
                first = slot.pointer
            last, slot.sent = slot.pointer + slot.size, self._memory.waits
        self._memory.copy(first, first + self._to_mirror, last - first)
        self._pending.clear()

    def finish(self) -> None:
        """At the end of a call, after which the caller may change its arrays."""
        self.send()
        while self._early:
            self._early.pop().mirrored = None
