"""Whether a scene graph is one that a model can be given."""

from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.core.spec import ModelSpec
from tbsg_runtime.scene.graph import SceneGraph


def check_graph(graph: SceneGraph, spec: ModelSpec, duration_s: float, name: object) -> SceneGraph:
    assert spec.graph
    if spec.origin != "untrained" and graph.source != spec.graph.source:
        raise TbsgError(f"{name} comes from '{graph.source}', but the model takes graphs from '{spec.graph.source}'.")
    if graph.settings != spec.graph.settings:
        raise TbsgError(f"{name} was made with {graph.settings}, but the model's graphs with {spec.graph.settings}.")
    found = graph.feature_widths
    for feature, width in spec.graph.features.items():
        if found.get(feature) != width:
            has = f"{feature} of width {found[feature]}" if feature in found else f"no {feature}"
            raise TbsgError(f"{name} has {has}, but the model takes {feature} of width {width}.")
    first_s, last_s = graph.frame_times_s[0], graph.frame_times_s[-1]
    slack_s = 2 * max(graph.frame_interval_s or 0, spec.rows.time.step_s) + 1 + 0.05 * duration_s
    covers = abs(first_s) <= slack_s and last_s >= duration_s - slack_s
    if last_s > duration_s + slack_s or not (covers or graph.leaks_answers):
        raise TbsgError(
            f"{name} has frames from {first_s:.1f} to {last_s:.1f} s, but the video lasts {duration_s:.1f} s. "
            "Its frame times must be in seconds and cover the video."
        )
    return graph
