"""Commands that score moments."""

import json
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from tbsg_cli.options import (
    Annotations,
    AsJson,
    Backbone,
    Backend,
    Durations,
    Features,
    Graphs,
    Offset,
    Oracle,
    Precision,
    Step,
)


def _print_scores(result: dict[str, Any], as_json: bool) -> None:
    from tbsg.evaluation.tables import render
    from tbsg_runtime.base.console import log

    print(json.dumps(result) if as_json else render(result))
    for name, metrics in result.get("beaten_by", {}).items():
        log.warning("The baseline '%s' beats this model on %s.", name, ", ".join(metrics))


def evaluate(
    model: Annotated[Path, Argument(metavar="RUN_OR_BUNDLE")],
    annotations: Annotations = None,
    features: Features = None,
    backbone: Backbone = None,
    graphs: Graphs = None,
    durations: Durations = None,
    step: Step = None,
    offset: Offset = None,
    oracle: Oracle = False,
    backend: Backend = "auto",
    precision: Precision = None,
    predictions: Annotated[Path | None, Option(metavar="FILE", help="Write Moment-DETR jsonl here.")] = None,
    worst: Annotated[int, Option(min=0, metavar="N", help="List the N queries that were answered worst.")] = 0,
    object_threshold: Annotated[float | None, Option(min=0, max=1, help="Drop less confident objects.")] = None,
    relation_threshold: Annotated[float | None, Option(min=0, max=1, help="Drop less confident relations.")] = None,
    corrupt_relations: Annotated[float, Option(min=0, max=1, help="Share of relation nodes to swap.")] = 0.0,
    as_json: AsJson = False,
) -> None:
    """Score a run or a bundle on annotated videos, beside baselines that need no model."""
    import tbsg

    result = tbsg.evaluate(
        model,
        annotations or (),
        features or (),
        backbone=backbone,
        graphs=graphs,
        durations=durations,
        step=step,
        offset=offset,
        oracle=oracle,
        backend=backend,
        precision=precision,
        predictions=predictions,
        worst=worst,
        object_threshold=object_threshold,
        relation_threshold=relation_threshold,
        corrupt_relations=corrupt_relations,
    )
    _print_scores(result, as_json)


def score(
    predictions: Annotated[Path, Argument(metavar="PREDICTIONS", help="Moment-DETR jsonl.")],
    annotations: Annotated[list[Path], Option(metavar="FILE", help="The right answers. Repeatable.")],
    durations: Durations = None,
    as_json: AsJson = False,
) -> None:
    """Score a file of predictions, ours or another tool's."""
    from tbsg.data.annotations import clean, read_annotations, read_durations
    from tbsg.evaluation.evaluate import report
    from tbsg.evaluation.predictions import read_predictions

    queries = clean(read_annotations(annotations), read_durations(durations) if durations else {}, drop=False)
    _print_scores(report(read_predictions(predictions, queries), queries), as_json)
