"""What `tbsg find` does: each occurrence of each sentence in one video, with a report and files if asked."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tbsg_runtime.bundles.retriever import Retriever
from tbsg_runtime.io.storage import check_replaceable
from tbsg_runtime.io.video.frames import Frames
from tbsg_runtime.io.video.kinds import is_video
from tbsg_runtime.results.occurrences import as_json, note_no_match, occurrences
from tbsg_runtime.results.report import MARK, Answer, write_report
from tbsg_runtime.results.takeaway import Takeaway


def find(
    retriever: Retriever,
    path: Path,
    sentences: Sequence[str],
    top_k: int,
    min_score: float,
    graph: Path | None,
    report: Path | None,
    takeaway: Takeaway,
    show: Callable[[list[dict[str, Any]]], None],
) -> None:
    """`show` is given the moments of all the sentences, best first, before any file is written, since that can fail."""
    takeaway.check(path)
    if report:
        check_replaceable(report, MARK, "a report")
    embeddings = retriever.embed(sentences)  # A bad sentence is refused before any decoding.
    video = retriever.encode(path, graph)
    answers = list(map(Answer, sentences, occurrences(retriever, video, embeddings, top_k, min_score)))
    for answer in answers:
        if not answer.moments:
            note_no_match(answer.query, min_score)
    show(found := as_json(str(path), sentences, [answer.moments for answer in answers]))

    if report:
        frames = Frames(path) if is_video(path) else None
        write_report(report, path.name, retriever.description, retriever, video, answers, frames)
    takeaway.write(found)
