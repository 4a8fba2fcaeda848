"""Bring a library up to date with files, encoding only what is new or has changed."""

import time
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import pyarrow as pa

from tbsg_runtime.base.console import log, progress
from tbsg_runtime.base.errors import TbsgError, explain
from tbsg_runtime.bundles.retriever import Retriever
from tbsg_runtime.io.video.frames import is_video
from tbsg_runtime.library.catalogue import Catalogue
from tbsg_runtime.library.records import Entry, to_rows
from tbsg_runtime.library.sources import Source
from tbsg_runtime.library.store import SCHEMA, Store, among

COMMIT_S = 1.0  # Feature files take milliseconds each, so they are committed together, this often.
COMMIT_BYTES = 64 << 20
STATES = ("added", "changed", "removed", "unchanged", "failed")


@dataclass
class Outcome:
    counts: Counter[str] = field(default_factory=Counter)  # of videos, by `STATES`
    faults: list[str] = field(default_factory=list)

    def __str__(self) -> str:
        return ", ".join(f"{self.counts[state]} {state}" for state in STATES)


class Indexer:
    def __init__(self, store: Store, retriever: Retriever) -> None:
        self.store, self.retriever, self.outcome = store, retriever, Outcome()
        with store.reporting():
            self.known = Catalogue(store.latest()).entries
        self._by_content = {entry.content: entry for entry in self.known.values()}
        self._rows: list[pa.Table] = []
        self._removed: list[str] = []
        self._committed_at, self._pending_bytes, self._wrote = time.monotonic(), 0, False

    def under(self, folder: Path) -> list[Entry]:
        return [entry for entry in self.known.values() if Path(entry.source).is_relative_to(folder)]

    def update(self, sources: Sequence[Source], folder: Path | None = None) -> Outcome:
        """With a `folder`, the sources are all that it holds, and videos that have left it are removed."""
        try:
            for source in progress(sources, "Indexing"):
                self._update(source)
            listed, files = {each.id for each in sources}, {str(each.files[0]) for each in sources if not each.fault}
            self._remove(
                entry
                for entry in (self.under(folder) if folder else ())
                if entry.id not in listed and (entry.source in files or not Path(entry.source).is_file())
            )
        finally:
            self._commit()
        return self._finish()

    def forget(self, folder: Path) -> Outcome:
        self._remove(self.under(folder))
        self._commit()
        return self._finish()

    def _finish(self) -> Outcome:
        if self._wrote:
            self.store.tidy()
        return self.outcome

    def _remove(self, entries: Iterable[Entry]) -> None:
        for entry in list(entries):
            if self.known.get(entry.id) == entry:  # and not replaced meanwhile
                del self.known[entry.id]
                self._removed.append(entry.id)
                self.outcome.counts["removed"] += 1

    def _update(self, source: Source) -> None:
        slow, earlier, content = is_video(source.files[0]), self.known.get(source.id), None
        if self._rows and (
            slow or time.monotonic() - self._committed_at > COMMIT_S or self._pending_bytes > COMMIT_BYTES
        ):
            self._commit()
        try:
            if source.fault:
                raise TbsgError(source.fault)
            stamp = source.stamp()
            if earlier and earlier.stamp == stamp:
                self.outcome.counts["unchanged"] += 1
                return
            content = source.content()
            entry = Entry(source.id, str(source.video), str(source.files[0]), stamp, content)
            self._rows.append(pa.Table.from_pylist(self._encode(source, entry), SCHEMA))
            self.known[entry.id], self._pending_bytes = entry, self._pending_bytes + self._rows[-1].nbytes
        except (TbsgError, OSError) as error:
            log.error("%s", message := explain(error) or "")
            self.outcome.faults.append(message)
            self.outcome.counts["failed"] += 1
            if (
                earlier
                and content
                and earlier.source == str(source.files[0])
                and not earlier.content.startswith(content.split()[0])
            ):
                self._remove([earlier])  # Its moments are those of a file that is no longer there.
            return
        self.outcome.counts["added" if not earlier else "unchanged" if earlier.content == content else "changed"] += 1

    def _encode(self, source: Source, entry: Entry) -> list[dict[str, Any]]:
        """A file that was moved, copied or only touched keeps the encodings that the library has for its content."""
        if twin := self._by_content.get(entry.content):
            with self.store.reporting():
                same = f"{among([twin.id])} AND content = {entry.content!r}"
                rows = self.store.latest().search().where(same).limit(None).to_arrow()
            if len(rows):
                if twin.id != entry.id and not Path(twin.source).exists():
                    self._remove([twin])
                return [row | entry._asdict() for row in rows.to_pylist()]
        features = source.files if len(source.files) > 1 else source.files[0]
        return to_rows(entry, self.retriever.encode(features, source.graph, duration_s=source.duration_s))

    def _commit(self) -> None:
        rows, removed = pa.concat_tables([SCHEMA.empty_table(), *self._rows]), self._removed
        self._rows, self._removed, self._pending_bytes = [], [], 0
        self._wrote |= bool(len(rows) or removed)
        self.store.commit(rows.combine_chunks(), removed)
        self._committed_at = time.monotonic()
