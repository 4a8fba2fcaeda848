"""A library keeps rows, so it can change its model, follow the built-in one, and come from version 1."""

import shutil
from dataclasses import replace
from functools import partialmethod
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tbsg import Library, TbsgError
from tbsg_runtime.bundles import built_in
from tbsg_runtime.core.timebase import TimeBase
from tbsg_runtime.io.features import FeatureFile, write_features
from tbsg_runtime.library import encoding, records
from tbsg_runtime.library.store import Store
from tbsg_runtime.library.version_1 import solve_rows
from tests.helpers import write_sample
from tests.videos import write_scenes

FIXTURES = Path(__file__).parents[1] / "fixtures"


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


class Killed(BaseException):
    pass


def answers(location, bundle=None):
    with Library(location, bundle, "cpu") as library:
        return sorted(library.search("a person opens the door.", 1000, shortlist=1000))


def indexed(location, bundle, folder):
    with Library(location, bundle, "cpu", create=True) as library:
        assert not library.index(folder).faults
    return answers(location)


def write_or_stop(store, write, allowed, *arguments):
    if next(allowed, None) is None:
        raise Killed
    return write(store, *arguments)


def each_kill(monkeypatch, work):
    """Stops `work` before each of its writes in turn, and yields after each, until it gets through."""
    monkeypatch.setattr(encoding, "COMMIT_S", -1)
    for step in range(100):
        writes = iter(range(step))
        with monkeypatch.context() as patched:
            for name in ("ensure_table", "add", "write_videos", "tidy"):
                patched.setattr(Store, name, partialmethod(write_or_stop, getattr(Store, name), writes))
            try:
                work()
                return
            except Killed:
                pass
        yield


def in_half(folder):
    """Features that a library stores exactly."""
    for path in folder.glob("*.npy"):
        np.save(path, np.load(path).astype(np.float16))
    return folder


def test_switching_opens_no_file_and_a_kill_leaves_one_model_or_the_other(bundles, data, monkeypatch):
    folder = in_half(write_sample(Path("features"), data, ["sample0", "sample1"]))
    old, new = (indexed(preset, bundles(preset), folder) for preset in ("fast", "paper"))
    folder.rename("away")
    with Library("fast", backend="cpu") as before:
        kills = each_kill(monkeypatch, lambda: Library("fast", bundles("paper"), "cpu", switch=True).close())
        seen = [answers("fast") for _ in kills]
        with Library("fast", backend="cpu") as after:
            assert before.search("a door") == after.search("a door")
    assert old != new and old in seen and all(each in (old, new) for each in seen) and answers("fast") == new


def test_the_command_switches_and_a_video_that_was_away_follows(bundles, zero_shot, data, tbsg):
    folder = in_half(write_sample(Path("features"), data, ["sample0", "sample1"]))
    _, expected = (indexed(preset, bundles(preset), folder) for preset in ("fast", "paper"))
    Path("features/sample1.npy").rename("away.npy")
    indexed("fast", bundles("fast"), folder)
    assert "tbsg switch" in tbsg("index", bundles("paper"), folder, "--library=fast")[2]
    status, _, err = tbsg("switch", "fast", "zero-shot")
    assert status == 1 and "are expected" in err
    assert tbsg("switch", "fast", bundles("paper"))[0] == 0 and len(list(Path("fast").glob("encoded-*"))) == 1
    Path("away.npy").rename("features/sample1.npy")
    assert indexed("fast", bundles("paper"), folder) == expected


def test_rows_come_back_with_their_time_and_cuts(zero_shot):
    rng = np.random.default_rng(0)
    with Library("library", "zero-shot", "cpu", create=True) as library:
        spec = library.retriever.spec.rows
        rows = rng.standard_normal((150, spec.width)).astype(np.float16)
        file = FeatureFile(Path(), rows, TimeBase(step_s=1), 149.5, cuts_s=(3.25, 70.0), encoder=spec.encoder)
        write_features(Path("features/a.npz"), file, {})
        np.save("features/huge.npy", huge := rows[:3] * np.float32(1e6))
        library.index("features")
        first, second = map(library.features, library.videos)
        assert replace(first, rows=None, path=Path()) == replace(file, rows=None)
        np.testing.assert_array_equal(second.rows, huge)
        catalogue = library.catalogue()
        spans = [(0, 150), (63, 65), (64, 128), (149, 150)]
        found = catalogue.archive.rows([(catalogue.footage(0), *span) for span in spans])
    for span, each in zip(spans, found, strict=True):
        np.testing.assert_array_equal(each, rows[slice(*span)])


def test_a_tensor_named_units_is_rebuilt_from_the_stored_ones(zero_shot):
    with Library("library", "zero-shot", "cpu", create=True) as library:
        rows = np.random.default_rng(0).standard_normal((300, library.retriever.spec.rows.width)).astype(np.float16)
        Path("features").mkdir()
        np.save("features/a.npy", rows)
        library.index("features")
        catalogue = library.catalogue()
        for window, tensors in zip(catalogue.windows, catalogue.tensors(range(len(catalogue.ids))), strict=True):
            own = rows[window.first : window.last].astype(float)
            np.testing.assert_allclose(tensors["units"][: len(own)] * np.hypot.reduce(own, 1)[:, None], own, atol=1e-5)


