"""One version of a library: its list of videos and what the shortlist scans in memory, and the rest read on demand."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from itertools import pairwise
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from tbsg_runtime.base.threads import spread
from tbsg_runtime.bundles.bundle import Bundle
from tbsg_runtime.core.windows import Window
from tbsg_runtime.io.features import FeatureFile
from tbsg_runtime.library.keys import Keys
from tbsg_runtime.library.records import CODES, ROWS_PER_PIECE, UNITS, Entry, Footage, Layout, StoreError, column
from tbsg_runtime.scene.graph import SceneGraph

if TYPE_CHECKING:
    from tbsg_runtime.library.row_codes import RowCodes
    from tbsg_runtime.library.store import Store

FEATURE_ROWS_PER_BLOCK = 1 << 15
REMOTE_REFRESH_S = 1.0  # Asking an object store for news takes longer than a search.
Value = TypeVar("Value")


class Pieces:
    """One version of the table of rows, or of graphs."""

    def __init__(self, store: "Store", name: str) -> None:
        self._store, self._table = store, store.table(name)
        listed = store.select(self._table, ["content", "piece"])
        self._row_ids: dict[str, list[int]] = {}
        for content, _, row_id in sorted(zip(listed["content"], listed["piece"], listed["_rowid"], strict=True)):
            self._row_ids.setdefault(content, []).append(row_id)

    def read(self, wanted: Sequence[tuple[str, slice]]) -> list[list[Any]]:
        """Runs of pieces, each of one content, in one call."""
        if any(content not in self._row_ids for content, _ in wanted):
            raise StoreError(f"The library {self._store.location} could not be read: part of a video is missing.")
        runs = [self._row_ids[content][pieces] for content, pieces in wanted]
        found = iter(self._store.take(self._table, [row_id for run in runs for row_id in run], ["data"]))
        return [[next(found)["data"] for _ in run] for run in runs]


class Archive:
    """What does not depend on the model: the rows and the scene graph of each content."""

    def __init__(self, store: "Store") -> None:
        self._store = store

    @cached_property
    def _rows(self) -> Pieces:
        return Pieces(self._store, "rows")

    @cached_property
    def _graphs(self) -> Pieces:
        return Pieces(self._store, "graphs")

    def rows(self, wanted: Sequence[tuple[Footage, int, int]]) -> list[np.ndarray]:
        """For each content, its rows from a first up to a last, as float32."""
        import numkong

        assert self._store.about.rows
        size, width = ROWS_PER_PIECE, self._store.about.rows.width
        runs = self._rows.read([(each.content, slice(first // size, -(-last // size))) for each, first, last in wanted])
        found = [np.empty((last - first, width), np.float32) for _, first, last in wanted]
        for rows, pieces, (each, first, _) in zip(found, runs, wanted, strict=True):
            for at, piece in zip(range(-(first % size), len(rows), size), pieces, strict=True):
                values = np.frombuffer(piece, each.row_type).reshape(-1, width)[max(0, -at) : len(rows) - at]
                numkong.astype(values, "float32", out=rows[max(0, at) : at + size])  # NumPy takes ten times as long.
        return found

    def features(self, entry: Entry) -> FeatureFile:
        """All of a video's rows, with its time base, duration, cuts and encoder."""
        assert entry.footage.row_count
        return entry.footage.feature_file(Path(entry.video), *self.rows([(entry.footage, 0, entry.footage.row_count)]))

    def graph(self, footage: Footage) -> SceneGraph | None:
        """The graph that a video was indexed with, features included."""
        if not footage.has_graph:
            return None
        return SceneGraph.from_bytes(b"".join(*self._graphs.read([(footage.content, slice(None))])))


class Block(NamedTuple):
    """What the shortlist scans of a run of windows."""

    rows: range
    keys: dict[str, Keys]
    codes: "RowCodes | None"


