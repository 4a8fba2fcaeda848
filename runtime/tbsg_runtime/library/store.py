"""Reading and writing a library's tables.

LanceDB commits to one table at a time. So a video's rows, graph and encodings are written first, each whole, under the
digest of its content, and it is in the library once `videos` lists it. What nothing lists is deleted by `tidy`.
"""

import os
import re
import time
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from datetime import timedelta
from itertools import repeat
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

os.environ.setdefault("LANCEDB_LOG", "off")  # Its faults reach us as exceptions, and are reported once.

import lancedb
import pyarrow as pa
from filelock import FileLock
from lancedb.index import FTS

from tbsg_runtime.base.errors import FileFault, TbsgError, describe, naming
from tbsg_runtime.io.storage import atomic_folder, digest, lacking, parse_record
from tbsg_runtime.library import tables
from tbsg_runtime.library.records import Entry, Footage, Layout, Record, StoreError
from tbsg_runtime.library.tables import ABOUT_KEY, GRAPHS, ROWS, VERSION_1, VIDEOS, WORDS, About, among, is_remote

ROWS_PER_FILE = 128  # Larger files are never rewritten, so tidying up costs what was added, not the whole library.
SMALL_ROWS_PER_FILE = 16_384
REMOTE_GRACE = timedelta(hours=1)
MAX_TRIES, PAUSE_S = 12, 0.005
LANCE_ERRORS = (RuntimeError, ValueError, OSError)  # It has no type of its own, even for a full disk.


class Switched(TbsgError):
    """The library has another model than when it was opened."""


