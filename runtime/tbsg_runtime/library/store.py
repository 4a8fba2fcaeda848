"""A library's one LanceDB table. Each row is a window of a video, and each commit holds whole videos or nothing."""

import json
import os
import re
import uuid
import warnings
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext, suppress
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

os.environ.setdefault("LANCEDB_LOG", "off")  # Its faults reach us as exceptions, and are reported once.

import lancedb
import pyarrow as pa
from filelock import FileLock
from pydantic import Field

from tbsg_runtime.base.errors import TbsgError, describe, reading
from tbsg_runtime.io.storage import Frozen, atomic_folder, check_version

TABLE = "windows"
ABOUT_KEY = "tbsg"  # in the metadata of the `id` column
ROWS_PER_FILE = 128  # Larger files are never rewritten, so tidying up costs what was added, not the whole library.
REMOTE_GRACE = timedelta(hours=1)
LANCE_ERRORS = (RuntimeError, ValueError, OSError)  # It has no type of its own, even for a full disk.
SCHEMA = pa.schema(
    [
        ("id", pa.string()),  # a digest of `video`, so that no file name ever stands in a filter
        ("window", pa.int32()),
        ("video", pa.string()),
        ("source", pa.string()),
        ("stamp", pa.string()),
        ("content", pa.string()),
        ("duration_s", pa.float64()),
        ("first", pa.int32()),
        ("last", pa.int32()),
        ("owns_from", pa.float64()),
        ("owns_to", pa.float64()),
        ("codes", pa.list_(pa.large_list(pa.int8()))),  # for each tensor that is probed
        ("scales", pa.list_(pa.large_list(pa.float32()))),
        ("tensors", pa.large_binary()),
        ("graph", pa.large_binary()),  # in a video's first window
    ]
)


class About(Frozen):
    format_version: Literal[1] = 1
    model: str  # what made the encodings: see `tbsg_runtime.library.records.model_identity`
    bundles: tuple[str, ...]  # where to look for it: from the library's folder, then from the root
    made: str = Field(default_factory=lambda: uuid.uuid4().hex)  # tells it from an earlier library in the same place
    built_in: bool = False  # if so, `bundles` holds its name

    @classmethod
    def of(cls, model: str, bundle: Path | str, library: Path | str) -> "About":
        if not Path(bundle).is_dir():
            return cls(model=model, bundles=(str(bundle),), built_in=True)
        places = [str(Path(bundle).resolve())]
        with suppress(ValueError):  # On Windows, there is no way from one drive to another.
            places[:0] = [] if is_remote(library) else [os.path.relpath(places[0], Path(library).resolve())]
        return cls(model=model, bundles=tuple(places))


def is_remote(location: Path | str) -> bool:
    return isinstance(location, str) and "://" in location


def among(ids: Sequence[str]) -> str:
    return f"id IN ({', '.join(map(repr, ids))})"


class Store:
    """Given `create`, a library is made if there is none yet."""

    def __init__(self, location: Path | str, create: About | None = None) -> None:
        self.location = str(location)
        self.folder = None if is_remote(location) else Path(location).resolve()
        if self.location.startswith("db://"):
            raise TbsgError(
                "A library is a folder or an object-store URI such as s3://bucket/name, not a db:// service."
            )
        if self.folder and not (self.folder / f"{TABLE}.lance").is_dir():
            self._make_folder(self.folder, create)
        self.writes = 0  # by this object
        with reading(self.location, "a library"), self.reporting():
            self._database = lancedb.connect(self.folder or self.location)
            if create and not self.folder and TABLE not in self._database.list_tables().tables:
                self._create_table(self._database, create)
            self.about = self._about(self._database.open_table(TABLE))

    def _about(self, table: Any) -> About:
        about = json.loads(table.schema.field("id").metadata[ABOUT_KEY.encode()])
        check_version(about["format_version"], About.model_fields["format_version"].default, Path(self.location))
        return About.model_validate(about)

    def _make_folder(self, folder: Path, about: About | None) -> None:
        taken = folder.exists() and not (folder.is_dir() and not any(folder.iterdir()))
        if about is None:
            reason = f"it has no {TABLE}.lance" if folder.exists() else "it does not exist"
            raise TbsgError(f"{self.location} is not a library: {reason}. Make one with `tbsg index`.")
        if taken or folder == Path.cwd():
            raise TbsgError(f"{self.location} is not a library, and a new one needs a folder of its own.")
        with atomic_folder(folder, overwrite=False) as scratch, self.reporting("written"):
            self._create_table(lancedb.connect(scratch), about)

    @staticmethod
    def _create_table(database: Any, about: About) -> None:
        marked = SCHEMA.field(0).with_metadata({ABOUT_KEY: about.model_dump_json()})
        database.create_table(TABLE, schema=SCHEMA.set(0, marked), exist_ok=True)

    def latest(self) -> Any:
        """The table as it is now. It keeps to that version while others write."""
        with self.reporting():
            about = self._about(table := self._database.open_table(TABLE))
        if about.made != self.about.made:
            raise TbsgError(f"The library {self.location} has been replaced by another. Open it again.")
        return table

    def commit(self, rows: pa.Table, removed: Sequence[str] = ()) -> None:
        """Put in whole videos, in place of any with the same ids, and take others out, all at once."""
        gone = [*rows["id"].unique().to_pylist(), *removed]
        if not gone:
            return
        with self._writing() as table:
            if not len(rows):
                table.delete(among(gone))
            elif table.count_rows(among(gone)):
                merge = table.merge_insert(["id", "window"]).when_matched_update_all().when_not_matched_insert_all()
                merge.when_not_matched_by_source_delete(among(gone)).execute(rows)
            else:
                table.add(rows)

    def record_bundle(self, about: About) -> None:
        if (about := about.model_copy(update={"made": self.about.made})) == self.about:
            return
        with self._writing() as table:
            table.update_field_metadata({"path": "id", "metadata": {ABOUT_KEY: about.model_dump_json()}})
        self.about = about

    def tidy(self) -> None:
        """Join small files, and delete old versions and what a killed writer left. A reader moves to the new version.

        An object store has no lock to prove that nobody else is writing, so there old files are kept for a while.
        """
        with self._writing() as table, warnings.catch_warnings(action="ignore", category=UserWarning):
            table.optimize(
                cleanup_older_than=timedelta(0) if self.folder else REMOTE_GRACE,
                delete_unverified=bool(self.folder),
                compaction_options={"target_rows_per_fragment": ROWS_PER_FILE, "batch_size": 64, "num_threads": 1},
            )

    @contextmanager
    def _writing(self) -> Iterator[Any]:
        lock: AbstractContextManager[Any] = FileLock(self.folder / "write.lock") if self.folder else nullcontext()
        with lock, self.reporting("written"):
            yield self.latest()
        self.writes += 1

    @contextmanager
    def reporting(self, action: str = "read") -> Iterator[None]:
        try:
            yield
        except LANCE_ERRORS as error:
            reason = re.sub(r",? \S+\.rs:\d+:\d+", "", describe(error))  # less the places in LanceDB's own source
            if refusal := re.search(r"<Code>(.*?)</Code>.*?<Message>(.*?)</Message>", reason):
                reason = f"the store answered {refusal[1]}: {refusal[2]}"
            raise TbsgError(f"The library {self.location} could not be {action}: {reason.rstrip('.')}.") from error
