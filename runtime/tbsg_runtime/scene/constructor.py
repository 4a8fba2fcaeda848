"""The TBSG constructor (Eq. 5 to 9): frame-level detections become one bipartite graph per feature row.

It touches no feature. It returns gather indices, weights and spans, and the scene graph network does the gathering.
Consecutive clips share a fixed-size block, as short sentences share a packed sequence, so that little is padded.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cache
from typing import NamedTuple

import numpy as np

from tbsg_runtime.core.spec import GraphRules, GraphSpec
from tbsg_runtime.scene.graph import SceneGraph

NODE_COLUMNS = ("label", "clip", "rows", "weights")
COLUMNS = (
    *(f"object_{name}" for name in NODE_COLUMNS),
    *(f"relation_{name}" for name in (*NODE_COLUMNS, "ends", "span")),
)


class Layout(NamedTuple):
    """How many nodes and clips one block holds."""

    objects: int
    relations: int
    clips: int

    @classmethod
    def packed(cls, rules: GraphRules) -> "Layout":
        return cls(max(32, rules.max_objects), max(32, rules.max_relations), 16)

    @classmethod
    def padded(cls, rules: GraphRules) -> "Layout":
        """One clip to a block, padded to the caps: the plain way, which the baseline uses."""
        return cls(rules.max_objects, rules.max_relations, 1)


@dataclass(frozen=True)
class Clips:
    """A video's bipartite graphs. Every array of `blocks` starts [blocks, nodes]; zero always means padding.

    object_label, relation_label      index into the graph's labels
    object_clip, relation_clip        which of the block's clips the node is in, from 1
    object_rows, relation_rows        [..., frames]: the node's best detection in each frame of the clip
    object_weights, relation_weights  [..., frames]: 1 / frames present, so that a weighted sum is the mean
    relation_ends                     [..., 2]: the block's object nodes that are subject and object, from 1 (A_or)
    relation_span                     the span over T_max
    """

    blocks: dict[str, np.ndarray]
    first_clip: np.ndarray  # [blocks + 1]
    clip_index: np.ndarray  # [clips]: block * layout.clips + the clip's place in its block
    layout: Layout
    detections: dict[str, int]  # how many of each kind the clips gather, repeats included


def construct(
    graph: SceneGraph,
    centres_s: np.ndarray,
    spec: GraphSpec,
    layout: Layout | None = None,
    into: Mapping[str, np.ndarray] | None = None,
) -> Clips:
    """Build the graph of each clip from the frames nearest its centre. The centres must rise.

    The blocks are written `into` a backend's own arrays, if it has them all and they are long enough.
    """
    from tbsg_runtime.scene.filling import fill

    rules, clips = spec.rules, len(centres_s)
    layout = layout or Layout.packed(rules)
    clip_frames = min(rules.frames_per_clip, len(graph.frame_times_s))
    per_frame = 1 / clip_frames if spec.t_max_s is None else (graph.frame_interval_s or 0.0) / spec.t_max_s  # Eq. 6
    arguments = (
        graph.frame_times_s,
        np.asarray(centres_s, float),
        (graph.object_frame, graph.object_label, graph.object_score),
        (
            graph.relation_frame,
            graph.relation_subject,
            graph.relation_predicate,
            graph.relation_object,
            graph.relation_score,
        ),
        (
            graph.object_threshold if rules.object_threshold is None else rules.object_threshold,
            graph.relation_threshold if rules.relation_threshold is None else rules.relation_threshold,
        ),
        (rules.max_objects, rules.max_relations, layout.clips),
        per_frame,
    )
    first_clip, clip_index = np.empty(clips + 1, np.int64), np.empty(clips, np.int32)
    shapes = _shapes(layout, rules.frames_per_clip)
    out = tuple(into[name] for name in COLUMNS if name in into) if into else ()
    fits = tuple((array.shape[1:], array.dtype) for array in out) == shapes and len({*map(len, out)}) == 1
    capacity = -(-2 * clips // layout.clips)
    while not fits or (filled := fill(*arguments, out, first_clip, clip_index))[0] < 0:
        capacity = min(clips, 3 * capacity)
        out, fits = tuple(np.empty((capacity, *shape), dtype) for shape, dtype in shapes), True
    count, objects, relations = filled
    blocks = {name: array[:count] for name, array in zip(COLUMNS, out, strict=True)}

    if rules.span != "duration":  # Table X's stand-ins
        real, rng = blocks["relation_clip"] > 0, np.random.default_rng(len(graph.relation_score))
        is_random = rules.span == "random"
        spans = rng.uniform(0, clip_frames, real.sum()) * per_frame if is_random else rules.span == "binary"
        blocks["relation_span"][real] = spans
    return Clips(blocks, first_clip[: count + 1], clip_index, layout, {"object": objects, "relation": relations})


@cache
def _shapes(layout: Layout, frames: int) -> tuple[tuple[tuple[int, ...], np.dtype], ...]:
    """One block of each of `COLUMNS`."""
    whole, real = np.dtype(np.int32), np.dtype(np.float32)
    objects, relations = (
        (((nodes,), whole), ((nodes,), whole), ((nodes, frames), whole), ((nodes, frames), real))
        for nodes in (layout.objects, layout.relations)
    )
    return (*objects, *relations, ((layout.relations, 2), whole), ((layout.relations,), real))
