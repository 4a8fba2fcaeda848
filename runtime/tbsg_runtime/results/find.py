"""What `tbsg find` does: each occurrence of each sentence in one video, with a report and files if asked."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from tbsg_runtime.bundles.retriever import Retriever
from tbsg_runtime.io.storage import check_replaceable
from tbsg_runtime.io.video.frames import Frames
from tbsg_runtime.io.video.kinds import is_video
from tbsg_runtime.results.occurrences import note_no_match, occurrences
from tbsg_runtime.results.report import MARK, Answer, write_report
from tbsg_runtime.results.takeaway import Takeaway
from tbsg_runtime.speech.matching import Asked, note_unsaid
from tbsg_runtime.speech.transcript import Transcript
from tbsg_runtime.speech.whisper import Speech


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
    speech: Speech = False,
) -> None:
    """`show` is given the moments of all the sentences, best first, before any file is written, since that can fail."""
    takeaway.check(path)
    if report:
        check_replaceable(report, MARK, "a report")
    visual = [sentence for sentence in sentences if not Asked.of(sentence).only_speech]
    embeddings = retriever.embed(visual) if visual else visual  # A bad sentence is refused before any decoding.
    transcript = Transcript(path, speech, retriever.threads)
    video = retriever.encode(path, graph) if visual or report else None
    found = occurrences(retriever, video, embeddings, top_k, 0) if video and visual else []
    seen = dict(zip(visual, found, strict=True))
    answers = [Answer(x, transcript.find(x, top_k, min_score, seen.get(x, ())), x in seen) for x in sentences]
    for answer in (each for each in answers if not each.hits):
        if answer.is_visual:
            note_no_match(answer.query, min_score)
        else:
            note_unsaid(answer.query, bool(transcript.tracks))
    pairs = sorted(((hit, answer.query) for answer in answers for hit in answer.hits), key=lambda x: -x[0].score)
    show(listed := [hit.as_json(query) for hit, query in pairs])

    if report and video:
        frames = Frames(path) if is_video(path) else None
        write_report(report, path.name, retriever.description, retriever, video, answers, frames)
    takeaway.write(listed)
