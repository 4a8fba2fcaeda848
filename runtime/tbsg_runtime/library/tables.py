"""A library's LanceDB tables, and its own record."""

import os
import uuid
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Literal

import pyarrow as pa
from pydantic import Field

from tbsg_runtime.bundles.built_in import is_built_in
from tbsg_runtime.bundles.bundle import Bundle
from tbsg_runtime.core.spec import RowSpec
from tbsg_runtime.io.storage import Frozen
from tbsg_runtime.library.records import Layout, column, model_identity

VIDEOS, ROWS, GRAPHS, WORDS, MARKS, ENCODED = "videos", "rows", "graphs", "words", "marks", "encoded-"
VERSION_1 = "windows"  # its only table
ABOUT_KEY = "tbsg"  # in the metadata of the `id` column

ENTRIES = pa.schema(
    [
        ("id", pa.string()),  # a digest of `video`, so that no file name ever stands in a filter
        *((name, pa.string()) for name in ("video", "source", "name", "sha256", "video_stamp", "stamp")),
        ("present", pa.bool_()),
        ("content", pa.string()),
        *((name, pa.float64()) for name in ("duration_s", "step_s", "offset_s")),
        ("row_count", pa.int32()),
        ("row_type", pa.string()),
        ("cuts", pa.large_binary()),
        ("encoder", pa.string()),
        ("has_graph", pa.bool_()),
        *((name, pa.string()) for name in ("subtitles", "subtitles_stamp", "transcript")),
    ]
)
# Compressing rows would save a twelfth of their size, and nearly double the time to read them.
_UNCOMPRESSED = {"lance-encoding:compression": "none"}
_DATA = pa.field("data", pa.large_binary(), metadata=_UNCOMPRESSED)
PIECES = pa.schema([("content", pa.string()), ("piece", pa.int32()), _DATA])
PASSAGES = pa.schema(
    [
        ("content", pa.string()),
        ("words", pa.list_(pa.string())),
        ("times", pa.binary()),  # float32 seconds: each word's start and end
        *((name, pa.string()) for name in ("terms", "stems")),  # each with a full-text index
    ]
)
MARK_COLUMNS = pa.schema(
    [
        *((name, pa.string()) for name in ("id", "video", "name", "sha256", "query", "verdict")),
        *((name, pa.float64()) for name in ("start", "end", "made")),
        ("revision", pa.int32()),
        ("deleted", pa.bool_()),
    ]
)


def windows_schema(layout: Layout) -> pa.Schema:
    return pa.schema(
        [
            ("content", pa.string()),
            *((name, pa.int32()) for name in ("window", "first", "last")),
            *((name, pa.float64()) for name in ("owns_from", "owns_to")),
            ("graph", pa.large_binary()),  # in a video's first window, without features
            *(pa.field(column(name), pa.large_binary(), metadata=_UNCOMPRESSED) for name in layout.stored),
        ]
    )


def among(key: str, digests: Iterable[str]) -> str:
    return f"{key} IN ({', '.join(map(repr, digests))})"


def is_remote(location: Path | str) -> bool:
    return isinstance(location, str) and "://" in location


class About(Frozen):
    format_version: Literal[1, 2] = 2
    model: str  # what made the encodings: see `model_identity`
    bundles: tuple[str, ...]  # where to look for it: from the library's folder, then from the root
    made: str = Field(default_factory=lambda: uuid.uuid4().hex)  # tells it from an earlier library in the same place
    built_in: bool = False  # if so, `bundles` holds its name
    training_free: bool = False  # if so, it follows that model from one release to the next
    rows: RowSpec | None = None  # what the model takes; version 1 did not say
    speech: str | None = None  # the model that transcribes videos with no subtitles

    @classmethod
    def of(cls, bundle: Bundle, name: Path | str, library: Path | str) -> "About":
        places, spec = [str(name if is_built_in(name) else Path(name).resolve())], bundle.manifest.spec
        if not (is_built_in(name) or is_remote(library)):
            with suppress(ValueError):  # On Windows, there is no way from one drive to another.
                places.insert(0, os.path.relpath(places[0], Path(library).resolve()))
        return cls(
            model=model_identity(bundle),
            bundles=tuple(places),
            built_in=is_built_in(name),
            training_free=spec.origin == "training-free",
            rows=spec.rows,
        )

    @property
    def encoded(self) -> str:
        """The name of the table of its model's encodings."""
        return ENCODED + self.model

    @property
    def entries_schema(self) -> pa.Schema:
        return ENTRIES.set(0, ENTRIES.field(0).with_metadata({ABOUT_KEY: self.model_dump_json()}))
