import json
import os
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

from tbsg import Library, Retriever, TbsgError
from tbsg_export.assemble import export
from tbsg_export.source import Source
from tbsg_runtime.base import console
from tbsg_runtime.encoders import unfinished
from tbsg_runtime.encoders.image import ImageEncoder
from tbsg_runtime.library import encoding
from tests.helpers import write_sample
from tests.videos import write_scenes

SENTENCE = "a person opens the door."
ROOT = Path(__file__).parents[2]


@pytest.fixture
def folder(data, tmp_path):
    return write_sample(tmp_path / "features", data, list(data.videos)[:8])


@pytest.fixture
def encoded(monkeypatch):
    """The names of the files that are encoded."""
    names, encode = [], Retriever.encode

    def spy(self, features, *arguments, **options):
        names.extend([features.path.name] if hasattr(features, "path") else [])
        return encode(self, features, *arguments, **options)

    monkeypatch.setattr(Retriever, "encode", spy)
    return names


def everything(library):
    return library.search(SENTENCE, top_k=1000)


def afresh(bundle, folder, location):
    with Library(location, bundle, create=True) as library:
        library.index(folder)
        return everything(library)


@pytest.mark.parametrize("scheme", ["", "file://"])
def test_an_updated_library_equals_a_new_one(bundle, data, folder, tmp_path, encoded, scheme):
    with Library(f"{scheme}{tmp_path}/library", bundle, create=True) as library:
        assert everything(library) == []
        library.index(folder)
        encoded.clear()
        assert str(library.index(folder)) == "0 added, 0 changed, 0 removed, 8 unchanged, 0 failed"

        before = (folder / "sample0.npy").stat()
        np.save(folder / "sample0.npy", data.read_rows("sample0")[::-1])  # with the same size and date
        os.utime(folder / "sample0.npy", ns=(before.st_atime_ns, before.st_mtime_ns))
        (folder / "sample1.npy").unlink()
        (folder / "sample2.npy").touch()
        (folder / 'it\'s "é" <b>').mkdir()
        for suffix in (".npy", ".safetensors"):
            (folder / f"sample3{suffix}").rename(folder / f'it\'s "é" <b>/moved; --{suffix}')
        write_sample(folder, data, ["sample20"])
        assert str(library.index(folder)) == "1 added, 1 changed, 1 removed, 5 unchanged, 0 failed, 1 renamed"
        assert sorted(encoded) == ["sample0.npy", "sample20.npy"]
        assert everything(library) == afresh(bundle, folder, tmp_path / "new")
        assert library.videos == sorted(map(str, folder.rglob("*.npy")))


def test_a_video_that_shrinks_loses_its_later_windows(zero_shot, tmp_path):
    (folder := tmp_path / "features").mkdir()
    with Library(tmp_path / "library", "zero-shot", create=True) as library:
        for rows in (400, 30):
            np.save(folder / "a.npy", np.random.default_rng(rows).standard_normal((rows, 768)))
            library.index(folder)
            assert 0.8 * rows < max(hit.end for hit in everything(library)) <= rows


def test_folders_are_kept_apart_and_an_empty_one_removes_nothing(tbsg, bundle, data, folder, tmp_path):
    other = write_sample(tmp_path / "features-2", data, ["sample0", "sample21"])
    assert tbsg("index", bundle, folder, "--library", "library")[0] == 0
    assert tbsg("index", bundle, other, "--library", "library")[1].startswith("2 added, 0 changed, 0 removed")
    shutil.rmtree(folder)
    folder.mkdir()
    status, _, err = tbsg("index", bundle, folder, "--library", "library")
    assert status == 1 and "--forget" in err
    with Library("library") as library:
        assert len(library.videos) == 10
        assert "8 removed" in tbsg("index", bundle, folder, "--library", "library", "--forget")[1]
        assert library.videos == sorted(map(str, other.glob("*.npy")))


