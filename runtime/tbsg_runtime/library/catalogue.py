"""One version of a library: its list of videos and its shortlist vectors in memory, and the rest read on demand."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np

from tbsg_runtime.bundles.bundle import Bundle
from tbsg_runtime.core.arrays import unit_rows
from tbsg_runtime.core.windows import Window
from tbsg_runtime.io.features import FeatureFile
from tbsg_runtime.library.records import HUB, ROWS_PER_PIECE, UNITS, Entry, Footage, Layout, StoreError, column
from tbsg_runtime.library.shortlist import Vectors, quantise, window_codes
from tbsg_runtime.scene.graph import SceneGraph

if TYPE_CHECKING:
    from tbsg_runtime.library.store import Store

ROWS_AT_ONCE = 256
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

    def read(self, wanted: Sequence[tuple[str, slice]]) -> list[bytes]:
        """Runs of pieces, each of one content, in one call."""
        if any(content not in self._row_ids for content, _ in wanted):
            raise StoreError(f"The library {self._store.location} could not be read: part of a video is missing.")
        runs = [self._row_ids[content][pieces] for content, pieces in wanted]
        found = iter(self._store.take(self._table, [row_id for run in runs for row_id in run], ["data"]))
        return [b"".join([next(found)["data"] for _ in run]) for run in runs]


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
        assert self._store.about.rows
        size, width = ROWS_PER_PIECE, self._store.about.rows.width
        runs = self._rows.read([(each.content, slice(first // size, -(-last // size))) for each, first, last in wanted])
        return [
            np.frombuffer(data, each.row_type).reshape(-1, width)[first % size :][: last - first].astype(np.float32)
            for data, (each, first, last) in zip(runs, wanted, strict=True)
        ]

    def features(self, entry: Entry) -> FeatureFile:
        """All of a video's rows, with its time base, duration, cuts and encoder."""
        assert entry.footage.row_count
        return entry.footage.feature_file(Path(entry.video), *self.rows([(entry.footage, 0, entry.footage.row_count)]))

    def graph(self, footage: Footage) -> SceneGraph | None:
        """The graph that a video was indexed with, features included."""
        if not footage.has_graph:
            return None
        return SceneGraph.from_bytes(*self._graphs.read([(footage.content, slice(None))]))


class Catalogue:
    """A row is one window of one video. Those of a video are together and in order of time, so row + 1 is the next."""

    def __init__(self, store: "Store", videos: Any, bundle: Bundle, earlier: "Catalogue | None" = None) -> None:
        self._store, self.version, self.archive = store, videos.version, Archive(store)
        self._spec, self._layout = bundle.manifest.spec, Layout.of(bundle)
        self._loaded: tuple[list[tuple[str, int]], list[Vectors]] = earlier._loaded if earlier else ([], [])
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

    @property
    def vectors(self) -> list[Vectors]:
        """Of each tensor that is probed, in order of name. They are made on first use."""
        keys, vectors = self._loaded
        if keys is not self._keys:
            kept = len(keys) if keys == self._keys[: len(keys)] else 0  # Most commits only add rows.
            rows = range(kept, len(self._keys))
            pieces = [self._read(rows[first : first + ROWS_AT_ONCE]) for first in range(0, len(rows), ROWS_AT_ONCE)]
            vectors = list(map(Vectors.joined, zip(*[vectors] * bool(kept), *pieces, strict=True)))
            self._loaded = (self._keys, vectors)
        return vectors

    def _read(self, rows: Sequence[int]) -> list[Vectors]:
        probed = self._layout.probed
        taken = self.tensors(rows, [*probed, HUB] if UNITS in probed else probed)

        def tensor(name: str) -> Vectors:
            codes, scales = zip(
                *((quantise if name == UNITS else window_codes)(each[name]) for each in taken), strict=True
            )
            hubs = np.concatenate([each[HUB][:, 0] for each in taken]) if name == UNITS else np.empty(0, np.float32)
            return Vectors(np.concatenate(codes), np.concatenate(scales), np.cumsum([0, *map(len, scales)]), hubs)

        return list(map(tensor, self._layout.probed))

    def tensors(self, rows: Sequence[int], names: Sequence[str] = ()) -> list[dict[str, np.ndarray]]:
        """What the video graph gave for each window: the tensors named, or all."""
        widths = self._layout.widths
        found: list[dict[str, np.ndarray]] = [{} for _ in rows]
        if stored := [name for name in names or widths if name != UNITS]:
            records = self._store.take(self._table, [self._row_ids[row] for row in rows], list(map(column, stored)))
            for tensors, record in zip(found, records, strict=True):
                tensors |= {x: np.frombuffer(record[column(x)], "<f4").reshape(-1, widths[x]) for x in stored}
        if UNITS in (names or widths):
            wanted = [(self.footage(row), self.windows[row].first, self.windows[row].last) for row in rows]
            for tensors, values in zip(found, self.archive.rows(wanted), strict=True):
                padding = -len(values) % self._spec.row_multiple
                tensors[UNITS] = np.pad(unit_rows(values[:, self._spec.rows.shared_columns]), ((0, padding), (0, 0)))
        return found

    def shown_graph(self, row: int) -> SceneGraph | None:
        """Of a video's first window: the graph that the model was given or derived, without its features."""
        stored = self._store.take(self._table, [self._row_ids[row]], ["graph"])[0]["graph"]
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
