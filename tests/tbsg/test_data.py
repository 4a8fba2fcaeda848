import json
import shutil
import unicodedata

import h5py
import numpy as np
import pytest
import torch

from tbsg import TbsgError
from tbsg.data.survey import DataFiles, open_dataset
from tbsg.data.timing import infer_step
from tbsg.training.start import create_run
from tbsg_runtime.scene.graph import SceneGraph
from tests.helpers import tiny, write_data


@pytest.mark.parametrize("videos", [5, 400])
def test_the_step_follows_from_durations(videos):
    seconds = np.random.default_rng(0).uniform(15, 45, videos)
    assert infer_step(np.ceil(seconds), seconds) == 1
    assert infer_step((seconds * 24 - 16) // 4 + 1, seconds) == 1 / 6
    assert infer_step(seconds * 30 // 16, seconds) == pytest.approx(16 / 30, rel=0.02)


@pytest.fixture
def files(tmp_path):
    for folder, width in (("clip", 512), ("slowfast", 2304)):
        (tmp_path / folder).mkdir()
        for name, rows in (("A_rgb", 20), ("B", 30)):
            np.save(tmp_path / folder / f"{name}.npy", np.ones((rows, width), np.float16))
    (tmp_path / "a.txt").write_text("A 1 5##one\nv_B 22 28##two\n")
    (tmp_path / "d.csv").write_text("id,length\nA,19.6\nv_B,29.9\n")
    return DataFiles(
        annotations=[tmp_path / "a.txt"], features=[tmp_path / "clip"], backbone="clip", durations=tmp_path / "d.csv"
    )


def test_streams_from_several_folders_are_joined(files, tmp_path):
    data = open_dataset(
        files.model_copy(update={"features": (tmp_path / "slowfast", tmp_path / "clip"), "backbone": "sf-clip"})
    )
    assert data.read_rows("A").shape == (20, 2816) and data.spec.shared_columns == slice(2304, 2816)
    assert (data.spec.time.step_s, data.videos["v_B"].duration_s) == (1, 29.9)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"durations": None}, "Pass --step"),
        ({"step_s": 2.0}, r"A_rgb.npy has 20 rows, which is 40.0 s .* lasts 19.6 s. A step of 0.98 s would fit"),
        ({"step_s": 0.2, "durations": None}, "start after their video ends"),
        ({"backbone": "vgg"}, "vgg rows are 4096 wide"),
        ({"backbone": "resnet"}, "no encoder 'resnet'"),
    ],
)
def test_a_wrong_description_of_the_data_is_caught(files, change, message):
    with pytest.raises(TbsgError, match=message):
        open_dataset(files.model_copy(update=change))


def test_a_video_with_no_features_is_reported(files, tmp_path):
    (tmp_path / "a.txt").write_text("A 1 5##one\n../slowfast/B 1 2##two\n")
    with pytest.raises(TbsgError, match="no features for 1 of the 2 annotated videos"):
        open_dataset(files)


def test_a_model_takes_another_step_only_when_durations_confirm_it(files):
    from tbsg_runtime.core.timebase import TimeBase

    trained_on = open_dataset(files).spec.model_copy(update={"time": TimeBase(step_s=2)})
    assert open_dataset(files.model_copy(update={"step_s": 1.0}), trained_on).spec.time.step_s == 1
    with pytest.raises(TbsgError, match="durations confirm"):
        open_dataset(files.model_copy(update={"step_s": 1.0, "durations": None}), trained_on)
    with pytest.raises(TbsgError, match="would fit"):
        open_dataset(files, trained_on)


def test_validation_is_held_out_by_video(data):
    training, validation = data.split(0.2, seed=1)
    assert len(validation.videos) == 6 and not training.by_video.keys() & validation.by_video.keys()
    assert len(training.queries) + len(validation.queries) == len(data.queries)


def test_an_uneven_step_is_the_one_that_stored_runs_were_given():
    from scipy.stats import siegelslopes

    seconds = np.random.default_rng(1).uniform(15, 45, 1100)
    rows = seconds * 30 // 16
    assert infer_step(rows, seconds) == siegelslopes(seconds[::2], rows[::2]).slope


def test_the_fingerprint_of_a_data_set_never_changes(tmp_path):
    """A stored run resumes only on data with its fingerprint."""
    np.save(tmp_path / "A_rgb.npy", np.arange(20 * 512, dtype=np.float32).reshape(20, 512))
    (tmp_path / "a.txt").write_text("A 1 25##one\nA 5 4##two\n")
    (tmp_path / "d.csv").write_text("id,length\nA,19.6\n")
    stored = {"annotations": [str(tmp_path / "a.txt")], "features": [str(tmp_path)], "backbone": "clip", "graphs": None}
    stored |= {"durations": str(tmp_path / "d.csv"), "step_s": None, "offset_s": None, "oracle": False}
    assert open_dataset(DataFiles.model_validate(stored), for_training=True).fingerprint == "87747ac4b5e4f95b"


