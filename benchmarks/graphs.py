"""Does a scene graph help `fast`? Cross-validation by video, with each kind of graph and with none.

    python -m benchmarks.graphs SHARED --work DIR [--only tables reels charades] [--graphs derived detector]

docs/accuracy.md describes SHARED. Each run's scores are kept in DIR, so a second call goes on where the first stopped.
"""

import argparse
import shutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache
from itertools import compress, product
from operator import itemgetter
from pathlib import Path

import numpy as np
import safetensors.numpy

from benchmarks import nodes
from benchmarks.footage import FOLDS, Data, fold_of, opened
from tbsg.config import PRESETS
from tbsg.data.dataset import Dataset
from tbsg.data.options import DataFiles
from tbsg.data.survey import open_dataset
from tbsg.encoders.text_sources import load_text
from tbsg.evaluation import metrics
from tbsg.evaluation.predictions import predict
from tbsg.training.loop import train
from tbsg.training.run import RECORD, Run
from tbsg.training.start import create_run
from tbsg_runtime.base.console import progress, table
from tbsg_runtime.io.storage import write_bytes
from tbsg_runtime.scene.graph import SceneGraph

KINDS = ("derived", "detector")
METRICS = ("R1@0.5", "mIoU")


@dataclass(frozen=True)
class Task:
    """Videos that are trained on together."""

    name: str
    files: DataFiles
    parts: dict[str, set[str]]  # the videos of each line of the result
    graphs: Callable[[], dict[str, SceneGraph]] | None  # the detector's, where there are pixels
    fold: Callable[[str], int] = fold_of
    seeds: int = 3


def tables(data: Data) -> Task:
    files = {name: data.table("siglip2", name) for name in ("edited", "unedited")}
    for each in files.values():
        shutil.copytree(each.features[0], both := data.work / "siglip2/both", dirs_exist_ok=True)
    joined = DataFiles(annotations=tuple(each.annotations[0] for each in files.values()), features=(both,))
    parts = {name: set(opened(each).videos) for name, each in files.items()}
    return Task("tables", joined, parts, lambda: nodes.detected(data, opened(joined).videos))


def reels(data: Data) -> Task:
    """They hold the edited clips, so they are trained on apart from those."""
    files = data.table("siglip2", "reels")
    return Task("reels", files, {"reels": set(opened(files).videos)}, lambda: nodes.of_reels(data, opened(files)))


def charades(data: Data) -> Task:
    folds = {video: k for k, fold in enumerate(data.folds) for video in opened(data.charades([fold])).videos}
    return Task("charades", data.charades(data.folds), {"charades": set(folds)}, None, folds.__getitem__, 1)


@cache
def _opened(task_files: DataFiles) -> tuple[Dataset, Dataset]:
    """For training and for testing. Their sentences are embedded once."""
    training, test = open_dataset(task_files, for_training=True), opened(task_files)
    load_text(PRESETS["fast"].text, test.spec.encoder).embed_kept([query.text for query in test.queries])
    return replace(training, read_rows=test.read_rows), test


def _with_graphs(data: Dataset, graphs: dict[str, SceneGraph]) -> Dataset:
    labels = dict.fromkeys(label for graph in graphs.values() for label in graph.labels)
    return replace(data, read_graph=lambda video: graphs[Path(video).stem], labels=tuple(labels))


def _fold_scores(data: Data, task: Task, kind: str, seed: int, fold: int) -> np.ndarray:
    """[ways, metrics, the task's queries], and zero outside the fold. After the model's own way come `nodes.WAYS`."""
    folder = data.work / f"graph-runs/{task.name}-{kind}-{seed}-{fold}"
    if not (kept := folder.with_suffix(".safetensors")).is_file():
        both = _opened(task.files)
        held = np.array([task.fold(query.video) == fold for query in both[1].queries])
        graphs = task.graphs() if task.graphs and kind == "detector" else None
        training, test = (_with_graphs(each, graphs) if graphs else each for each in both)
        training = training.only([video for video in training.videos if task.fold(video) != fold])
        test = test.only([video for video in test.videos if task.fold(video) == fold])
        config = PRESETS["fast"].changed({"graph": {"derive": kind == "derived"}, "train": {"seed": seed}})
        run = Run.open(folder) if (folder / RECORD).is_file() else create_run(folder, config, training, task.files)
        train(run, training)
        asked = run.pipeline(), test, run.text.embed_queries(test.queries)
        ways = [predict(*asked), *(nodes.predict_with_nodes(*asked) if graphs else ())]
        scores = np.zeros((len(ways), len(METRICS), len(held)))
        for row, found in zip(scores, ways, strict=True):
            row[:, held] = itemgetter(*METRICS)(metrics.per_query(found, test.queries))
        write_bytes(kept, safetensors.numpy.save({"scores": scores}))
    return safetensors.numpy.load_file(kept)["scores"]


def _variants(data: Data, task: Task, kind: str) -> Iterator[tuple[str, np.ndarray]]:
    """Each one's name and scores [seeds, metrics, queries]."""
    runs = progress(list(product(range(task.seeds), range(FOLDS))), f"{task.name}, graph: {kind}")
    scores = np.stack([_fold_scores(data, task, kind, *run) for run in runs])
    scores = scores.reshape(task.seeds, FOLDS, *scores.shape[1:])
    yield kind, scores[:, :, 0].sum(axis=1)
    if kind == "detector":  # Each fold takes the way with the best mIoU on the other folds.
        totals = scores[:, :, 1:, METRICS.index("mIoU")].sum(axis=(0, 3))
        chosen = 1 + (totals.sum(axis=0) - totals).argmax(axis=1)
        yield "detector, and the sentence meets the nodes", scores[:, range(FOLDS), chosen].sum(axis=1)
        yield (
            "the same, in the way that is best with hindsight",
            scores[:, :, 1 + totals.sum(axis=0).argmax()].sum(axis=1),
        )


def _lines(data: Data, task: Task, kinds: Sequence[str]) -> Iterator[list[str]]:
    kinds = ["none", *(kind for kind in kinds if task.graphs or kind != "detector")]
    found = dict(variant for kind in kinds for variant in _variants(data, task, kind))
    for (part, videos), (name, scores) in product(task.parts.items(), found.items()):
        inside = [query.video in videos for query in opened(task.files).queries]
        queries, ours = list(compress(opened(task.files).queries, inside)), scores[..., inside]
        gains = dict(zip(METRICS, (ours - found["none"][..., inside]).mean(axis=0), strict=True))
        cells = [part, name]
        for (metric, (low, high)), seeds in zip(
            metrics.intervals(gains, queries).items(), ours.mean(axis=2).T, strict=True
        ):
            cells.append(f"{seeds.mean():.1f} ({seeds.min():.1f} to {seeds.max():.1f})")
            cells.append(f"{gains[metric].mean():+.1f} ({low:+.1f} to {high:+.1f})" * (name != "none"))
        yield cells


def main() -> None:
    tasks = {task.__name__: task for task in (tables, reels, charades)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shared", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=tasks, default=tasks)
    parser.add_argument("--graphs", nargs="+", choices=KINDS, default=KINDS)
    options = parser.parse_args()
    data = Data(options.shared, options.work)
    lines = [line for name in options.only for line in _lines(data, tasks[name](data), options.graphs)]
    headings = [each for metric in METRICS for each in (f"{metric} (seeds)", "gain (95%, by video)")]
    print(table(["", "graph", *headings], lines))


if __name__ == "__main__":
    main()
