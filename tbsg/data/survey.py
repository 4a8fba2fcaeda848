"""Open a data set from the user's files. Every file is read and checked once, before any long work starts."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from tbsg.data.annotations import Query, read_annotations
from tbsg.data.clipping import Fitted, check_inside, fit
from tbsg.data.dataset import Dataset, Video
from tbsg.data.durations import match_durations, read_durations
from tbsg.data.findings import Findings
from tbsg.data.locate import Stream, locate_features, locate_graphs
from tbsg.data.options import DataFiles
from tbsg.data.scan import Scan, scan_videos
from tbsg.data.timing import settle_time
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.core.spec import RowSpec
from tbsg_runtime.io import features
from tbsg_runtime.scene.graph import SceneGraph

__all__ = ["DataFiles", "Survey", "open_dataset", "survey"]


@dataclass(frozen=True)
class Survey:
    """All that could be learnt of a data set. It is complete if there was no fault."""

    annotated: list[Query]  # as the files have them
    fitted: Fitted
    streams: list[Stream]
    graphs: dict[str, Path]
    scan: Scan
    spec: RowSpec | None
    stated_s: dict[str, float]  # the durations that some file gives
    durations_s: dict[str, float]  # those, and the rest as their rows imply


def survey(
    files: DataFiles, model_rows: RowSpec | None, for_training: bool, findings: Findings, any_time: bool = False
) -> Survey:
    queries = read_annotations(files.annotations, findings)
    videos = list(dict.fromkeys(query.video for query in queries))
    streams, graphs, first_names = _locate(files, videos, findings)
    queries = [replace(query, video=first_names.get(query.video, query.video)) for query in queries]
    videos = list(dict.fromkeys(query.video for query in queries))
    listed: dict[str, float] = {}
    if files.durations:
        with findings.about("durations"):
            listed = match_durations(videos, read_durations(files.durations, findings), findings)
    scan = scan_videos(videos, streams, graphs, files, model_rows, findings)

    stated_s = {video: rows.duration_s for video, rows in scan.rows.items() if rows.duration_s}
    stated_s |= {query.video: query.duration_s for query in queries if query.duration_s} | listed
    spec, durations_s = None, stated_s
    if scan.spec and scan.rows:
        with findings.about("time"):
            time = settle_time(files, model_rows, scan.rows, stated_s, findings, any_time)
            spec = scan.spec.model_copy(update={"time": time})
            durations_s = {video: time.duration_s(rows.count) for video, rows in scan.rows.items()} | stated_s
    with findings.about("time"):
        check_inside(queries, durations_s, spec.time.step_s if spec else None)
    fitted = fit(queries, stated_s, for_training, findings)
    if queries and not fitted.queries:
        findings.fault("annotations", "No annotation has a usable moment.")
    return Survey(queries, fitted, streams, graphs, scan, spec, stated_s, durations_s)


def _locate(
    files: DataFiles, videos: Sequence[str], findings: Findings
) -> tuple[list[Stream], dict[str, Path], dict[str, str]]:
    """Also each video's first name. One that has two must not fall on both sides of a validation split."""
    streams: list[Stream] = [{} for _ in files.features]
    graphs: dict[str, Path] = {}
    for stream, place in zip(streams, files.features, strict=True):
        with findings.about("missing"):
            stream |= locate_features(place, videos, findings)
    if files.graphs:
        with findings.about("missing"):
            graphs = locate_graphs(files.graphs, videos, findings)
    names: dict[object, str] = {}
    first_names = {video: names.setdefault(read, video) for stream in streams[:1] for video, read in stream.items()}
    return streams, graphs, first_names


def open_dataset(
    files: DataFiles, model_rows: RowSpec | None = None, for_training: bool = False, any_time: bool = False
) -> Dataset:
    """`model_rows` is what an existing model takes. It supplies the backbone and time base, and must match them.

    A model that takes `any_time` supplies one only where the data has none.
    """
    if not files.annotations or not files.features:
        raise TbsgError("Data takes both --annotations FILE and --features DIR.")
    found = survey(files, model_rows, for_training, Findings(), any_time)
    scan, spec, streams, graphs = found.scan, found.spec, found.streams, found.graphs
    assert spec

    def read_rows(video: str) -> np.ndarray:
        return features.join_streams([stream[video]() for stream in streams], spec)

    videos = {
        video: Video(rows.count, found.durations_s[video], scan.checksums[video], scan.outlines.get(video), rows.cuts_s)
        for video, rows in scan.rows.items()
    }
    read_graph = (lambda video: SceneGraph.load(graphs[video])) if graphs else None
    oracle = any(graph.leaks_answers for graph in scan.outlines.values())
    dataset = Dataset(found.fitted.queries, videos, spec, read_rows, read_graph, tuple(scan.labels), oracle)
    negatives = found.fitted.negatives if for_training else []
    return replace(dataset, negatives=negatives).only([*dataset.by_video, *(query.video for query in negatives)])
