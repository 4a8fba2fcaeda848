"""The list of a library's videos and folders, and what the model says of one video."""

import os
import re
from collections import Counter
from functools import lru_cache
from pathlib import Path
from typing import Annotated, Any

from fastapi import HTTPException, Query
from pydantic import BaseModel

from tbsg_runtime.io import features
from tbsg_runtime.io.folders import is_there
from tbsg_runtime.library.catalogue import Catalogue
from tbsg_runtime.library.library import Library
from tbsg_runtime.library.places import chosen, short_names
from tbsg_runtime.library.records import Entry, Footage
from tbsg_runtime.results.hits import Hit, Matched
from tbsg_runtime.results.occurrences import TIMELINE_POINTS, occurrences, timeline
from tbsg_runtime.scene.graph import SceneGraph
from tbsg_runtime.scene.triplets import boxed_triplets
from tbsg_runtime.server.lane import one_by_one
from tbsg_runtime.server.service import Found, MinScore, Seconds, Sentence, Service, TopK
from tbsg_runtime.speech.matching import Asked

UPLOAD_FOLDER = re.compile("[0-9a-f]{16}")
KEPT_GRAPHS = 8
InFolder = Annotated[str | None, Query(description="Only videos in this folder: its path, or any end of that.")]
InVideo = Annotated[str | None, Query(description="Only this video: its id, or any end of its path.")]


class SearchHit(Found):
    id: str
    matched: Matched
    words: str  # what was said, if speech matched


class Video(BaseModel):
    id: str
    video: str
    name: str
    label: str  # the shortest end of its path that no other video has
    annotation_id: str  # its identity, by which annotations name it
    duration_s: float
    playable: bool
    uploaded: bool


class Folder(BaseModel):
    folder: str
    label: str
    videos: int  # at any depth


class Boxes(BaseModel):
    """Left, top, right and bottom, as fractions of the upright picture. They hold from `start` until `end`."""

    time: float  # of the frame that they were seen in
    start: float
    end: float
    subject: tuple[float, float, float, float]
    object: tuple[float, float, float, float]


class Triplet(BaseModel):
    words: str
    subject: str
    predicate: str
    object: str
    spans: list[tuple[float, float]]
    boxes: list[Boxes]


def why_unplayable(entry: Entry) -> str | None:
    if Path(entry.video).suffix.lower() in features.SUFFIXES:
        return "This entry was indexed from features, so there is no video to play."
    if not is_there(entry.video):
        return f"The file is no longer at {entry.video}. Put it back, or run tbsg index on its new folder."
    return None


class Videos:
    def __init__(self, library: Library, uploads: Path | None) -> None:
        self.library, self._uploads = library, uploads
        self.labels = lru_cache(1)(lambda catalogue: short_names(entry.video for entry in catalogue.entries.values()))
        self._kept_graph = lru_cache(KEPT_GRAPHS)(self._given_graph)

    def listed(self, id: str) -> tuple[Catalogue, Entry]:
        if id not in (catalogue := self.library.catalogue()).entries:
            raise HTTPException(404, "There is no such video in the library.")
        return catalogue, catalogue.entries[id]

    def entry(self, id: str) -> Entry:
        return self.listed(id)[1]

    def file(self, id: str) -> Path:
        if reason := why_unplayable(entry := self.entry(id)):
            raise HTTPException(404, reason)
        return Path(entry.video)

    def graph(self, id: str) -> SceneGraph | None:
        """The one that the model read; or else one that was given with the video, and that it has no use for."""
        shown = self.library.graph((entry := self.entry(id)).video)
        has_boxes = shown is not None and shown.object_box is not None
        return self._kept_graph(entry.footage) if entry.footage.has_graph and not has_boxes else shown

    def _given_graph(self, footage: Footage) -> SceneGraph | None:
        return graph.without_features() if (graph := self.library.catalogue().archive.graph(footage)) else None

    def as_json(self, query: str, hits: list[Hit]) -> list[dict[str, Any]]:
        return [{**hit.as_json(query), "id": self.library.store.video_id(hit.video)} for hit in hits]

    def is_upload(self, entry: Entry) -> bool:
        """`--uploads` may name a folder that has other files too."""
        home = Path(entry.video).parent
        return home.parent == self._uploads and bool(UPLOAD_FOLDER.fullmatch(home.name))

    def describe(self, catalogue: Catalogue, entry: Entry) -> Video:
        return Video(
            id=entry.id,
            video=entry.video,
            name=Path(entry.video).name,
            label=self.labels(catalogue)[entry.video],
            annotation_id=catalogue.annotation_id(entry),
            duration_s=entry.footage.duration_s,
            playable=not why_unplayable(entry),
            uploaded=self.is_upload(entry),
        )

    def folders(self) -> list[Folder]:
        """Those that hold videos, and those where the way to them forks, unless they hold every video."""
        entries = self.library.catalogue().entries.values()
        own = Counter(Path(entry.video).parents[self.is_upload(entry)] for entry in entries)
        counts: Counter[Path] = Counter()
        for folder, count in own.items():
            counts.update(dict.fromkeys((folder, *folder.parents), count))
        forks = Counter(folder.parent for folder in counts)
        shown = sorted(x for x in counts if (x in own or forks[x] > 1) and counts[x] < len(entries))
        labels = short_names(map(os.fspath, shown))
        return [Folder(folder=str(each), label=labels[str(each)], videos=counts[each]) for each in shown]


