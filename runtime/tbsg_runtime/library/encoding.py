"""Encode videos for a library, from their files or from the rows that it keeps."""

import time
from collections import defaultdict
from collections.abc import Iterable

from tbsg_runtime.base.console import progress
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.bundles.retriever import Retriever
from tbsg_runtime.io.features import FeatureFile, check_rows
from tbsg_runtime.library.catalogue import Archive
from tbsg_runtime.library.records import Entry, Layout, Record, window_records
from tbsg_runtime.library.store import Store
from tbsg_runtime.library.tables import About, windows_schema
from tbsg_runtime.scene.graph import SceneGraph

COMMIT_S = 1.0  # Feature files take milliseconds each, so they are committed together, this often.
COMMIT_BYTES = 64 << 20


class Batch:
    """Whole contents that wait to be written, by table."""

    def __init__(self) -> None:
        self.data: dict[str, list[Record]] = defaultdict(list)
        self._started, self._bytes = time.monotonic(), 0

    def add(self, table: str, records: list[Record]) -> None:
        self.data[table] += records
        self._bytes += sum(len(value) for record in records for value in record.values() if isinstance(value, bytes))

    @property
    def is_due(self) -> bool:
        return time.monotonic() - self._started > COMMIT_S or self._bytes > COMMIT_BYTES


def write_batches(store: Store, contents: Iterable[dict[str, list[Record]]]) -> None:
    batch = Batch()
    for content in contents:
        for table, records in content.items():
            batch.add(table, records)
        if batch.is_due:
            _write(store, batch)
            batch = Batch()
    _write(store, batch)


def _write(store: Store, batch: Batch) -> None:
    for table, records in batch.data.items():
        store.add(table, records)


def needs_graph(retriever: Retriever) -> bool:
    return bool(retriever.spec.graph and not retriever.spec.derives_graph)


def encode(retriever: Retriever, content: str, features: FeatureFile, graph: SceneGraph | None) -> list[Record]:
    """A graph that the model has no use for is kept for other models, and not shown to this one."""
    wanted = retriever.spec.graph
    usable = graph and wanted and (needs_graph(retriever) or graph.source == wanted.source)
    return window_records(content, retriever.encode(features, graph if usable else None))


def encode_kept(retriever: Retriever, archive: Archive, entry: Entry) -> list[Record]:
    graph = archive.graph(entry.footage) if retriever.spec.graph else None
    return encode(retriever, entry.footage.content, archive.features(entry), graph)


def switch(store: Store, retriever: Retriever, about: About) -> None:
    """Encode every video for another model. The library stays the old model's until the one commit at the end."""
    entries = store.entries(store.latest())
    _check_switch(store, retriever, entries)
    store.ensure_table(about.encoded, windows_schema(Layout.of(retriever.bundle)))
    done, archive = store.contents(about.encoded), Archive(store)
    wanted = {entry.footage.content: entry for entry in entries if entry.present and entry.footage.content not in done}
    remaining = progress(wanted.values(), "Encoding the kept rows")
    write_batches(store, ({about.encoded: encode_kept(retriever, archive, entry)} for entry in remaining))
    store.record(about)
    store.tidy()


def _check_switch(store: Store, retriever: Retriever, entries: list[Entry]) -> None:
    if bare := [entry.video for entry in entries if not entry.footage.row_count]:
        raise TbsgError(
            f"The library {store.location} is from a release that kept no rows, and lacks those of {len(bare):,} "
            f"videos, such as {bare[0]}. Index their folders again with its own bundle first, with --purge if "
            "some are gone for good."
        )
    wanted, stored = retriever.spec.rows, store.about.rows
    assert stored
    for time_base in {entry.footage.time for entry in entries}:
        taken = wanted.time if retriever.spec.origin == "training-free" else time_base  # That model takes any.
        check_rows(stored.model_copy(update={"time": taken}), wanted, f"The library {store.location}")
    if needs_graph(retriever) and (bare := [x.video for x in entries if x.present and not x.footage.has_graph]):
        raise TbsgError(
            f"This model takes scene graphs, and the library {store.location} has none for {len(bare):,} videos, "
            f"such as {bare[0]}. Index their folders again with its own bundle and --graphs DIR first."
        )
