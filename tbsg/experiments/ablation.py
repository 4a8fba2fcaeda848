"""Train and score every row of a table. Runs are named by their config and data, so tables share and resume them."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from tbsg.config import Config
from tbsg.data.dataset import Dataset
from tbsg.data.survey import DataFiles, open_dataset
from tbsg.encoders.text_sources import load_text
from tbsg.evaluation import metrics
from tbsg.evaluation.corruption import Noise
from tbsg.evaluation.predictions import predict
from tbsg.experiments.paper_tables import GRAPH_SIZES, Row, Table
from tbsg.training.loop import train
from tbsg.training.run import RECORD, Run
from tbsg.training.start import create_run, graph_spec
from tbsg_runtime.base.console import log, table
from tbsg_runtime.base.errors import TbsgError, reading
from tbsg_runtime.io.storage import digest, write_bytes
from tbsg_runtime.scene import clip_source
from tbsg_runtime.scene.constructor import construct


@dataclass(frozen=True)
class Split:
    train: DataFiles
    test: DataFiles


def splits(files: DataFiles, test: DataFiles | None) -> list[Split]:
    """Training and test data as given; or, with no test data, each annotation file held out in turn."""
    if test:
        return [Split(files, test)]
    if len(files.annotations) < 2:
        raise TbsgError("Name the test annotations with --test FILE, or give several --annotations to cross-validate.")
    return [
        Split(
            files.model_copy(update={"annotations": tuple(path for path in files.annotations if path != held)}),
            files.model_copy(update={"annotations": (held,)}),
        )
        for held in files.annotations
    ]


@cache
def open_split(split: Split) -> tuple[Dataset, Dataset]:
    training = open_dataset(split.train, for_training=True)
    test = open_dataset(split.test, training.spec)
    if shared := training.videos.keys() & test.videos.keys():
        log.warning("%d videos, such as %s, are in both the training and the test data.", len(shared), min(shared))
    return training, test


def trained(config: Config, split: Split, out: Path) -> Run:
    """The run for this config and data: found finished, resumed, or started."""
    data, _ = open_split(split)
    folder = out / f"{config.preset}-{digest([config.model_dump(), data.fingerprint])}"
    run = Run.open(folder) if (folder / RECORD).is_file() else create_run(folder, config, data, split.train)
    train(run, data)
    return run


def _scores(config: Config, noise: Noise, split: Split, out: Path) -> dict[str, float]:
    run, test = trained(config, split, out), open_split(split)[1]
    path = run.folder / f"scores/{digest([noise.model_dump(), test.fingerprint])}.json"
    if not path.is_file():
        found = predict(noise.applied(run.pipeline()), test, run.text.embed_queries(test.queries))
        write_bytes(path, json.dumps(metrics.score(found, test.queries)).encode())
    with reading(path, "scores"):
        return json.loads(path.read_bytes())


def _graph_sizes(config: Config, tests: Sequence[Dataset]) -> dict[str, list[float]]:
    config = config.changed({"graph": {"enabled": True, "max_objects": 128, "max_relations": 128}})
    phrases = (
        None if tests[0].read_graph else clip_source.Phrases.embed(load_text(config.text, tests[0].spec.encoder).embed)
    )
    counts: dict[str, list[np.ndarray]] = {"object": [], "relation": []}
    for data in tests:
        spec = graph_spec(config, data)
        assert spec
        for name, video in data.videos.items():
            clips = construct(data.graph_or_derived(name, phrases), data.spec.time.centres_s(video.rows), spec)
            for kind, found in counts.items():
                places = np.arange(1, clips.layout.clips + 1)[:, None]
                found.append((clips.blocks[f"{kind}_clip"][:, None] == places).sum(axis=2).ravel()[clips.clip_index])
    figures = [float(f(np.concatenate(found))) for found in counts.values() for f in (np.mean, np.max)]
    return {name: [figure] for name, figure in zip(GRAPH_SIZES, figures, strict=True)}


def _row(row: Row, wanted: Table, base: Config, parts: list[Split], seeds: int, out: Path) -> dict[str, list[float]]:
    """Each metric's value for each seed, pooled over the splits."""
    config = base.with_settings(row.settings)
    if wanted.metrics == GRAPH_SIZES:
        return _graph_sizes(config, [open_split(split)[1] for split in parts])
    values: dict[str, list[float]] = {metric: [] for metric in wanted.metrics}
    for seed in range(base.train.seed, base.train.seed + seeds):
        log.info("Row '%s', seed %d.", row.label, seed)
        scores = [_scores(config.changed({"train": {"seed": seed}}), row.noise, split, out) for split in parts]
        for metric, found in values.items():
            found.append(float(np.average([s[metric] for s in scores], weights=[s["queries"] for s in scores])))
    return values


def run_table(wanted: Table, base: Config, parts: list[Split], seeds: int, out: Path) -> dict[str, Any]:
    backbone = f"{parts[0].train.backbone}{'+glove' * (base.text.encoder == 'glove')}"
    base, rows = base.changed({"graph": {"derive": True}}), []  # Every experiment of the paper's has graphs.
    for row in wanted.rows:
        values = _row(row, wanted, base, parts, seeds, out)
        paper = row.paper.get(backbone, ()) if isinstance(row.paper, dict) else row.paper
        rows.append(
            {
                "label": row.label,
                "settings": row.settings,
                "values": values,
                "mean": {metric: round(float(np.mean(each)), 2) for metric, each in values.items()},
                "spread": {
                    metric: round(float(np.std(each, ddof=1)), 2) for metric, each in values.items() if each[1:]
                },
                "paper": dict(zip(wanted.metrics, paper, strict=False)),
            }
        )
    oracle = any(data.oracle for split in parts for data in open_split(split))
    title = wanted.title + ", as an oracle run whose graphs give the answers away" * oracle
    return {"title": title, "preset": base.preset, "splits": len(parts), "seeds": seeds, "rows": rows}


def render(result: dict[str, Any]) -> str:
    def cell(row: dict[str, Any], metric: str) -> str:
        return f"{row['mean'][metric]:.1f}" + (f" ± {row['spread'][metric]:.1f}" if metric in row["spread"] else "")

    names = list(result["rows"][0]["mean"])
    rows = [
        [row["label"], *(cell(row, metric) for metric in names), " / ".join(f"{v:g}" for v in row["paper"].values())]
        for row in result["rows"]
    ]
    pooled = f", pooled over {result['splits']} folds" if result["splits"] > 1 else ""
    spread = f", mean ± standard deviation of {result['seeds']} seeds" if result["rows"][0]["spread"] else ""
    return (
        f"{result['title']}. {result['preset']} preset{pooled}{spread}.\n\n{table(['', *names, 'the paper'], rows)}\n\n"
        "The paper's figures compare only with the paper preset on the paper's data."
    )
