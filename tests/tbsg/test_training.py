import json
import shutil
import signal
import subprocess
import sys
import time
import tracemalloc
from dataclasses import replace

import numpy as np
import pytest
import safetensors.numpy
import torch
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from tbsg import TbsgError
from tbsg.config import TrainConfig, resolve
from tbsg.data.sample import GRAPH_ONLY_OBJECTS, sample
from tbsg.data.survey import DataFiles, open_dataset
from tbsg.evaluation import metrics
from tbsg.evaluation.predictions import predict
from tbsg.training import batches, loop, trainer
from tbsg.training.augment import Example, augment
from tbsg.training.parent import Parent
from tbsg.training.run import Run
from tbsg.training.start import create_run
from tests.children import command, in_child
from tests.helpers import TINY, WIDE_TEXT, as_options, tiny, train_on_sample, write_data

CPU = torch.device("cpu")


def weights(folder, name="model.safetensors"):
    return safetensors.numpy.load_file(folder / name)


def assert_same_weights(first, second):
    ours, theirs = weights(first), weights(second)
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_array_equal(ours[name], theirs[name], err_msg=name)


def recall(run, data, words=("",)):
    hits = metrics.per_query(predict(run.pipeline(), data), data.queries)["R1@0.5"]
    return hits[[any(word in query.text for word in words) for query in data.queries]].mean()


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_the_graph_stream_beats_no_graph_on_the_sample(runs, preset, data, tmp_path):
    without = train_on_sample(tmp_path / "run", tiny(preset, "graph.enabled=false"))
    assert recall(runs(preset), data, GRAPH_ONLY_OBJECTS) > recall(without, data, GRAPH_ONLY_OBJECTS) + 25
    assert recall(runs(preset), data) > recall(without, data) + 10


def test_only_directed_edges_tell_cup_on_box_from_box_on_cup(tmp_path):
    def solved(directed):
        config = tiny(
            "fast", f"graph.directed={directed}", "train.epochs=25", "train.batch_videos=8", "train.validation=0"
        )
        return recall(train_on_sample(tmp_path / str(directed), config, sample(0, pairs=48)), sample(0, 1, pairs=40))

    assert solved(True) > 90
    assert 30 < solved(False) < 70  # It finds the pair, and guesses which is which.


def test_fast_derives_graphs_only_if_asked_or_if_its_parent_has_them(tmp_path, caplog):
    write_data(tmp_path, videos=4, width=512)
    files = DataFiles(annotations=[tmp_path / "all.txt"], features=[tmp_path / "features"], backbone="clip", step_s=1)
    data = open_dataset(files)

    def start(name, *settings, data=data, init=None):
        return create_run(tmp_path / name, tiny("fast", *WIDE_TEXT, *settings), data, files, init)

    assert start("default").record.spec.graph is None and "no effect" not in caplog.text
    assert start("idle", "graph.gcn_layers=1").record.spec.graph is None and "no effect" in caplog.text
    given = open_dataset(files.model_copy(update={"graphs": tmp_path / "graphs"}))
    assert start("given", data=given).record.spec.graph.source == "synthetic"
    asked = start("asked", "graph.derive=true")
    parent = replace(Parent.of(asked), model=asked.initial_model)
    assert parent.spec.derives_graph and start("child", init=parent).record.spec.derives_graph


def test_metrics_go_to_the_log_and_to_tensorboard(runs):
    folder = runs("paper").folder
    logged = [json.loads(line) for line in (folder / "metrics.jsonl").read_text().splitlines()]
    board = EventAccumulator(str(folder / "tensorboard")).Reload()
    assert [entry["epoch"] for entry in logged] == list(range(1, 21)) and logged[-1]["loss"] < logged[0]["loss"]
    shown = [event.value for event in board.Scalars("validation/mIoU")]
    assert shown == pytest.approx([entry["mIoU"] for entry in logged])


@pytest.mark.parametrize(("keep", "epoch"), [("best", 2), ("last", 3)])
def test_the_right_epochs_weights_are_kept(tmp_path, monkeypatch, keep, epoch):
    scores, seen, pipeline = iter([10, 30, 20]), [], Run.pipeline
    monkeypatch.setattr(loop.metrics, "score", lambda *_: {"R1@0.5": 0, "R1@0.7": 0, "mIoU": next(scores)})

    def spy(run, model):
        seen.append(model.localiser.class_out.weight.numpy().copy())
        return pipeline(run, model)

    monkeypatch.setattr(Run, "pipeline", spy)
    data = sample(10)
    loop.train(create_run(tmp_path / "run", tiny("paper", "train.epochs=3", f"train.keep={keep}"), data, None), data)
    kept = weights(tmp_path / "run")["localiser.class_out.weight"]
    assert [np.array_equal(kept, each) for each in seen] == [number == epoch for number in (1, 2, 3)]


