"""Changes to the scene graphs at inference time (Tables XI and XIII)."""

from dataclasses import replace

import numpy as np
from pydantic import Field

from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.core.pipeline import Pipeline
from tbsg_runtime.core.spec import GraphSpec
from tbsg_runtime.io.storage import Frozen
from tbsg_runtime.scene.constructor import Clips, construct
from tbsg_runtime.scene.graph import SceneGraph


class Noise(Frozen):
    object_threshold: float | None = Field(None, ge=0, le=1)
    relation_threshold: float | None = Field(None, ge=0, le=1)
    corrupt_relations: float = Field(0.0, ge=0, le=1)

    def applied(self, pipeline: Pipeline) -> Pipeline:
        """A pipeline on the same backend, whose graphs are changed."""
        if self == Noise():
            return pipeline
        if pipeline.spec.graph is None:
            raise TbsgError("This model takes no scene graph, so thresholds and corruption do not apply to it.")
        return _Noisy(pipeline, self)


class _Noisy(Pipeline):
    def __init__(self, pipeline: Pipeline, noise: Noise) -> None:
        super().__init__(pipeline.spec, pipeline.engine, pipeline.tokeniser, pipeline.phrases)
        self._noise, self._rng = noise, np.random.default_rng(0)

    def _clips(self, graph: SceneGraph, centres_s: np.ndarray, spec: GraphSpec) -> Clips:
        rules = spec.rules.model_copy(update=self._noise.model_dump(exclude_none=True, exclude={"corrupt_relations"}))
        clips = construct(graph, centres_s, spec.model_copy(update={"rules": rules}))
        share = self._noise.corrupt_relations
        return corrupt_relations(clips, share, self._rng) if share else clips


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
    return replace(clips, blocks=blocks)
