"""The jobs that are timed, and the clocks that time them."""

import itertools
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tbsg_runtime.bench import workload
from tbsg_runtime.bench.workload import Video
from tbsg_runtime.core.pipeline import EncodedVideo, Pipeline, Stopwatch

ROTATION = 16
QUERIES_PER_VIDEO = 3
TOP_K = 5
STAGES = ("construction", "transfer", "graph_encoder", "localiser", "decoding", "text")

Job = Callable[[int], object]  # given the number of the run


class _Staged(Pipeline):
    """Waits for the device after each stage, which costs time."""

    def __init__(self, pipeline: Pipeline) -> None:
        super().__init__(pipeline.spec, pipeline.engine, pipeline.tokeniser, pipeline.phrases)
        self.stopwatch = Stopwatch()

    def _lap(self, stage: str) -> None:
        if stage != "decoding":
            self.engine.synchronise()
        self.stopwatch.lap(stage)


@dataclass
class Jobs:
    """Videos are taken in rotation, and nothing is kept from one run to the next."""

    pipeline: Pipeline
    videos: Sequence[Video]
    embeddings: np.ndarray  # [videos, queries, width]
    sentences: Iterator[str] = field(default_factory=lambda: workload.sentences(2))

    @classmethod
    def generated(
        cls,
        pipeline: Pipeline,
        videos: int = ROTATION,
        duration_s: float = workload.PAPER_DURATION_S,
        queries: int = QUERIES_PER_VIDEO,
    ) -> "Jobs":
        return cls.of(pipeline, [workload.video(pipeline.spec, duration_s, seed) for seed in range(videos)], queries)

    @classmethod
    def of(cls, pipeline: Pipeline, videos: Sequence[Video], queries: int, sentences: Sequence[str] = ()) -> "Jobs":
        stream = itertools.cycle(sentences) if sentences else workload.sentences(2)
        embeddings = pipeline.embed(list(itertools.islice(stream, len(videos) * queries)))
        return cls(pipeline, videos, embeddings.reshape(len(videos), queries, -1), stream)

    def total(self, run: int) -> object:
        """Frame-level graph, features and text embeddings in; five ranked moments per query out, as Python values."""
        index = run % len(self.videos)
        encoded = self.pipeline.encode(self.videos[index].rows, self.videos[index].graph)
        return self.pipeline.find_many(encoded, self.embeddings[index], TOP_K)

    @cached_property
    def _encoded(self) -> EncodedVideo:
        return self.pipeline.encode(self.videos[0].rows, self.videos[0].graph)

    def query(self, _: int) -> object:
        """One new sentence, as a string, on an encoded video, to ranked moments."""
        return self.pipeline.find(self._encoded, next(self.sentences), TOP_K)

    def stages(self, runs: int) -> dict[str, np.ndarray]:
        """Milliseconds in each stage of `total`, and in the text stage of `query`."""
        pipeline, laps = _Staged(self.pipeline), []
        staged = replace(self, pipeline=pipeline)
        staged.query(0)  # Its video is encoded, and the labels embedded, before any clock starts.
        for job in (staged.total, staged.query):
            for run in range(runs):
                pipeline.stopwatch = Stopwatch()
                job(run)
                laps.append(pipeline.stopwatch.seconds)
        return {
            stage: 1e3 * np.array([lap.get(stage, 0.0) for lap in (laps[runs:] if stage == "text" else laps[:runs])])
            for stage in STAGES
        }


def timed(job: Job, runs: int, warm_up: int = ROTATION) -> np.ndarray:
    """Wall-clock milliseconds of each run. A job returns only once the device has finished."""
    for run in range(warm_up):
        job(run)
    took = np.empty(runs)
    for run in range(runs):
        started = time.perf_counter()
        job(run)
        took[run] = time.perf_counter() - started
    return 1e3 * took


def under_load(job: Job, runs: int, callers: int, rate_per_s: float | None) -> tuple[np.ndarray, float]:
    """Milliseconds of each run with several callers at once, and the runs finished per second.

    With a rate, runs arrive on a fixed clock and are timed from their arrival, so waiting in the queue counts.
    """

    def one(run: int, arrival: float | None) -> float:
        started = arrival or time.perf_counter()
        job(run)
        return time.perf_counter() - started

    with ThreadPoolExecutor(callers) as pool:
        started, pending = time.perf_counter(), []
        for run in range(runs):
            arrival = started + run / rate_per_s if rate_per_s else None
            if arrival:
                time.sleep(max(0.0, arrival - time.perf_counter()))
            pending.append(pool.submit(one, run, arrival))
        took = np.array([each.result() for each in pending])
    return 1e3 * took, runs / (time.perf_counter() - started)


def percentiles(milliseconds: np.ndarray) -> dict[str, float]:
    return {f"p{at}_ms": round(float(np.percentile(milliseconds, at)), 4) for at in (50, 95, 99)}
