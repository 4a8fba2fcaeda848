"""Everything that `tbsg serve-bench` reports, as one dictionary."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from itertools import zip_longest
from pathlib import Path
from typing import Any

import numpy as np

from tbsg_runtime.backends.bucketed import BucketedBackend
from tbsg_runtime.backends.cpu import CpuBackend
from tbsg_runtime.base.console import log, progress
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.bench import workload
from tbsg_runtime.bench.cold import cold_start
from tbsg_runtime.bench.jobs import QUERIES_PER_VIDEO, ROTATION, Jobs, percentiles, timed, under_load
from tbsg_runtime.bench.workload import Video
from tbsg_runtime.bundles import reference
from tbsg_runtime.bundles.retriever import Retriever
from tbsg_runtime.core.pipeline import Pipeline
from tbsg_runtime.io.features import join_streams, read_features
from tbsg_runtime.scene.graph import SceneGraph

PAPER = {"device": "NVIDIA RTX A5000", "graph_ms": 180.3, "localiser_ms": 52.4, "total_ms": 232.7}
SWEEP_DURATIONS_S = (10, 30, 120, 300, 600)
SWEEP_QUERIES = (1, 3, 16, 64, 256)
SWEEP_CALLERS = (1, 2, 4, 8)


@dataclass(frozen=True)
class Options:
    runs: int = 100
    duration_s: float = workload.PAPER_DURATION_S
    queries: int | None = None  # per video
    callers: int = 1
    rate_per_s: float | None = None
    sweep: bool = False
    threads: int | None = None
    features: tuple[Path, ...] = ()  # the user's own videos, in place of generated ones
    graphs: tuple[Path, ...] = ()
    sentences: tuple[str, ...] = ()


def device_name(retriever: Retriever) -> str:
    backend = retriever.engine
    if isinstance(backend, BucketedBackend):
        return backend.device.name
    from cpuinfo import get_cpu_info

    assert isinstance(backend, CpuBackend)
    return f"{get_cpu_info().get('brand_raw', 'CPU')}, {backend.threads} thread{'s' * (backend.threads > 1)}"


def _videos(retriever: Retriever, options: Options) -> list[Video]:
    if options.graphs and len(options.graphs) != len(options.features):
        raise TbsgError("Give one --graph for each --features file, in the same order.")
    if not options.features:
        count = max(2, min(ROTATION, round(ROTATION * 2 * workload.PAPER_DURATION_S / options.duration_s)))
        return [workload.video(retriever.spec, options.duration_s, seed) for seed in range(count)]
    graphs = [SceneGraph.load(path) for path in options.graphs]
    rows = [join_streams([read_features(path)], retriever.spec.rows) for path in options.features]
    return [Video(*each) for each in zip_longest(rows, graphs)]


def _pinned(retriever: Retriever, videos: list[Video]) -> list[Video]:
    if retriever.backend == "cpu":
        return videos
    return [Video(retriever.pin(each.rows), each.graph and retriever.load_graph(each.graph)) for each in videos]


def measure(
    retriever: Retriever, options: Options, rivals: Mapping[str, Callable[[Retriever], Pipeline]] | None = None
) -> dict[str, Any]:
    """`rivals` make other pipelines to time on the same `total` job, by their key in the result."""
    videos = _videos(retriever, options)
    queries = options.queries or len(options.sentences) or QUERIES_PER_VIDEO
    deviation = reference.verify(retriever, retriever.bundle)
    jobs = Jobs.of(retriever, _pinned(retriever, videos), queries, options.sentences)
    standard = not options.features and (options.duration_s, queries) == (workload.PAPER_DURATION_S, QUERIES_PER_VIDEO)

    log.info("Timing %d runs each of total, query and the stages.", options.runs)
    total = timed(jobs.total, options.runs, warm_up=len(videos))
    result: dict[str, Any] = {
        "backend": retriever.backend,
        "precision": retriever.precision,
        "device": device_name(retriever),
        "preset": retriever.bundle.manifest.preset,
        "parameters": retriever.bundle.manifest.parameters,
        "input_bytes": int(np.mean([video.nbytes for video in videos])),
        "workload": {
            "synthetic": not options.features,
            "videos": len(videos),
            "rows": round(float(np.mean([len(video.rows) for video in videos]))),
            "queries": queries,
            "runs": options.runs,
            "paper_sized": standard and workload.is_paper_sized(retriever.spec),
        },
        "reference_deviation": deviation,
        "total": percentiles(total),
        "query": percentiles(timed(jobs.query, options.runs)),
        "stages": {stage: percentiles(each) for stage, each in jobs.stages(options.runs).items()},
        "videos_per_s": round(1e3 / float(total.mean()), 2),
        "device_bytes": retriever.engine.device_bytes(),
        "paper": PAPER,
    }
    if retriever.backend != "cpu":
        result["total_pageable"] = percentiles(timed(replace(jobs, videos=videos).total, options.runs))
    if result["workload"]["paper_sized"]:
        result["speed_up"] = round(float(PAPER["total_ms"]) / result["total"]["p50_ms"], 1)  # type: ignore[arg-type]
    if options.callers > 1 or options.rate_per_s:
        result["load"] = _load(jobs, options.runs, options.callers, options.rate_per_s)
    if options.sweep:
        result["sweep"] = _sweep(retriever, jobs, options)
    if "image" in retriever.bundle.graphs:  # last, so that its memory is not counted
        reference.verify_image(retriever.image_encoder, retriever.bundle)
    if "detector" in retriever.bundle.graphs:
        reference.verify_detector(retriever.detector.graphs, retriever.bundle)
    result |= cold_start(str(retriever.bundle.folder), retriever.backend, retriever.precision, options.threads)
    for name, make in (rivals or {}).items():
        log.info("Timing %d runs of the %s.", options.runs, name.replace("_", " "))
        result[name] = percentiles(timed(replace(jobs, pipeline=make(retriever)).total, options.runs, len(videos)))
    return result


def _load(jobs: Jobs, runs: int, callers: int, rate_per_s: float | None = None) -> dict[str, Any]:
    took, per_s = under_load(jobs.total, runs, callers, rate_per_s)
    return {"callers": callers, "rate_per_s": rate_per_s, "videos_per_s": round(per_s, 2), **percentiles(took)}


def _sweep(retriever: Retriever, jobs: Jobs, options: Options) -> dict[str, list[dict[str, Any]]]:
    runs, lengths, queries = max(3, options.runs // 4), [], []
    for duration_s in progress(SWEEP_DURATIONS_S, "Sweeping video length"):
        videos = _pinned(retriever, _videos(retriever, Options(duration_s=duration_s)))
        fewer = max(3, round(runs * min(1, workload.PAPER_DURATION_S / duration_s)))
        took = timed(Jobs.of(retriever, videos, QUERIES_PER_VIDEO).total, fewer, warm_up=2)
        lengths.append({"duration_s": duration_s, **percentiles(took)})
    for count in progress(SWEEP_QUERIES, "Sweeping queries"):
        many = replace(
            jobs, embeddings=np.resize(jobs.embeddings, (len(jobs.videos), count, retriever.spec.text_width))
        )
        queries.append({"queries": count, **percentiles(timed(many.total, runs, warm_up=2))})
    callers = [_load(jobs, max(runs, 4 * count), count) for count in progress(SWEEP_CALLERS, "Sweeping callers")]
    return {"duration_s": lengths, "queries": queries, "callers": callers}
