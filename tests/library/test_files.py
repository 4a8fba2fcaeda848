"""Which files a library takes, which video each is of, and what it keeps when they move or go."""

import shutil
from pathlib import Path

import numpy as np
import pytest

from tbsg import Library, Retriever, TbsgError
from tests.helpers import write_sample
from tests.videos import write_scenes


@pytest.fixture
def read(monkeypatch):
    """The names of the files that are read to be encoded."""
    names, original = [], Retriever.read

    def spy(self, features, *arguments):
        names.extend([features.name] if isinstance(features, Path) else [])
        return original(self, features, *arguments)

    monkeypatch.setattr(Retriever, "read", spy)
    return names


@pytest.fixture
def of_videos(zero_shot, tbsg):
    Path("videos").mkdir()
    with Library("library", "zero-shot", "cpu", create=True) as library:
        yield library


@pytest.fixture
def of_features(bundle, data, tbsg):
    write_sample(Path("top"), data, ["sample0"])
    write_sample(Path("top/disk"), data, ["sample1", "sample2"])
    with Library("library", bundle, "cpu", create=True) as library:
        library.index("top")
        yield library


def everything(library):
    return library.search("a person opens the door.", 1000)


def lengths(library):
    return {str(Path(x).relative_to(Path.cwd())): round(library.encoded(x).duration_s) for x in library.videos}


def test_an_unplugged_disk_leaves_the_results_and_is_not_encoded_again(of_features, read):
    before = everything(of_features)
    Path("top/disk").rename("away")
    Path("top/disk").mkdir()
    for removed in (2, 0):
        assert str(of_features.index("top")) == f"0 added, 0 changed, {removed} removed, 1 unchanged, 0 failed"
    assert {Path(hit.video).stem for hit in everything(of_features)} == {"sample0"}
    shutil.copytree("away", "top/disk", dirs_exist_ok=True)
    assert of_features.index("top").counts == {"added": 2, "unchanged": 1}
    assert everything(of_features) == before and not read


def test_purging_and_forgetting_delete_the_rows(of_features, tbsg, bundle):
    def held():
        return [len(of_features.store.contents(name)) for name in ("rows", "graphs", of_features.store.about.encoded)]

    shutil.rmtree("top/disk")
    of_features.index("top")
    assert held() == [3] * 3
    assert tbsg("index", bundle, "top", "--library=library", "--purge")[0] == 0 and held() == [1] * 3
    status, _, err = tbsg("index", bundle, "tpo", "--library=library", "--forget")
    assert status == 1 and "no videos from" in err
    assert of_features.forget("top/sample0.npy").counts["removed"] == 1 and held() == [0] * 3


def test_a_closed_library_does_nothing(of_features):
    of_features.close()
    for use in (of_features.forget, of_features.index, of_features.search):
        with pytest.raises(TbsgError, match="closed"):
            use("top")
    with Library("library", backend="cpu") as again:
        assert len(again.videos) == 3


def test_a_renamed_folder_is_reported_so_and_rewrites_no_rows(of_features, read):
    before, files = everything(of_features), sorted(Path("library/rows.lance/data").iterdir())
    Path("top").rename("new")
    assert str(of_features.index("new")) == "0 added, 0 changed, 0 removed, 0 unchanged, 0 failed, 3 renamed"
    assert everything(of_features) == [hit._replace(video=hit.video.replace("/top/", "/new/")) for hit in before]
    assert not read and sorted(Path("library/rows.lance/data").iterdir()) == files


def test_links_and_recycle_bins_add_no_video(of_features, data):
    before = of_features.videos
    Path("top/again").symlink_to("disk")
    shutil.copytree("top/disk", "top/$RECYCLE.BIN")
    write_sample(Path("other"), data, ["sample3"])
    Path("other/link").symlink_to("../top")
    for folder in ("top", "other", "top", "."):
        assert not of_features.index(folder).faults
        assert [video for video in of_features.videos if "sample3" not in video] == before


