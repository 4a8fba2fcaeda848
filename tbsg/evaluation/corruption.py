"""Relation corruption at inference time (Table XIII)."""

import numpy as np

from tbsg_runtime.scene.constructor import Clips


def corrupt_relations(clips: Clips, share: float, rng: np.random.Generator) -> Clips:
    """Give `share` of the relation nodes the label and features of another of the video's, with another predicate.

    Edges and spans stay. In a video with only one predicate nothing can change.
    """
    blocks = {name: array.copy() for name, array in clips.blocks.items()}
    block, slot = np.nonzero(blocks["relation_clip"])
    predicate = blocks["relation_label"][block, slot]
    chosen = rng.random(len(predicate)) < share
    donor = np.arange(len(predicate))
    for label in np.unique(predicate):
        victims, others = chosen & (predicate == label), np.flatnonzero(predicate != label)
        if len(others):
            donor[victims] = rng.choice(others, victims.sum())
    for name in ("relation_label", "relation_rows", "relation_weights"):
        blocks[name][block, slot] = clips.blocks[name][block[donor], slot[donor]]
    return Clips(blocks, clips.first_clip, clips.clip_index, clips.layout)
