"""One version of a library: its list of videos and its shortlist vectors in memory, and the rest read on demand."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from tbsg_runtime.core.windows import Window
from tbsg_runtime.library.records import Entry
from tbsg_runtime.library.shortlist import Vectors

if TYPE_CHECKING:
    import pyarrow as pa

ROWS_AT_ONCE = 256


class Catalogue:
    """A row is one window of one video, counted in the order that the table was read."""

    def __init__(self, table: Any, earlier: "Catalogue | None" = None) -> None:
        self.table, self.version = table, table.version
        self._loaded: tuple[list[int], list[Vectors]] = earlier._loaded if earlier else ([], [])
        columns = [*Entry._fields, *Window._fields, "window", "duration_s"]
        listed = table.search().select(columns).with_row_id(True).limit(None).to_arrow().to_pydict()
        self.row_ids: list[int] = listed["_rowid"]
        self.ids: list[str] = listed["id"]
        self.durations_s: list[float] = listed["duration_s"]
        self.windows = list(map(Window, *(listed[name] for name in Window._fields)))
        self.entries: dict[str, Entry] = {e.id: e for e in map(Entry, *(listed[name] for name in Entry._fields))}
        self.rows: dict[str, list[int]] = {}  # of each video, in order of time
        for row in sorted(range(len(self.ids)), key=listed["window"].__getitem__):
            self.rows.setdefault(self.ids[row], []).append(row)

    @property
    def vectors(self) -> list[Vectors]:
        """Of each tensor that is probed, in order of name. They are read on first use."""
        row_ids, vectors = self._loaded
        if row_ids is not self.row_ids:
            kept = len(row_ids) if row_ids == self.row_ids[: len(row_ids)] else 0  # Most commits only add rows.
            rows = range(kept, len(self.row_ids))
            pieces = [self._read(rows[first : first + ROWS_AT_ONCE]) for first in range(0, len(rows), ROWS_AT_ONCE)]
            vectors = list(map(Vectors.joined, zip(*[vectors] * bool(kept), *pieces, strict=True)))
            self._loaded = (self.row_ids, vectors)
        return vectors

    def _read(self, rows: Sequence[int]) -> list[Vectors]:
        from pyarrow.compute import list_element

        taken = self.take(rows, ["codes", "scales"])

        def tensor(index: int) -> Vectors:
            codes, scales = (list_element(column, index).combine_chunks() for column in taken.columns)
            return Vectors(codes.values.to_numpy(), scales.values.to_numpy(), scales.offsets.to_numpy())

        return list(map(tensor, range(len(taken["scales"][0]))))

    def take(self, rows: Sequence[int], columns: list[str]) -> "pa.Table":
        return self.table.take_row_ids([self.row_ids[row] for row in rows]).select(columns).to_arrow()
