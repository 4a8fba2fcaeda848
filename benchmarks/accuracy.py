"""Every accuracy figure, through the public calls with their default settings, beside the plain baselines.

    python -m benchmarks.accuracy SHARED --work DIR [--only moments clips repeats absent charades marks]

docs/accuracy.md describes SHARED. Rows and runs are kept in DIR, so a second call only scores them again.
"""

import argparse
import json
import logging
import shutil
from collections.abc import Callable, Iterator, Sequence
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

import tbsg
from benchmarks.footage import FOLDS, Data, after_another_video, fold_of, in_ten_minutes, opened
from tbsg.data.dataset import Dataset
from tbsg.data.options import DataFiles
from tbsg.data.query import Query
from tbsg_calibration.confidence import auroc
from tbsg_runtime.base.console import table
from tbsg_runtime.base.defaults import MIN_SCORE
from tbsg_runtime.core.arrays import unit_rows
from tbsg_runtime.core.decoding import iou
from tbsg_runtime.core.encoder import BUILT_IN
from tbsg_runtime.io.features import write_features
from tbsg_runtime.results.occurrences import occurrences

GROW = "grow from the best frame"
Rows = Iterator[tuple[str, str, str]]  # what is measured, our figure, and the baseline's


def scores(model: Path | str, files: DataFiles) -> dict[str, Any]:
    return tbsg.evaluate(model, files.annotations, files.features, durations=files.durations)


def recalls(results: Sequence[dict[str, Any]], baseline: str | None = None) -> str:
    """R@1 at IoU 0.5 / 0.7, pooled."""
    parts, counts = (
        [each["baselines"][baseline] if baseline else each for each in results],
        [x["queries"] for x in results],
    )
    return " / ".join(
        f"{np.average([part[key] for part in parts], weights=counts):.1f}" for key in ("R1@0.5", "R1@0.7")
    )


def annotations(path: Path, queries: Sequence[Query]) -> Path:
    lines = ({"vid": x.video, "query": x.text, "relevant_windows": np.array(x.spans).tolist()} for x in queries)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(f"{json.dumps(line)}\n" for line in lines), encoding="utf-8")
    return path


def as_files(data: Dataset, folder: Path) -> DataFiles:
    for name in data.videos if not folder.is_dir() else ():
        write_features(folder / f"{name}.npz", data.features(name), {})
    return DataFiles(annotations=(annotations(folder / "moments.jsonl", data.queries),), features=(folder,))


def trained(files: DataFiles, out: Path) -> Path:
    tbsg.train(files.annotations, files.features, out, backbone=files.backbone, durations=files.durations, resume=True)
    return out


def library(data: Data, backbone: str, videos: str) -> tbsg.Library:
    kept = tbsg.Library(data.work / f"{backbone}/{videos}-library", f"zero-shot:{backbone}", create=True)
    kept.index(data.features(backbone, videos))
    return kept


def moments(data: Data) -> Rows:
    cases = [(backbone, name) for backbone in BUILT_IN for name in ("edited", "unedited")]
    for backbone, name in [*cases, ("siglip2", "reels")]:
        result = [scores("zero-shot", data.table(backbone, name))]
        yield f"{name}.csv, {backbone}", recalls(result), f"{recalls(result, GROW)} (grow)"
    folds = data.charades(data.folds)
    shifted = as_files(after_another_video(opened(folds)), data.work / "after-another-video")
    for name, files in {"Charades folds": folds, "The same after 10 to 20 s of another video": shifted}.items():
        result = [scores("zero-shot", files)]
        yield f"{name}, clip", recalls(result), f"{recalls(result, GROW)} (grow)"


def clips(data: Data) -> Rows:
    for backbone in BUILT_IN:
        with library(data, backbone, "clips") as searched:
            found = [Path(searched.search(query)[0].video).stem == name for name, query in data.captions.items()]
            videos = {Path(video).stem: video for video in searched.videos}
            means = unit_rows(np.stack([searched.features(videos[name]).rows.mean(axis=0) for name in data.captions]))
            plain = (searched.retriever.embed(list(data.captions.values())) @ means.T).argmax(axis=1) == range(
                len(means)
            )
        yield f"Finding the clip, {backbone}", f"{100 * np.mean(found):.1f}", f"{100 * np.mean(plain):.1f} (mean row)"