@pytest.mark.parametrize("form", ["one HDF5 file", "HDF5 groups", "h5", "pt"])
def test_every_way_of_storing_features_gives_the_same_data_set(files, tmp_path, form):
    rows = {name: np.random.default_rng(count).random((count, 512)) for name, count in (("A_rgb", 20), ("B", 30))}
    for name, each in rows.items():
        np.save(tmp_path / f"clip/{name}.npy", each)
    expected = open_dataset(files)
    (tmp_path / "other").mkdir()
    place = tmp_path / ("all.hdf5" if "HDF5" in form else "other")
    for name, each in rows.items():
        if form == "pt":
            torch.save(torch.from_numpy(each), place / f"{name}.pt")
            continue
        with h5py.File(place / f"{name}.h5" if form == "h5" else place, "a") as file:
            file[f"{name}/c3d_features" if form == "HDF5 groups" else name] = each
    found = open_dataset(files.model_copy(update={"features": (place,)}))
    assert found.fingerprint == expected.fingerprint
    np.testing.assert_array_equal(found.read_rows("v_B"), expected.read_rows("v_B"))


def test_a_numpy_file_comes_before_another_kind_of_the_same_name(files, tmp_path):
    (tmp_path / "clip/B.pt").write_bytes(b"detections")
    assert open_dataset(files).videos["v_B"].rows == 30
    np.savez(tmp_path / "clip/B.npz", np.ones((30, 512)))
    with pytest.raises(TbsgError, match=r"Both .*B.npy and .*B.npz"):
        open_dataset(files)


def library(folder, stems, ids):
    for stem in stems:
        np.save(folder / f"{stem}.npy", np.ones((10, 512), np.float16))
    lines = (f"{id},1,12,x{number}\n" for number, id in enumerate(ids))
    (folder / "a.csv").write_bytes("".join(["video,start,end,query\n", *lines]).encode())
    return DataFiles(annotations=[folder / "a.csv"], features=[folder], backbone="clip", step_s=1)


def test_ids_of_ones_own_videos_find_their_files_and_durations(tmp_path):
    stems = ["holiday", unicodedata.normalize("NFD", "été à Nice"), "v1.2 final", "kept.mp4", "00607"]
    ids = ["holiday.MP4", "été à\u00a0Nice.mov", "v1.2 final", "kept", "00607", "holiday"]
    files = library(tmp_path, stems, ids)
    (tmp_path / "d.csv").write_text("id,length\nholiday,9.5\nv1.2 final.mkv,9.75\n")
    data = open_dataset(files.model_copy(update={"durations": tmp_path / "d.csv"}))
    assert [video.duration_s for video in data.videos.values()] == [9.5, 10, 9.75, 10, 10]
    assert data.by_video["holiday.MP4"] == [0, 5]


@pytest.mark.parametrize(
    ("ids", "message"),
    [
        (["607"], "'607' and '00607' are the same number, so a spreadsheet"),
        (["1.00e+234"], "'1.00e\\+234' and '1E234' are the same number"),
        (["Holiday.mp4"], "'Holiday.mp4' is not 'holiday'"),
        (["holiday.mp4", "holiday.mov"], "Both holiday.mp4 and holiday.mov would use"),
    ],
)
def test_an_id_that_nearly_matches_is_explained(tmp_path, ids, message):
    with pytest.raises(TbsgError, match=message):
        open_dataset(library(tmp_path, ["00607", "1E234", "holiday"], ids))


def test_a_second_stream_at_another_step_is_caught_when_the_data_is_opened(files, tmp_path):
    (tmp_path / "slowfast/B.npy").unlink()
    np.savez(tmp_path / "slowfast/B.npz", x=np.ones((30, 2304)), timestamps=np.arange(30) * 2.0)
    both = {"features": (tmp_path / "clip", tmp_path / "slowfast"), "backbone": "sf-clip"}
    with pytest.raises(TbsgError, match=r"B\.npz has a row every 2 s"):
        open_dataset(files.model_copy(update=both))


@pytest.mark.parametrize("name", ["A_rgb", "B"])
def test_a_transposed_matrix_is_named(files, tmp_path, name):
    np.save(tmp_path / f"clip/{name}.npy", np.load(tmp_path / f"clip/{name}.npy").T)
    with pytest.raises(TbsgError, match=f"{name}.npy.*transposed"):
        open_dataset(files)


def test_queries_that_share_an_id_stay_apart(files, tmp_path):
    for name, video in (("train", "A"), ("test", "v_B")):
        (tmp_path / name).write_text(json.dumps({"qid": 0, "vid": video, "query": name, "relevant_windows": [[1, 2]]}))
    data = open_dataset(files.model_copy(update={"annotations": (tmp_path / "train", tmp_path / "test")}))
    assert [(query.qid, query.text) for query in data.queries] == [(0, "train"), (0, "test")]


def test_a_run_checks_graphs_without_reading_them_again(tmp_path):
    write_data(tmp_path, 4)
    paths = {"annotations": [tmp_path / "all.txt"], "features": [tmp_path / "features"], "graphs": tmp_path / "graphs"}
    files = DataFiles(**paths, backbone="i3d", step_s=1)
    good = open_dataset(files)
    graph = SceneGraph.load(tmp_path / "graphs/sample2.safetensors")
    SceneGraph(**graph.columns, labels=graph.labels, source="other").save(tmp_path / "graphs/sample2.safetensors")
    mixed = open_dataset(files)
    shutil.rmtree(tmp_path / "graphs")

    config = tiny("fast", "train.validation=0")
    assert create_run(tmp_path / "run", config, good, files).record.spec.graph.features == {"object_visual": 16}
    with pytest.raises(TbsgError, match="sample2 comes from 'other'"):
        create_run(tmp_path / "mixed", config, mixed, files)
