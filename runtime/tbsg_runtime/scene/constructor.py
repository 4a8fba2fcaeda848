"""The TBSG constructor (Eq. 5 to 9): frame-level detections become one bipartite graph per feature row.

It touches no feature. It returns gather indices, weights and spans, and the scene graph network does the gathering.
Consecutive clips share a fixed-size block, as short sentences share a packed sequence, so that little is padded.
The arrays are small, so it uses `take` and array methods, which cost a fraction of indexing and of NumPy's functions.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tbsg_runtime.core.arrays import ranges
from tbsg_runtime.core.spec import GraphRules, GraphSpec
from tbsg_runtime.scene.graph import SceneGraph

LAST_ROW = 2**32 - 1  # A detection's merit is its score's bits, then this less its row, so the earlier one wins a tie.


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


class _Nodes(NamedTuple):
    key: np.ndarray  # rising; the clip is its leading part
    clip: np.ndarray
    best: np.ndarray  # [frames, nodes]: its best detection's merit, or 0 where it is absent
    frames: np.ndarray  # how many frames it is present in
    ends: np.ndarray  # [2, nodes]: a relation's subject and object nodes; [0, nodes] until they are known

    def select(self, keep: np.ndarray) -> "_Nodes":
        (kept,) = keep.nonzero()
        return self if len(kept) == len(keep) else _Nodes(*(column.take(kept, -1) for column in self))


def construct(graph: SceneGraph, centres_s: np.ndarray, spec: GraphSpec, layout: Layout | None = None) -> Clips:
    """Build the graph of each clip from the frames nearest its centre."""
    rules, labels, clips = spec.rules, len(graph.labels), len(centres_s)
    layout = layout or Layout.packed(rules)
    times, width = graph.frame_times_s, rules.frames_per_clip
    first_frame = ((times[:-width] + times[width:]) / 2).searchsorted(centres_s)

    object_threshold = graph.object_threshold if rules.object_threshold is None else rules.object_threshold
    relation_threshold = graph.relation_threshold if rules.relation_threshold is None else rules.relation_threshold
    good_object = graph.object_score >= np.float32(object_threshold)
    good_relation = graph.relation_score >= np.float32(relation_threshold)
    good_relation &= good_object.take(graph.relation_subject) & good_object.take(graph.relation_object)

    label = graph.object_label.astype(np.int64)
    objects = _merge(graph.object_frame, label, labels, graph.object_score, good_object, first_frame, width)
    objects = _within_cap(objects, rules.max_objects)

    subject, target = label.take(graph.relation_subject), label.take(graph.relation_object)
    triplet = (subject * labels + graph.relation_predicate) * labels + target
    relations = _merge(
        graph.relation_frame, triplet, labels**3, graph.relation_score, good_relation, first_frame, width
    )
    relations = _within_cap(_with_endpoints(relations, objects, labels), rules.max_relations)

    objects_before, relations_before = (n.clip.searchsorted(np.arange(clips + 1)) for n in (objects, relations))
    first_clip = _pack(objects_before, relations_before, layout)
    block = np.arange(len(first_clip) - 1).repeat(first_clip[1:] - first_clip[:-1])
    block_start = first_clip.take(block)
    place = np.arange(clips) - block_start

    blocks = {}

    def spread(kind: str, nodes: _Nodes, before: np.ndarray, size: int, **columns: np.ndarray) -> None:
        bounds = before.take(first_clip)[:, None]
        source = bounds[:-1] + np.arange(1, size + 1)
        source *= source <= bounds[1:]  # the node in each slot, from 1
        present = nodes.best > 0
        columns["clip"] = place.take(nodes.clip) + 1
        columns["rows"] = ((LAST_ROW - nodes.best).astype(np.int32) * present).T
        columns["weights"] = (present / nodes.frames.astype(np.float32)).T
        for name, values in columns.items():
            table = np.zeros((1 + len(values), *values.shape[1:]), np.float32 if values.dtype.kind == "f" else np.int32)
            table[1:] = values
            blocks[f"{kind}_{name}"] = table.take(source, 0)

    spread("object", objects, objects_before, layout.objects, label=objects.key % labels)
    spread(
        "relation",
        relations,
        relations_before,
        layout.relations,
        label=relations.key // labels % labels,
        ends=(relations.ends + (1 - objects_before.take(block_start)).take(relations.clip)).T,
        span=_spans(relations, graph, spec),
    )
    return Clips(blocks, first_clip, (block * layout.clips + place).astype(np.int32), layout)


def _merge(
    frame: np.ndarray,
    identity: np.ndarray,
    identities: int,
    score: np.ndarray,
    good: np.ndarray,
    first_frame: np.ndarray,
    width: int,
) -> _Nodes:
    """One node for each identity in each clip, with its best detection in each of the clip's frames."""
    (rows,) = good.nonzero()
    first, last = frame.take(rows).searchsorted([first_frame, first_frame + width])
    clip = np.arange(len(first_frame)).repeat(last - first)
    rows = rows.take(ranges(first, last - first))
    key = clip * identities + identity.take(rows)
    order = key.argsort(kind="stable")  # The clips are in order already, which suits this kind, and they stay so.
    key, rows = key.take(order), rows.take(order)
    is_first = np.ones(len(key), bool)
    is_first[1:] = key[1:] != key[:-1]
    (starts,) = is_first.nonzero()

    merit = score.view(np.int32).take(rows).astype(np.int64) << 32 | (LAST_ROW - rows)  # Scores are not negative.
    best = np.zeros((width, len(starts)), np.int64)
    cell = (frame.take(rows) - first_frame.take(clip)) * len(starts) + is_first.cumsum() - 1
    np.maximum.at(best.reshape(-1), cell, merit)
    return _Nodes(key.take(starts), clip.take(starts), best, (best > 0).sum(axis=0), np.empty((0, len(starts)), int))


