"""What `tbsg improve` does: train on a library's rows and marks, and switch if that wins on held-out videos."""

import json
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from tbsg.data.annotations import Query, read_annotations
from tbsg.evaluation import metrics
from tbsg.evaluation.api import evaluate
from tbsg.evaluation.evaluate import HEADLINE
from tbsg.evaluation.predictions import read_predictions
from tbsg_calibration.api import train
from tbsg_export.api import export
from tbsg_runtime.backends.selection import forms
from tbsg_runtime.base.console import log
from tbsg_runtime.base.errors import TbsgError
from tbsg_runtime.io.features import write_features
from tbsg_runtime.io.scratch import scratch_for
from tbsg_runtime.io.storage import digest, remove_leftovers, reserved
from tbsg_runtime.library.improvements import STEM, Improvements, Report
from tbsg_runtime.library.library import Library
from tbsg_runtime.library.mark_files import annotation
from tbsg_runtime.library.marks import Mark, Marks
from tbsg_runtime.library.records import Entry
from tbsg_runtime.speech.matching import Asked

FOLDS = 3
LEAST_SENTENCES = 6  # with a right moment, in at least `FOLDS` videos
USUAL_MARKS = 100  # With far fewer, `fast` stays close to the training-free model.
Answers = dict[str, list[Any]]  # ranked moments, by a line's qid


class Line(NamedTuple):
    """One sentence in one video."""

    entry: Entry
    row: dict[str, Any]  # as Moment-DETR jsonl has it

    @property
    def is_scored(self) -> bool:
        return bool(self.row.get("relevant_windows"))


def improve(improvements: Improvements, settings: Sequence[str] = ()) -> Report:
    library = improvements.library
    lines = _lines(library)
    scored = [line for line in lines if line.is_scored]
    folds = _folds(scored)
    with improvements.alone(), scratch_for(improvements.folder / "work") as folder:
        remove_leftovers(improvements.folder)
        work = _Work(library, folder, lines, settings)
        before, after = _answers_now(improvements, scored), Answers()
        for number, held_out in enumerate(folds, 1):
            log.info("Step %d of %d: training without some videos, and testing on them.", number, FOLDS + 1)
            run = work.train(f"fold-{number}", [line for line in lines if line.row["vid"] not in held_out])
            after |= work.answers(run, [line for line in scored if line.row["vid"] in held_out])
        report = _compare(read_annotations([work.write("scored", scored)]), before, after)
        if report.switched:
            log.info("Step %d of %d: training on all the marks, and switching.", FOLDS + 1, FOLDS + 1)
            form = forms(library.retriever.backend, library.retriever.precision)[0]
            with reserved(None, improvements.folder, STEM) as bundle:
                improvements.adopt(export(work.train("all", lines), bundle, only=form, tensorrt=False), report, after)
    return report


def _lines(library: Library) -> list[Line]:
    """Copies of a video count as one, so that they never fall on both sides of a split."""
    groups: dict[tuple[str, str], list[Mark]] = defaultdict(list)
    entries: dict[str, Entry] = {}
    for mark, entry in Marks(library).placed():
        if entry and not Asked.of(mark.query).only_speech:  # A quoted phrase says nothing of the picture.
            entries.setdefault(name := f"v{digest(entry.sha256 or entry.footage.content)}", entry)
            groups[name, mark.query].append(mark)
    return [
        Line(entries[name], {"qid": digest([name, query]), "vid": name, **annotation(marks)})
        for (name, query), marks in sorted(groups.items())
    ]


def _folds(scored: Sequence[Line]) -> list[set[str]]:
    videos = list(dict.fromkeys(line.row["vid"] for line in scored))
    if len(scored) < LEAST_SENTENCES or len(videos) < FOLDS:
        raise TbsgError(
            f"Training and testing take at least {LEAST_SENTENCES} sentences marked right, in at least {FOLDS} videos. "
            f"The library has {len(scored)}, in {len(videos)}."
        )
    return [set(videos[first::FOLDS]) for first in range(FOLDS)]


def _answers_now(improvements: Improvements, scored: Sequence[Line]) -> Answers:
    """A model would flatter itself on a sentence that it has learnt, so it answers as when that was held out."""
    library, current = improvements.library, improvements.current
    found: Answers = dict(current.held_out) if current else {}
    waiting: dict[str, list[Line]] = defaultdict(list)
    for line in scored:
        if line.row["qid"] not in found:
            waiting[line.entry.video].append(line)
    for video, lines in waiting.items():
        answers = library.retriever.find_many(library.encoded(video), [line.row["query"] for line in lines], 1)
        found |= {line.row["qid"]: moments for line, moments in zip(lines, answers, strict=True)}
    return found


class _Work:
    """A folder with the marked videos' rows as feature files, for `train` and `evaluate`."""

    def __init__(self, library: Library, folder: Path, lines: Sequence[Line], settings: Sequence[str]) -> None:
        self._folder, self._features, spec = folder, folder / "features", library.retriever.spec
        self._backbone, self._settings = spec.rows.backbone, settings
        for name, entry in {line.row["vid"]: line.entry for line in lines}.items():
            rows = replace(library.features(entry.video), model=spec.rows.model)
            write_features(self._features / f"{name}.npz", rows, made_from={"sha256": entry.sha256})

    def write(self, name: str, lines: Sequence[Line]) -> Path:
        (path := self._folder / f"{name}.jsonl").write_text("".join(json.dumps(line.row) + "\n" for line in lines))
        return path

    def train(self, name: str, lines: Sequence[Line]) -> Path:
        annotations, run = self.write(name, lines), self._folder / name
        train(annotations, self._features, run, backbone=self._backbone, settings=self._settings)
        return run

    def answers(self, run: Path, lines: Sequence[Line]) -> Answers:
        annotations, predictions = self.write(f"{run.name}-test", lines), self._folder / f"{run.name}-answers.jsonl"
        evaluate(run, annotations, self._features, backbone=self._backbone, predictions=predictions)
        found = read_predictions(predictions, read_annotations([annotations]))
        return {line.row["qid"]: list(moments[:1]) for line, moments in zip(lines, found, strict=True)}


def _compare(queries: list[Query], before: Answers, after: Answers) -> Report:
    """Better means a gain in mean overlap of more than its standard error over videos, with no fewer hits."""
    old, new = (metrics.per_query([each[str(query.qid)] for query in queries], queries) for each in (before, after))
    gains = new["mIoU"] - old["mIoU"]
    _, video = np.unique([query.video for query in queries], return_inverse=True)
    deviations = np.bincount(video, gains - gains.mean())
    error = np.sqrt(len(deviations)) * deviations.std(ddof=1) / len(gains)
    is_better = bool(gains.mean() > error and new["R1@0.5"].mean() >= old["R1@0.5"].mean())
    if is_better:
        verdict = "The new model is better, so the library has switched to it."
    else:
        how = "not clearly better" if gains.mean() > 0 else "no better"
        verdict = f"The new model is {how}, so the library keeps its own."
        verdict += f" More marks are needed: a gain usually takes {USUAL_MARKS} or more." * (len(queries) < USUAL_MARKS)
    was, now = ({name: round(float(each[name].mean()), 2) for name in HEADLINE} for each in (old, new))
    return Report(
        sentences=len(queries), videos=len(deviations), before=was, after=now, switched=is_better, verdict=verdict
    )