@pytest.mark.parametrize(("preset", "stop_at"), [("fast", 1), ("fast", 4), ("paper", 5), ("paper", 9), ("paper", 16)])
def test_resuming_reaches_the_same_weights(tmp_path, monkeypatch, preset, stop_at):
    config, data = tiny(preset, "train.epochs=2", "train.checkpoint_s=0"), sample(36)
    whole, cut = (create_run(tmp_path / name, config, data, None) for name in ("whole", "cut"))
    loop.train(whole, data)
    save = trainer.Trainer.save

    def save_or_stop(self, path):
        if self.step == stop_at:
            raise KeyboardInterrupt
        save(self, path)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer.Trainer, "save", save_or_stop)
        loop.train(cut, data)
    loop.train(Run.open(cut.folder), data)
    assert_same_weights(whole.folder, cut.folder)
    assert (whole.folder / "metrics.jsonl").read_text() == (cut.folder / "metrics.jsonl").read_text()


def test_a_killed_process_resumes_to_the_same_weights(tmp_path):
    train = ["train", *as_options("fast", "train.epochs=2", "train.checkpoint_s=0")]
    assert in_child(command, *train, "--out", tmp_path / "whole").status == 0
    arguments = [sys.executable, "-m", "tbsg", *train, "--out", tmp_path / "cut"]
    with subprocess.Popen(arguments, stderr=subprocess.DEVNULL) as process:
        while not (tmp_path / "cut/metrics.jsonl").exists() and process.poll() is None:
            time.sleep(0.01)
        process.send_signal(signal.SIGKILL)
    assert not Run.open(tmp_path / "cut").record.finished
    assert in_child(command, "train", "--resume", "--out", tmp_path / "cut").status == 0
    assert_same_weights(tmp_path / "whole", tmp_path / "cut")
    assert Run.open(tmp_path / "cut").record == Run.open(tmp_path / "whole").record


def test_two_gloo_processes_train_one_model(tmp_path, data):
    torchrun = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        "--nproc-per-node=2",
    ]
    done = subprocess.run(
        [*torchrun, "-m", "tbsg", "train", *as_options("fast", "train.epochs=4"), "--out", tmp_path / "run"],
        capture_output=True,
        text=True,
    )
    assert done.returncode == 0, done.stderr
    assert done.stdout.split() == [str(tmp_path / "run")]
    run = Run.open(tmp_path / "run")
    assert run.record.finished and run.record.spec.confidence and recall(run, data) > 65


@pytest.mark.parametrize("preset", ["fast", "paper"])
def test_mixed_precision_gives_nearly_the_same_loss(runs, preset):
    """The GPU's autocast path, run in bfloat16 on the CPU."""
    run, losses = runs(preset), []
    batch = batches.Batches(run, run.split(sample())[0]).batch(0, CPU)
    for settings in ([], ["train.mixed_precision=true"]):
        model = run.model()
        model.config = model.config.with_settings(settings)
        step = trainer.Trainer(model, 10, CPU)
        step.train_on(batch)
        losses.append(float(step.epoch_loss))
    assert losses[1] == pytest.approx(losses[0], rel=0.05) and losses[1] != losses[0]


def test_processes_share_out_each_batch(runs):
    run = runs("paper")
    training, _ = run.split(sample())
    whole, *halves = (batches.Batches(run, training, *ranks).batch(3, CPU) for ranks in ((0, 1), (0, 2), (1, 2)))
    assert sorted(torch.cat([half.table[:, 0] for half in halves]).tolist()) == sorted(whole.table[:, 0].tolist())


def test_reading_ahead_gives_the_same_batches(runs):
    source = batches.Batches(runs("fast"), runs("fast").split(sample())[0])
    ahead, plain = (list(source.stream(range(5, 19), CPU, readers)) for readers in (3, 0))
    assert len(ahead) == 14
    for ours, theirs in zip(ahead, plain, strict=True):
        torch.testing.assert_close(vars(ours), vars(theirs), atol=0, rtol=0)


@torch.no_grad()
def test_a_batchs_clips_are_those_of_its_videos_alone(runs):
    run = runs("paper")
    training, _ = run.split(sample())
    batch, pipeline, alone = batches.Batches(run, training).batch(0, CPU), run.pipeline(), []
    scene = pipeline.engine.functions["scene"]
    pipeline.engine.functions["scene"] = lambda inputs: alone.append(scene(inputs)) or alone[-1]
    for first in batch.table[batch.index[:, 0]].numpy():
        name = next(name for name in training.videos if (training.read_rows(name)[0] == first).all())
        pipeline.encode(training.read_rows(name), training.graph(name))
    torch.testing.assert_close(
        run.model().scene(batch.scene), torch.cat([each["scene"] for each in alone]), atol=1e-4, rtol=1e-4
    )


def test_memory_does_not_grow_with_the_data(tmp_path, monkeypatch):
    monkeypatch.setattr(batches, "CACHE_BYTES", 1 << 20)

    def peak_bytes(videos):
        folder = tmp_path / str(videos)
        write_data(folder, videos, width=4096)
        files = DataFiles(
            annotations=[folder / "all.txt"],
            features=[folder / "features"],
            graphs=folder / "graphs",
            backbone="vgg",
            step_s=1,
        )
        tracemalloc.start()
        data = open_dataset(files, for_training=True)
        source = batches.Batches(create_run(folder / "run", tiny("paper", "train.validation=0"), data, files), data)
        for step in range(source.steps_per_epoch):
            source.batch(step, CPU)
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    peak_bytes(4)  # for what is loaded once
    assert peak_bytes(120) < peak_bytes(12) + 8e6  # The 108 more videos hold 57 MB of features.


