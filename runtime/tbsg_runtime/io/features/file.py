"""One video's features: a matrix of rows, and whatever the file says about its own time base."""

import json
from collections.abc import Callable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel, ConfigDict

from tbsg_runtime.base.errors import FileFault, TbsgError, naming, parsing
from tbsg_runtime.base.limits import MAX_ROWS
from tbsg_runtime.core.arrays import as_array
from tbsg_runtime.core.encoder import CLIP, Encoder
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.features import hdf5, numpy_files, torch_files
from tbsg_runtime.io.features.stored import Stored, check_size
from tbsg_runtime.io.storage import atomic_file

READERS: dict[str, Callable[[Path], AbstractContextManager[dict[str, Stored]]]] = {
    ".npy": numpy_files.npy_arrays,
    ".npz": numpy_files.npz_arrays,
    **dict.fromkeys(hdf5.SUFFIXES, hdf5.arrays),
    **dict.fromkeys((".pt", ".pth"), torch_files.arrays),
}
SUFFIXES = tuple(READERS)
NUMPY_SUFFIXES = (".npy", ".npz")
TIME_KEYS = ("frame_timestamps", "timestamps", "times")
MIN_WIDTH = 64  # Beside a matrix as wide as this, a narrower one is boxes or times.


@dataclass(frozen=True)
class FeatureFile:
    path: Path
    rows: np.ndarray
    time: TimeBase | None = None
    duration_s: float | None = None
    model: str | None = None  # what made it
    cuts_s: tuple[float, ...] | None = None  # where the picture cuts; None if the pixels were not looked at
    video_sha256: str | None = None  # of the video that it was extracted from
    encoder: Encoder | None = None  # where the file carries the record


class _MadeFrom(BaseModel):
    sha256: str | None = None


class _Metadata(BaseModel):
    """The keys that we read of `metadata_json`, which other tools write too."""

    model_config = ConfigDict(protected_namespaces=())

    duration: float | None = None
    model_name: Any = None
    pretrained: Any = None  # open_clip's tag, where a tool keeps it apart from the name
    cuts_s: tuple[float, ...] | None = None
    made_from: _MadeFrom | None = None


class _OurMetadata(_Metadata):
    time: TimeBase
    encoder: Encoder | None = None


def read_features(path: Path) -> FeatureFile:
    with naming(path, "features"), READERS.get(path.suffix.lower(), numpy_files.npy_arrays)(path) as arrays:
        return _feature_file(path, arrays)


def read_member(path: Path, member: str) -> FeatureFile:
    """One video of an HDF5 file that holds many."""
    with naming(path / member, "features"), hdf5.arrays(path, member) as arrays:
        return _feature_file(path / member, arrays)


def _feature_file(path: Path, arrays: dict[str, Stored]) -> FeatureFile:
    matrix, shape = _find_matrix(arrays)
    check_size(shape, matrix.dtype, matrix.disk_bytes)
    check_row_count(shape[0], path)
    if not shape[1]:
        raise FileFault("its rows are empty")
    rows = np.asarray(as_array(matrix.read().reshape(shape), np.float32, path))
    about = _metadata(arrays["metadata_json"].read()) if _is_text(arrays.get("metadata_json")) else _Metadata()
    times = next((arrays[key].read() for key in TIME_KEYS if _are_times(arrays.get(key), len(rows))), None)
    duration_s = about.duration or None
    if duration_s is not None and not 0 < duration_s < np.inf:
        raise FileFault(f"it gives the video's duration as {duration_s}, where a positive number is expected")
    tag = about.pretrained if isinstance(about.pretrained, str) else None
    model = "/".join(str(part) for part in (about.model_name, tag) if part) if about.model_name else None
    if not (isinstance(about, _OurMetadata) and about.made_from):
        return FeatureFile(path, rows, _time_base(times), duration_s, model, about.cuts_s)
    encoder = about.encoder or (CLIP.seeing("centre") if model == CLIP.name else None)  # as version 1 wrote them
    return FeatureFile(path, rows, about.time, duration_s, model, about.cuts_s, about.made_from.sha256, encoder)


def _metadata(text: np.ndarray) -> _Metadata:
    with parsing():
        values = json.loads(text.item())
    is_ours = isinstance(values, dict) and values.get("made_from") is not None
    with parsing():
        return (_OurMetadata if is_ours else _Metadata).model_validate(values)


def _is_text(array: Stored | None) -> bool:
    return array is not None and array.dtype.kind in "US"


def _are_times(array: Stored | None, rows: int) -> bool:
    return array is not None and array.shape == (rows,) and array.dtype.kind in "fiu"


def _find_matrix(arrays: dict[str, Stored]) -> tuple[Stored, tuple[int, ...]]:
    """The array that holds the rows, and its shape without the axes of length 1 that batching and pooling leave."""
    floats = {key: array.shape for key, array in arrays.items() if array.dtype.kind == "f"}
    squeezed = {key: tuple(size for size in shape if size != 1) for key, shape in floats.items()}
    matrices = {key: shape if len(shape) == 2 else squeezed[key] for key, shape in floats.items()}
    matrices = {key: shape for key, shape in matrices.items() if len(shape) == 2}
    for keys in (
        [key for key in matrices if key == "features"],
        list(matrices),
        [key for key, shape in matrices.items() if shape[1] >= MIN_WIDTH],
        [key for key in matrices if len(floats[key]) == 2 and matrices[key][1] >= MIN_WIDTH],
    ):
        if len(keys) == 1:
            return arrays[keys[0]], matrices[keys[0]]
    found = [f"{key} {array.dtype}{list(array.shape)}" for key, array in arrays.items()]
    raise FileFault(
        "expected one float matrix [rows, width], or one named 'features', and found "
        + (", ".join(found[:6]) or "no array")
        + f" and {len(found) - 6:,} more" * (len(found) > 6)
    )


def write_features(path: Path, features: FeatureFile, made_from: dict[str, object]) -> None:
    time = features.time
    assert time
    about = {"duration": features.duration_s, "model_name": features.model, "cuts_s": features.cuts_s}
    encoder = features.encoder and features.encoder.model_dump()
    metadata_json = json.dumps({**about, "encoder": encoder, "made_from": made_from, "time": time.model_dump()})
    rows = features.rows.astype(np.float16)
    with atomic_file(path) as scratch, scratch.open("wb") as file:
        np.savez(file, features=rows, frame_timestamps=time.centres_s(len(rows)), metadata_json=metadata_json)


def _time_base(times: np.ndarray | None) -> TimeBase | None:
    if times is None or len(times) < 2:
        return None
    if not (np.isfinite(times).all() and times[-1] > times[0]):
        raise FileFault("its timestamps do not rise")
    step_s = (float(times[-1]) - float(times[0])) / (len(times) - 1)
    with parsing():
        time = TimeBase(step_s=step_s, offset_s=float(times[0]))
    if np.abs(time.to_rows(times.astype(float)) - np.arange(len(times))).max() > 0.5:
        raise FileFault("its timestamps are not evenly spaced")
    return time


def check_row_count(rows: int, name: object) -> None:
    if not 1 <= rows <= MAX_ROWS:
        raise TbsgError(f"{name} has {rows:,} rows. A video needs from 1 to {MAX_ROWS:,}.")