def test_a_bare_zero_shot_is_for_the_encoder_of_the_features_or_the_library(zero_shot, zero_shot_clip, tbsg):
    def backbone(location):
        with Library(location, backend="cpu") as library:
            return library.retriever.spec.rows.backbone, len(library.videos)

    for folder in ("features", "videos"):
        Path(folder).mkdir()
    np.save("features/a.npy", np.eye(9, 512))
    write_scenes(Path("videos/b.mp4"), 2)
    indexed("python", "zero-shot", "features")
    for folder, location, *options in (
        ("features", "clip"),
        ("videos", "clip"),
        ("videos", "default"),
        ("videos", "named", "--backbone=clip"),
    ):
        assert tbsg("index", "zero-shot", folder, "--library", location, *options)[0] == 0
    found = list(map(backbone, ("python", "clip", "default", "named")))
    assert found == [("clip", 1), ("clip", 2), ("siglip2", 1), ("clip", 1)]
    for arguments in (("search", "clip", "a door"), ("index", "zero-shot", "videos", "--library=clip")):
        assert tbsg(*arguments, "--backbone=siglip2")[0] == 1 and backbone("clip") == ("clip", 2)


def refuse_writes(monkeypatch):
    def refuse(*_, **__):
        raise PermissionError(13, "Permission denied")

    monkeypatch.setattr("filelock.FileLock.acquire", refuse)


def snapshot():
    return {path: path.read_bytes() for path in Path("library").rglob("*") if path.is_file()}


@pytest.mark.parametrize("read_only", [False, True])
def test_a_library_follows_the_built_in_model(zero_shot, monkeypatch, read_only):
    Path("videos").mkdir()
    with Library("library", "zero-shot", "cpu", create=True) as library:
        rows = np.random.default_rng(0).standard_normal((20, library.retriever.spec.rows.width))
    np.save("videos/a.npy", rows.astype(np.float16))
    expected, tables = indexed("library", "zero-shot", "videos"), set(Path("library").iterdir())
    shutil.rmtree("videos")
    monkeypatch.setattr(records, "built_in", type("Later", (), {"VERSION": built_in.VERSION + 1}))
    if read_only:
        refuse_writes(monkeypatch)
    assert answers("library") == expected
    assert len(set(Path("library").iterdir()) ^ tables) == (0 if read_only else 2)


@pytest.fixture
def released_zero_shot(zero_shot_clip):
    """Its rows, and the answers of a new library of them."""
    shutil.copytree(FIXTURES / "zero-shot-1/library", "library")
    Path("features").mkdir()
    with np.load(FIXTURES / "zero-shot-1/rows.npz") as stored:
        unit = {name: rows / np.maximum(np.hypot.reduce(rows, 1), 1e-9)[:, None] for name, rows in stored.items()}
    for name, rows in unit.items():
        np.save(f"features/{name}.npy", rows.astype(np.float16))
    return unit, indexed("new", "zero-shot", "features")


def check_migrated(rows, expected):
    with Library("library", backend="cpu") as library:
        assert library.retriever.spec.rows.backbone == "clip"
        assert {Path(video).stem for video in library.videos} == set(rows)
        for video in library.videos:
            np.testing.assert_allclose(library.features(video).rows, rows[Path(video).stem], atol=5e-4)
        assert str(Path("library/uploads/0123456789abcdef/still.npy").resolve()) in library.videos
    found, wanted = (max(hits, key=lambda hit: hit.score) for hits in (answers("library"), expected))
    assert Path(found.video).name == Path(wanted.video).name and found[1:] == pytest.approx(wanted[1:], abs=0.01)


def test_a_released_zero_shot_library_gets_its_rows_back_whenever_it_is_killed(released_zero_shot, monkeypatch, tbsg):
    Path("library/videos.lance/data").mkdir(parents=True)  # as a kill inside the last write leaves it
    assert len(list(each_kill(monkeypatch, lambda: Library("library", backend="cpu").close()))) > 5
    check_migrated(*released_zero_shot)
    assert tbsg("index", "zero-shot", "features", "--library=library")[0] == 0
    assert not Path("library/windows.lance").exists()


def test_a_released_library_that_is_read_only_answers_and_is_unchanged(released_zero_shot, monkeypatch):
    before = snapshot()
    refuse_writes(monkeypatch)
    check_migrated(*released_zero_shot)
    with Library("library", backend="cpu") as library, pytest.raises(TbsgError, match="cannot be written"):
        library.index("features")
    assert snapshot() == before


def test_a_released_trained_library_gains_rows_when_its_files_are_indexed(bundles, tbsg):
    shutil.copytree(FIXTURES / "version-1", ".", dirs_exist_ok=True)
    for _ in ("before it is migrated", "and after"):
        status, _, err = tbsg("switch", "library", bundles("fast"))
        assert status == 1 and "kept no rows" in err
        before = answers("library")
    assert [hit[1:] for hit in indexed("library", "bundle", "features")] == [hit[1:] for hit in before]
    assert tbsg("switch", "library", bundles("fast"))[:1] == (0,) and answers("library")


@given(st.integers(1, 12), st.sampled_from([0, 1e-4, 0.1, 10]), st.integers(0, 2**32 - 1))
def test_rows_are_solved_whatever_their_background(count, motion, seed):
    rng = np.random.default_rng(seed)

    def unit(values):
        return values / np.linalg.norm(values, axis=1, keepdims=True)

    rows = unit(rng.standard_normal(16) + motion * rng.standard_normal((count, 16)))
    background = rng.dirichlet(np.ones(count), count) @ rows
    keys, change = unit(rows - 0.6 * background).astype(np.float32), (rows - background).astype(np.float32)
    np.testing.assert_allclose(solve_rows(keys, change), rows, atol=1e-5)
