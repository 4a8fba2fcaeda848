"""Reproduce the accuracy figures: cross-validation of the `fast` preset and of `zero-shot`, through exported bundles.

    python benchmarks/accuracy.py DATA --work DIR [--seeds 0 1 2] [--precisions fp32 fp16 int8] [--set key=value]

DATA holds features/, videos.csv and fold0.txt, fold1.txt, ... (see docs/accuracy.md). Each fold is predicted by a
model trained on the others, and the predictions are pooled. A second call reuses what is in DIR.
"""

import argparse
import json
import logging
import re
import shutil
from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from tbsg.config import Config, resolve
from tbsg.data.dataset import Dataset, Video
from tbsg.data.survey import DataFiles
from tbsg.evaluation import metrics
from tbsg.evaluation.evaluate import HEADLINE, open_model
from tbsg.evaluation.predictions import embed_queries, encode, predict
from tbsg.experiments.ablation import Split, open_split, splits, trained
from tbsg_calibration.confidence import RIGHT_FROM_IOU, auroc, calibrate, calibration_error, unrelated_videos
from tbsg_export.assemble import export
from tbsg_export.source import Source
from tbsg_runtime.base.console import table
from tbsg_runtime.bundles.built_in import ZERO_SHOT
from tbsg_runtime.core.pipeline import Moment, Pipeline
from tbsg_runtime.io.storage import write_bytes

# Action Genome's object classes, with the words that Charades-STA's sentences use for them.
OBJECTS = """bag|backpack bed blanket book box broom chair closet|cabinet|cupboard|wardrobe|pantry floor mirror pillow
clothes|clothing|shirt|jacket|coat|sweater cup|glass|bottle|mug|coffee|water dish|plate|bowl door|doorknob|doorway
food|sandwich|groceries laptop|computer light|lamp medicine|pill paper|notebook|homework phone|camera picture|photo
refrigerator|fridge shelf|shelves shoe sofa|couch table|desk television|tv towel vacuum window"""

Figures = dict[str, list[float]]  # one value per query


def with_another_video_first(data: Dataset, rng: np.random.Generator) -> Dataset:
    """Each video after the first 10 to 20 s of another, with its moments moved to match."""
    step_s, prefixes = data.spec.time.step_s, {}
    for name in data.videos:
        rows = round(rng.uniform(10, 20) / step_s)
        other = rng.choice([each for each, video in data.videos.items() if each != name and video.rows >= rows])
        prefixes[name] = data.read_rows(other)[:rows]
    shift_s = {name: len(prefix) * step_s for name, prefix in prefixes.items()}
    return replace(
        data,
        queries=[replace(q, spans=tuple(np.array(q.spans) + shift_s[q.video])) for q in data.queries],
        videos={
            name: Video(v.rows + len(prefixes[name]), v.duration_s + shift_s[name], 0)
            for name, v in data.videos.items()
        },
        read_rows=lambda name: np.concatenate([prefixes[name], data.read_rows(name)]),
    )


def absent_scores(pipeline: Pipeline, data: Dataset, embeddings: np.ndarray) -> Figures:
    """Each query's best score in a video whose sentences name none of its objects."""
    named = [{n for n in OBJECTS.split() if re.search(rf"\b({n})(s|es)?\b", q.text.lower())} for q in data.queries]
    asked, scores = defaultdict(list), np.zeros(len(named))
    for index, video in enumerate(unrelated_videos(data, named, np.random.default_rng(1))):
        assert video, "every query needs an unrelated video"
        asked[video].append(index)
    for video, indices in asked.items():
        found = pipeline.find_many(encode(pipeline, data, video), embeddings[indices], 1)
        scores[indices] = [moments[0].score for moments in found]
    return {"absent score": scores.tolist(), "names an object": [float(bool(each)) for each in named]}


def in_long_videos(pipeline: Pipeline, data: Dataset, embeddings: np.ndarray) -> dict[str, Figures]:
    """Videos joined end to end into 10-minute ones, against the same clips searched one by one and merged by score."""
    names = np.random.default_rng(3).permutation(list(data.videos))
    lengths_s = np.array([data.spec.time.duration_s(data.videos[name].rows) for name in names])
    queries, joined, apart = [], [], []
    for group in np.array_split(np.arange(len(names)), round(lengths_s.sum() / 600)):
        starts_s = dict(zip(names[group], np.cumsum(lengths_s[group]) - lengths_s[group], strict=True))
        asked = [index for name in starts_s for index in data.by_video[name]]
        queries += [
            replace(q, spans=tuple(np.array(q.spans) + starts_s[q.video])) for q in map(data.queries.__getitem__, asked)
        ]
        whole = pipeline.encode(np.concatenate([data.read_rows(name) for name in starts_s]))
        joined += pipeline.find_many(whole, embeddings[asked])
        each = {name: pipeline.find_many(encode(pipeline, data, name), embeddings[asked]) for name in starts_s}
        for row in range(len(asked)):
            moved = [
                (m.start + at_s, m.end + at_s, m.score) for name, at_s in starts_s.items() for m in each[name][row]
            ]
            apart.append(sorted(moved, key=lambda moment: -moment[2])[:5])
    data = replace(data, queries=queries)
    return {"in 10-minute videos": scored(joined, data), "the same clips one by one": scored(apart, data)}


