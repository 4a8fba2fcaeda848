"""One version of a library: its list of videos and what the shortlist scans in memory, and the rest read on demand."""

import threading
import time
from collections import ChainMap, Counter
from collections.abc import Callable, Sequence
from functools import cache, cached_property, partial
from itertools import pairwise
from operator import call
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from tbsg_runtime.base.threads import spread
from tbsg_runtime.bundles.bundle import Bundle
from tbsg_runtime.core.windows import Window
from tbsg_runtime.io.features import FeatureFile
from tbsg_runtime.library.keys import Keys
from tbsg_runtime.library.records import CODES, ROWS_PER_PIECE, UNITS, Entry, Footage, Layout, StoreError, column
from tbsg_runtime.library.spoken import Spoken
from tbsg_runtime.scene.graph import SceneGraph

if TYPE_CHECKING:
    from tbsg_runtime.library.row_codes import RowCodes
    from tbsg_runtime.library.store import Store

FEATURE_ROWS_PER_BLOCK = 1 << 15
REMOTE_REFRESH_S = 1.0  # Asking an object store for news takes longer than a search.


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

    def stored(self, wanted: Sequence[tuple[Footage, int, int]]) -> list[list[np.ndarray]]:
        """For each content, its rows from a first up to a last, in pieces and in the type that they have on disk."""
        assert self._store.about.rows
        size, width = ROWS_PER_PIECE, self._store.about.rows.width
        runs = self._rows.read([(each.content, slice(first // size, -(-last // size))) for each, first, last in wanted])
        return [
            [
                np.frombuffer(piece, each.row_type).reshape(-1, width)[max(0, first - at) : last - at]
                for at, piece in zip(range(first - first % size, last, size), pieces, strict=True)
            ]
            for pieces, (each, first, last) in zip(runs, wanted, strict=True)
        ]

    def rows(self, wanted: Sequence[tuple[Footage, int, int]]) -> list[np.ndarray]:
        """The same, joined and as float32. NumPy would take ten times as long to convert them."""
        import numkong

        return [np.asarray(numkong.astype(np.concatenate(pieces), "float32")) for pieces in self.stored(wanted)]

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
        self.spoken = Spoken(store, self.known.values(), self.entries.values())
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

    @property
    def has_words(self) -> bool:
        return bool(self.spoken)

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

    def cosines(self, rows: Sequence[int], parts: Sequence[slice], unit: np.ndarray) -> list[np.ndarray]:
        """Of a vector with the encoder's columns, in a part of each window."""
        import numkong

        spans = [range(self.windows[row].first, self.windows[row].last)[x] for row, x in zip(rows, parts, strict=True)]
        wanted = [(self.footage(row), span.start, span.stop) for row, span in zip(rows, spans, strict=True)]
        typed = cache(unit[None].astype)

        def distances(piece: np.ndarray) -> np.ndarray:
            columns = np.ascontiguousarray(piece[:, self._spec.rows.shared_columns])
            return np.asarray(numkong.cdist(columns, typed(piece.dtype), "angular"))

        return [1 - np.concatenate(list(map(distances, pieces)))[:, 0] for pieces in self.archive.stored(wanted)]

    def tensors(self, rows: Sequence[int], threads: int = 1) -> list[dict[str, np.ndarray]]:
        """What the video graph gave for each window."""
        names = [name for name in self._layout.widths if name != UNITS]
        reads = [partial(self._stored, rows, names), *[partial(self._units, rows)] * (UNITS in self._layout.widths)]
        return [dict(ChainMap(*each)) for each in zip(*spread(call, reads, threads), strict=True)]

    def _units(self, rows: Sequence[int]) -> list[dict[str, np.ndarray]]:
        def rebuilt(values: np.ndarray) -> dict[str, np.ndarray]:
            units = np.ascontiguousarray(values[:, self._spec.rows.shared_columns])
            units *= 1 / np.maximum(np.sqrt(np.einsum("rc,rc->r", units, units)), 1e-12)[:, None]
            padding = -len(units) % self._spec.row_multiple
            return {UNITS: np.pad(units, ((0, padding), (0, 0))) if padding else units}

        wanted = [(self.footage(row), self.windows[row].first, self.windows[row].last) for row in rows]
        return list(map(rebuilt, self.archive.rows(wanted)))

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

    def __call__[Value](self, work: Callable[[Catalogue], Value]) -> Value:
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