def test_fine_tuning_starts_from_the_earlier_weights(runs, tmp_path):
    source, few = runs("fast"), sample(6, seed=11)
    run = create_run(tmp_path / "run", source.record.config, few, None, init=Parent.of(source))
    started = weights(run.folder, "initial.safetensors")
    assert all((started[name] == value).all() for name, value in weights(source.folder).items())
    with pytest.raises(TbsgError, match="another shape"):
        create_run(tmp_path / "wider", tiny("fast", "model.width=64"), few, None, init=Parent.of(source))


def test_a_glove_run_opens_without_the_vector_file(tmp_path, data):
    rng = np.random.default_rng(0)
    words = {word for text in (*data.labels, *(q.text for q in data.queries)) for word in text.strip(".").split()}
    (tmp_path / "glove.txt").write_text(
        "".join(f"{w} {' '.join(map(str, rng.standard_normal(20)))}\n" for w in sorted(words))
    )
    run = train_on_sample(
        tmp_path / "run", tiny("fast", "text.encoder=glove", f"text.vectors={tmp_path / 'glove.txt'}")
    )
    (tmp_path / "glove.txt").unlink()
    assert recall(Run.open(shutil.move(run.folder, tmp_path / "moved")), data) > 65


@given(seed=st.integers(0, 10**6), rows=st.integers(4, 200), window_rows=st.sampled_from([16, 80]))
def test_augmentation_moves_moments_with_their_rows(seed, rows, window_rows):
    rng = np.random.default_rng(seed)
    spans = np.sort([rng.choice(rows + 1, 2, replace=False) for _ in range(3)])[:, None] - 0.5
    config = TrainConfig(crop=0.5, stretch=0.2, splice=0.5)
    found = augment(
        Example(np.arange(rows), np.arange(3), spans, np.ones(spans.shape[:2], bool)),
        [np.arange(1000, 1030)],
        config,
        1.0,
        window_rows,
        rng,
    )
    assert len(found.queries) and len(found.rows) <= window_rows
    for query, ((start, end),) in zip(found.queries, found.spans, strict=True):
        assert -0.51 <= start < end <= len(found.rows) - 0.49
        inside = found.rows[(np.arange(len(found.rows)) > start) & (np.arange(len(found.rows)) < end)]
        assert ((inside > spans[query, 0, 0] - 1) & (inside < spans[query, 0, 1] + 1)).all()


def test_settings_apply_in_order_and_unknown_ones_are_refused(tmp_path):
    (tmp_path / "my.toml").write_text('preset = "paper"\n[train]\nepochs = 7\nseed = 3\n')
    config = resolve(None, tmp_path / "my.toml", ["train.epochs = 9", "graph.enabled=False"])
    assert (config.model.localiser, config.train.epochs, config.train.seed, config.graph.enabled) == (
        "pyramid",
        9,
        3,
        False,
    )
    for setting, message in {
        "train.epoch=1": "unknown key 'train.epoch'",
        "train.epochs=0": "train.epochs",
        "x": "key=value",
    }.items():
        with pytest.raises(TbsgError, match=message):
            resolve(None, None, [setting])


@pytest.mark.parametrize(
    ("preset", "setting"),
    [("fast", "model.levels=3"), ("paper", "model.row_rank=8"), ("fast", "loss.regression=diou")],
)
def test_a_setting_that_the_localiser_would_ignore_is_refused(preset, setting):
    with pytest.raises(TbsgError, match=setting.partition("=")[0]):
        resolve(preset, None, [setting])


def test_the_command_that_started_a_run_resumes_it_and_python_gives_the_same_run(tbsg, tmp_path):
    import tbsg as package

    settings = [*TINY["fast"], "train.epochs=1"]
    (tmp_path / "my.toml").write_text('preset = "fast"\n[model]\nwidth = 16\n')
    write_data(tmp_path / "data", 6)
    command = ["train", "--config=my.toml", *(f"--set={each}" for each in settings), "--out=run", "--step=1"]
    command += ["--annotations=data/all.txt", "--features=data/features"]
    assert [tbsg(*command)[0], tbsg(*command, "--resume")[0]] == [0, 0]
    run = package.train("data/all.txt", "data/features", "again", step=1, config="my.toml", settings=settings)
    assert_same_weights(tmp_path / "run", run)
    scores = package.evaluate(run, "data/all.txt", "data/features", worst=2)
    assert scores == json.loads(tbsg("eval", "run", *command[-2:], "--worst=2", "--json")[1])
    assert [entry["iou"] for entry in scores["worst"]] == sorted(entry["iou"] for entry in scores["worst"])
    assert (
        scores["worst"][-1]["iou"] <= scores["mIoU"] / 100
        and "worst queries" in tbsg("eval", "run", *command[-2:], "--worst=2")[1]
    )
