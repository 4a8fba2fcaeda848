"""Accuracy, size and latency of each exported precision. One that strays from FP32 on held-out data is refused."""

from collections.abc import Mapping
from itertools import islice
from typing import Any

import numpy as np

from tbsg.data.dataset import Dataset
from tbsg.evaluation import metrics
from tbsg.evaluation.predictions import predict
from tbsg_runtime.backends.base import Precision
from tbsg_runtime.base.console import table
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.bench import jobs, workload
from tbsg_runtime.bundles.bundle import Bundle
from tbsg_runtime.bundles.reference import Case
from tbsg_runtime.core.decoding import iou
from tbsg_runtime.core.pipeline import Pipeline

SAME_FROM_IOU = 0.7
LEAST_AGREEMENT = 85.0  # percent of queries whose top moment is the same as FP32's
MOST_LOSS = 0.5  # points of R@1 at IoU 0.5
MOST_DEVIATION = 0.25  # where there are no annotations to measure those with


def _accuracy(pipelines: Mapping[Precision, Pipeline], data: Dataset) -> dict[Precision, dict[str, float]]:
    predictions = {precision: predict(pipeline, data) for precision, pipeline in pipelines.items()}
    hits = {precision: metrics.per_query(each, data.queries)["R1@0.5"] for precision, each in predictions.items()}
    tops = {
        p: np.array([moments[0][:2] if moments else (0, 0) for moments in each]).T for p, each in predictions.items()
    }
    report = {}
    for precision in pipelines:
        agreement = 100 * float(np.mean(iou(*tops[precision], *tops["fp32"]) >= SAME_FROM_IOU))
        lost = hits["fp32"] - hits[precision]
        # On a few hundred queries one changed answer is half a point, so a loss counts only beyond its own noise.
        if agreement < LEAST_AGREEMENT or lost.mean() - 2 * lost.std() / np.sqrt(len(lost)) > MOST_LOSS:
            raise TbsgError(
                f"{precision} strays too far from FP32 on {len(lost)} held-out queries: it keeps {agreement:.0f}% of "
                f"the top moments, and R@1 at IoU 0.5 changes by {-lost.mean():+.1f}. Export without --{precision}."
            )
        report[precision] = {
            "queries": len(lost),
            "R1@0.5": float(hits[precision].mean()),
            "same_top_moment": agreement,
        }
    return report


def _drift(pipelines: Mapping[Precision, Pipeline]) -> dict[Precision, dict[str, float]]:
    video = workload.video(pipelines["fp32"].spec, workload.PAPER_DURATION_S, seed=0)
    sentences = list(islice(workload.sentences(0), 16))
    case = Case(video.rows, video.graph)
    expected = case.answer(pipelines["fp32"], sentences)
    report = {
        precision: {"deviation": 0.0 if precision == "fp32" else case.deviation(pipeline, sentences, expected)}
        for precision, pipeline in pipelines.items()
    }
    for precision, entry in report.items():
        if not entry["deviation"] <= MOST_DEVIATION:
            raise TbsgError(f"{precision} is off from FP32 by {entry['deviation']:.2g}. Export without --{precision}.")
    return report


def measure(
    bundle: Bundle, pipelines: Mapping[Precision, Pipeline], in_pytorch: Pipeline, held_out: Dataset | None
) -> dict[str, Any]:
    compared: dict[Precision, Pipeline] = {"fp32": in_pytorch, **pipelines}  # A bundle may have no FP32 of its own.
    report = _accuracy(compared, held_out) if held_out else _drift(compared)
    for precision, pipeline in pipelines.items():
        files = [bundle.folder / name for graph in bundle.graphs for name in bundle.graph_files(graph, precision, True)]
        work = jobs.Jobs.generated(pipeline, videos=2)
        report[precision] |= {
            "bytes": sum(file.stat().st_size for file in files),
            "cpu_total_ms": float(np.median(jobs.timed(work.total, 5, warm_up=1))),
            "cpu_query_ms": float(np.median(jobs.timed(work.query, 9, warm_up=1))),
        }
    return {str(precision): report[precision] for precision in pipelines}


def render(report: dict[str, Any]) -> str:
    columns = {
        "parity": ("off from PyTorch", "{:.1e}", 1),
        "R1@0.5": ("held-out R1@0.5", "{:.1f}", 1),
        "same_top_moment": ("same top moment", "{:.1f}%", 1),
        "deviation": ("off from FP32", "{:.1e}", 1),
        "bytes": ("MB", "{:.0f}", 1e-6),
        "cpu_total_ms": ("CPU total ms", "{:.1f}", 1),
        "cpu_query_ms": ("CPU query ms", "{:.1f}", 1),
    }
    shown = {key: column for key, column in columns.items() if key in next(iter(report.values()))}
    rows = [
        [precision, *(form.format(entry[key] * scale) for key, (_, form, scale) in shown.items())]
        for precision, entry in report.items()
    ]
    return table(["precision", *(title for title, _, _ in shown.values())], rows)
