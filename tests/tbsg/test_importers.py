"""The files here are written from the formats' descriptions. No real STTran output or Action Genome pickle was used."""

import json
import pickle
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from tbsg import SceneGraph, TbsgError
from tbsg.importers.inputs import load
from tests.helpers import as_options, write_data
from tests.imports import sttran_entry, write_action_genome
from tests.videos import write_video


def triplets(graph):
    names, ends = np.array(graph.labels), graph.object_label
    words = zip(
        *(
            names[each]
            for each in (ends[graph.relation_subject], graph.relation_predicate, ends[graph.relation_object])
        ),
        strict=True,
    )
    return {
        (int(f), *map(str, w)): round(float(s), 2)
        for f, w, s in zip(graph.relation_frame, words, graph.relation_score, strict=True)
    }


@pytest.mark.parametrize("form", ["npz", "pt", "pt before 1.6", "pickled arrays", "pickled tensors"])
def test_sttran_output(tbsg, form):
    arrays = sttran_entry()
    tensors = {key: torch.from_numpy(value) for key, value in arrays.items()}
    Path("in").mkdir()
    {
        "npz": lambda: np.savez("in/001YG.mp4.npz", **arrays),
        "pt": lambda: torch.save(tensors, "in/001YG.pt"),
        "pt before 1.6": lambda: torch.save(tensors, "in/001YG.pt", _use_new_zipfile_serialization=False),
        "pickled arrays": lambda: Path("in/001YG.pkl").write_bytes(pickle.dumps(arrays, 2)),
        "pickled tensors": lambda: Path("in/001YG.pkl").write_bytes(pickle.dumps(tensors)),
    }[form]()
    assert tbsg("import", "sttran", "in", "--fps=4", "--out=out")[:2] == (0, "1 imported, 0 failed\n")
    graph, cup = SceneGraph.load("out/001YG.safetensors"), "cup/glass/bottle"
    assert triplets(graph) == {
        (2, "person", "looking at", cup): 0.75,
        (2, cup, "in front of", "person"): 0.8,
        (2, "person", "holding", cup): 0.9,
    }
    assert graph.frame_times_s.tolist() == [0, 0.25, 0.5] and not graph.leaks_answers
    assert graph.object_box[2].tolist() == [0.25, 0.25, 0.5, 0.5] and graph.object_union.tolist() == [
        [0, 0],
        [0, 0],
        [24, 73],
    ]
    assert graph.relation_visual.shape == (3, 5) and graph.object_threshold == 0.7
    assert "exists" in tbsg("import", "sttran", "in", "--fps=4", "--out=out")[2]


@pytest.mark.parametrize(("numbers", "leaks"), [((1, 11, 21), False), ((31, 41, 51), True), ((1, 5, 41), True)])
def test_a_frame_list_counts_at_the_videos_own_rate_and_is_marked_unless_uniform(tbsg, numbers, leaks):
    np.savez("001YG.npz", **{key: value for key, value in sttran_entry().items() if key != "frame_size"})
    write_video(Path("001YG.mp4"), np.arange(60) / 10)
    Path("frames.txt").write_text("".join(f"001YG.mp4/{number:06}.png\n" for number in numbers))
    assert tbsg("import", "sttran", "001YG.npz", "--frame-list=frames.txt", "--videos=.", "--out=out")[0] == 0
    graph = SceneGraph.load("out/001YG.safetensors")
    assert graph.frame_times_s == pytest.approx((np.array(numbers) - 1) / 10, rel=0.02) and graph.leaks_answers == leaks
    assert graph.object_box[2].tolist() == [0.25, 0.25, 0.5, 0.5]


