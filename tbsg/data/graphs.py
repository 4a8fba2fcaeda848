"""Whether a data set's scene graphs agree with each other and with their videos, judged without reading them again."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tbsg.data.findings import Findings
from tbsg_runtime.core.spec import GraphRules, GraphSpec, ModelSpec, RowSpec
from tbsg_runtime.scene.compatibility import check_graph
from tbsg_runtime.scene.graph import SceneGraph


def outline(graph: SceneGraph) -> SceneGraph:
    """The graph without its nodes. It keeps its frames, its source and the widths of its features."""
    nodes = {name: np.asarray(column) for name, column in graph.columns.items() if name != "frame_times_s"}
    empty: dict[str, Any] = {name: column[:0].copy() for name, column in nodes.items()}
    return replace(graph, labels=graph.labels[:1], **empty)


def spec_like(graph: SceneGraph, rules: GraphRules, t_max_s: float | None) -> GraphSpec:
    return GraphSpec(
        source=graph.source, settings=graph.settings, features=graph.feature_widths, rules=rules, t_max_s=t_max_s
    )


def check_graphs(
    graphs: Mapping[str, tuple[SceneGraph, float]], wanted: GraphSpec, rows: RowSpec, findings: Findings
) -> None:
    """`graphs` has each video's graph, or its outline, and its duration."""
    inputs: dict[str, Any] = {"origin": "trained", "rows": rows, "graph": wanted}
    spec = ModelSpec.model_construct(**inputs)  # There is no model yet, and only its inputs are looked at.
    for video, (graph, duration_s) in graphs.items():
        with findings.about("graphs"):
            check_graph(graph, spec, duration_s, f"The scene graph of {video}")
