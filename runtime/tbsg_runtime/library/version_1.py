"""Bring a library of version 1 to version 2, without its videos. It had one table, of encoded windows, and no rows."""

import re
from collections import defaultdict
from pathlib import Path
from typing import Any

import numpy as np

from tbsg_runtime.base.console import log, progress
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.bundles.built_in import ZERO_SHOT
from tbsg_runtime.bundles.bundle import Bundle
from tbsg_runtime.core.encoder import CLIP
from tbsg_runtime.core.spec import RowSpec
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.core.windows import Window
from tbsg_runtime.io import features
from tbsg_runtime.io.folders import is_there
from tbsg_runtime.io.identity import without_stream
from tbsg_runtime.io.storage import digest
from tbsg_runtime.library import tables
from tbsg_runtime.library.encoding import write_batches
from tbsg_runtime.library.records import Entry, Footage, Layout, Record, column, row_pieces
from tbsg_runtime.library.store import Store
from tbsg_runtime.library.tables import GRAPHS, ROWS, VERSION_1, About

# The training-free model of that release: its tensors, its identity with CLIP or test towers, and its rows.
WIDTHS = {"at": 1, "change": 512, "keys": 512, "mixing": 80}
IDENTITIES = [digest([None, WIDTHS, 1.0, text]) for text in ("clip", "random")]
ROW_SPEC = RowSpec.of(CLIP.seeing("centre"), TimeBase(step_s=1.0))
KEY_CENTRING = 0.6


def described(about: About) -> About:
    """With what that version left unsaid."""
    if about.format_version > 1 or about.model not in IDENTITIES:
        return about
    bundles = (f"{ZERO_SHOT}:{CLIP.backbone}",) if about.built_in else about.bundles
    return about.model_copy(update={"training_free": True, "rows": ROW_SPEC, "bundles": bundles})


def solve_rows(keys: np.ndarray, change: np.ndarray) -> np.ndarray:
    """The unit rows r, from change = r - b and keys = unit(r - 0.6 b), where b is a weighted mean of unit rows.

    0.4 r + 0.6 change lies along the key, which gives the part of r across it. The part along it makes up the unit
    length, and is positive because b is no longer than r. A row of zeros has no key, and stays zeros.
    """
    keys, change = keys.astype(float), change.astype(float)
    has_key = np.linalg.norm(keys, axis=1, keepdims=True) > 0.999
    across = (keys * (keys * change).sum(1, keepdims=True) - change) * KEY_CENTRING / (1 - KEY_CENTRING)
    along = np.sqrt(np.maximum(1 - (across**2).sum(1, keepdims=True), 0))
    return (has_key * (across + along * keys)).astype(np.float32)


def upgrade(store: Store, bundle: Bundle) -> None:
    """`bundle` is the library's model, unless that is training-free. The old table is whole until the last commit."""
    log.info("Bringing the library %s to this release's format. No video is opened.", store.location)
    about, old = described(store.about), store.table(VERSION_1)
    about = about.model_copy(update={"format_version": 2, "rows": about.rows or bundle.manifest.spec.rows})
    layout = Layout(WIDTHS, []) if about.training_free else Layout.of(bundle)
    for name, schema in {
        ROWS: tables.PIECES,
        GRAPHS: tables.PIECES,
        about.encoded: tables.windows_schema(layout),
    }.items():
        store.ensure_table(name, schema)
    listed = store.select(old, ["id", "video", "source", "stamp", "content", "duration_s", "window", *Window._fields])
    videos: dict[str, list[Record]] = defaultdict(list)
    for values in zip(*listed.values(), strict=True):
        videos[(record := dict(zip(listed, values, strict=True)))["id"]].append(record)
    footage: dict[str, Footage] = {}

    def converted(windows: list[Record]) -> dict[str, list[Record]]:
        assert about.rows
        windows.sort(key=lambda window: window["window"])
        content, duration_s, time = windows[0]["content"], windows[0]["duration_s"], about.rows.time
        stored = store.take(old, [window["_rowid"] for window in windows], ["tensors", "graph"])
        tensors = [_split(each["tensors"], layout.widths, store) for each in stored]
        if not about.training_free:
            footage[content] = Footage(content, duration_s, time.step_s, time.offset_s)
            graphs = [{"graph": each["graph"] and each["graph"].to_pybytes()} for each in stored]
            columns = [{column(name): x.tobytes() for name, x in each.items()} for each in tensors]
            return {about.encoded: [a | b | c for a, b, c in zip(windows, graphs, columns, strict=True)]}
        rows = np.zeros((windows[-1]["last"], CLIP.width), np.float32)
        for window, each in zip(windows, tensors, strict=True):
            count = window["last"] - window["first"]
            rows[window["first"] : window["last"]] = solve_rows(each["keys"][:count], each["change"][:count])
        file = features.FeatureFile(Path(), rows, time, duration_s, encoder=about.rows.encoder)
        footage[content] = Footage.of(content, file)
        return {ROWS: row_pieces(footage[content], rows)}

    distinct = {windows[0]["content"]: windows for windows in videos.values()}
    write_batches(store, map(converted, progress(distinct.values(), "Converting")))
    entries = (_entry(store, windows[0], footage[windows[0]["content"]]) for windows in videos.values())
    store.write_videos(about, {entry.id: entry for entry in entries}.values())
    store.tidy()


def _split(stored: Any, widths: dict[str, int], store: Store) -> dict[str, np.ndarray]:
    """One window's tensors, which lay end to end in order of name."""
    if len(stored) % (4 * sum(widths.values())):
        raise TbsgError(f"The library {store.location} is damaged: a window's tensors are cut short.")
    values = np.frombuffer(stored, "<f4")
    parts = np.split(values, np.cumsum(list(widths.values()))[:-1] * (len(values) // sum(widths.values())))
    return {name: part.reshape(-1, width) for (name, width), part in zip(widths.items(), parts, strict=True)}


def _entry(store: Store, record: Record, footage: Footage) -> Entry:
    video, source = (_own_upload(store, record[name]) for name in ("video", "source"))
    is_raw = source.suffix.lower() not in features.SUFFIXES
    name, sha256 = (source.name, footage.content.split()[0]) if is_raw else (without_stream(source.stem), None)
    return Entry(store.video_id(video), str(video), str(source), name, sha256, None, record["stamp"], True, footage)


def _own_upload(store: Store, recorded: str) -> Path:
    """Uploads were recorded by absolute path, and the library may have been moved since."""
    match = re.search(r"uploads[/\\][0-9a-f]{16}[/\\][^/\\]+$", recorded)
    moved = store.folder / match[0].replace("\\", "/") if match and store.folder else None
    return moved if moved and is_there(moved) else Path(recorded)
