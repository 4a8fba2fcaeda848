"""Evaluate a run or a bundle on a data set, beside the baselines."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from tbsg.data.annotations import Query
from tbsg.data.dataset import Dataset
from tbsg.evaluation import metrics
from tbsg.evaluation.baselines import BASELINES_FILE, Baselines, grow, whole_video
from tbsg.evaluation.predictions import embed_queries, predict
from tbsg_runtime.backends.selection import BackendName
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.bundles.built_in import is_built_in
from tbsg_runtime.bundles.bundle import MANIFEST
from tbsg_runtime.bundles.retriever import Retriever
from tbsg_runtime.core.pipeline import Pipeline
from tbsg_runtime.io.storage import lacking

HEADLINE = ("R1@0.3", "R1@0.5", "R1@0.7", "mIoU")


@dataclass(frozen=True)
class Model:
    pipeline: Pipeline
    baselines: Baselines | None  # None for the training-free model, which has no training annotations


@contextmanager
def open_model(folder: Path, backend: BackendName = "auto", precision: Any = None) -> Iterator[Model]:
    """A bundle on the runtime, or a run in PyTorch."""
    if is_built_in(folder) or (folder / MANIFEST).is_file():
        with Retriever(folder, backend, precision) as retriever:
            fitted = BASELINES_FILE in retriever.bundle.manifest.files
            yield Model(retriever, Baselines.load(retriever.bundle.file(BASELINES_FILE)) if fitted else None)
        return
    if not (folder / "run.json").is_file():
        raise TbsgError(f"{folder} is neither a run nor a bundle: {lacking(folder, 'run.json')}.")
    if backend == "tensorrt" or precision not in (None, "fp32"):
        raise TbsgError(
            f"{folder} is a run, which is evaluated in PyTorch in FP32. Export it, then evaluate the bundle."
        )
    from tbsg.training.processes import Processes
    from tbsg.training.run import Run

    run = Run.open(folder)
    with closing(run.pipeline(run.model().to(Processes().device(backend)))) as pipeline:
        yield Model(pipeline, Baselines.load(folder / BASELINES_FILE))


def report(predictions: metrics.Predictions, queries: list[Query]) -> dict[str, Any]:
    values = metrics.per_query(predictions, queries)
    extras = {"intervals": metrics.intervals(values, queries), "by_length": metrics.by_length(values, queries)}
    return {**metrics.summarise(values), **extras}


def worst(predictions: metrics.Predictions, queries: list[Query], count: int) -> list[dict[str, Any]]:
    """The queries whose first answer overlaps the truth least; the most confident first among equals."""
    overlaps = metrics.per_query(predictions, queries)["mIoU"] / 100
    firsts = [list(windows[0]) if windows else None for windows in predictions]
    order = np.lexsort(([-first[2] if first else 0 for first in firsts], overlaps))[:count].tolist()
    return [
        {
            "video": queries[index].video,
            "query": queries[index].text,
            "truth": list(map(list, queries[index].spans)),
            "found": firsts[index],
            "iou": round(float(overlaps[index]), 3),
        }
        for index in order
    ]


def measure(model: Model, data: Dataset) -> tuple[metrics.Predictions, dict[str, Any]]:
    """The model's predictions, and its report with the baselines added."""
    embeddings = embed_queries(model.pipeline, data.queries)
    predictions = predict(model.pipeline, data, embeddings)
    result = report(predictions, data.queries)
    spec, result["baselines"] = model.pipeline.spec, {}
    result["model"] = "oracle" if data.oracle and spec.graph else spec.origin
    shares_space = bool(spec.rows.shared_columns) and (spec.text == "clip" or spec.spans)
    answered = whole_video(data) | (grow(data, embeddings) if shares_space else {})
    answered |= model.baselines.predict(data, embeddings, spec.text == "clip") if model.baselines else {}
    for name, answers in answered.items():
        scores = metrics.score(answers, data.queries)
        result["baselines"][name] = {metric: scores[metric] for metric in HEADLINE}
    result["beaten_by"] = {
        name: better
        for name, scores in result["baselines"].items()
        if (better := [metric for metric in HEADLINE if scores[metric] > result[metric]])
    }
    return predictions, result
