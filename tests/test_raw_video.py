"""`find` and `extract`. The encoders and the detector are replaced by small random towers."""

import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch

from tbsg import Library, Retriever, SceneGraph, TbsgError
from tbsg_calibration import generated
from tbsg_runtime.bench import video as bench
from tbsg_runtime.core.pipeline import Moment
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.detection import version_1
from tbsg_runtime.detection.boxes import Detection
from tbsg_runtime.detection.detector import best_boxes
from tbsg_runtime.io.features import FeatureFile, read_features, write_features
from tbsg_runtime.io.storage import checksum
from tbsg_runtime.io.video import frames
from tbsg_runtime.results.occurrences import distinct
from tbsg_runtime.scene.triplets import boxed_triplets
from tests.helpers import WIDE_TEXT, as_options, random_zero_shot, write_data
from tests.videos import write_scenes

pytestmark = pytest.mark.usefixtures("zero_shot")


@pytest.fixture
def videos(tmp_path):
    (tmp_path / "videos/sub").mkdir(parents=True)
    paths = [
        write_scenes(tmp_path / "videos" / name, seed=seed)
        for seed, name in enumerate(["a.mp4", "b.webm", "sub/c.MOV"])
    ]
    (tmp_path / "notes.txt").write_text(
        "".join(f"{p.stem} {at} {at + 4}##thing {at}\n" for p in paths for at in (0, 6))
    )
    return paths


@pytest.mark.parametrize("name", ["onnx/image.fp32.onnx.data", "reference/image.safetensors"])
def test_the_files_that_read_video_are_refused_when_damaged(zero_shot, tmp_path, monkeypatch, name):
    monkeypatch.setenv("TBSG_CACHE", str(tmp_path / "cache"))  # where it has not passed its check already
    copy = shutil.copytree(zero_shot, tmp_path / "bundle")
    (copy / name).write_bytes((copy / name).read_bytes()[:-1])
    with pytest.raises(TbsgError, match=f"{name} does not match its checksum"), Retriever(copy) as retriever:
        retriever.encode(write_scenes(tmp_path / "a.mp4", 2))


def test_only_the_best_moment_of_an_occurrence_is_listed():
    moments = [Moment(0, 10, 0.9), Moment(2, 5, 0.8), Moment(9, 19, 0.7), Moment(30, 31, 0.6), Moment(40, 41, 0.5)]
    assert distinct(moments, 3) == [moments[0], moments[2], moments[3]]


def test_find_answers_reports_and_cuts(tbsg, videos):
    query = "<script>alert(1)</script> opens"
    options = ["--min-score=0", "--top-k=2", "--json", "--report=out.html", "--clips=clips"]
    status, out, err = tbsg("find", "zero-shot", videos[0], query, "a door", *options)
    found = json.loads(out)
    assert status == 0 and "training-free" in err and list(found[0])[:5] == ["video", "query", "start", "end", "score"]
    assert {row["query"] for row in found} == {query, "a door"} and found == sorted(
        found, key=lambda row: -row["score"]
    )
    assert all(0 <= row["start"] < row["end"] <= 12.1 for row in found)
    page = Path("out.html").read_text(encoding="utf-8")
    assert "<script" not in page and "&lt;script&gt;" in page and "http://" not in page and "https://" not in page
    assert page.count("data:image/jpeg") == 3 * len(found) and "training-free" in page and "scene graph" not in page
    assert len(list(Path("clips").iterdir())) == len({(row["start"], row["end"]) for row in found})

    status, out, err = tbsg("find", "zero-shot", videos[0], "a door", "--min-score=1", "--json")
    assert (status, json.loads(out)) == (0, []) and "Nothing matches" in err
    assert "not replaced" in tbsg("find", "zero-shot", videos[0], "a door", "--report=notes.txt")[2]


def test_triplets_come_with_their_unbroken_spans(data):
    query = data.queries[0]
    (start_s, end_s), graph = query.spans[0], data.graph(query.video)
    found = {each["words"]: each["spans"] for each in boxed_triplets(graph, 0, 100)}
    assert found["person · near · table"] == [(0, data.videos[query.video].duration_s)]
    (spans,) = [spans for words, spans in found.items() if words.split()[-1] in query.text]
    assert (spans[0][0], spans[-1][1]) == pytest.approx((start_s, end_s), abs=0.6)