def test_a_bad_file_is_reported_and_stops_nothing(tbsg, bundle, folder):
    tbsg("index", bundle, folder, "--library", "library")
    (folder / "sample0.npy").write_bytes(b"broken")
    (folder / "sample1.safetensors").unlink()
    (folder / "._sample2.npy").write_bytes(b"left by macOS")
    np.save(folder / "sample3.npy", np.load(folder / "sample3.npy") * 2)
    (folder / "loop").symlink_to(folder)
    os.mkfifo(folder / "pipe.mp4")
    status, out, err = tbsg("index", bundle, folder, "--library", "library")
    assert (status, out) == (1, "0 added, 1 changed, 1 removed, 5 unchanged, 2 failed\n")
    assert "sample0.npy cannot be read" in err and "no sample1.safetensors" in err
    with Library("library") as library:  # The broken file's old moments are gone, and the other's still hold.
        assert [Path(video).stem for video in library.videos] == [f"sample{index}" for index in range(1, 8)]


def test_a_library_takes_any_export_of_its_model_and_no_other(tbsg, runs, bundles, folder, tmp_path):
    shutil.copytree(bundles("fast"), tmp_path / "project/bundle")
    tbsg("index", "project/bundle", folder, "--library", "project/library")
    (tmp_path / "project").rename(tmp_path / "moved")
    expected = tbsg("search", "moved/library", SENTENCE, "--json", "--precision", "fp32")[1]
    assert len(expected) > 500

    status, _, err = tbsg("index", bundles("paper"), folder, "--library", "moved/library")
    assert status == 1 and "another model" in err
    shutil.rmtree("moved/bundle")
    status, _, err = tbsg("search", "moved/library", SENTENCE)
    assert status == 1 and "--bundle" in err
    shutil.copytree(bundles("paper"), "moved/bundle")
    assert "another model" in tbsg("search", "moved/library", SENTENCE)[2]

    export(Source.from_run(runs("fast")), tmp_path / "again", tensorrt=False)
    assert tbsg("search", "moved/library", SENTENCE, "--json", "--bundle", "again")[1] == expected
    assert "8 unchanged" in tbsg("index", "again", folder, "--library", "moved/library")[1]
    assert tbsg("search", "moved/library", SENTENCE, "--json")[1] == expected


def test_an_open_library_that_is_replaced_says_so(bundles, folder, tmp_path):
    afresh(bundles("fast"), folder, location := tmp_path / "library")
    with Library(location) as library:
        everything(library)
        shutil.rmtree(location)
        afresh(bundles("paper"), folder, location)
        for use in (everything, lambda each: each.index(folder)):
            with pytest.raises(TbsgError, match="replaced by another"):
                use(library)


def test_a_folder_that_holds_other_things_does_not_become_a_library(tbsg, bundle, folder):
    before = sorted(folder.iterdir())
    status, _, err = tbsg("index", bundle, folder, "--library", folder)
    assert status == 1 and "folder of its own" in err and sorted(folder.iterdir()) == before


def test_videos_and_their_extracted_features_give_one_library(tbsg, zero_shot, bundle, tmp_path):
    (tmp_path / "videos/sub").mkdir(parents=True)
    paths = [write_scenes(tmp_path / "videos" / name, seed=len(name)) for name in ("a.mp4", "sub/b.webm")]
    assert tbsg("index", "zero-shot", "videos", "--library", "raw")[0] == 0
    tbsg("extract", "videos", "--out", "extracted")
    assert tbsg("index", "zero-shot", "extracted", "--videos", "videos", "--library", "fed")[0] == 0
    with Library("raw") as raw, Library("fed") as fed:
        assert raw.videos == list(map(str, paths)) and everything(raw) == everything(fed)
    status, _, err = tbsg("index", bundle, "videos", "--library", "synthetic")
    assert status == 1 and err.count("knows nothing of real videos") == 1