def add_videos(service: Service, videos: Videos) -> None:
    app, library = service.app, videos.library
    model = service.lane("find", one_by_one(service.settings.queue))

    @app.get("/videos")
    def listing(
        offset: Annotated[int, Query(ge=0)] = 0,
        limit: Annotated[int, Query(ge=1, le=1000)] = 100,
        folder: InFolder = None,
        name: Annotated[str, Query(description="Only videos whose label has this in it.")] = "",
    ) -> list[Video]:
        """The library's videos, in order of path."""
        catalogue = library.catalogue()
        labels, entries = videos.labels(catalogue), map(catalogue.entries.__getitem__, chosen(catalogue, folder))
        found = sorted((x for x in entries if name.casefold() in labels[x.video].casefold()), key=lambda x: x.video)
        return [videos.describe(catalogue, entry) for entry in found[offset : offset + limit]]

    @app.get("/folders")
    def folders() -> list[Folder]:
        """The folders that a search can keep to."""
        return videos.folders()

    @app.get("/videos/{id}")
    def video(id: str) -> Video:
        return videos.describe(*videos.listed(id))

    @app.get("/videos/{id}/find", response_model=list[SearchHit])
    async def find(id: str, query: Sentence, top_k: TopK = 5, min_score: MinScore = 0.0) -> Any:
        """Each occurrence of a sentence in one video, seen or said, best first."""

        def work() -> list[dict[str, Any]]:
            path, seen = videos.entry(id).video, []
            if not Asked.of(query).only_speech:
                video = library.encoded(path)
                seen = [Hit(path, *x) for x in occurrences(video.pipeline, video, [query], top_k, min_score)[0]]
            return videos.as_json(query, library.with_words(query, seen, top_k, min_score, frozenset([id])))

        return await model.submit(work)

    @app.get("/videos/{id}/timeline")
    async def scores(id: str, query: Sentence) -> list[float]:
        """At evenly spaced times, the best score of any moment that is seen at each."""

        def work() -> list[float]:
            video = library.encoded(videos.entry(id).video)
            if Asked.of(query).only_speech:
                return [0.0] * TIMELINE_POINTS
            return timeline(video.pipeline, video, query).round(4).tolist()

        return await model.submit(work)

    @app.get("/videos/{id}/triplets", response_model=list[Triplet])
    async def triplets(id: str, start: Seconds, end: Seconds) -> Any:
        """What the scene graph holds between two times, longest-lasting first."""
        return await model.submit(lambda: boxed_triplets(graph, start, end) if (graph := videos.graph(id)) else [])