def _within_cap(nodes: _Nodes, cap: int) -> _Nodes:
    """Keep each clip's longest-lasting nodes, then its most confident."""
    counts = np.bincount(nodes.clip, minlength=1)
    if counts.max() <= cap:
        return nodes
    keep = counts.take(nodes.clip) <= cap
    (crowded,) = (~keep).nonzero()
    rivals = nodes.select(~keep)
    order = np.lexsort((-(rivals.best.max(axis=0) >> 32), -rivals.frames, rivals.clip))
    keep[crowded[order]] = np.arange(len(crowded)) - rivals.clip.searchsorted(rivals.clip) < cap
    return nodes.select(keep)


def _with_endpoints(relations: _Nodes, objects: _Nodes, labels: int) -> _Nodes:
    """The relations whose two objects both survived the cap."""
    wanted = relations.clip * labels + np.array([relations.key // labels**2, relations.key]) % labels
    ends = objects.key.searchsorted(wanted)
    found = objects.key.take(ends, mode="clip") == wanted
    return relations._replace(ends=ends).select(found[0] & found[1])


def _pack(objects_before: np.ndarray, relations_before: np.ndarray, layout: Layout) -> np.ndarray:
    """Fill each block with as many consecutive clips as fit. Returns the blocks' first clips, then the clip count."""
    clips = len(objects_before) - 1
    jump = np.arange(clips + 1) + layout.clips
    for before, size in ((objects_before, layout.objects), (relations_before, layout.relations)):
        jump = np.minimum(jump, before.searchsorted(before + size, "right") - 1)
    firsts = np.zeros(1, np.int64)
    while firsts[-1] < clips:  # Pointer doubling: each turn doubles the number of blocks found.
        firsts, jump = np.concatenate([firsts, jump[firsts]]), jump[jump]
    return firsts[: firsts.searchsorted(clips) + 1]


def _spans(relations: _Nodes, graph: SceneGraph, spec: GraphSpec) -> np.ndarray:
    """Each relation's span over T_max (Eq. 6), or its stand-in from Table X. A frame lasts one frame interval."""
    clip_frames = min(spec.rules.frames_per_clip, len(graph.frame_times_s))
    match spec.rules.span:
        case "none":
            return np.zeros(len(relations.key))
        case "binary":
            return np.ones(len(relations.key))
        case "random":
            frames = np.random.default_rng(len(graph.relation_score)).uniform(0, clip_frames, len(relations.key))
        case "duration":
            frames = relations.frames
    if spec.t_max_s is None:
        return frames / clip_frames
    return frames * (graph.frame_interval_s or 0.0) / spec.t_max_s
