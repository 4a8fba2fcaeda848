"""A set of annotated videos. Features stay on disk and are read when they are needed."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import numpy as np

from tbsg.data.annotations import Query
from tbsg_runtime.core.spec import RowSpec
from tbsg_runtime.io.features import FeatureFile
from tbsg_runtime.io.storage import digest
from tbsg_runtime.scene import clip_source
from tbsg_runtime.scene.graph import SceneGraph


@dataclass(frozen=True)
class Video:
    rows: int
    duration_s: float
    checksum: int  # of its rows and graph
    outline: SceneGraph | None = None  # its graph without the nodes, where the graph is on disk
    cuts_s: tuple[float, ...] | None = None


@dataclass(frozen=True)
class Dataset:
    queries: list[Query]  # in annotation order
    videos: dict[str, Video]
    spec: RowSpec
    read_rows: Callable[[str], np.ndarray]
    read_graph: Callable[[str], SceneGraph] | None  # None where no graphs were given
    labels: tuple[str, ...] = ()  # of all its graphs
    oracle: bool = False  # whether its graphs give the answers away
    negatives: list[Query] = field(default_factory=list)  # those that say only where their sentence is not

    @cached_property
    def by_video(self) -> dict[str, list[int]]:
        """The indices of each video's queries."""
        indices = defaultdict(list)
        for index, query in enumerate(self.queries):
            indices[query.video].append(index)
        return dict(indices)

    @property
    def fingerprint(self) -> str:
        queries = [(query.video, query.text, query.spans) for query in self.queries]
        queries += [
            (query.video, query.text, query.wrong)
            for query in self.negatives + self.queries
            if query.wrong or query.absent
        ]
        videos = {name: (video.duration_s, video.checksum) for name, video in self.videos.items()}
        return digest([queries, videos, self.spec.model_dump(exclude={"model", "encoder"})])  # The backbone names it.

    def features(self, video: str) -> FeatureFile:
        about = self.videos[video]
        return FeatureFile(Path(video), self.read_rows(video), self.spec.time, about.duration_s, cuts_s=about.cuts_s)

    def graph(self, video: str) -> SceneGraph | None:
        return self.read_graph(video) if self.read_graph else None

    def outline(self, video: str) -> SceneGraph | None:
        """Enough of a video's graph to check it against a model, without reading a file."""
        return self.videos[video].outline or self.graph(video)

    def graph_or_derived(self, video: str, phrases: clip_source.Phrases | None) -> SceneGraph:
        if self.read_graph:
            return self.read_graph(video)
        assert phrases
        return clip_source.derive(self.read_rows(video), self.spec, phrases)

    def only(self, videos: Sequence[str]) -> "Dataset":
        wanted = set(videos)
        return replace(
            self,
            queries=[query for query in self.queries if query.video in wanted],
            negatives=[query for query in self.negatives if query.video in wanted],
            videos={name: video for name, video in self.videos.items() if name in wanted},
        )

    def split(self, share: float, seed: int) -> tuple["Dataset", "Dataset"]:
        """Training and validation sets with no video in common."""
        names = np.random.default_rng(seed).permutation(sorted(self.videos)).tolist()
        held = min(max(round(share * len(names)), share > 0), len(names) - 1)
        return self.only(names[held:]), self.only(names[:held])
