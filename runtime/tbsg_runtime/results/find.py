"""What `tbsg find` does: each occurrence of each sentence in one video, with a report and clips if asked."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tbsg_runtime.base.console import log, progress
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.bundles.retriever import Retriever
from tbsg_runtime.core.pipeline import Moment
from tbsg_runtime.io.storage import check_replaceable
from tbsg_runtime.io.video.cut import cut
from tbsg_runtime.io.video.frames import Frames
from tbsg_runtime.io.video.kinds import is_video
from tbsg_runtime.results.occurrences import as_json, note_no_match, occurrences
from tbsg_runtime.results.report import MARK, Answer, write_report


def find(
    retriever: Retriever,
    path: Path,
    sentences: Sequence[str],
    top_k: int,
    min_score: float,
    graph: Path | None,
    report: Path | None,
    clips: Path | None,
    show: Callable[[list[dict[str, Any]]], None],
) -> None:
    """`show` is given the moments of all the sentences, best first, before any file is written, since that can fail."""
    if clips and not is_video(path):
        raise TbsgError(f"--clips cuts from a video, and {path} is not one.")
    if report:
        check_replaceable(report, MARK, "a report")
    embeddings = retriever.embed(sentences)  # A bad sentence is refused before any decoding.
    video = retriever.encode(path, graph)
    answers = list(map(Answer, sentences, occurrences(retriever, video, embeddings, top_k, min_score)))
    for answer in answers:
        if not answer.moments:
            note_no_match(answer.query, min_score)
    show(as_json(str(path), sentences, [answer.moments for answer in answers]))

    frames = Frames(path) if is_video(path) else None
    if report:
        write_report(report, path.name, retriever.description, retriever, video, answers, frames)
    if clips and frames:
        _cut_all(frames, [moment for answer in answers for moment in answer.moments], clips)


def _cut_all(frames: Frames, moments: Sequence[Moment], folder: Path) -> None:
    failed = 0
    for moment in progress(moments, "Cutting clips"):
        target = folder / f"{frames.path.stem}_{moment.start:.2f}-{moment.end:.2f}.mp4"
        if target.exists():
            log.info("%s is there already, and is left as it is.", target)
            continue
        try:
            cut(frames, moment.start, moment.end, target)
        except TbsgError as error:
            log.error("%s", error)
            failed += 1
    if failed:
        raise TbsgError(f"{failed} of the {len(moments)} clips could not be cut.")
