"""From features and a sentence to moments, on any backend. Serving, evaluation and export checks all run this."""

import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np

from tbsg_runtime.backends.base import Backend
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.base.limits import MAX_TOP_K
from tbsg_runtime.core import ranking, windows
from tbsg_runtime.core.arrays import Array, as_array
from tbsg_runtime.core.encoded import EncodedVideo, Moment
from tbsg_runtime.core.spec import GraphSpec, ModelSpec
from tbsg_runtime.encoders.text import embed
from tbsg_runtime.encoders.tokeniser import Tokeniser
from tbsg_runtime.io.features import (
    FeatureFile,
    check_row_count,
    check_row_width,
    check_width,
    join_streams,
    read_features,
)
from tbsg_runtime.scene import clip_source
from tbsg_runtime.scene.chunks import chunks
from tbsg_runtime.scene.compatibility import check_graph
from tbsg_runtime.scene.constructor import Clips, construct
from tbsg_runtime.scene.graph import SceneGraph

Queries = Sequence[str] | np.ndarray


class Stopwatch:
    """Seconds spent in each stage."""

    def __init__(self) -> None:
        self.seconds: dict[str, float] = {}
        self._last = time.perf_counter()

    def lap(self, stage: str) -> None:
        now = time.perf_counter()
        self.seconds[stage] = self.seconds.get(stage, 0.0) + now - self._last
        self._last = now


