"""The detector's graphs of the footage, and ways for a sentence to meet their nodes' open-vocabulary features."""

from collections.abc import Iterable, Iterator
from functools import cache
from itertools import product
from pathlib import Path
from typing import Any

import numpy as np

import tbsg
from benchmarks.footage import Data
from tbsg.data.dataset import Dataset
from tbsg.evaluation.predictions import encode
from tbsg.model.zero_shot.evidence import SENTENCES
from tbsg_runtime.base.errors import LongQueryError
from tbsg_runtime.bundles.retriever import towers
from tbsg_runtime.core import ranking
from tbsg_runtime.core.encoded import Moment
from tbsg_runtime.core.pipeline import Pipeline
from tbsg_runtime.core.spans.decode import MATCH
from tbsg_runtime.detection.detector import Detector, logits
from tbsg_runtime.scene.graph import ABOUT, SUFFIX, SceneGraph

WAYS = list(product(("best", "mean"), (0.1, 0.2, 0.4)))  # how a frame's nodes are pooled, and their logit's weight


def detected(data: Data, names: Iterable[str]) -> dict[str, SceneGraph]:
    """The graphs of those clips and unedited videos, by the stem of each file."""
    stems, out = {Path(name).stem for name in names}, data.work / "detector"
    videos = (each for each in data.footage.glob("*/*.mp4") if each.stem in stems)
    if missing := [each for each in videos if not (out / f"{each.stem}{SUFFIX}").is_file()]:
        tbsg.extract(missing, out, graph="detector")
    return {stem: SceneGraph.load(out / f"{stem}{SUFFIX}") for stem in sorted(stems)}


def of_reels(data: Data, reels: Dataset) -> dict[str, SceneGraph]:
    """Joined from the clips' own. A clip is known by its sentence and, as two share one, its length."""
    clips, graphs = detected(data, data.captions), {}
    for video, indices in reels.by_video.items():
        times_s, frames = reels.spec.time.centres_s(reels.videos[video].rows), list[tuple[SceneGraph, int]]()
        for query in (reels.queries[index] for index in indices):
            ((start, end),) = query.spans
            named = [clips[stem] for stem, sentence in data.captions.items() if sentence.strip() == query.text]
            clip = min(named, key=lambda each: abs(each.frame_times_s[-1] - (end - start)))
            inside = times_s[len(frames) :][times_s[len(frames) :] < end] - start
            frames += [(clip, int(np.abs(clip.frame_times_s - each).argmin())) for each in inside]
        graphs[Path(video).stem] = _from_frames(frames, times_s[: len(frames)])
    return graphs


def _from_frames(frames: list[tuple[SceneGraph, int]], times_s: np.ndarray) -> SceneGraph:
    parts, objects = list[dict[str, np.ndarray]](), 0
    for index, (graph, frame) in enumerate(frames):
        kept = {"object": graph.object_frame == frame, "relation": graph.relation_frame == frame}
        part = {
            name: np.asarray(x)[kept[kind]] for name, x in graph.columns.items() if (kind := name.split("_")[0]) in kept
        }
        part["object_frame"][:] = index
        for end in ("relation_subject", "relation_object"):
            part[end] += objects - kept["object"].argmax()
        parts.append(part)
        objects += len(part["object_frame"])
    columns: dict[str, Any] = {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}
    return SceneGraph(frame_times_s=times_s, **columns, **{name: getattr(frames[0][0], name) for name in ABOUT})


@cache
def _detector() -> Detector:
    return towers("zero-shot", None, None, detects=True).detector


@cache
def _embedded(sentence: str) -> np.ndarray:
    """In the boxes' space. Last words are dropped until the detector takes it."""
    try:
        return _detector().embed([sentence])[0]
    except LongQueryError:
        return _embedded(sentence.rsplit(" ", 1)[0])


def _pooled(graph: SceneGraph, sentences: list[str]) -> dict[str, np.ndarray]:
    """Each frame's logits [frames, sentences]. The mean is by score, of each node's logit less its usual one."""
    visual, frames = graph.object_visual.astype(np.float32), len(graph.frame_times_s)
    own = logits(visual, np.stack([_embedded(each) for each in sentences]))
    usual = logits(visual, np.mean([_embedded(each) for each in SENTENCES], axis=0, keepdims=True))
    best = np.full((frames, len(sentences)), -np.inf)
    np.maximum.at(best, graph.object_frame, own)
    weights = (graph.object_frame == np.arange(frames)[:, None]) * graph.object_score
    pooled = {"best": best, "mean": weights @ (own - usual) / weights.sum(axis=1, keepdims=True).clip(min=1e-9)}
    seen = weights.any(axis=1)
    return {name: np.where(seen[:, None], x, x[seen].min(axis=0) if seen.any() else 0) for name, x in pooled.items()}


def predict_with_nodes(pipeline: Pipeline, data: Dataset, embeddings: np.ndarray) -> Iterator[list[list[Moment]]]:
    """Predictions for each of `WAYS`, with the nodes' logits added to the rows' matches before spans are scored."""
    found: dict[tuple[str, float], dict[int, list[Moment]]] = {way: {} for way in WAYS}
    for name, indices in data.by_video.items():
        video, graph = encode(pipeline, data, name), data.graph(name)
        assert graph
        plain = pipeline.candidates(video, embeddings[indices])
        pooled = _pooled(graph, [data.queries[index].text for index in indices])
        frame = np.abs(video.time.centres_s(data.videos[name].rows)[:, None] - graph.frame_times_s).argmin(axis=1)
        for (pooling, weight), answers in found.items():
            added = weight * (pooled[pooling] - pooled[pooling].mean(axis=0))[frame].T
            outputs = [each.copy() for each in plain]
            for window, output in zip(video.windows, outputs, strict=True):
                output[:, : window.last - window.first, MATCH] += added[:, window.first : window.last]
            answers.update(zip(indices, ranking.rank(pipeline.spec, [video], [outputs], 1)[0], strict=True))
    return ([answers[index] for index in range(len(data.queries))] for answers in found.values())
