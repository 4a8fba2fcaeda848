"""What `tbsg serve-bench --video` reports: the whole way from a video file to its moments."""

from collections.abc import Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image

from tbsg_runtime.base.console import table
from tbsg_runtime.base.threads import spread
from tbsg_runtime.bench import workload
from tbsg_runtime.bench.jobs import percentiles, timed
from tbsg_runtime.bench.measure import device_name
from tbsg_runtime.bundles.retriever import Retriever
from tbsg_runtime.core.pipeline import Stopwatch
from tbsg_runtime.detection.watch import Changes, Watcher
from tbsg_runtime.encoders.image import BATCH
from tbsg_runtime.io.video.frames import Frames

SAMPLE = 32  # pictures that the image encoder is timed on alone
TITLES = {
    "rows": "rows, from the file",
    "rows_and_graph": "rows and scene graph, from the file",
    "decoding": "of which decoding alone, with scaling and cuts",
    "image_encoder": "of which image encoder alone",
    "detector": "of which detector alone",
    "video_graph": "video graph",
    "query": "one sentence, to moments",
}


def _alone(retriever: Retriever, path: Path, watcher: Watcher[Any] | None) -> tuple[dict[str, float], int]:
    """The seconds of the stages that overlap in real use, and how many pictures had changed."""
    encoder, sample, count = retriever.image_encoder, list[np.ndarray](), 0
    large, changed, changes = list[tuple[np.ndarray, Image.Image]](), 0, Changes()

    def take(picture: np.ndarray) -> None:
        nonlocal changed
        if thumbnail := changes.thumbnail(picture):
            changed += 1
            large.extend([(picture, thumbnail)] * (len(large) < BATCH))

    clock, side = Stopwatch(), encoder.encoder.side
    frames = Frames(path, watcher.tap(take) if watcher else None)
    for batch in frames.pictures(retriever.spec.rows.time, (side, side), BATCH, "Decoding"):
        sample += list(batch.pixels[: SAMPLE - len(sample)])
        count += len(batch.pixels)
    clock.lap("decoding")
    seconds = clock.seconds | {
        "image_encoder": timed(lambda _: encoder(sample), 1, warm_up=1)[0] / 1e3 * count / len(sample)
    }
    if watcher:
        threads = watcher.detector.graphs.threads
        (sample_ms,) = timed(lambda _: spread(lambda each: watcher.see(*each), large, threads), 1, warm_up=1)
        seconds["detector"] = sample_ms / 1e3 * changed / len(large)
    return seconds, count


def measure(retriever: Retriever, path: Path, runs: int, sentences: Sequence[str]) -> dict[str, Any]:
    spec, extract = retriever.spec, retriever.row_extractor()
    asked = cycle(sentences) if sentences else workload.sentences(0)
    Frames(path)  # A file that is no video is refused before the encoders are loaded.
    watcher = retriever.watcher() if spec.graph and not spec.derives_graph else None
    alone, pictures = _alone(retriever, path, watcher) if spec.rows.reads_video else ({}, None)
    clock, graph = Stopwatch(), None
    if watcher:
        rows, graph = retriever.extract(path)
    else:
        rows = retriever.image_encoder.rows(path, spec.rows.time, resume=False) if alone else extract(path)
    clock.lap("rows_and_graph" if watcher else "rows")
    video = retriever.encode(rows, graph)
    clock.lap("video_graph")
    query = percentiles(timed(lambda _: retriever.find(video, next(asked)), runs, warm_up=1))
    seconds = clock.seconds | {"query": query["p50_ms"] / 1e3}
    return {
        "backend": retriever.backend,
        "precision": retriever.precision,
        "device": device_name(retriever),
        "video": {"path": str(path), "duration_s": video.duration_s, "rows": len(rows.rows), "pictures": pictures},
        "stages_s": {stage: (seconds | alone)[stage] for stage in TITLES if stage in seconds | alone},
        "query": query,
        "total_s": sum(seconds.values()),
        "times_real_time": video.duration_s / sum(seconds.values()),
    }


def text(result: dict[str, Any]) -> str:
    video = result["video"]
    stages = {TITLES[stage]: each_s for stage, each_s in result["stages_s"].items()} | {"total": result["total_s"]}
    rows = [[title, f"{each_s:.3f}", f"{1e3 * each_s / video['duration_s']:.1f}"] for title, each_s in stages.items()]
    changed = "" if video["pictures"] is None else f", of which {video['pictures']:,} show a new picture"
    return "\n".join(
        [
            f"{result['backend']} {result['precision']} on {result['device']}",
            f"{video['path']}: {video['duration_s']:.1f} s, {video['rows']:,} rows{changed}",
            "",
            table(["stage", "s", "ms a second of video"], rows),
            "",
            f"{result['times_real_time']:.1f} times faster than real time, once the model is open.",
        ]
    )
