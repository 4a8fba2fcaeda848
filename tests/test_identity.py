"""One identity for a video in `extract`, `train`, `index` and marks. Annotated files are told apart by their length."""

import hashlib
import json
import os
import shutil
from pathlib import Path

import numpy as np
import pytest

from tbsg import TbsgError
from tbsg.data.survey import DataFiles, open_dataset
from tbsg_runtime.io.folders import each_once, walk
from tests.videos import write_scenes

pytestmark = pytest.mark.usefixtures("zero_shot", "tbsg")


def record(name, seconds):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    return write_scenes(Path("new.mp4"), seconds, seed=seconds).rename(name)


def marked(path, name):
    return f"{name}@{hashlib.sha256(Path(path).read_bytes()).hexdigest()[:16]}"


def lengths(*names, features="out"):
    Path("a.jsonl").write_text(
        "".join(json.dumps({"vid": name, "query": "x", "relevant_windows": [[0, 1]]}) + "\n" for name in names)
    )
    data = open_dataset(DataFiles(annotations=[Path("a.jsonl")], features=[Path(features)], step_s=1))
    return [data.videos[query.video].rows for query in data.queries], len(data.videos)


def as_released(path):
    """Features that record their video's checksum, and not its name."""
    arrays = dict(np.load(path))
    metadata = json.loads(str(arrays["metadata_json"]))
    del metadata["made_from"]["name"], metadata["made_from"]["path"]
    np.savez(path, **arrays | {"metadata_json": json.dumps(metadata)})


def test_videos_of_one_name_are_extracted_and_each_can_be_named(tbsg):
    names = {"a/00001.MTS": 2, "b/00001.MTS": 3, "00001.MTS": 4, "b/x.mp4": 5, "b/x.mov": 6, "b/y.unusual": 7}
    for name, seconds in names.items():
        record(f"cards/{name}", seconds)
    Path("cards/a/index.bdm").touch()
    status, out, err = tbsg("extract", "cards", "--out=out")
    assert (status, out) == (0, "6 extracted, 0 skipped, 0 failed\n") and "1 .bdm" in err
    assert lengths(*names) == (list(names.values()), 6)
    assert lengths("a/00001", "cards/a/00001.MTS", "a\\00001.mts", "x.mov", "y") == ([2, 2, 2, 6, 7], 3)
    assert lengths(marked("cards/b/00001.MTS", "00001.MTS")) == ([3], 1)
    for name in ("00001", "x", "b/x"):
        with pytest.raises(TbsgError, match="more than one video"):
            lengths(name)
    with pytest.raises(TbsgError, match="no features"):
        lengths("c/00001.MTS")
    Path("cards").rename("moved")
    assert tbsg("extract", "moved", "--out=out")[1] == "0 extracted, 6 skipped, 0 failed\n"


@pytest.mark.parametrize("first_is", ["there", "unplugged", "from the last release"])
def test_a_second_camera_does_not_replace_the_features_of_the_first(tbsg, first_is):
    first = marked(record("cam1/clip.mp4", 2), "clip.mp4")
    record("cam2/clip.mp4", 3)
    tbsg("extract", "cam1", "--out=out")
    if first_is == "unplugged":
        shutil.rmtree("cam1")
    elif first_is != "there":
        as_released("out/clip.npz")
    before = {path: path.read_bytes() for path in Path("out").iterdir()}
    assert tbsg("extract", "cam2", "--out=out", "--overwrite")[1].startswith("1 extracted")
    assert before == {path: path.read_bytes() for path in before}
    assert lengths(first, "cam2/clip.mp4") == ([2, 3], 2)
    with pytest.raises(TbsgError, match="more than one video"):
        lengths("clip")
    if first_is != "unplugged":
        assert tbsg("extract", "cam1", "cam2", "--out=out")[1].startswith("0 extracted, 2 skipped")
        assert lengths("cam1/clip") == ([2], 1)


def test_a_mark_does_not_train_on_a_video_that_has_changed(tbsg):
    mark = marked(record("videos/a.mp4", 4), "a.mp4")
    tbsg("extract", "videos", "--out=out")
    record("videos/a.mp4", 2)
    tbsg("extract", "videos", "--out=out")
    assert lengths("a") == ([2], 1)
    with pytest.raises(TbsgError, match="another version"):
        lengths(mark)


def test_other_tools_features_are_found_by_their_own_paths():
    for name, rows in {"x": 2, "old/x": 3, "a/y": 4, "b/y_rgb": 5, "b/z": 6}.items():
        Path("out", name).parent.mkdir(parents=True, exist_ok=True)
        np.save(f"out/{name}.npy", np.ones((rows, 768)))
    assert lengths("x", "old/x.mp4", "a/y", "b/y", "z", f"b/z.mp4@{'0' * 16}") == ([2, 3, 4, 5, 6, 6], 5)
    with pytest.raises(TbsgError, match="more of its path"):
        lengths("y")
    with pytest.raises(TbsgError, match="no features"):
        lengths(f"a/z.mp4@{'0' * 16}")
    with pytest.raises(TbsgError, match="would use"):
        lengths(f"a/x.mp4@{'0' * 16}", f"b/x.mp4@{'1' * 16}")


def test_a_folder_is_listed_once_without_the_systems_files_and_past_an_unreadable_part(monkeypatch, caplog):
    for name in ("z/deep/a", "closed/b", "$RECYCLE.BIN/c", "z/@eaDir/d", "#recycle/e", ".Trash/f", "../outside/g"):
        Path("top", name).parent.mkdir(parents=True, exist_ok=True)
        Path("top", name).touch()
    for link, target in {"a": "z/deep", "b": "../outside", "c": "../outside", "up": ".", "file": "z/deep/a"}.items():
        Path("top", link).symlink_to(target)
    scandir = os.scandir

    def refusing(path):
        if Path(path).name == "closed":
            raise PermissionError(13, "Permission denied", path)
        return scandir(path)

    monkeypatch.setattr(os, "scandir", refusing)
    assert each_once(walk(Path("top"))) == [Path("top/z/deep/a"), Path("top/b/g")]
    assert "closed cannot be read" in caplog.text
    with pytest.raises(PermissionError):
        list(walk(Path("top/closed")))
