"""`fast` on synthetic rows that share a space with text, where it starts from `zero-shot`."""

import json
import logging

import numpy as np
import pytest
import torch

import tbsg
from tbsg.data.options import DataFiles
from tbsg.data.survey import open_dataset
from tbsg.evaluation.predictions import predict
from tbsg.training.batches import Batches
from tbsg.training.run import Run
from tbsg_runtime.core.arrays import unit_rows
from tbsg_runtime.core.encoder import CLIP
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.features import FeatureFile, write_features
from tests.helpers import WIDE_TEXT

SENTENCES = [f"someone {what}" for what in ("opens a door", "feeds the cat", "rings a bell", "paints a wall")]
SETTINGS = [
    *WIDE_TEXT,
    "model.width=16",
    "graph.enabled=false",
    "train.epochs=3",
    "train.batch_videos=8",
    "train.device=cpu",
]


@pytest.fixture(scope="module")
def world(zero_shot_clip, tmp_path_factory):
    """Each sentence shows for 3 s, and is annotated with the next 5 s too: a habit that only training learns."""
    folder, rng, lines = tmp_path_factory.mktemp("world"), np.random.default_rng(0), []
    with tbsg.Retriever("zero-shot:clip") as retriever:
        embeddings = retriever.embed(SENTENCES)
    looks = unit_rows(embeddings - embeddings.mean(axis=0))
    for video in range(140):
        rows = unit_rows(rng.standard_normal(512)) + rng.standard_normal((26, 512)) / 80
        for slot, shown in enumerate(rng.permutation(4)[:2]):
            first = 13 * slot + int(rng.integers(1, 5))
            rows[first : first + 3] += 0.3 * looks[shown]
            lines.append(
                {"vid": f"v{video}", "query": SENTENCES[shown], "relevant_windows": [[first - 0.5, first + 7.5]]}
            )
        write_features(folder / f"v{video}.npz", FeatureFile(None, rows, TimeBase(step_s=1), 26, encoder=CLIP), {})

    def write(name, chosen):
        (folder / f"{name}.jsonl").write_text("".join(f"{json.dumps(line)}\n" for line in chosen))
        return folder / f"{name}.jsonl"

    return folder, lines, write


@pytest.fixture(scope="module")
def many(world):
    folder, lines, write = world
    return tbsg.train(write("many", lines[:240]), folder, folder / "many", settings=SETTINGS)


def recall(world, model):
    folder, lines, write = world
    return tbsg.evaluate(model, write("test", lines[240:]), folder)["R1@0.5"]


def top(run, folder, video, sentence):
    pipeline = Run.open(run).pipeline()
    return pipeline.find(pipeline.encode(folder / f"{video}.npz"), sentence, 1)[0]


def test_twenty_marks_do_no_harm_and_hundreds_help(world, many, tmp_path, caplog):
    folder, lines, write = world
    with caplog.at_level(logging.INFO, "tbsg"):
        few = tbsg.train(write("few", lines[:20]), folder, tmp_path / "run", settings=SETTINGS)
    assert "Untrained, as zero-shot: R1@0.5" in caplog.text and "Trained: R1@0.5" in caplog.text
    assert recall(world, "zero-shot") <= recall(world, few) < 50 and recall(world, many) > 75


def test_its_bundle_and_a_library_answer_as_the_run_does(world, many, tmp_path):
    folder, lines, _ = world
    rows = np.concatenate([np.load(folder / f"v{video}.npz")["features"] for video in range(130, 140)])
    (tmp_path / "rows").mkdir()
    np.save(tmp_path / "rows/long.npy", rows)  # Several windows long.
    pipeline, sentence = Run.open(many).pipeline(), lines[-1]["query"]
    expected = pipeline.find(pipeline.encode(rows), sentence, 3)
    with tbsg.Library(
        tmp_path / "library", tbsg.export(many, tmp_path / "bundle", tensorrt=False), create=True
    ) as library:
        library.index(tmp_path / "rows")
        np.testing.assert_allclose([hit[1:] for hit in library.search(sentence, 3)], expected, atol=2e-3)


def test_a_small_fine_tune_keeps_its_parents_scores(world, many, tmp_path):
    folder, lines, write = world
    child = tbsg.train(write("more", lines[240:260]), folder, tmp_path / "run", init=many)
    absent = next(each for each in SENTENCES if each not in (lines[-1]["query"], lines[-2]["query"]))
    for sentence in (absent, lines[-1]["query"]):
        assert top(child, folder, "v139", sentence) == pytest.approx(top(many, folder, "v139", sentence), abs=0.02)


@pytest.mark.parametrize("model", ["true", "false"])
def test_marks_of_wrong_lower_what_they_name(world, tmp_path, model):
    """One sentence is left out; or else it is called absent from some videos, and wrong where it is in the rest."""
    folder, lines, write = world
    others = [line for line in lines[:200] if line["query"] != SENTENCES[0]]
    named = [line for line in lines if line["query"] == SENTENCES[0]]
    wrong = [
        {**line, "relevant_windows": [], **({"irrelevant_windows": line["relevant_windows"]} if index % 2 else {})}
        for index, line in enumerate(named[:-5])
    ]
    test = open_dataset(DataFiles.given(write("named", named[-5:]), folder))

    def odds(name, chosen):
        settings = [*SETTINGS, f"model.from_zero_shot={model}", "train.validation=0"]
        run = Run.open(tbsg.train(write(name, chosen), folder, tmp_path / name, settings=settings))
        score = np.mean([moments[0].score for moments in predict(run.pipeline(), test)])
        return score / (1 - score)

    assert odds("told", others + wrong) < odds("plain", others) / 2


def test_a_wrong_span_and_an_absent_sentence_reach_the_loss(world, many):
    folder, lines, write = world
    told = [{**lines[0], "irrelevant_windows": [[20, 24]]}, {**lines[1], "relevant_windows": []}]
    data, run = open_dataset(DataFiles.given(write("both", told), folder), for_training=True), Run.open(many)
    plain = run.record.config.with_settings(["train.crop=0", "train.stretch=0"])
    run.record, run.prepared = run.record.model_copy(update={"config": plain}), dict
    targets = Batches(run, data).batch(0, torch.device("cpu")).targets
    assert targets.has_right.tolist() == [True, False]
    assert targets.wrong.sum(1).tolist() == [[20, 24], [0, 26]]
