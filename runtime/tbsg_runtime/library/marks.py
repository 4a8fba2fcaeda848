"""What people have said of a library's moments. It is a table of its own, which indexing and switching leave alone."""

import threading
import time
import uuid
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Literal, NamedTuple

import pyarrow as pa
from filelock import FileLock

from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.library.catalogue import Catalogue
from tbsg_runtime.library.library import Library
from tbsg_runtime.library.records import Entry
from tbsg_runtime.library.store import REMOTE_GRACE
from tbsg_runtime.library.tables import MARK_COLUMNS, MARKS

Verdict = Literal["right", "wrong", "absent"]  # An absent sentence is nowhere in the video.
TIDY_EVERY = 64  # commits


class Stale(TbsgError):
    """Somebody else has changed the mark."""


class Mark(NamedTuple):
    id: str
    video: str  # the id that its video had when it was marked
    name: str  # with `sha256`, that video's identity
    sha256: str | None
    query: str
    start: float
    end: float
    verdict: Verdict
    made: float  # seconds since 1970
    revision: int = 1
    deleted: bool = False  # It is kept, so that it can be brought back.

    @property
    def claim(self) -> tuple[str, float, float, bool]:
        """Two marks of one video that agree in this are about the same thing."""
        return self.query, round(self.start, 1), round(self.end, 1), self.verdict == "absent"


class Placed(NamedTuple):
    mark: Mark
    entry: Entry | None  # None while its video is away, or has other contents


class Marks:
    """Any number of threads and processes can use one library's marks at once."""

    def __init__(self, library: Library) -> None:
        self._library, self._lock = library, threading.Lock()

    @property
    def version(self) -> int:
        """It changes with every edit."""
        store = self._library.store
        return store.retrying(lambda: store.table(MARKS).version if MARKS in store.names() else 0)

    def placed(self) -> list[Placed]:
        """Each mark with its video as the library lists that now, oldest first."""
        return _place((mark for mark in self._all() if not mark.deleted), self._library.catalogue())

    def new(self, entry: Entry, query: str, start: float, end: float, verdict: Verdict) -> Mark:
        """A checked mark, not yet stored."""
        query, duration_s = " ".join(query.split()), entry.footage.duration_s
        self._library.retriever.tokeniser(query)
        start, end = (0.0, duration_s) if verdict == "absent" else (max(0.0, start), end)
        if start >= duration_s:
            raise TbsgError(f"The moment starts at {start:g} s, and {entry.name} lasts {duration_s:.1f} s.")
        start, end = round(start, 3), min(round(end, 3), duration_s)
        if not start < end:
            raise TbsgError("A moment must end after it starts.")
        return Mark(uuid.uuid4().hex, entry.id, entry.name, entry.sha256, query, start, end, verdict, time.time())

    def add(self, marks: Sequence[Mark]) -> list[Mark]:
        """Returns each as it is stored. Where its moment has been marked already, that is the earlier mark."""
        with self._writing():
            known = {(entry.id, mark.claim): mark for mark, entry in self.placed() if entry}
            stored = [known.setdefault((mark.video, mark.claim), mark) for mark in marks]
            self._put([mark for mark, kept in zip(marks, stored, strict=True) if mark is kept])
        return stored

    def change(self, id: str, revision: int, query: str, start: float, end: float, verdict: Verdict) -> Placed:
        """This also brings a deleted mark back."""
        with self._writing():
            mark, entry = self._current(id, revision)
            if entry:
                mark = self.new(entry, query, start, end, verdict)._replace(id=id, made=mark.made)
            elif (query, start, end, verdict) != (mark.query, mark.start, mark.end, mark.verdict):
                raise TbsgError(f"{mark.name} is not in the library as it was when marked, so the mark cannot change.")
            self._put([mark := mark._replace(revision=revision + 1, deleted=False)])
        return Placed(mark, entry)

    def delete(self, id: str, revision: int) -> Placed:
        with self._writing():
            mark, entry = self._current(id, revision)
            self._put([mark := mark._replace(revision=revision + 1, deleted=True)])
        return Placed(mark, entry)

    def delete_of(self, video: Entry) -> None:
        with self._writing():
            own = [mark for mark, entry in self.placed() if entry and entry.id == video.id]
            self._put([mark._replace(revision=mark.revision + 1, deleted=True) for mark in own])

    def _current(self, id: str, revision: int) -> Placed:
        if not (found := [mark for mark in self._all() if mark.id == id]):
            raise TbsgError("There is no such mark.")
        if found[0].revision != revision:
            raise Stale(f"Someone else has {'deleted' if found[0].deleted else 'changed'} this mark meanwhile.")
        return _place(found, self._library.catalogue())[0]

    def _all(self) -> list[Mark]:
        store = self._library.store

        def read() -> list[Mark]:
            if MARKS not in store.names():
                return []
            found = store.select(store.table(MARKS), Mark._fields)
            return list(map(Mark, *(found[name] for name in Mark._fields)))

        return sorted(store.retrying(read), key=lambda mark: (mark.made, mark.id))

    def _put(self, marks: Sequence[Mark]) -> None:
        if not marks:
            return
        store, rows = self._library.store, pa.Table.from_pylist([mark._asdict() for mark in marks], MARK_COLUMNS)
        store.ensure_table(MARKS, MARK_COLUMNS)
        table = store.table(MARKS)
        with store.reporting("written"):
            table.merge_insert("id").when_matched_update_all().when_not_matched_insert_all().execute(rows)
            if not table.version % TIDY_EVERY:
                table.optimize(cleanup_older_than=timedelta(minutes=1) if store.folder else REMOTE_GRACE)

    @contextmanager
    def _writing(self) -> Iterator[None]:
        """The library's own lock is held for as long as a switch takes, so marks have another."""
        store = self._library.store
        store.check_writable()
        with self._lock, ExitStack() as stack:
            if store.folder:
                with store.reporting("written"):
                    stack.enter_context(FileLock(store.folder / "marks.lock"))
            yield


def _place(marks: Iterable[Mark], catalogue: Catalogue) -> list[Placed]:
    """A video that has moved is found by its checksum. Features that record none are found by a unique name."""
    alike: dict[str, list[Entry]] = defaultdict(list)
    for entry in catalogue.entries.values():
        alike[entry.sha256 or entry.name].append(entry)

    def find(mark: Mark) -> Entry | None:
        entry = catalogue.entries.get(mark.video)
        if entry and (entry.sha256 == mark.sha256 or not (entry.sha256 and mark.sha256)):
            return entry
        found = alike.get(mark.sha256 or mark.name, [])
        return min(found, key=lambda x: x.name != mark.name, default=None) if mark.sha256 or len(found) == 1 else None

    return [Placed(mark, find(mark)) for mark in marks]