@pytest.mark.parametrize("out", ["videos", "videos/extracted"])
def test_a_trimmed_video_is_not_answered_from_its_old_features(of_videos, tbsg, read, out):
    write_scenes(Path("videos/a.mp4"), 8)
    tbsg("extract", "videos", "--out", out)
    of_videos.index("videos")
    assert lengths(of_videos) == {"videos/a.mp4": 8} and read == ["a.npz"]
    write_scenes(Path("videos/a.mp4"), 3)
    assert of_videos.index("videos").counts == {"changed": 1}
    assert lengths(of_videos) == {"videos/a.mp4": 3} and max(hit.end for hit in everything(of_videos)) <= 3
    assert of_videos.index("videos").counts == {"unchanged": 1} and read == ["a.npz", "a.mp4"]


def test_features_are_paired_with_videos_elsewhere_by_checksum(of_videos, tbsg, monkeypatch):
    for seconds, card in enumerate("ab", 2):
        Path("videos", card).mkdir()
        write_scenes(Path("videos", card, "00001.mp4"), seconds)
        tbsg("extract", f"videos/{card}", "--out=out")
    for old, new in ("ac", "ba", "cb"):
        Path("videos", old).rename(Path("videos", new))
    of_videos.index("out", videos="videos")
    assert lengths(of_videos) == {"videos/a/00001.mp4": 3, "videos/b/00001.mp4": 2}
    with monkeypatch.context() as patched:
        patched.setattr("tbsg_runtime.library.sources.checksum", None)
        assert of_videos.index("out", videos="videos").counts == {"unchanged": 2}

    shutil.rmtree("out")
    tbsg("extract", "videos", "--out=out")
    of_videos.index("out", videos="videos")
    write_scenes(Path("videos/a/00001.mp4"), 3, seed=5)
    status, out, err = tbsg("index", "zero-shot", "out", "--videos=videos", "--library=library")
    assert (status, out) == (1, "0 added, 0 changed, 1 removed, 1 unchanged, 1 failed\n") and "extract` again" in err
    assert lengths(of_videos) == {"videos/b/00001.mp4": 2}


def test_other_tools_features_do_not_take_a_namesakes_video(of_videos):
    Path("videos/b").mkdir()
    write_scenes(Path("videos/b/x.mp4"), 4)
    for seconds, card in enumerate("ab", 3):
        Path("features", card).mkdir(parents=True)
        np.save(f"features/{card}/x.npy", np.eye(seconds, of_videos.retriever.spec.rows.width))
    of_videos.index("features", videos="videos")
    assert lengths(of_videos) == {"features/a/x.npy": 3, "videos/b/x.mp4": 4}


def test_an_unrelated_array_beside_a_video_is_passed_over(of_videos):
    width = of_videos.retriever.spec.rows.width
    arrays = {"narrow": np.ones((4, 3)), "long": np.ones((60, width)), "own": np.eye(4, width)}
    for seed, (name, array) in enumerate(arrays.items()):
        write_scenes(Path(f"videos/{name}.mp4"), 4, seed)
        np.save(f"videos/{name}.npy", array)
    assert of_videos.index("videos").counts == {"added": 3}
    assert lengths(of_videos) == {f"videos/{name}.mp4": 4 for name in arrays}
    np.testing.assert_array_equal(of_videos.features(of_videos.videos[2]).rows, arrays["own"])


def test_every_video_is_taken_and_the_rest_are_counted(of_videos, tbsg):
    for seed, name in enumerate(["a.m2ts", "b.qt", "c.unusual"]):
        write_scenes(Path("new.mp4"), 2, seed).rename(Path("videos", name))
    for name in ("a.jpg", "b.JPG", "notes"):
        Path("videos", name).write_text("not a video")
    status, out, err = tbsg("index", "zero-shot", "videos", "--library=library")
    assert status == 0 and out.startswith("3 added") and "2 .jpg, 1 with no suffix" in err
