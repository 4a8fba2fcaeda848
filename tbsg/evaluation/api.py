"""`tbsg.evaluate`, which `tbsg eval` calls."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from tbsg.data.options import DataFiles, Paths
from tbsg.data.survey import open_dataset
from tbsg.evaluation import evaluate as evaluation
from tbsg.evaluation.corruption import Noise
from tbsg.evaluation.predictions import check_predictions_file, write_predictions
from tbsg_runtime.backends.base import Precision
from tbsg_runtime.backends.selection import BackendName
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.bundles.built_in import resolve
from tbsg_runtime.io.folders import walk


def evaluate(
    model: Path | str,
    annotations: Paths,
    features: Paths,
    *,
    backbone: str | None = None,
    graphs: Path | str | None = None,
    durations: Path | str | None = None,
    step: float | None = None,
    offset: float | None = None,
    oracle: bool = False,
    backend: BackendName = "auto",
    precision: Precision | None = None,
    predictions: Path | str | None = None,
    worst: int = 0,
    object_threshold: float | None = None,
    relation_threshold: float | None = None,
    corrupt_relations: float = 0.0,
) -> dict[str, Any]:
    """Score a run, a bundle or "zero-shot" on annotated videos. Returns what `tbsg eval --json` prints.

        scores = tbsg.evaluate("run", "test.csv", "extracted")
        print(scores["R1@0.5"], scores["baselines"])

    `backbone` to `oracle` describe the data, as for `tbsg.train`. `predictions` is a Moment-DETR jsonl file to write.
    `worst` lists that many of the queries that were answered worst. The last three change the scene graphs.
    """
    if not (files := DataFiles.given(annotations, features, backbone, graphs, durations, step, offset, oracle)):
        raise TbsgError("This command needs data: --annotations FILE --features DIR.")
    thresholds = {"object_threshold": object_threshold, "relation_threshold": relation_threshold}
    noise = Noise.checked({**thresholds, "corrupt_relations": corrupt_relations})
    if predictions:
        check_predictions_file(Path(predictions))
    model = resolve(model, backbone, features=walk(files.features[0]) if files.features[0].is_dir() else ())
    with evaluation.open_model(Path(model), backend, precision) as opened:
        pipeline = noise.applied(opened.pipeline)
        data = open_dataset(files, pipeline.spec.rows, any_time=pipeline.spec.takes_any_time)
        found, result = evaluation.measure(replace(opened, pipeline=pipeline), data)
    if predictions:
        write_predictions(Path(predictions), found, data.queries)
    return result | ({"worst": evaluation.worst(found, data.queries, worst)} if worst > 0 else {})
