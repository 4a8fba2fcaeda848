"""What a library's tables hold of a video, and how it gets there and back."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.bundles import built_in
from tbsg_runtime.bundles.bundle import Bundle
from tbsg_runtime.core.encoder import Encoder
from tbsg_runtime.core.pipeline import EncodedVideo
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.features import FeatureFile
from tbsg_runtime.io.identity import Identity
from tbsg_runtime.io.storage import digest
from tbsg_runtime.scene.graph import SceneGraph

UNITS = "units"  # An output of the video graph with this name is the unit-length shared columns, and is not stored.
HUB = "hub"  # The output that is taken from their products with a probe.
CODES = "codes"  # What is stored in their place, for the shortlist: see `row_codes`.
FORCED = "forced-"  # starts the content of subtitles that have only some of what is said
ROWS_PER_PIECE = 32
GRAPH_PIECE_BYTES = 16 << 20
HALF_RANGE = (1e-3, 6e4)  # Rows whose largest value lies outside it would vanish or overflow in float16.
Record = dict[str, Any]


class StoreError(TbsgError):
    """A library's tables could not be read or written, through no fault of the request."""


class Footage(NamedTuple):
    """What is known of one content, under however many paths it is listed."""

    content: str  # a digest of its files, by which the other tables hold it
    duration_s: float
    step_s: float
    offset_s: float
    row_count: int | None = None  # None if it has no rows, as after version 1
    row_type: str | None = None
    cuts: bytes | None = None  # float64 seconds
    encoder: str | None = None  # the record that its rows came with, as JSON
    has_graph: bool = False

    @classmethod
    def of(cls, content: str, file: FeatureFile, has_graph: bool = False) -> "Footage":
        assert file.time and file.duration_s
        peak = np.abs(file.rows).max()
        return cls(
            content,
            file.duration_s,
            file.time.step_s,
            file.time.offset_s,
            len(file.rows),
            "<f2" if HALF_RANGE[0] <= peak <= HALF_RANGE[1] or not peak else "<f4",
            None if file.cuts_s is None else np.array(file.cuts_s, "<f8").tobytes(),
            file.encoder.model_dump_json() if file.encoder else None,
            has_graph,
        )

    @property
    def time(self) -> TimeBase:
        return TimeBase(step_s=self.step_s, offset_s=self.offset_s)

    @property
    def cuts_s(self) -> tuple[float, ...] | None:
        return None if self.cuts is None else tuple(np.frombuffer(self.cuts, "<f8").tolist())

    def feature_file(self, path: Path, rows: np.ndarray) -> FeatureFile:
        encoder = Encoder.model_validate_json(self.encoder) if self.encoder else None
        return FeatureFile(path, rows, self.time, self.duration_s, cuts_s=self.cuts_s, encoder=encoder)


class Entry(NamedTuple):
    """A video at one path."""

    id: str
    video: str  # the file to play, or else the features
    source: str  # the file that was encoded
    name: str  # with `sha256`, its identity
    sha256: str | None  # of the video, if that is known
    video_stamp: str | None  # `video`'s stamp when it had that checksum
    stamp: str  # changes when any of its files may have
    present: bool  # If not, its file was gone when last looked for, and it is kept only in case that returns.
    footage: Footage
    subtitles: str | None = None  # the content of their words, by which the table of words holds them
    subtitles_stamp: str | None = None  # changes when they may have
    transcript: str | None = None  # the content of its words, if it has been transcribed

    @property
    def is_subtitled(self) -> bool:
        return self.subtitles is not None and not self.subtitles.startswith(FORCED)

    @property
    def words(self) -> str | None:
        """The content of those that are searched."""
        return self.subtitles if self.is_subtitled else self.transcript or self.subtitles

    @property
    def is_heard(self) -> bool:
        return self.words == self.transcript

    @property
    def identity(self) -> Identity:
        return Identity(self.name, self.sha256)

    @property
    def sound(self) -> str:
        """Tells its sound from any other. Features that record no checksum may outlive a version of their video."""
        return self.sha256 or self.stamp


def model_identity(bundle: Bundle) -> str:
    """The same for every export of one model, and for no other: encodings fit any bundle that has it.

    The training-free model has no trained weight, and its derived ones differ in their last bits between machines.
    """
    manifest, spec = bundle.manifest, bundle.manifest.spec
    widths = {name: tensor.shape[1] for name, tensor in manifest.graphs["video"].outputs.items()}
    if spec.origin == "training-free":
        encoder = spec.rows.encoder and spec.rows.encoder.name
        return digest([built_in.VERSION, widths, spec.window_rows, encoder, spec.text])
    return digest([manifest.files["model.safetensors"], widths, spec.rows.time.step_s, spec.text])


@dataclass(frozen=True)
class Layout:
    """The tensors that one model makes of a window."""

    widths: dict[str, int]  # in order of name
    probed: list[str]

    @classmethod
    def of(cls, bundle: Bundle) -> "Layout":
        graphs = bundle.manifest.graphs
        widths = {name: int(tensor.shape[1]) for name, tensor in sorted(graphs["video"].outputs.items())}
        return cls(widths, sorted(graphs["probe"].outputs))

    @property
    def stored(self) -> list[str]:
        return [name for name in self.widths if name != UNITS] + [CODES] * (UNITS in self.probed)


def column(tensor: str) -> str:
    return f"tensor_{tensor}"


def _stored(tensors: dict[str, np.ndarray]) -> dict[str, bytes]:
    stored = {name: x.astype("<f4", copy=False).tobytes() for name, x in tensors.items() if name != UNITS}
    if UNITS in tensors:
        from tbsg_runtime.library import row_codes  # Numba takes a third of a second to load.

        stored[CODES] = row_codes.encode(tensors[UNITS], tensors[HUB][:, 0])
    return stored


def window_records(content: str, video: EncodedVideo) -> list[Record]:
    return [
        {
            "content": content,
            "window": index,
            **window._asdict(),
            "graph": video.graph.to_bytes() if video.graph and not index else None,
            **{column(name): data for name, data in _stored(tensors).items()},
        }
        for index, (window, tensors) in enumerate(zip(video.windows, video.pipeline.on_host(video), strict=True))
    ]


def row_pieces(footage: Footage, rows: np.ndarray) -> list[Record]:
    firsts = range(0, len(rows), ROWS_PER_PIECE)
    return _pieces(
        footage.content, (rows[at : at + ROWS_PER_PIECE].astype(footage.row_type).tobytes() for at in firsts)
    )


def graph_pieces(content: str, graph: SceneGraph) -> list[Record]:
    data = graph.to_bytes()
    return _pieces(content, (data[at : at + GRAPH_PIECE_BYTES] for at in range(0, len(data), GRAPH_PIECE_BYTES)))


def _pieces(content: str, parts: Iterable[bytes]) -> list[Record]:
    return [{"content": content, "piece": index, "data": data} for index, data in enumerate(parts)]
