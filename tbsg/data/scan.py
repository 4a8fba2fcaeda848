"""The one pass over a data set's features and graphs. It keeps all that later checks need, and none of the bulk."""

import re
import zlib
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from pathlib import Path

import numpy as np

from tbsg.data.findings import Findings
from tbsg.data.graphs import outline
from tbsg.data.locate import Stream
from tbsg.data.options import DataFiles
from tbsg.encoders.names import published
from tbsg_runtime.base.console import progress
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.core.encoder import VGG_MODEL, built_in
from tbsg_runtime.core.spec import ASSUMED, UNNAMED, RowSpec
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io import features
from tbsg_runtime.io.features.streams import TRANSPOSED
from tbsg_runtime.scene.graph import SceneGraph

WIDTHS = {"vgg": (4096,), "i3d": (1024, 2048), "sf-clip": (2816,)}  # of the backbones that are not encoders


@dataclass(frozen=True)
class Rows:
    """What one video's feature files say about themselves."""

    count: int
    path: Path  # of the first stream, like the next two
    time: TimeBase | None
    duration_s: float | None
    times: tuple[tuple[Path, TimeBase], ...]  # of every stream that states one
    uneven: bool  # whether its streams differ by a row
    cuts_s: tuple[float, ...] | None


@dataclass
class Scan:
    spec: RowSpec | None  # Its time base is settled later, once every file has been seen.
    rows: dict[str, Rows] = field(default_factory=dict)
    outlines: dict[str, SceneGraph] = field(default_factory=dict)
    checksums: dict[str, int] = field(default_factory=dict)  # of each video's rows and then its graph
    labels: dict[str, None] = field(default_factory=dict)

    def add_rows(self, video: str, read: Sequence[features.FeatureFile], files: DataFiles) -> None:
        self.spec = self.spec or _first_spec(files, read)
        rows = features.join_streams([replace(file, time=None) for file in read], self.spec)
        times = tuple((file.path, file.time) for file in read if file.time)
        uneven = any(len(file.rows) != len(rows) for file in read)
        self.rows[video] = Rows(
            len(rows), read[0].path, read[0].time, read[0].duration_s, times, uneven, read[0].cuts_s
        )
        self.checksums[video] = zlib.crc32(rows.data)

    def add_graph(self, video: str, path: Path, files: DataFiles) -> None:
        graph = SceneGraph.load(path)
        if graph.leaks_answers and not files.oracle:
            raise TbsgError(
                f"{path} was sampled at frames chosen inside the annotated actions, which gives the "
                "answers away. Pass --oracle to use it all the same; the results are then labelled so."
            )
        self.outlines[video] = outline(graph)
        self.labels.update(dict.fromkeys(graph.labels))
        for column in graph.columns.values():
            self.checksums[video] = zlib.crc32(np.asarray(column).data, self.checksums.get(video, 0))


def scan_videos(
    videos: Sequence[str],
    streams: Sequence[Stream],
    graphs: Mapping[str, Path],
    files: DataFiles,
    model_rows: RowSpec | None,
    findings: Findings,
) -> Scan:
    if model_rows is not None:
        if model_rows.backbone == "synthetic":
            raise TbsgError("This model was trained on the synthetic sample and knows nothing of real videos.")
        if files.backbone:
            model_rows.check_backbone(files.backbone)
    elif files.backbone:
        _usual(files.backbone)  # A wrong name is reported once.
    scan = Scan(model_rows)
    for video in progress(videos, "Checking features"):
        if streams and all(video in stream for stream in streams):
            with findings.about("features"):
                scan.add_rows(video, [stream[video]() for stream in streams], files)
        if video in graphs:
            with findings.about("graphs"):
                scan.add_graph(video, graphs[video], files)
    if not (model_rows or files.backbone) and scan.spec and scan.spec.backbone == UNNAMED:
        findings.note(
            "The files do not say which encoder made them, so their rows are taken to share no space with text. "
            "If they are CLIP's or SigLIP 2's, --backbone clip or siglip2 trains a far better model."
        )
    if uneven := [video for video, rows in scan.rows.items() if rows.uneven]:
        findings.note(f"The streams of {len(uneven)} videos differ by a row, which is cut. The first is {uneven[0]}.")
    return scan


def _usual(backbone: str) -> str:
    return backbone if backbone in (*WIDTHS, UNNAMED) else published(backbone).backbone


def _stated(read: Sequence[features.FeatureFile]) -> str:
    """The backbone that a video's files say they are from."""
    for file in read:
        if known := file.encoder or built_in(file.model or ""):
            return known.backbone
        if file.model == VGG_MODEL and len(read) == 1:
            return "vgg"
        if file.model and re.fullmatch(r"[\w.-]*[A-Z\d][\w.-]*/\w+", file.model):  # It may be open_clip's.
            with suppress(TbsgError):
                return published(file.model).backbone
    return UNNAMED


def _first_spec(files: DataFiles, read: Sequence[features.FeatureFile]) -> RowSpec:
    """The first video that fits the backbone sets the widths for all."""
    widths, backbone = tuple(file.rows.shape[1] for file in read), _usual(files.backbone or _stated(read))
    encoder = ASSUMED.get(backbone) if backbone in (*WIDTHS, UNNAMED) else published(backbone)
    if encoder:
        recorded = (file.encoder for file in read if file.encoder and file.encoder.shares_space(encoder))
        encoder = next(recorded, encoder)
    usual = WIDTHS.get(backbone) or ((encoder.width,) if encoder else ())
    if not usual or sum(widths) in usual or (backbone not in WIDTHS and widths.count(usual[0]) == 1):
        return RowSpec(backbone=backbone, widths=widths, time=TimeBase(step_s=1), model=read[0].model, encoder=encoder)
    found = " and ".join(f"{file.path} has shape {list(file.rows.shape)}" for file in read)
    hint = " For rows from any other extractor, leave --backbone out."
    if sum(len(file.rows) for file in read) in usual or len(read[0].rows) in usual:
        hint = TRANSPOSED
    elif len(read) > 1:
        hint = " Several --features folders are joined side by side, as streams of the same videos."
    raise TbsgError(f"{found}, but {backbone} rows are {' or '.join(map(str, usual))} wide.{hint}")