def test_triplets_keep_their_boxes_when_the_features_are_dropped():
    cat, mat = [0.25, 0.25, 0.5, 0.5], [0, 0.5, 1, 1]
    nodes = {"object_frame": [1, 1], "object_label": [1, 0], "object_score": [1, 1], "object_box": [mat, cat]}
    edges = {"relation_subject": [1], "relation_predicate": [2], "relation_object": [0], "relation_score": [1]}
    graph = SceneGraph(frame_times_s=[0, 1, 2], labels=["cat", "mat", "on"], **nodes, **edges).without_features()
    (found,) = json.loads(json.dumps(boxed_triplets(SceneGraph.from_bytes(graph.to_bytes()), 0, 2)))
    assert found["boxes"] == [{"time": 1, "start": 0.5, "end": 1.5, "subject": cat, "object": mat}]
    assert found["words"] == "cat · on · mat" and boxed_triplets(graph, 1.5, 2) == []


def test_a_graph_that_was_derived_from_the_rows_explains_nothing(data):
    assert boxed_triplets(replace(data.graph(data.queries[0].video), source="clip"), 0, 100) == []


def test_a_video_is_read_and_indexed_at_the_step_that_is_asked_for(tbsg, videos):
    with Retriever("zero-shot", step_s=0.5) as retriever:
        assert len(retriever.read(videos[0]).rows) == 24

    def rows_after(*options):
        assert tbsg("index", "zero-shot", "videos", "--library=library", *options)[0] == 0
        with Library("library") as library:
            return len(library.features(videos[0]).rows)

    assert [rows_after(), rows_after("--step=3"), rows_after(), rows_after("--step=1")] == [12, 4, 4, 12]


def test_find_on_a_video_loads_no_torch(videos):
    script = "import sys, tbsg; r = tbsg.Retriever('zero-shot')\n"
    script += "r.find(r.encode(sys.argv[1]), 'a'); print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", script, videos[0]], text=True) == "False\n"


def test_extract_skips_by_content_and_settings_and_passes_a_broken_file(tbsg, videos):
    Path("videos/broken.mp4").write_bytes(b"junk")
    status, out, err = tbsg("extract", "videos", "--out=out")
    assert (status, out) == (1, "3 extracted, 0 skipped, 1 failed\n") and "broken.mp4 cannot be read" in err
    stored = read_features(Path("out/c.npz"))
    assert (stored.rows.shape, stored.time.step_s, stored.model) == ((12, 768), 1, "ViT-B-16-SigLIP2/webli")
    assert SceneGraph.load("out/c.safetensors").source == "clip"

    Path("videos/broken.mp4").unlink()
    videos[0].touch()
    assert tbsg("extract", "videos", "--out=out")[:2] == (0, "0 extracted, 3 skipped, 0 failed\n")
    write_scenes(videos[0], seed=9)
    Path("out/b.safetensors").unlink()  # as a kill between the two writes leaves it
    assert tbsg("extract", "videos", "--out=out")[1] == "2 extracted, 1 skipped, 0 failed\n"
    assert tbsg("extract", "videos", "--out=out", "--step=0.5")[1] == "3 extracted, 0 skipped, 0 failed\n"
    assert len(read_features(Path("out/a.npz")).rows) == 24


def test_extract_keeps_files_that_are_not_its_own(tbsg, videos):
    np.savez("a.npz", features=np.ones((3, 4)))
    assert "was not written by" in tbsg("extract", videos[0], "--out=.")[2] and np.load("a.npz")["features"].shape == (
        3,
        4,
    )
    tbsg("extract", videos[1], "--out=.", "--graph=none")
    Path("b.safetensors").write_bytes(b"imported")
    assert "was not written by" in tbsg("extract", videos[1], "--out=.", "--graph=none", "--step=2")[2]