class Pipeline:
    """Safe to call from several threads."""

    def __init__(
        self, spec: ModelSpec, backend: Backend, tokeniser: Tokeniser, phrases: clip_source.Phrases | None = None
    ) -> None:
        self.spec, self.engine, self.tokeniser, self.phrases = spec, backend, tokeniser, phrases
        self._label_table = lru_cache(maxsize=8)(self._embed_labels)
        self._closed = False

    def encode(
        self, features: Any, graph: SceneGraph | Path | str | None = None, *, duration_s: float | None = None
    ) -> EncodedVideo:
        """Do all the work that does not depend on the query.

        `features` is an array [rows, width] on the host or the GPU, a feature file, or a list of files with one
        stream each. `graph` may be left out if the model needs none or derives its own from the rows.
        Moments end within `duration_s`, which by default follows from the number of rows.
        """
        found = self.read(features, duration_s)
        assert found.time and found.duration_s
        scene = self._check_graph(graph, found.rows, found.duration_s)
        parts = windows.split(len(found.rows), self.spec.window_rows, overlap=not self.spec.takes_any_time)
        tensors = self._call(lambda: self._encode(found.rows, scene, parts))
        shown = scene and scene.without_features()
        return EncodedVideo(found.duration_s, found.time, found.cuts_s, parts, tensors, self, shown)

    def embed(self, sentences: Sequence[str]) -> np.ndarray:
        """Sentence embeddings [sentences, width]. `find_many` takes them in place of text."""
        return self._call(lambda: self._embed(sentences))

    def probe(self, embedding: np.ndarray) -> dict[str, np.ndarray]:
        """What a library multiplies each encoded tensor of the same name by, to shortlist videos for one sentence."""

        def run() -> dict[str, np.ndarray]:
            outputs = self.engine.run("probe", {"text": embedding[None]})
            return {name: self.engine.fetch(array[:1])[0] for name, array in outputs.items()}

        return self._call(run)

    def find(self, video: EncodedVideo, query: str, top_k: int = 5, min_score: float = 0.0) -> list[Moment]:
        """The moments that best match one sentence, best first."""
        return self.find_many(video, [query], top_k, min_score)[0]

    def find_many(
        self, video: EncodedVideo, queries: Queries, top_k: int = 5, min_score: float = 0.0
    ) -> list[list[Moment]]:
        """`find` for many sentences, or their embeddings, in one pass."""
        check_request(top_k, min_score)
        if isinstance(queries, Sequence) and not queries:
            return []
        (ranked,) = ranking.rank(self.spec, [video], [self.candidates(video, queries)], top_k)
        moments = [[moment for moment in each if moment.score >= min_score] for each in ranked]
        self._lap("decoding")
        return moments

    def candidates(self, video: EncodedVideo, queries: Queries) -> list[np.ndarray]:
        """The query graph's output for each window, [queries, points, columns], in the window's rows."""
        if not isinstance(video, EncodedVideo) or video.pipeline is not self:
            raise TbsgError("The video must come from `encode` on this same retriever.")
        return self._call(lambda: self._candidates(video, queries))

    def on_host(self, video: EncodedVideo, names: Sequence[str] = ()) -> list[dict[str, np.ndarray]]:
        """Each window's tensors: those named, or all. Where they have a point for each row, the padding is left out."""

        def fetch(window: windows.Window, tensors: dict[str, Array]) -> dict[str, np.ndarray]:
            real = slice(window.last - window.first if self.spec.spans else None)
            return {name: self.engine.fetch(tensors[name][real]) for name in names or tensors}

        return self._call(lambda: list(map(fetch, video.windows, video.tensors)))

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.engine.close()

    def _call[Result](self, work: Callable[[], Result]) -> Result:
        if self._closed:
            raise TbsgError("This retriever is closed.")
        return self.engine.call(work)

    def _lap(self, stage: str) -> None:
        """A stage has been started on the backend, and the next begins."""

    def read(self, features: Any, duration_s: float | None = None) -> FeatureFile:
        """Whatever `encode` takes, as one checked record with its streams joined, its time base and its duration."""
        spec = self.spec.rows
        given = [features] if isinstance(features, str | Path | FeatureFile) else features
        if isinstance(given, list | tuple) and given and isinstance(given[0], str | Path | FeatureFile):
            files = [each if isinstance(each, FeatureFile) else read_features(Path(each)) for each in given]
            if files[0].time and self.spec.takes_any_time:
                spec = spec.model_copy(update={"time": files[0].time})
            found = replace(files[0], rows=join_streams(files, spec))
        else:
            rows: Any = as_array(features, np.float32, "features")
            check_row_width(rows.shape, spec, "features")
            check_row_count(len(rows), "features")
            found = FeatureFile(Path("features"), rows)
        time, duration_s = spec.time, found.duration_s if duration_s is None else duration_s
        if duration_s is None:
            duration_s = time.duration_s(len(found.rows))
        if not 0 < duration_s < np.inf:
            raise TbsgError(f"duration_s must be a positive number, not {duration_s}.")
        time.check(len(found.rows), duration_s, found.path)
        return replace(found, time=time, duration_s=float(duration_s))

    def _check_graph(self, graph: SceneGraph | Path | str | None, rows: Array, duration_s: float) -> SceneGraph | None:
        if self.spec.graph is None:
            return None
        if graph is None:
            if self.phrases is None:
                raise TbsgError(f"This model was trained with '{self.spec.graph.source}' scene graphs. Pass one.")
            host_rows = (
                self._call(lambda: self.engine.fetch(self.engine.upload(rows)))
                if not isinstance(rows, np.ndarray)
                else rows
            )
            return clip_source.derive(host_rows, self.spec.rows, self.phrases)
        if isinstance(graph, Path | str):
            return check_graph(SceneGraph.load(graph), self.spec, duration_s, graph)
        if not isinstance(graph, SceneGraph):
            raise TbsgError(f"graph must be a SceneGraph or the path of one, not {type(graph).__name__}.")
        return check_graph(graph, self.spec, duration_s, "The scene graph")

    def _embed(self, sentences: Sequence[str]) -> np.ndarray:
        def run(inputs: Mapping[str, np.ndarray]) -> np.ndarray:
            return self.engine.fetch(self.engine.run("text", inputs)["embeddings"])

        return embed(sentences, self.tokeniser, run, self.engine.limit("text"), self.spec.text_width)

    def _embed_one(self, sentence: str) -> Array:
        """It stays on the device, so the query graph is queued while the text graph still runs."""
        ((_, inputs),) = self.tokeniser.calls([sentence], self.engine.limit("text"))
        return self.engine.run("text", inputs)["embeddings"][:1]

    def _embed_labels(self, labels: tuple[str, ...]) -> Array:
        """A table that fits one call stays on the device."""
        table = self._embed([label_text(name) for name in labels])
        return self.engine.upload(table) if len(table) <= self.engine.limit("scene")["labels"] else table

    def _clips(self, graph: SceneGraph, centres_s: np.ndarray, spec: GraphSpec) -> Clips:
        return construct(graph, centres_s, spec, into=self.engine.staging("scene"))

    def _encode(self, rows: Array, graph: SceneGraph | None, parts: list[windows.Window]) -> list[dict[str, Array]]:
        engine, per_row = self.engine, {}
        self._lap("construction")
        if graph and self.spec.graph:
            # On a GPU these copies run while the constructor does.
            features = {name: engine.place("scene", name, getattr(graph, name)) for name in self.spec.graph.features}
        per_row["rows"] = engine.place("video", "rows", rows)
        positions: Array = np.arange(1, parts[0].last + 1, dtype=np.float32)
        positions = engine.place("video", "positions", positions) if len(parts) == 1 else positions
        self._lap("transfer")
        if graph and self.spec.graph:
            clips = self._clips(graph, self.spec.rows.time.centres_s(len(rows)), self.spec.graph)
            pieces = list(chunks(clips, self._label_table(graph.labels), features, engine.limit("scene"), engine.take))
            self._lap("construction")
            per_row["scene"] = engine.join([engine.run("scene", x)["scene"][: len(x["clip_index"])] for x in pieces])
            self._lap("graph_encoder")

        tensors = []
        for window in parts:
            count = window.last - window.first
            inputs = per_row | {"positions": positions}
            if len(parts) > 1:
                inputs = {name: array[window.first : window.last] for name, array in per_row.items()}
                inputs["positions"] = positions[:count]
            padded = -(-count // self.spec.row_multiple) * self.spec.row_multiple
            tensors.append(engine.run("video", {name: engine.pad(array, padded) for name, array in inputs.items()}))
        self._lap("localiser")
        return tensors

    def _candidates(self, video: EncodedVideo, queries: Queries) -> list[np.ndarray]:
        engine = self.engine
        if isinstance(queries, Sequence):
            text: Array = (
                self._embed_one(queries[0])
                if len(queries) == 1 and not isinstance(queries, str)
                else self._embed(queries)
            )
            self._lap("text")
        else:
            text = as_array(queries, np.float32, "The embeddings")
            check_width(text.shape, self.spec.text_width, "The array of embeddings")
            if not len(text):
                raise TbsgError("The array of embeddings is empty.")
            text = text if isinstance(text, np.ndarray) else engine.upload(text)
        size = engine.limit("query")["queries"]
        batches = [text[first : first + size] for first in range(0, len(text), size)]
        found = [
            engine.fetch(
                engine.join([engine.run("query", {**tensors, "text": x})["candidates"][: len(x)] for x in batches])
            )
            for tensors in video.tensors
        ]
        self._lap("localiser")
        if not all(np.isfinite(part).all() for part in found):
            raise TbsgError("The model's output is not finite. Check the inputs for NaN, or try precision fp32.")
        return found


def check_request(top_k: int, min_score: float) -> None:
    if not (isinstance(top_k, int | np.integer) and 1 <= top_k <= MAX_TOP_K):
        raise TbsgError(f"top_k must be a whole number from 1 to {MAX_TOP_K}, not {top_k!r}.")
    if not 0 <= min_score <= 1:
        raise TbsgError(f"min_score must be from 0 to 1, not {min_score!r}.")


def label_text(label: str) -> str:
    """What the text encoder reads for a label (phi in Eq. 7)."""
    return label.replace("_", " ")