class Catalogue:
    """A row is one window of one video. Those of a video are together and in order of time, so row + 1 is the next."""

    def __init__(self, store: "Store", videos: Any, bundle: Bundle, earlier: "Catalogue | None" = None) -> None:
        self._store, self.version, self.archive = store, videos.version, Archive(store)
        self._spec, self._layout = bundle.manifest.spec, Layout.of(bundle)
        self._blocks: list[Block] = []
        self._by_windows: dict[tuple[tuple[str, int], ...], Block] = earlier._by_windows if earlier else {}
        self._loading = threading.Lock()
        self.known = {entry.id: entry for entry in store.entries(videos)}  # with those whose files are gone
        self._table = store.table(store.about.encoded)
        listed = store.select(self._table, ["content", "window", *Window._fields])
        windows = list(map(Window, *(listed[name] for name in Window._fields)))
        self.encoded: dict[str, list[int]] = {content: [] for content in listed["content"]}  # places in `listed`
        for place in sorted(range(len(windows)), key=listed["window"].__getitem__):
            self.encoded[listed["content"][place]].append(place)

        searched = (entry for entry in self.known.values() if entry.present and entry.footage.content in self.encoded)
        self.entries = {x.id: x for x in sorted(searched, key=lambda x: (self.encoded[x.footage.content][0], x.id))}
        self.rows: dict[str, range] = {}  # of each video
        self.ids: list[str] = []
        places: list[int] = []
        for entry in self.entries.values():
            places += (own := self.encoded[entry.footage.content])
            self.rows[entry.id] = range(len(self.ids), len(places))
            self.ids += [entry.id] * len(own)
        self.windows = [windows[place] for place in places]
        self._row_ids = [listed["_rowid"][place] for place in places]
        self._keys = [(listed["content"][place], listed["window"][place]) for place in places]

    def rows_of(self, ids: frozenset[str] | None) -> np.ndarray:
        """Of these videos, or of all. An id that is not here has none."""
        if ids is None:
            return np.arange(len(self.ids))
        return np.sort(np.fromiter((row for id in ids for row in self.rows.get(id, ())), int))

    def footage(self, row: int) -> Footage:
        return self.entries[self.ids[row]].footage

    def annotation_id(self, entry: Entry) -> str:
        """A video's identity. Features that record no checksum are told from others of their name by their path."""
        if entry.sha256 or self._name_counts[entry.name] == 1:
            return str(entry.identity)
        return Path(entry.source).with_suffix("").as_posix()

    @cached_property
    def _name_counts(self) -> Counter[str]:
        return Counter(entry.name for entry in self.entries.values())

    def blocks(self, threads: int) -> list[Block]:
        """They are read on first use. Most commits only add windows, and then only the last are read again."""
        with self._loading:
            if not self._blocks:
                ends = np.cumsum([window.last - window.first for window in self.windows]) // FEATURE_ROWS_PER_BLOCK
                borders = [0, *(np.flatnonzero(np.diff(ends)) + 1).tolist(), len(ends)]
                runs = [(range(*each), tuple(self._keys[slice(*each)])) for each in pairwise(borders)]
                kept = {windows: self._by_windows[windows] for _, windows in runs if windows in self._by_windows}
                self._by_windows.clear()  # Those that are outdated go before their successors come.
                new = [(rows, windows) for rows, windows in runs if windows not in kept]
                kept |= spread(lambda run: (run[1], self._block(run[0])), new, threads)
                self._by_windows, self._blocks = kept, [kept[windows]._replace(rows=rows) for rows, windows in runs]
            return self._blocks

    def _block(self, rows: range) -> Block:
        names, codes = [name for name in self._layout.probed if name != UNITS], None
        tensors = self._stored(rows, names) if names else []
        if UNITS in self._layout.probed:
            from tbsg_runtime.library.row_codes import RowCodes  # Numba takes a third of a second to load.

            records = self._take(rows, column(CODES))
            codes = RowCodes.of([memoryview(each[column(CODES)]) for each in records], self._layout.widths[UNITS])
        return Block(rows, {name: Keys.of([each[name] for each in tensors]) for name in names}, codes)

    def _take(self, rows: Sequence[int], *columns: str) -> list[dict[str, Any]]:
        return self._store.take(self._table, [self._row_ids[row] for row in rows], columns)

    def _stored(self, rows: Sequence[int], names: Sequence[str]) -> list[dict[str, np.ndarray]]:
        return [
            {name: np.frombuffer(record[column(name)], "<f4").reshape(-1, self._layout.widths[name]) for name in names}
            for record in self._take(rows, *map(column, names))
        ]

    def units(self, rows: Sequence[int], parts: Sequence[slice]) -> list[np.ndarray]:
        """The encoder's columns at unit length, in a part of each window."""
        spans = [range(self.windows[row].first, self.windows[row].last)[x] for row, x in zip(rows, parts, strict=True)]
        wanted = [(self.footage(row), span.start, span.stop) for row, span in zip(rows, spans, strict=True)]
        found = [np.ascontiguousarray(each[:, self._spec.rows.shared_columns]) for each in self.archive.rows(wanted)]
        for each in found:
            each *= 1 / np.maximum(np.sqrt(np.einsum("rc,rc->r", each, each)), 1e-12)[:, None]
        return found

    def tensors(self, rows: Sequence[int]) -> list[dict[str, np.ndarray]]:
        """What the video graph gave for each window."""
        found = self._stored(rows, [name for name in self._layout.widths if name != UNITS])
        if UNITS in self._layout.widths:
            for tensors, units in zip(found, self.units(rows, [slice(None)] * len(rows)), strict=True):
                padding = -len(units) % self._spec.row_multiple
                tensors[UNITS] = np.pad(units, ((0, padding), (0, 0))) if padding else units
        return found

    def shown_graph(self, row: int) -> SceneGraph | None:
        """Of a video's first window: the graph that the model was given or derived, without its features."""
        stored = self._take([row], "graph")[0]["graph"]
        return SceneGraph.from_bytes(stored.to_pybytes()) if stored else None


class Reader:
    """Does work on the newest catalogue, which is read again only when something has been committed."""

    def __init__(self, store: "Store", bundle: Bundle) -> None:
        self._store, self._bundle, self._lock = store, bundle, threading.Lock()
        self._catalogue: Catalogue | None = None
        self._checked = (0, 0.0)

    def __call__(self, work: Callable[[Catalogue], Value]) -> Value:
        tried: list[Catalogue] = []

        def attempt() -> Value:
            tried.append(self._newest(tried[-1] if tried else None))
            return work(tried[-1])

        return self._store.retrying(attempt)

    def _newest(self, failed: Catalogue | None) -> Catalogue:
        with self._lock:
            now, known = (self._store.writes, time.monotonic() // REMOTE_REFRESH_S), self._catalogue
            if known is None or known is failed or self._store.folder or now != self._checked:
                videos = self._store.latest()
                if known is None or known is failed or videos.version != known.version:
                    known = Catalogue(self._store, videos, self._bundle, known)
                self._catalogue, self._checked = known, now
            return known