def train_and_compare(tbsg, video, *data):
    """Train on what `extract` wrote. The raw video must then answer as its stored files do."""
    options = [
        *as_options("fast", *WIDE_TEXT, "train.epochs=2", "graph.derive=true"),
        "--annotations=notes.txt",
        "--features=out",
        *data,
    ]
    assert (done := tbsg("train", *options, "--out=run"))[0] == 0, done[2]
    assert (done := tbsg("export", "run", "--no-tensorrt", "--out=bundle"))[0] == 0, done[2]
    with Retriever("bundle") as retriever:
        stored = retriever.encode("out/a.npz", "out/a.safetensors" if data else None)
        assert retriever.find(retriever.encode(video), "thing 6") == retriever.find(stored, "thing 6")


def test_a_model_reads_video_at_the_step_that_it_was_trained_on(tbsg, videos):
    tbsg("extract", "videos", "--out=out", "--step=0.5")
    train_and_compare(tbsg, videos[0])
    assert "training-free" in tbsg("eval", "zero-shot", "--annotations=notes.txt", "--features=out", "--step=0.5")[1]


@pytest.fixture(scope="session")
def detecting(offline):
    return random_zero_shot("clip", detects=True)


WITHOUT_TORCH = """
import sys
sys.modules.update(dict.fromkeys(["torch", "open_clip", "onnx", "scipy", "transformers", "huggingface_hub"]))
from tbsg_cli.main import main
for line in sys.argv[1:]:
    sys.argv = ["tbsg", *line.split()]
    try:
        main()
    except SystemExit as stopped:
        assert not stopped.code, line
"""


def test_a_model_of_detector_graphs_reads_video_in_one_pass_and_without_torch(tbsg, videos, detecting, monkeypatch):
    Path("words.txt").write_bytes(b"\xef\xbb\xbfTea  pot\r\n\r\ncup\r\n")
    done = tbsg("extract", "videos", "--out=out", "--backbone=clip", "--graph=detector", "--words=words.txt", "--fps=2")
    assert done[0] == 0, done[2]
    graph = SceneGraph.load("out/a.safetensors")
    assert len(graph.frame_times_s) == 24 == len(set(graph.object_frame))
    assert graph.labels[:3] == ("person", "tea pot", "cup")
    train_and_compare(tbsg, videos[0], "--graphs=out")

    with Retriever("bundle") as retriever:
        retriever.encode(videos[1])  # The graphs prove themselves first.
        monkeypatch.setattr(frames, "Pass", passes := mock.Mock(wraps=frames.Pass))
        monkeypatch.setattr(retriever.engine, "run", runs := mock.Mock(wraps=retriever.engine.run))
        retriever.encode(videos[0])
        assert passes.call_count == 1 and 6 <= [call.args[0] for call in runs.call_args_list].count("detector") <= 12
        stages_s = bench.measure(retriever, videos[0], 1, ["a"])["stages_s"]
    assert list(stages_s) == ["rows_and_graph", "decoding", "image_encoder", "detector", "video_graph", "query"]

    lines = ["find bundle videos/a.mp4 thing --min-score=0", "index bundle videos --library=library"]
    lines += ["extract videos/a.mp4 --bundle=bundle --out=again"]
    subprocess.run([sys.executable, "-c", WITHOUT_TORCH, *lines], check=True)
    assert Path("again/a.safetensors").read_bytes() == Path("out/a.safetensors").read_bytes()
    with Library("library") as library:
        np.testing.assert_array_equal(library.graph(videos[0]).object_box, graph.object_box)

    tbsg("extract", videos[0], "--out=out", "--bundle=bundle", "--fps=1")
    assert '"fps":1.0' in tbsg("find", "bundle", "out/a.npz", "x", "--graph=out/a.safetensors")[2]


def test_the_detector_says_what_it_cannot_do(tbsg, videos, detecting, zero_shot, bundle):
    def error(*options):
        status, _, err = tbsg("extract", "videos", "--out=out", "--graph=detector", *options)
        assert status == 1 and err.count("error") == 1
        return err

    Path("words.txt").write_text("cup, " + "very " * 12 + "tall cup")
    assert "tall cup' is too long" in error("--backbone=clip", "--words=words.txt")
    assert "has no detector" in error("--bundle", zero_shot)
    assert "has no image encoder" in error("--bundle", bundle)