def repeats(data: Data) -> Rows:
    files, listed = data.table("siglip2", "repeats"), []
    with tbsg.Retriever("zero-shot") as retriever:
        for query in (dataset := opened(files)).queries:
            (found,) = occurrences(retriever, retriever.encode(dataset.features(query.video)), [query.text], 20, 0)
            hits = iou(*np.array(found)[:, :2].T[..., None], *np.array(query.spans).T) >= 0.5
            listed += [f"{hits[:12].any(axis=0).sum()} ({hits.any(axis=0).sum()})"] * bool(hits[0].any())
    yield "Of 12 repeats, those in the first 12 (20) answers, where the first is right", ", ".join(listed), ""


def absent(data: Data) -> Rows:
    for backbone in BUILT_IN:
        sentences = (data.absent, [query.text for query in opened(data.table(backbone, "unedited")).queries])
        with library(data, backbone, "unedited") as searched:
            ours = [np.array([searched.search(each)[0].score for each in some]) for some in sentences]
            rows = np.concatenate([searched.features(video).rows for video in searched.videos])
            plain = [(searched.retriever.embed(some) @ rows.T).max(axis=1) for some in sentences]
        answered = "; ".join(f"{100 * np.mean(each >= MIN_SCORE):.0f}%" for each in ours)
        yield f"Absent sentences answered; labelled ones answered, {backbone}", answered, ""
        yield f"AUROC between them, {backbone}", f"{auroc(*ours[::-1]):.3f}", f"{auroc(*plain[::-1]):.3f} (best cosine)"

    fold, others = opened(data.charades(data.folds[-1:])), sorted(data.features("clip", "clips").glob("*.npz"))
    with tbsg.Retriever("zero-shot:clip") as retriever:
        said = [
            [
                bool(retriever.find(retriever.encode(x), query.text, 1, MIN_SCORE))
                for x in (fold.features(query.video), other)
            ]
            for query, other in zip(fold.queries, cycle(others))
        ]
    shares = "; ".join(f"{100 * share:.0f}%" for share in np.mean(said, axis=0))
    yield "Charades sentences answered in their own video; in an unrelated clip, clip", shares, ""


def charades(data: Data) -> Rows:
    results: dict[str, list[list[dict[str, Any]]]] = {"Charades folds": [], "Ten-minute joined videos": []}
    for fold in data.folds:
        run = trained(data.charades([each for each in data.folds if each != fold]), data.work / f"runs/{fold.stem}")
        joined = as_files(in_ten_minutes(opened(test := data.charades([fold]))), data.work / f"joined-{fold.stem}")
        for pairs, files in zip(results.values(), (test, joined), strict=True):
            pairs.append([scores(run, files), scores("zero-shot", files)])
    for name, pairs in results.items():
        ours, free = zip(*pairs, strict=True)
        yield f"fast, {name}", recalls(ours), f"{recalls(free)} (zero-shot)"


def marks(data: Data) -> Rows:
    first, test = data.charades(data.folds[:1]), data.charades(data.folds[-1:])
    free = recalls([scores("zero-shot", test)])
    for count in (20, 200):
        few = annotations(data.work / f"marks/{count}.jsonl", opened(first).queries[:count])
        run = trained(first.model_copy(update={"annotations": (few,)}), data.work / f"runs/marks-{count}")
        yield f"fast from {count} marks, on the last fold", recalls([scores(run, test)]), f"{free} (zero-shot)"

    tables = {name: data.table("siglip2", name) for name in ("edited", "unedited")}
    for files in tables.values():
        shutil.copytree(files.features[0], both := data.work / "siglip2/both", dirs_exist_ok=True)

    def part(label: str, names: Sequence[str], keep: Callable[[int], bool]) -> DataFiles:
        queries = [query for name in names for query in opened(tables[name]).queries if keep(fold_of(query.video))]
        return DataFiles(annotations=(annotations(data.work / f"marks/{label}.jsonl", queries),), features=(both,))

    runs = [trained(part(f"not-{k}", list(tables), k.__ne__), data.work / f"runs/tables-{k}") for k in range(FOLDS)]
    for name, files in tables.items():
        ours = [scores(run, part(f"{name}-{k}", [name], k.__eq__)) for k, run in enumerate(runs)]
        free = recalls([scores("zero-shot", files)])
        yield f"fast, {name}.csv, cross-validated by video", recalls(ours), f"{free} (zero-shot)"


def main() -> None:
    parts = {part.__name__: part for part in (moments, clips, repeats, absent, charades, marks)}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("shared", type=Path)
    parser.add_argument("--work", type=Path, required=True)
    parser.add_argument("--only", nargs="+", choices=parts, default=parts)
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tbsg").setLevel(logging.INFO)
    rows = [row for name in options.only for row in parts[name](Data(options.shared, options.work))]
    print(table(["R@1 in percent, at IoU 0.5 / 0.7", "tbsg", "baseline"], rows))


if __name__ == "__main__":
    main()
