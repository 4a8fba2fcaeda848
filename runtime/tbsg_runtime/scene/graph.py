"""The frame-level scene graph of one video, in memory and on disk."""

import inspect
import json
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, fields
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy

from tbsg_runtime.base.errors import FileFault, TbsgError, naming, parsing, unnamed
from tbsg_runtime.base.limits import (
    MAX_GRAPH_BYTES,
    MAX_GRAPH_FRAMES,
    MAX_GRAPH_NODES,
    MAX_LABELS,
    MAX_NODE_WIDTH,
    check_bytes,
)
from tbsg_runtime.core.arrays import Array, DeviceArray, as_array
from tbsg_runtime.io.storage import check_version, write_bytes

FORMAT_VERSION = 1
SUFFIX = ".safetensors"
ABOUT = ("labels", "source", "settings", "leaks_answers", "object_threshold", "relation_threshold")
NODE_FEATURES = ("object_box", "object_visual", "object_union", "relation_visual")


def _check_size(name: str, shape: Sequence[int]) -> None:
    limits = (MAX_GRAPH_FRAMES if name == "frame_times_s" else MAX_GRAPH_NODES, MAX_NODE_WIDTH)
    for size, limit, axis in zip(shape, limits, ("rows", "columns"), strict=False):
        if size > limit:
            raise TbsgError(f"{name} has {size:,} {axis}, and the limit is {limit:,}.")