def test_the_detector_gives_the_same_on_every_backend(detecting, backend):
    picture, found = generated.pictures(768, 1, 7)[0], []
    for name in ("cpu", backend):
        with Retriever(detecting, name) as retriever:
            found.append(best_boxes(retriever.detector(picture), retriever.detector.names(("cup/glass", "dog"))))
    assert found[0] and [each.label for each in found[0]] == [each.label for each in found[1]]
    np.testing.assert_allclose(*([each.box for each in one] for one in found), atol=1e-3)


def test_vgg_rows_and_graphs_of_version_1_are_still_made_for_their_folder_and_model(
    tbsg, videos, monkeypatch, detecting
):
    from tbsg.extraction import vgg

    def boxes(outputs, *_):
        found = {"person": [0.2, 0.2, 0.6, 1], "tea pot": [0.3, 0.4, 0.4, 0.5], "cup": [0.8, 0, 0.9, 0.1]}
        return [Detection(label, 0.4, np.array(box), outputs["features"][0]) for label, box in found.items()]

    torch.manual_seed(0)
    network = torch.nn.Sequential(torch.nn.AdaptiveAvgPool2d(2), torch.nn.Flatten(), torch.nn.Linear(12, 4096))
    monkeypatch.setattr(version_1, "best_boxes", boxes)
    monkeypatch.setattr(vgg, "_network", lambda: network)
    Path("out").mkdir()
    Path("words.txt").write_text("tea pot, cup")
    released = '{"words":["person","tea pot","cup"],"fps":1.0}'
    settings = {"backbone": "vgg", "step_s": 1.0, "graph": "detector", "detector": json.loads(released)}
    rows = FeatureFile(videos[0], np.ones((12, 4096)), TimeBase(step_s=1), 12.0, vgg.MODEL)
    write_features(Path("out/a.npz"), rows, {"sha256": checksum(videos[0]), "settings": settings})
    done = tbsg("extract", "videos", "--out=out", "--graph=detector", "--words=words.txt")
    assert done[0] == 0, done[2]
    graph = SceneGraph.load("out/a.safetensors")
    seen = {each["words"] for each in boxed_triplets(graph, 0, 12)}
    assert {"tea pot · in front of · person", "cup · above · person", "person · not contacting · cup"} <= seen
    assert graph.settings == released and len(graph.features) == 4
    train_and_compare(tbsg, videos[0], "--graphs=out")


def test_a_model_whose_features_cannot_be_made_refuses_video(tbsg, videos, bundle, tmp_path):
    with Retriever(bundle) as retriever, pytest.raises(TbsgError, match="synthetic sample"):
        retriever.encode(videos[0])
    data = [*write_data(tmp_path / "data", 3), "--annotations=data/all.txt", "--backbone=i3d"]
    tbsg("train", *data, *as_options("fast", "train.epochs=1"), "--out=run")
    tbsg("export", "run", "--no-tensorrt", "--out=bundle")
    status, _, err = tbsg("find", "bundle", videos[0], "a door")
    assert status == 1 and "takes i3d rows" in err


def test_a_local_ray_cluster_writes_the_same_files(tbsg, videos, monkeypatch):
    ray = pytest.importorskip("ray", reason="needs the ray extra")
    monkeypatch.setenv("RAY_USAGE_STATS_ENABLED", "0")
    start = ray.init
    local = {"num_cpus": 2, "include_dashboard": False, "_node_ip_address": "127.0.0.1", "object_store_memory": 10**8}
    monkeypatch.setattr(ray, "init", lambda address, **options: start(address, **options, **local))
    Path("videos/broken.mp4").write_bytes(b"junk")
    assert tbsg("extract", "videos", "--out=there", "--ray=local")[:2] == (1, "3 extracted, 0 skipped, 1 failed\n")
    tbsg("extract", "videos", "--out=here")
    for name in "abc":
        np.testing.assert_allclose(
            *(np.load(f"{folder}/{name}.npz")["features"] for folder in ("here", "there")), atol=1e-3
        )