def test_two_files_of_one_video_and_an_empty_frame_list_are_refused(tbsg):
    np.savez("a.npz", **sttran_entry())
    Path("._a.npz").write_bytes(b"as macOS leaves beside a copied file")
    assert tbsg("import", "sttran", ".", "--fps=4", "--out=out")[:2] == (0, "1 imported, 0 failed\n")
    Path("frames.txt").touch()
    assert "lists no frames" in tbsg("import", "sttran", ".", "--fps=4", "--frame-list=frames.txt", "--out=new")[2]
    np.savez("a.mp4.npz", **sttran_entry())
    assert "are of the same video" in tbsg("import", "sttran", ".", "--fps=4", "--out=new")[2]


def test_action_genome_annotations(tbsg):
    write_action_genome(Path())
    assert "own rate" in tbsg("import", "action-genome", ".", "--out=out")[2]
    status, _, err = tbsg("import", "action-genome", ".", "--fps=30", "--out=out")
    graph = SceneGraph.load("out/A.safetensors")
    assert status == 0 and "--oracle" in err and graph.leaks_answers and graph.frame_times_s.tolist() == [0.5, 1]
    assert set(triplets(graph)) == {
        (1, "person", "not looking at", "closet/cabinet"),
        (1, "closet/cabinet", "behind", "person"),
    }
    np.testing.assert_allclose(graph.object_box[1:], [[0, 0, 0.5, 0.5], [0.1, 0.1, 0.5, 0.25]], atol=1e-3)


class Touches:
    def __reduce__(self):
        return Path.touch, (Path("touched"),)


@pytest.mark.parametrize("name", ["a.pkl", "a.pt"])
def test_a_pickle_cannot_run_code(tbsg, name):
    torch.save(Touches(), name) if name == "a.pt" else Path(name).write_bytes(pickle.dumps(Touches()))
    assert tbsg("import", "sttran", name, "--fps=1", "--out=out")[:2] == (1, "0 imported, 1 failed\n")
    assert not Path("touched").exists()


def test_torchs_earlier_format_keeps_views_and_types_and_is_refused_when_cut(tmp_path):
    whole, path = torch.arange(24.0).reshape(4, 6), tmp_path / "a.pt"
    saved = {"view": whole[1:, ::2].T, "whole": whole, "narrow": whole.bfloat16(), "none": whole.long()[:0].clone()}
    torch.save(saved, path, _use_new_zipfile_serialization=False)
    assert {key: each.tolist() for key, each in load(path, "a test").items()} == {
        key: each.tolist() for key, each in saved.items()
    }
    data = path.read_bytes()
    for size in range(len(data)):
        path.write_bytes(data[:size])
        with pytest.raises(TbsgError, match="cannot be read as a test"):
            load(path, "a test")


@pytest.mark.parametrize("stored", [0, 5])
def test_a_pickled_tensor_cannot_reach_past_its_numbers(tmp_path, stored):
    class Greedy:
        def __reduce__(self):
            rebuild, (storage, *_) = torch.ones(stored).__reduce_ex__(2)
            return rebuild, (storage, 0, (2, 3), (3, 1))

    (tmp_path / "a.pkl").write_bytes(pickle.dumps({"a": Greedy()}))
    with pytest.raises(TbsgError, match=r"damaged|size of buffer"):
        load(tmp_path / "a.pkl", "a test")


def test_leaking_graphs_need_oracle_and_label_the_result(tbsg, tmp_path):
    data = [*write_data(tmp_path / "data", 4), "--annotations=data/all.txt", "--backbone=i3d"]
    path = tmp_path / "data/graphs/sample2.safetensors"
    replace(SceneGraph.load(path), leaks_answers=True).save(path)
    train = ["train", *data, *as_options("fast", "train.epochs=1"), "--out=run"]
    assert "gives the answers away" in tbsg(*train)[2] and not Path("run").exists()
    assert "oracle run" in tbsg(*train, "--oracle")[2]
    assert tbsg("eval", "run", *data)[0] == 1
    assert tbsg("eval", "run", *data, "--oracle")[1].startswith("Oracle result")
    assert json.loads(tbsg("eval", "run", *data, "--oracle", "--json")[1])["model"] == "oracle"
