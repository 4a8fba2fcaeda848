"""Predictions: made by a pipeline, and stored as Moment-DETR jsonl."""

import copy
import json
import unicodedata
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from tbsg.data.dataset import Dataset
from tbsg.data.plain_text import field, json_object, number_lists, numbered_lines, read_text
from tbsg.data.query import Query, as_id, sentences
from tbsg.evaluation.metrics import AP_WINDOWS, Predictions
from tbsg_runtime.base.console import progress
from tbsg_runtime.base.errors import TbsgError, naming
from tbsg_runtime.core.pipeline import EncodedVideo, Moment, Pipeline
from tbsg_runtime.io.ids import Ids
from tbsg_runtime.io.storage import check_replaceable, write_bytes

MADE_BY = {"made_by": "tbsg"}  # Only a file that has this is ever replaced.


def embed_queries(pipeline: Pipeline, queries: Sequence[Query]) -> np.ndarray:
    return pipeline.embed(sentences(pipeline.tokeniser, queries))


def encode(pipeline: Pipeline, data: Dataset, video: str) -> EncodedVideo:
    graph = data.graph(video) if pipeline.spec.graph else None
    try:
        return pipeline.encode(data.features(video), graph)
    except TbsgError as error:
        raise TbsgError(f"Video {video}: {error}") from error


def predict(pipeline: Pipeline, data: Dataset, embeddings: np.ndarray | None = None) -> list[list[Moment]]:
    """Ranked moments for every query, in annotation order. It never abstains."""
    if pipeline.spec.graph and not (pipeline.phrases or data.read_graph):
        raise TbsgError(f"This model was trained with '{pipeline.spec.graph.source}' scene graphs. Pass --graphs DIR.")
    pipeline = copy.copy(pipeline)
    pipeline.spec = pipeline.spec.model_copy(update={"rows": data.spec})  # The data may have its own time base.
    if embeddings is None:
        embeddings = embed_queries(pipeline, data.queries)
    found: dict[int, list[Moment]] = {}
    for video, indices in progress(list(data.by_video.items()), "Finding moments"):
        answers = pipeline.find_many(encode(pipeline, data, video), embeddings[indices], AP_WINDOWS)
        found.update(zip(indices, answers, strict=True))
    return [found[index] for index in range(len(data.queries))]


def check_predictions_file(path: Path) -> None:
    check_replaceable(path, json.dumps(MADE_BY)[1:-1], "tbsg's predictions")


def write_predictions(path: Path, predictions: Predictions, queries: Sequence[Query]) -> None:
    rows = [
        {
            "qid": query.qid,
            "query": query.text,
            "vid": query.video,
            "pred_relevant_windows": list(map(list, windows)),
            **MADE_BY,
        }
        for query, windows in zip(queries, predictions, strict=True)
    ]
    write_bytes(path, "".join(json.dumps(row) + "\n" for row in rows).encode())


def read_predictions(path: Path, queries: Sequence[Query]) -> Predictions:
    """The predictions in the order of `queries`."""
    unanswered = _Unanswered(queries)
    found: dict[int, list[list[float]]] = {}
    for where, line in numbered_lines(path, read_text(path, "predictions")):
        with naming(where, "Moment-DETR predictions"):
            row = json_object(line)
            found[unanswered.take(row, where)] = number_lists(
                field(row, "pred_relevant_windows"), "start", "end", "score"
            )
    if missing := [query for index, query in enumerate(queries) if index not in found]:
        raise TbsgError(
            f"{path} has no prediction for {len(missing)} of {len(queries)} queries, such as {missing[0].where}."
        )
    return [found[index] for index in range(len(queries))]


class _Unanswered:
    """Matches predictions to queries by video and sentence, and by qid among equals.

    Other tools number queries differently, and the Len and Mom splits reuse ids. So a qid decides alone only for a
    line that lacks the video or the sentence, and only if it can mean one thing.
    """

    def __init__(self, queries: Sequence[Query]) -> None:
        self.videos = Ids(query.video for query in queries)
        self.waiting: dict[tuple[str, str], dict[int, str]] = defaultdict(dict)  # qids by index
        self.by_qid: dict[str, set[tuple[str, str]]] = defaultdict(set)
        for index, query in enumerate(queries):
            words = query.video, _plain(query.text)
            self.waiting[words][index] = str(query.qid)
            self.by_qid[str(query.qid)].add(words)

    def take(self, row: dict[str, Any], where: str) -> int:
        """The index of the query that a line answers."""
        qid, video = (None if row.get(key) is None else str(as_id(row[key])).strip() for key in ("qid", "vid"))
        text = None if row.get("query") is None else _plain(str(row["query"]))
        names = self.videos.find(video or "")
        if video is not None and text is not None:
            matches = [(name, text) for name in names if (name, text) in self.waiting]
        else:
            same_id = self.by_qid.get(qid or "", ())
            matches = [words for words in same_id if (video is None or words[0] in names) and text in (None, words[1])]
        if not matches:
            hint = self.videos.near_miss([video]) if video and not names else ""
            given = ", ".join(f"{key} {row[key]!r:.80}" for key in ("qid", "vid", "query") if key in row)
            raise TbsgError(f"{where} matches no query of the annotations: it has {given or 'no vid or query'}.{hint}")
        if len(matches) > 1:
            raise TbsgError(f"{where} could answer {len(matches)} different queries. Give it their 'vid' and 'query'.")
        if not (waiting := self.waiting[matches[0]]):
            raise TbsgError(f"{where} repeats a query of the annotations.")
        index = next((index for index, each in waiting.items() if each == qid), next(iter(waiting)))
        del waiting[index]
        return index


def _plain(sentence: str) -> str:
    return " ".join(unicodedata.normalize("NFC", sentence).lower().split())