def test_videos_that_are_read_side_by_side_each_get_their_own_rows(zero_shot, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(console, "QUIET_S", 0)
    (folder := tmp_path / "videos").mkdir()
    paths = [write_scenes(folder / f"{seed}.mp4", seconds, seed) for seed, seconds in enumerate((14, 3, 5, 1))]
    shutil.copy(paths[0], folder / "0 copy.mp4")
    (folder / "broken.mp4").write_bytes(paths[0].read_bytes()[:500])
    read, rows = [], ImageEncoder.rows
    monkeypatch.setattr(ImageEncoder, "rows", lambda *given, tap: read.append(given[1]) or rows(*given))
    with Library(tmp_path / "library", "zero-shot", threads=4, create=True) as library, caplog.at_level("INFO", "tbsg"):
        assert str(library.index(folder)) == "5 added, 0 changed, 0 removed, 0 unchanged, 1 failed"
        assert len(read) == 5 and any("Reading 6 videos" in line and " left" in line for line in caplog.messages)
        with Retriever("zero-shot", threads=1) as alone:
            for path in paths:
                np.testing.assert_array_equal(library.features(path).rows, alone.read(path).rows)


def test_a_video_that_was_interrupted_goes_on_from_there(zero_shot, tmp_path, monkeypatch):
    monkeypatch.setattr(unfinished, "KEEP_EVERY_S", 0)
    (folder := tmp_path / "videos").mkdir()
    path, embed, seen = write_scenes(folder / "long.mp4", 60), ImageEncoder._embed, []

    def counting(self, squares):
        if len(seen) >= most:
            raise KeyboardInterrupt
        seen.extend(squares)
        return embed(self, squares)

    with Library(tmp_path / "library", "zero-shot", threads=1, create=True) as library:
        expected, most = library.retriever.read(path), 20
        monkeypatch.setattr(ImageEncoder, "_embed", counting)
        with pytest.raises(KeyboardInterrupt):
            library.index(folder)
        assert not library.videos
        seen, most = [], 30
        library.index(folder)
        found = library.features(path)
    assert len(seen) < 15 and found.cuts_s == expected.cuts_s and len(found.cuts_s) > 25
    np.testing.assert_allclose(found.rows, expected.rows, atol=0.02)
    assert not list(Path(os.environ["TBSG_CACHE"]).glob("unfinished/*"))


def test_serve_bench_breaks_a_video_down(tbsg, zero_shot, tmp_path):
    path = write_scenes(tmp_path / "a.mp4")
    status, out, _ = tbsg("serve-bench", "zero-shot", "--video", path, "--runs", 2, "--json")
    stages_s = (result := json.loads(out))["stages_s"]
    assert status == 0 and (result["video"]["rows"], result["video"]["pictures"]) == (12, 6)
    assert list(stages_s) == ["rows", "decoding", "image_encoder", "video_graph", "query"]
    in_turn_s = stages_s["rows"] + stages_s["video_graph"] + stages_s["query"]
    assert result["times_real_time"] == pytest.approx(12 / in_turn_s, rel=0.01)
    assert "faster than real time" in tbsg("serve-bench", "zero-shot", "--video", path, "--runs", 1)[1]
    status, _, err = tbsg("serve-bench", "zero-shot", "--video", path, "--sweep")
    assert status == 1 and "--video takes only" in err


def test_durations_keep_moments_inside(tbsg, zero_shot, tmp_path):
    (tmp_path / "features").mkdir()
    np.save(tmp_path / "features/00607.npy", np.random.default_rng(0).standard_normal((20, 768)))
    for length, status in ((18.6, 0), (60, 1)):
        Path("lengths.csv").write_text(f"id,length\n00607,{length}\n")
        assert tbsg("index", "zero-shot", "features", "--library", "L", "--durations", "lengths.csv")[0] == status
        with Library("L") as library:
            assert (
                max(library.retriever.find(library.encoded(library.videos[0]), "a", 1000), key=lambda m: m.end).end
                == 18.6
            )


def test_searching_while_indexing(bundle, data, tmp_path, monkeypatch):
    monkeypatch.setattr(encoding, "COMMIT_S", 0)
    final = afresh(bundle, write_sample(tmp_path / "features", data), tmp_path / "new")
    shutil.rmtree(tmp_path / "features")
    with Library(tmp_path / "library", bundle, create=True) as writer, Library(tmp_path / "library") as reader:

        def write():
            for count in range(3, 31, 3):  # Each round ends by deleting the versions that the reader may be in.
                writer.index(write_sample(tmp_path / "features", data, list(data.videos)[count - 3 : count]))

        with ThreadPoolExecutor(1) as pool:
            writing, sizes = pool.submit(write), []
            while not writing.done():
                hits = everything(reader)
                assert hits == [hit for hit in final if hit.video in {each.video for each in hits}]
                sizes.append(len(hits))
            writing.result()
        assert sizes == sorted(sizes) and len(set(sizes)) > 2 and everything(reader) == final


def test_an_open_library_shortlists_as_a_new_one_after_each_change(bundle, data, folder, tmp_path, monkeypatch):
    monkeypatch.setattr("tbsg_runtime.library.catalogue.FEATURE_ROWS_PER_BLOCK", 200)
    monkeypatch.setattr("tbsg_runtime.library.store.Store.tidy", lambda _: None)  # as in the middle of a long run
    changes = [
        lambda: None,
        lambda: write_sample(folder, data, list(data.videos)[8:20]),
        (folder / "sample2.npy").unlink,
        lambda: np.save(folder / "sample3.npy", data.read_rows("sample3")[::-1]),
    ]
    with Library(tmp_path / "library", bundle, create=True) as library:
        for change in changes:
            change()
            library.index(folder)
            with Library(tmp_path / "library") as new:
                assert all(
                    library.search(SENTENCE, shortlist=n) == new.search(SENTENCE, shortlist=n) for n in (1, 3, 7)
                )


def test_a_reader_whose_version_is_deleted_moves_to_the_new_one(bundle, data, folder, tmp_path, monkeypatch):
    location = tmp_path / "library"
    with Library(location, bundle, create=True) as writer, Library(location) as reader:
        writer.index(folder)
        embed = reader.retriever.embed

        def meanwhile(sentences):
            if len(writer.videos) == 8:
                writer.index(write_sample(folder, data, ["sample20"]))
            return embed(sentences)

        monkeypatch.setattr(reader.retriever, "embed", meanwhile)
        assert everything(reader) == everything(writer)


def index_in_a_process(bundle, folder, location, before=""):
    code = f"from tbsg_runtime.library import encoding; encoding.COMMIT_S = 0; {before}\nimport tbsg.__main__"
    command = [sys.executable, "-c", code, "index", bundle, folder, "--library", location, "--backend", "cpu"]
    return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_a_kill_keeps_every_finished_video(bundle, data, tmp_path):
    folder, location, rng = write_sample(tmp_path / "features", data), tmp_path / "library", np.random.default_rng(0)
    with Library(tmp_path / "new", bundle, "cpu", create=True) as library:
        library.index(folder)
        final = everything(library)
    with Library(location, bundle, "cpu", create=True) as watcher:
        for finished in (2, 12, 29):
            process = index_in_a_process(bundle, folder, location)
            while len(seen := watcher.videos) < finished and process.poll() is None:
                time.sleep(0.002)
            time.sleep(rng.uniform(0, 0.03))
            process.kill()
            process.communicate()
            with Library(location, backend="cpu") as library:
                assert len(seen) >= finished and set(seen) <= set(videos := library.videos)
                assert everything(library) == [hit for hit in final if hit.video in videos]
        assert not watcher.index(folder).faults and everything(watcher) == final


def test_a_full_disk_loses_nothing(bundle, data, folder, tmp_path):
    before = afresh(bundle, folder, location := tmp_path / "library")
    write_sample(folder, data)
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (9000, 9000))"
    process = index_in_a_process(bundle, folder, location, limit)
    err = process.communicate()[1]
    assert process.returncode == 1 and "could not be written" in err and "Traceback" not in err
    with Library(location) as library:
        assert everything(library) == before
        assert str(library.index(folder)) == "22 added, 0 changed, 0 removed, 8 unchanged, 0 failed"


def test_a_damaged_library_is_an_error(bundle, folder, tmp_path):
    afresh(bundle, folder, tmp_path / "library")
    for file in (tmp_path / "library").rglob("data/*.lance"):
        file.write_bytes(file.read_bytes()[:1000])
    with pytest.raises(TbsgError, match="could not be read"), Library(tmp_path / "library") as library:
        library.search(SENTENCE)
