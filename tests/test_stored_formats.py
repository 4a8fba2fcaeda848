"""What earlier releases stored still opens, and gives the answers that it gave then."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tbsg import Library, Retriever, SceneGraph
from tbsg.training.run import Run
from tbsg_runtime.library.marks import Marks

FIXTURES = sorted(path.parent for path in Path(__file__).with_name("fixtures").glob("*/answers.json"))
VIDEO = ("features/sample0.npy", "features/sample0.safetensors")


@pytest.fixture(params=FIXTURES, ids=lambda folder: folder.name)
def answers(request, tmp_path, monkeypatch):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)
    monkeypatch.chdir(tmp_path)
    return json.loads(Path("answers.json").read_text())


def check_finds(pipeline, answers):
    found = pipeline.find(pipeline.encode(VIDEO[0], SceneGraph.load(VIDEO[1])), answers["sentence"])
    np.testing.assert_allclose(found, answers["find"], atol=1e-3)


def test_a_bundle_and_a_scene_graph(answers):
    with Retriever("bundle", "cpu") as retriever:
        check_finds(retriever, answers)


def test_a_run_answers_resumes_and_exports_a_bundle_that_fits_its_library(answers, tbsg):
    check_finds(Run.open(Path("run")).pipeline(), answers)
    assert tbsg("train", "--resume", "--out", "run")[0] == 0
    assert tbsg("export", "run", "--no-tensorrt", "--out", "again")[0] == 0
    with Library("library", "again", "cpu") as library:
        check_finds(library.retriever, answers)


def test_a_library_is_searched_and_takes_more(answers):
    with Library("library", backend="cpu") as library:
        hits = library.search(answers["sentence"], 5)
        assert [hit.video for hit in hits] == [hit[0] for hit in answers["search"]]
        np.testing.assert_allclose([hit[1:] for hit in hits], [hit[1:] for hit in answers["search"]], atol=1e-3)
        assert [[*hit[1:3], hit.words] for hit in library.search('"mind the gap"')] == answers.get("said", [])
        stored, original = library.graph(library.videos[0]), SceneGraph.load(VIDEO[1])
        np.testing.assert_array_equal(stored.relation_predicate, original.relation_predicate)
        assert library.index("features").counts["renamed"] == 3
        marks = [[x.query, x.start, x.end, x.verdict, entry.name] for x, entry in Marks(library).placed()]
        assert marks == answers.get("marks", [])