class Store:
    """A folder or an object-store URI. If it `is_new`, it has no `about` until `create`."""

    def __init__(self, location: Path | str, may_be_new: bool = False) -> None:
        self.location = str(location)
        self.folder = None if is_remote(location) else Path(location).resolve()
        if self.location.startswith("db://"):
            raise TbsgError(
                "A library is a folder or an object-store URI such as s3://bucket/name, not a db:// service."
            )
        self.writes = 0  # by this object
        self._lock: AbstractContextManager[Any] = FileLock(self.folder / "write.lock") if self.folder else nullcontext()
        self._private: TemporaryDirectory[str] | None = None
        self._homes: dict[str, Any] = {}  # the database of each table that this object made
        self.is_new = not self._connect()
        if self.is_new:
            self._check_place(may_be_new)
        else:
            self.reload()

    def _connect(self) -> bool:
        if self.folder and not any((self.folder / f"{name}.lance").is_dir() for name in (VIDEOS, VERSION_1)):
            return False
        with self.reporting():
            self._database = self._writable = lancedb.connect(self.folder or self.location)
        return bool({VIDEOS, VERSION_1} & self.names())

    def names(self) -> set[str]:
        with self.reporting():
            return set(self._database.list_tables().tables)

    def _check_place(self, may_be_new: bool) -> None:
        folder = self.folder
        if not may_be_new:
            reason = lacking(folder, f"{VIDEOS}.lance") if folder else f"it has no {VIDEOS}.lance"
            remedy = "Make one with `tbsg index`, or an empty one with `tbsg serve --create`."
            raise TbsgError(f"{self.location} is not a library: {reason}. {remedy}")
        if folder and (folder == Path.cwd() or (folder.exists() and (not folder.is_dir() or any(folder.iterdir())))):
            raise TbsgError(f"{self.location} is not a library, and a new one needs a folder of its own.")

    def create(self, about: About, layout: Layout) -> None:
        schemas = {ROWS: tables.PIECES, GRAPHS: tables.PIECES, about.encoded: tables.windows_schema(layout)}
        place = atomic_folder(self.folder) if self.folder else nullcontext(self.location)
        with place as scratch, self.reporting("written"):
            for name, schema in (schemas | {VIDEOS: about.entries_schema}).items():
                lancedb.connect(scratch).create_table(name, schema=schema, exist_ok=True)
        self.is_new = not self._connect()
        self.reload()

    def reload(self) -> None:
        """Take `about` as it is now."""

        def read() -> About:
            try:
                return self._about(self.table(VIDEOS))
            except StoreError:
                if VERSION_1 not in self.names():
                    raise
                return self._about(self.table(VERSION_1))

        self.about = self.retrying(read)

    def _about(self, table: Any) -> About:
        with self.reporting():
            metadata = (table.schema.field("id").metadata if "id" in table.schema.names else None) or {}
        with naming(self.location, "a library"):
            if ABOUT_KEY.encode() not in metadata:
                raise FileFault("its tables are not tbsg's")
            return parse_record(metadata[ABOUT_KEY.encode()], About, Path(self.location))

    def table(self, name: str) -> Any:
        """A table as it is now. It keeps to that version while others write."""
        with self.reporting():
            return self._homes.get(name, self._database).open_table(name)

    def latest(self) -> Any:
        """The table of videos, as long as they are still this library's and this model's."""
        about = self._about(table := self.table(VIDEOS))
        if about.made != self.about.made:
            raise TbsgError(f"The library {self.location} has been replaced by another. Open it again.")
        if about.model != self.about.model:
            raise Switched(f"The library {self.location} was switched to another model meanwhile. Try again.")
        return table

    def select(self, table: Any, columns: Sequence[str], where: str | None = None) -> dict[str, list[Any]]:
        """Small columns, with `_rowid`."""
        with self.reporting():
            query = table.search().where(where) if where else table.search()
            return query.select(list(columns)).with_row_id(True).limit(None).to_arrow().to_pydict()

    def take(self, table: Any, row_ids: Sequence[int], columns: Sequence[str]) -> list[dict[str, Any]]:
        """Records in the order asked for, with their binary values as views and not copies."""
        with self.reporting():
            found = table.take_row_ids(sorted(set(row_ids))).select(list(columns)).with_row_id().to_arrow()
        records = [{name: found[name][index].as_buffer() for name in columns} for index in range(len(found))]
        by_id = dict(zip(found["_rowid"].to_pylist(), records, strict=True))
        return [by_id[row_id] for row_id in row_ids]

    def contents(self, name: str, where: str | None = None) -> set[str]:
        return set(self.select(self.table(name), ["content"], where)["content"])

    def retrying[Value](self, work: Callable[[], Value]) -> Value:
        """A writer that tidies up deletes the version being read. Then the work is done again, on the new one."""
        for tried in range(MAX_TRIES - 1 if self.folder else 1):
            try:
                return work()
            except StoreError:
                time.sleep(PAUSE_S * tried)
        return work()

    def kept_as(self, path: Path | str) -> str:
        """A file inside the library's folder is recorded by its path from there, so that it moves with the library."""
        inside = self.folder and str(path).startswith(f"{self.folder}{os.sep}")
        return Path(path).relative_to(self.folder or "").as_posix() if inside else str(path)

    def video_id(self, video: Path | str) -> str:
        return digest(self.kept_as(video))

    def entries(self, table: Any) -> list[Entry]:
        found = self.select(table, table.schema.names)
        for name in ("video", "source"):
            found[name] = [os.path.normpath(os.path.join(self.folder or "", path)) for path in found[name]]  # noqa: PTH118
        found["footage"] = list(map(Footage, *(found[name] for name in Footage._fields)))
        return list(map(Entry, *(found.get(name, repeat(None)) for name in Entry._fields)))

    def _entry_table(self, entries: Iterable[Entry], schema: pa.Schema = tables.ENTRIES) -> pa.Table:
        kept = (x._replace(video=self.kept_as(x.video), source=self.kept_as(x.source)) for x in entries)
        return pa.Table.from_pylist([entry._asdict() | entry.footage._asdict() for entry in kept], schema)

    def commit(self, entries: Sequence[Entry], removed: Sequence[str], data: Mapping[str, list[Record]]) -> None:
        """Put in whole videos, in place of any with the same ids, and take others out, all at once.

        `data` has what is new to each of the other tables.
        """
        self.check_writable()
        with self.writing():
            table = self.latest()
            if WORDS in data:  # A transcript may be empty.
                self._ensure_words()
            for name, records in data.items():
                self.add(name, records)
            needed = {entry.footage.content for entry in entries if entry.footage.row_count}
            if needed and needed - self.contents(ROWS, among("content", needed)):
                raise TbsgError(f"Another command took videos out of {self.location} meanwhile. Run this one again.")
            with self.reporting("written"):
                if missing := [field for field in tables.ENTRIES if field.name not in table.schema.names]:
                    table.add_columns(missing)
                if entries:
                    merge = table.merge_insert("id").when_matched_update_all().when_not_matched_insert_all()
                    merge = merge.when_not_matched_by_source_delete(among("id", removed)) if removed else merge
                    merge.execute(self._entry_table(entries))
                elif removed:
                    table.delete(among("id", removed))

    def check_writable(self) -> None:
        if self._private:
            raise TbsgError(f"The library {self.location} cannot be written to.")

    def add(self, name: str, records: Sequence[Record]) -> None:
        """Whole contents. One that the table has already, from a killed or another writer, is left as it is."""
        held = self.contents(name, among("content", {each["content"] for each in records})) if records else ()
        if new := [each for each in records if each["content"] not in held]:
            with self.reporting("written"):
                (table := self.table(name)).add(pa.Table.from_pylist(new, table.schema))

    def ensure_table(self, name: str, schema: pa.Schema) -> None:
        with self.reporting("written"):
            self._writable.create_table(name, schema=schema, exist_ok=True)
        self._homes[name] = self._writable

    def _ensure_words(self) -> None:
        """Its terms are ready to be compared, so the indexes only split them."""
        self.ensure_table(WORDS, tables.PASSAGES)
        with self.reporting("written"):
            table = self.table(WORDS)
            for name in {"terms", "stems"} - {name for index in table.list_indices() for name in index.columns}:
                as_they_are: dict[str, Any] = dict.fromkeys(
                    ["lower_case", "stem", "remove_stop_words", "ascii_folding"], False
                )
                table.create_index(
                    name, config=FTS(name == "terms", "whitespace", max_token_length=None, **as_they_are)
                )

    def write_videos(self, about: About, entries: Iterable[Entry]) -> None:
        """The whole table of videos, in one commit."""
        with self.reporting("written"):
            self._writable.create_table(VIDEOS, self._entry_table(entries, about.entries_schema), mode="overwrite")
        self._homes[VIDEOS], self.about = self._writable, about

    def record(self, about: About) -> None:
        """Its model. What else the library remembers stays."""
        self._change(**{name: value for name, value in about if name not in ("made", "speech")})

    def speech(self) -> str | None:
        return self.retrying(lambda: self._about(self.latest()).speech)

    def record_speech(self, model: str | None) -> None:
        self.check_writable()
        self._change(speech=model)

    def _change(self, **values: Any) -> None:
        if (about := self.retrying(lambda: self._about(self.latest()))) != about.model_copy(update=values):
            with self.writing():
                self.write_videos(self._about(table := self.latest()).model_copy(update=values), self.entries(table))

    def work_privately(self) -> None:
        """For a library that cannot be written to: new tables go to a temporary folder, and stand in for its own."""
        self._private = TemporaryDirectory(prefix="tbsg-", ignore_cleanup_errors=True)
        self._writable, self._lock = lancedb.connect(self._private.name), nullcontext()

    def tidy(self) -> None:
        """Delete what no video needs, old versions and what a killed writer left, and join small files.

        An object store has no lock to prove that nobody else is writing, so there old files are kept for a while.
        """
        if self._private:
            return
        with self.writing(), warnings.catch_warnings(action="ignore", category=UserWarning):
            entries = self.entries(self.latest())
            listed = {content for x in entries for content in (x.footage.content, x.subtitles, x.transcript)}
            for name in (VIDEOS, ROWS, GRAPHS, self.about.encoded, *self.names() & {WORDS}):
                unused, table = self.contents(name) - listed, self.table(name)
                per_file = SMALL_ROWS_PER_FILE if name in (VIDEOS, WORDS) else ROWS_PER_FILE
                with self.reporting("written"):
                    if unused:
                        table.delete(among("content", unused))
                    table.optimize(
                        cleanup_older_than=timedelta(0) if self.folder else REMOTE_GRACE,
                        delete_unverified=bool(self.folder),
                        compaction_options={"target_rows_per_fragment": per_file, "batch_size": 64, "num_threads": 1},
                    )
            for name in self.names() - {self.about.encoded}:
                if name == VERSION_1 or re.fullmatch(tables.ENCODED + "[0-9a-f]{16}", name):
                    with self.reporting("written"):
                        self._database.drop_table(name)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """One writer at a time. It may be entered again by the thread that holds it."""
        with ExitStack() as stack:
            with self.reporting("written"):
                stack.enter_context(self._lock)
            yield
        self.writes += 1

    @contextmanager
    def reporting(self, action: str = "read") -> Iterator[None]:
        """For calls into LanceDB."""
        try:
            yield
        except LANCE_ERRORS as error:
            reason = re.sub(r",? \S+\.rs:\d+:\d+", "", describe(error))  # less the places in LanceDB's own source
            if refusal := re.search(r"<Code>(.*?)</Code>.*?<Message>(.*?)</Message>", reason):
                reason = f"the store answered {refusal[1]}: {refusal[2]}"
            raise StoreError(f"The library {self.location} could not be {action}: {reason.rstrip('.')}.") from error

    def close(self) -> None:
        if self._private:
            self._private.cleanup()