@dataclass(frozen=True, eq=False, kw_only=True)
class SceneGraph:
    """Objects and relations detected in the frames of a video, one array per column.

    It is checked once, when it is made. Objects and relations may come in any order.
    """

    frame_times_s: np.ndarray  # [frames], rising, on a uniform clock
    labels: tuple[str, ...]  # object classes and predicates, as words
    object_frame: np.ndarray  # [objects], index into frame_times_s
    object_label: np.ndarray  # [objects], index into labels
    object_score: np.ndarray  # [objects], 0 to 1
    relation_subject: np.ndarray  # [relations], index of an object
    relation_predicate: np.ndarray  # [relations], index into labels
    relation_object: np.ndarray  # [relations], index of an object in the subject's frame
    relation_score: np.ndarray  # [relations], 0 to 1
    object_box: Any = None  # [objects, 4]: x1, y1, x2, y2 as fractions of the frame
    object_visual: Any = None  # [objects, width]
    object_union: Any = None  # [objects, width]
    relation_visual: Any = None  # [relations, width]
    source: str = "custom"
    settings: str = ""  # of the source; a model takes only graphs made as its training graphs were
    leaks_answers: bool = False  # its frames were chosen using the annotations
    object_threshold: float = 0.0  # the scores from which this source's detections are worth keeping
    relation_threshold: float = 0.0
    relation_frame: np.ndarray = field(init=False)
    frame_interval_s: float | None = field(init=False)

    def __post_init__(self) -> None:
        for name, value in self.columns.items():
            _check_size(name, value.shape)
        self._check_frames_and_labels()
        self._check_about()
        objects, relations = np.size(self.object_frame), np.size(self.relation_subject)
        self._check_index("object_frame", objects, len(self.frame_times_s))
        self._check_index("object_label", objects, len(self.labels))
        self._check_index("relation_subject", relations, objects)
        self._check_index("relation_object", relations, objects)
        self._check_index("relation_predicate", relations, len(self.labels))
        self._check_score("object_score", objects)
        self._check_score("relation_score", relations)
        for name, value in self.features.items():
            self._check_feature(name, value, objects if name.startswith("object") else relations)
        self._set("relation_frame", self.object_frame[self.relation_subject])
        if (self.relation_frame != self.object_frame[self.relation_object]).any():
            raise TbsgError("A relation's subject and object must be in the same frame.")
        if (order := self._sort_by_frame("object")) is not None:
            moved_to = np.argsort(order).astype(np.int32)
            self._set("relation_subject", moved_to[self.relation_subject])
            self._set("relation_object", moved_to[self.relation_object])
        self._sort_by_frame("relation")

    @property
    def features(self) -> dict[str, Array]:
        """The node features that this graph has, as float16."""
        return {name: value for name in NODE_FEATURES if (value := getattr(self, name)) is not None}

    @property
    def feature_widths(self) -> dict[str, int]:
        return {name: value.shape[1] for name, value in self.features.items()}

    @property
    def columns(self) -> dict[str, Array]:
        values = {column.name: getattr(self, column.name) for column in fields(self) if column.init}
        return {name: value for name, value in values.items() if isinstance(value, Array)}

    def without_features(self) -> "SceneGraph":
        """What is shown to people. It keeps a copy of the boxes, unless they are on the GPU."""
        bare, boxes = object.__new__(SceneGraph), self.object_box
        vars(bare).update(vars(self), **dict.fromkeys(NODE_FEATURES))
        bare._set("object_box", boxes.copy() if isinstance(boxes, np.ndarray) else None)
        return bare

    def save(self, path: Path | str) -> None:
        write_bytes(Path(path), self.to_bytes())

    def to_bytes(self) -> bytes:
        if any(isinstance(value, DeviceArray) for value in self.features.values()):
            raise TbsgError("A scene graph whose features are on the GPU cannot be saved.")
        about = {name: getattr(self, name) for name in ABOUT}
        metadata = {"tbsg": json.dumps({"format_version": FORMAT_VERSION, **about})}
        columns = {name: np.asarray(value) for name, value in self.columns.items()}
        return safetensors.numpy.save(columns, metadata)

    @classmethod
    def from_bytes(cls, data: bytes) -> "SceneGraph":
        """For graphs that a library holds. safetensors gives metadata only from a file, so the header is read here."""
        about = json.loads(json.loads(data[8 : 8 + int.from_bytes(data[:8], "little")])["__metadata__"]["tbsg"])
        check_version(about.pop("format_version"), FORMAT_VERSION, Path("A stored scene graph"))
        return cls(**(about | safetensors.numpy.load(data)))

    @classmethod
    def load(cls, path: Path | str) -> "SceneGraph":
        with naming(path, "a scene graph"):
            check_bytes(Path(path).stat().st_size, MAX_GRAPH_BYTES)
            with parsing():
                file = safetensors.safe_open(path, "numpy")
                about = json.loads((file.metadata() or {})["tbsg"])
            with file:
                if not isinstance(about, dict) or "format_version" not in about:
                    raise FileFault("'format_version' is missing")
                check_version(about.pop("format_version"), FORMAT_VERSION, Path(path))
                names = file.keys()
                with unnamed():
                    for name in names:
                        _check_size(name, file.get_slice(name).get_shape())
                    with parsing():
                        columns = {name: file.get_tensor(name) for name in names}
                        inspect.signature(cls).bind(**about, **columns)  # names a part that is missing or unknown
                    return cls(**about, **columns)

    def _set(self, name: str, value: object) -> None:
        object.__setattr__(self, name, value)

    def _check_frames_and_labels(self) -> None:
        times = np.asarray(as_array(self.frame_times_s, np.float64, "frame_times_s"))
        if times.ndim != 1 or not len(times) or (np.diff(times) <= 0).any():
            raise TbsgError("frame_times_s must be a list of rising times, with at least one frame.")
        self._set("frame_times_s", times)
        self._set("frame_interval_s", float(np.median(np.diff(times))) if len(times) > 1 else None)
        if not isinstance(self.labels, Iterable):
            raise TbsgError("labels must be a list of words or phrases.")
        self._set("labels", tuple(self.labels))
        if not all(isinstance(label, str) and label.replace("_", "").strip() for label in self.labels):
            raise TbsgError("Every label must be a word or a phrase.")
        if not 1 <= len(set(self.labels)) == len(self.labels) <= MAX_LABELS:
            raise TbsgError(f"A scene graph needs from 1 to {MAX_LABELS} labels, each listed once.")

    def _check_about(self) -> None:
        if not (isinstance(self.source, str) and isinstance(self.settings, str)):
            raise TbsgError("A scene graph's source and settings must be text.")
        if self.leaks_answers not in (True, False):
            raise TbsgError(f"leaks_answers must be true or false, not {self.leaks_answers!r}.")
        self._set("leaks_answers", bool(self.leaks_answers))
        for name in ("object_threshold", "relation_threshold"):
            if not (isinstance(value := getattr(self, name), int | float | np.number) and 0 <= value <= 1):
                raise TbsgError(f"A scene graph's thresholds must be from 0 to 1, and {name} is {value!r}.")
            self._set(name, float(value))  # JSON does not take NumPy's numbers.

    def _check_index(self, name: str, length: int, limit: int) -> None:
        index = np.asarray(getattr(self, name))
        if index.shape != (length,) or (length and index.dtype.kind not in "iu"):
            raise TbsgError(f"{name} must be {length} integers, not {index.dtype}{list(index.shape)}.")
        if length and not (index.min() >= 0 and index.max() < limit):
            raise TbsgError(f"{name} must be from 0 to {limit - 1}, but runs from {index.min()} to {index.max()}.")
        self._set(name, index.astype(np.int32))

    def _check_score(self, name: str, length: int) -> None:
        scores = np.asarray(as_array(getattr(self, name), np.float32, name))
        if scores.shape != (length,) or (scores < 0).any() or (scores > 1).any():
            raise TbsgError(f"{name} must be {length} probabilities from 0 to 1. Logits need a sigmoid first.")
        self._set(name, np.abs(scores))  # -0.0 would break the constructor's ordering by bit pattern

    def _check_feature(self, name: str, value: Any, length: int) -> None:
        array = as_array(value, np.float16, name)
        if array.ndim != 2 or len(array) != length or not array.shape[1]:
            raise TbsgError(f"{name} must have shape [{length}, width], not {list(array.shape)}.")
        in_pixels = name == "object_box" and isinstance(array, np.ndarray) and np.abs(array).max(initial=0) > 2
        if in_pixels or (name == "object_box" and array.shape[1] != 4):
            raise TbsgError("object_box must be x1, y1, x2, y2 as fractions of the frame's width and height.")
        self._set(name, array)

    def _sort_by_frame(self, kind: str) -> np.ndarray | None:
        """Put one kind of node in frame order. Returns the order used, or None if they were in order already."""
        frames = getattr(self, f"{kind}_frame")
        if (np.diff(frames) >= 0).all():
            return None
        order = np.argsort(frames, kind="stable")
        for name, value in (self.columns | {f"{kind}_frame": frames}).items():
            if name.startswith(kind):
                if isinstance(value, DeviceArray):
                    raise TbsgError(f"{name} is on the GPU, so its rows must already be in frame order.")
                self._set(name, value[order])
        return order
