import os
from dataclasses import replace
from functools import cache
from importlib import import_module

import numpy as np
import pytest

from tbsg.config import PRESETS
from tbsg.data.sample import sample
from tbsg_runtime.backends.cuda_device import CudaDevice
from tbsg_runtime.scene.graph import SceneGraph

once = cache
needs_gpu = pytest.mark.skipif(not CudaDevice.present(), reason="needs an NVIDIA GPU")

TEXT = ["text.encoder=random", "text.random_layers=1", "text.random_width=64", "train.device=cpu"]
WIDE_TEXT = ["text.encoder=random", "text.random_layers=1", "text.random_width=512"]
TINY = {
    "fast": [*TEXT, "model.window_s=48", "train.epochs=10"],
    "paper": [
        *TEXT,
        *["model.width=32", "model.levels=3", "model.neck_repeats=1", "model.window_s=48", "graph.width=16"],
        *["train.epochs=20", "train.learning_rate=3e-3"],
    ],
}


def timeline_library():
    """CI must have it."""
    return import_module("opentimelineio") if os.environ.get("CI") else pytest.importorskip("opentimelineio")


def tiny(preset, *settings):
    return PRESETS[preset].with_settings([*TINY[preset], *settings])


def as_options(preset, *settings):
    return ["--preset", preset, *(f"--set={setting}" for setting in (*TINY[preset], *settings))]


def train_on_sample(folder, config, data=None):
    from tbsg.training.loop import train
    from tbsg.training.start import create_run
    from tbsg_calibration.confidence import calibrate

    data = data or sample()
    run = create_run(folder, config, data, None)
    train(run, data)
    calibrate(run, data)
    return run


def random_zero_shot(backbone, detects=False):
    """A built-in bundle with small random towers. One in FP32 takes the place of every form in the cache."""
    from tbsg.config import TRAINING_FREE
    from tbsg_export.assemble import export
    from tbsg_export.source import Source
    from tbsg_runtime.bundles.built_in import cached_folder
    from tbsg_runtime.core.encoder import BUILT_IN

    config = TRAINING_FREE.with_settings(WIDE_TEXT if backbone == "clip" else TEXT)
    source = replace(Source.zero_shot(config, BUILT_IN[backbone]), with_detector=detects)
    export(source, folder := cached_folder(backbone, "fp32", detects), tensorrt=False)
    for form in ("fp16", "int8-cpu"):
        cached_folder(backbone, form, detects).symlink_to(folder)
    return folder


def untrained(config, features=None):
    """A model with seeded random weights on narrow inputs, as a source for export."""
    import torch

    from tbsg.data.sample import SPEC
    from tbsg.encoders.text_sources import load_text
    from tbsg.model.network import TbsgNet
    from tbsg_export.source import Source
    from tbsg_runtime.core.spec import GraphSpec

    if features is None:
        features = {"object_box": 4, "object_visual": 12, "object_union": 6, "relation_visual": 10}
    t_max_s = config.graph.t_max_s(5.0)
    graph = GraphSpec(source="test", features=features, rules=config.graph.rules, t_max_s=t_max_s)
    text = load_text(config.text)
    torch.manual_seed(0)
    model = TbsgNet(config, SPEC, graph if config.graph.enabled else None, text.encoder.width, "synthetic")
    for name, parameter in model.named_parameters():
        if name.endswith((".scale", ".bias", "sensitivity", "scene_weight")):
            parameter.data.uniform_(0.2, 0.6)  # Their first values, near zero, would hide mistakes.
    return Source(model.eval(), text)


def write_data(folder, videos=24, width=1024, seed=3, graphs=True):
    """The synthetic sample as a user's files, with rows repeated out to `width`. Returns the DATA options."""
    data = sample(videos, seed)
    for name in ("features", "graphs"):
        (folder / name).mkdir(parents=True)
    for name in data.videos:
        np.save(folder / f"features/{name}.npy", np.tile(data.read_rows(name), width // data.spec.width))
        data.graph(name).save(folder / f"graphs/{name}.safetensors")
    lines = [f"{query.video} {query.spans[0][0]} {query.spans[0][1]}##{query.text}\n" for query in data.queries]
    (folder / "all.txt").write_text("".join(lines))
    (folder / "first.txt").write_text("".join(lines[: len(lines) // 2]))
    (folder / "second.txt").write_text("".join(lines[len(lines) // 2 :]))
    lengths = "".join(f"{name},{video.duration_s}\n" for name, video in data.videos.items())
    (folder / "videos.csv").write_text(f"id,length\n{lengths}")
    options = ["--features", folder / "features", "--durations", folder / "videos.csv"]
    return options + ["--graphs", folder / "graphs"] * graphs


def write_sample(folder, data, names=None):
    """Videos of the synthetic sample, laid out as `tbsg extract` leaves them."""
    folder.mkdir(parents=True, exist_ok=True)
    for name in names or data.videos:
        np.save(folder / f"{name}.npy", data.read_rows(name))
        data.graph(name).save(folder / f"{name}.safetensors")
    return folder


def random_graph(rng, frames, labels=6, most_objects=8, most_relations=10):
    """Unordered detections with repeated classes, tied scores, self-relations and empty frames."""
    frame = rng.permutation(np.repeat(np.arange(frames), rng.integers(most_objects + 1, size=frames)))
    pairs = [
        rng.choice(members, 2)
        for index in range(frames)
        if len(members := np.flatnonzero(frame == index))
        for _ in range(rng.integers(most_relations + 1))
    ]
    subject, target = rng.permutation(np.array(pairs, int).reshape(-1, 2)).T
    return SceneGraph(
        frame_times_s=0.125 + np.arange(frames) * 0.25,
        labels=[f"label {index}" for index in range(labels)],
        object_frame=frame,
        object_label=rng.integers(labels, size=len(frame)),
        object_score=rng.integers(11, size=len(frame)) / 10,
        object_visual=rng.standard_normal((len(frame), 3)),
        relation_subject=subject,
        relation_object=target,
        relation_predicate=rng.integers(labels, size=len(subject)),
        relation_score=rng.integers(11, size=len(subject)) / 10,
        relation_visual=rng.standard_normal((len(subject), 2)),
        object_threshold=0.3,
        relation_threshold=0.2,
    )
