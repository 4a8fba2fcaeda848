"""Evaluate a run or a bundle on a data set, beside the baselines."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import Field

from tbsg.data.annotations import Query
from tbsg.data.dataset import Dataset
from tbsg.evaluation import metrics
from tbsg.evaluation.baselines import BASELINES_FILE, Baselines, whole_video
from tbsg.evaluation.corruption import corrupt_relations
from tbsg.evaluation.predictions import embed_queries, predict
from tbsg.retriever import Retriever
from tbsg_runtime.backends.selection import BackendName
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.bundles.built_in import is_built_in
from tbsg_runtime.bundles.bundle import MANIFEST
from tbsg_runtime.core.pipeline import Pipeline
from tbsg_runtime.io.storage import Frozen
from tbsg_runtime.scene.constructor import Clips

HEADLINE = ("R1@0.3", "R1@0.5", "R1@0.7", "mIoU")


class Noise(Frozen):
    """Changes to the scene graphs at inference time (Tables XI and XIII)."""

    object_threshold: float | None = Field(None, ge=0, le=1)
    relation_threshold: float | None = Field(None, ge=0, le=1)
    corrupt_relations: float = Field(0.0, ge=0, le=1)

    def apply(self, pipeline: Pipeline) -> None:
        if self == Noise():
            return
        graph = pipeline.spec.graph
        if graph is None:
            raise TbsgError("This model takes no scene graph, so thresholds and corruption do not apply to it.")
        rules = graph.rules.model_copy(update=self.model_dump(exclude_none=True, exclude={"corrupt_relations"}))
        pipeline.spec = pipeline.spec.model_copy(update={"graph": graph.model_copy(update={"rules": rules})})
        rng = np.random.default_rng(0)

        def corrupt(clips: Clips) -> Clips:
            return corrupt_relations(clips, self.corrupt_relations, rng)

        pipeline.edit_clips = corrupt if self.corrupt_relations else None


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
        raise TbsgError(f"{folder} is neither a run nor a bundle{'' if folder.exists() else ': it does not exist'}.")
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


def evaluate(model: Model, data: Dataset) -> tuple[metrics.Predictions, dict[str, Any]]:
    """The model's predictions, and its report with the baselines added."""
    embeddings = embed_queries(model.pipeline, data.queries)
    predictions = predict(model.pipeline, data, embeddings)
    result = report(predictions, data.queries)
    spec, result["baselines"] = model.pipeline.spec, {}
    result["model"] = "oracle" if data.oracle and spec.graph else spec.origin
    fitted = model.baselines.predict(data, embeddings, spec.text == "clip") if model.baselines else {}
    for name, answers in (whole_video(data) | fitted).items():
        scores = metrics.score(answers, data.queries)
        result["baselines"][name] = {metric: scores[metric] for metric in HEADLINE}
    result["beaten_by"] = {
        name: better
        for name, scores in result["baselines"].items()
        if (better := [metric for metric in HEADLINE if scores[metric] > result[metric]])
    }
    return predictions, result