def served(
    name: str, bundle: Path, precision: Any, test: Dataset, in_pytorch: list[list[Moment]] | None
) -> dict[str, Figures]:
    """One bundle's rows of the table. The harder cases and the baselines are run in FP32 only."""
    with open_model(bundle, "cpu", precision) as model:
        pipeline, embeddings = model.pipeline, embed_queries(model.pipeline, test.queries)
        found = predict(pipeline, test, embeddings)
        figures = scored(found, test) | absent_scores(pipeline, test, embeddings)
        figures["score"] = [moments[0].score for moments in found]
        results = {name: figures | ({"same top": same_top(found, in_pytorch)} if in_pytorch else {})}
        if precision == "fp32":
            shifted = with_another_video_first(test, np.random.default_rng(2))
            harder = {"after 10 to 20 s of another video": scored(predict(pipeline, shifted, embeddings), shifted)}
            results |= {
                f"{name}, {case}": each for case, each in (harder | in_long_videos(pipeline, test, embeddings)).items()
            }
            baselines = model.baselines.predict(test, embeddings, True) if model.baselines else {}
            results |= {f"baseline, {baseline}": scored(each, test) for baseline, each in baselines.items()}
    return results


def scored(predictions: metrics.Predictions, data: Dataset) -> Figures:
    return {name: values.tolist() for name, values in metrics.per_query(predictions, data.queries).items()}


def same_top(ours: list[list[Moment]], theirs: list[list[Moment]]) -> list[float]:
    return [100.0 * np.allclose(a[0][:2], b[0][:2], atol=0.01) for a, b in zip(ours, theirs, strict=True)]


def one_fold(config: Config, split: Split, precisions: list[Any], work: Path) -> dict[str, Figures]:
    run, (training, test) = trained(config, split, work), open_split(split)
    saved = run.folder / f"scores/accuracy-{'-'.join(precisions)}.json"
    if saved.is_file():
        return json.loads(saved.read_bytes())
    calibrate(run, training)
    bundle = run.folder / "bundle"
    export(
        Source.from_run(run), bundle, [each for each in precisions if each != "fp32"], tensorrt=False, overwrite=True
    )
    in_pytorch = predict(run.pipeline(), test, run.text.embed_queries(test.queries))
    results: dict[str, Figures] = {}
    for precision in precisions:
        results |= served(f"fast {precision}", bundle, precision, test, in_pytorch)
    shutil.rmtree(bundle)
    write_bytes(saved, json.dumps(results).encode())
    return results


def summary(pooled: dict[str, np.ndarray]) -> dict[str, float]:
    figures = {name: float(pooled[name].mean()) for name in (*HEADLINE, "R5@0.5", "mAP", "same top") if name in pooled}
    if "score" in pooled:
        own, absent, named = pooled["score"], pooled["absent score"], pooled["names an object"] > 0
        right = pooled["mIoU"] >= 100 * RIGHT_FROM_IOU
        figures |= {
            "AUROC": auroc(own, absent),
            "AUROC, queries naming an object": auroc(own[named], absent[named]),
            "calibration error": calibration_error(np.r_[own, absent], np.r_[right, 0 * absent]),
            "the same, own videos only": calibration_error(own, right),
        }
    return figures


def render(seeds: list[dict[str, dict[str, float]]], columns: list[str], digits: int) -> str:
    def cell(row: str, column: str) -> str:
        values = [seed[row][column] for seed in seeds if column in seed[row]]
        spread = f" ± {np.std(values, ddof=1):.{digits}f}" if len(set(values)) > 1 else ""
        return f"{np.mean(values):.{digits}f}{spread}" if values else ""

    rows = [[row, *(cell(row, column) for column in columns)] for row in seeds[0] if columns[0] in seeds[0][row]]
    return table(["", *columns], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("data", type=Path)
    parser.add_argument("--work", type=Path, default=Path("ablations"))
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--precisions", nargs="+", default=["fp32", "fp16", "int8"], choices=["fp32", "fp16", "int8"])
    parser.add_argument("--set", action="append", default=[], dest="settings")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    logging.getLogger("tbsg").setLevel(logging.INFO)

    paths = {"annotations": sorted(options.data.glob("fold*.txt")), "features": [options.data / "features"]}
    folds = splits(DataFiles.checked({**paths, "durations": options.data / "videos.csv", "backbone": "clip"}), None)
    zero_shot = [served(ZERO_SHOT, Path(ZERO_SHOT), "fp32", open_split(split)[1], None) for split in folds]
    seeds = []
    for seed in options.seeds:
        config = resolve("fast", None, [*options.settings, f"train.seed={seed}"])
        results = [
            one_fold(config, split, options.precisions, options.work) | each
            for split, each in zip(folds, zero_shot, strict=True)
        ]
        pooled = {
            row: {key: np.concatenate([r[row][key] for r in results]) for key in each}
            for row, each in results[0].items()
        }
        seeds.append({row: summary(each) for row, each in pooled.items()})
    print(f"Pooled over {len(folds)} folds; mean ± standard deviation of {len(seeds)} seeds.\n")
    print(render(seeds, [*HEADLINE, "R5@0.5", "mAP", "same top"], 1), end="\n\n")
    print(
        render(seeds, ["AUROC", "AUROC, queries naming an object", "calibration error", "the same, own videos only"], 3)
    )


if __name__ == "__main__":
    main()
