"""Watching a folder. The tests say what time it is, so none waits for a file to come to rest."""

import os
import shutil
from pathlib import Path
from threading import Event
from types import SimpleNamespace

import pytest

from tbsg import Library
from tbsg_runtime.io import arrivals, notices
from tbsg_runtime.io.video.ending import has_its_end
from tbsg_runtime.library import watching
from tests.videos import write_numbered, write_scenes

ADDED = "1 added, 0 changed, 0 removed, 0 unchanged, 0 failed"


@pytest.fixture(scope="module")
def contents(tmp_path_factory):
    return write_scenes(tmp_path_factory.mktemp("source") / "whole.mkv", 4).read_bytes()


@pytest.fixture
def watched(zero_shot, tmp_path):
    """The library is inside the folder, which is polled."""
    (folder := tmp_path / "videos").mkdir()
    with Library(folder / "library", "zero-shot", "cpu", create=True) as library:
        watch = watching.Watch(lambda ready: library.index(folder, is_ready=ready), [folder], library.store.folder)
        now = SimpleNamespace(s=0)

        def after(seconds):
            """The updates that so much time brings."""
            times_s, now.s = range(now.s + 2, now.s + seconds + 1, 2), now.s + seconds
            return [str(each) for at_s in times_s if (each := watch.tick(None, at_s))]

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(watching, "IDLE", 0)
            yield SimpleNamespace(folder=folder, library=library, after=after)


@pytest.mark.parametrize("way", ["kept open", "appended", "preallocated", "renamed"])
def test_a_copy_that_pauses_is_indexed_once_and_whole(watched, contents, way):
    path, half = watched.folder / "new.mkv", len(contents) // 2
    written = path.with_suffix(".mkv.part") if way == "renamed" else path
    written.write_bytes(contents[:half] + bytes(len(contents) - half) * (way == "preallocated"))
    assert watched.after(20) == []
    with written.open("r+b", buffering=0) as file:
        file.seek(half)
        file.write(contents[half:])
        if way == "kept open":  # It looks whole by now.
            assert watched.after(10) == []
    os.utime(written.rename(path), (1, 1))  # The file system's clock may not have moved since the first half.
    assert watched.after(8) == [ADDED]
    assert watched.after(70) == [] and watched.library.features(path).duration_s == pytest.approx(4, abs=0.3)


def test_a_file_that_grows_keeps_no_other_waiting_and_a_broken_one_is_reported_once(watched, contents):
    (watched.folder / "broken.mp4").write_bytes(b"no video")
    assert watched.after(70) == ["0 added, 0 changed, 0 removed, 0 unchanged, 1 failed"]
    (watched.folder / "whole.mkv").write_bytes(contents)
    updates = []
    for size in range(1, 6):
        (watched.folder / "growing.mkv").write_bytes(contents + b"1" * size)
        updates += watched.after(2)
    assert updates == [ADDED] and watched.library.videos == [str(watched.folder / "whole.mkv")]


def test_subtitles_renames_and_a_disk_that_comes_back(watched, contents, tmp_path, monkeypatch):
    folder, library, after = watched.folder / "disk", watched.library, watched.after
    folder.mkdir()
    for path in (folder / "a.mkv", watched.folder / "other.mkv"):
        path.write_bytes(contents)
    assert after(8)[0].startswith("2 added")
    monkeypatch.setattr(library.retriever, "read", None)  # Nothing is encoded from here on.
    (folder / "a.mkv").rename(folder / "b.mkv")
    assert after(8) == ["0 added, 0 changed, 0 removed, 1 unchanged, 0 failed, 1 renamed"]
    (folder / "b.srt").write_text("1\n00:00:01,000 --> 00:00:02,000\nmind the gap\n")
    assert after(8)[0].startswith("0 added, 1 changed") and library.search('"mind the gap"')
    folder.rename(tmp_path / "away")
    assert after(8)[0].startswith("0 added, 0 changed, 1 removed")
    (tmp_path / "away").rename(folder)
    assert after(8)[0].startswith("1 added")


def test_the_system_tells_of_files_and_the_watch_outlasts_its_folder(zero_shot, contents, tmp_path, monkeypatch):
    for module, name in [(arrivals, "QUIET_S"), (watching, "POLL_S")]:
        monkeypatch.setattr(module, name, 0)
    monkeypatch.setattr(notices, "TICK_S", 0.02)
    (folder := tmp_path / "videos").mkdir()
    (folder / "first.mkv").write_bytes(contents)
    with Library(tmp_path / "library", "zero-shot", "cpu", create=True) as library:
        outcomes = library.watch(folder, stop=(stop := Event()))
        assert str(next(outcomes)) == ADDED
        (folder / "second.mkv").write_bytes(contents)
        assert next(outcomes).counts["added"] == 1
        shutil.copytree(folder.rename(tmp_path / "away"), folder)
        (folder / "third.mkv").write_bytes(contents)
        assert next(outcomes).counts["added"] == 1 and len(library.videos) == 3
        stop.set()
        assert list(outcomes) == []


def test_a_folder_that_is_away_loses_nothing(tmp_path):
    (folder := tmp_path / "videos").mkdir()
    watch = watching.Watch(pytest.fail, [folder], None)
    folder.rmdir()
    assert [watch.tick(None, at_s) for at_s in range(0, 100, 10)] == [None] * 10


def test_the_command_ends_at_ctrl_c_and_never_purges(zero_shot, contents, tbsg, tmp_path, monkeypatch):
    def two_ticks(*_):
        yield from (None, None)
        raise KeyboardInterrupt

    monkeypatch.setattr(arrivals, "QUIET_S", 0)
    monkeypatch.setattr(watching, "ticks", two_ticks)
    (tmp_path / "a.mkv").write_bytes(contents)
    command = ("index", "zero-shot", ".", "--library", "library", "--watch")
    assert tbsg(*command)[:2] == (0, f"{ADDED}\n")
    status, _, err = tbsg(*command, "--purge")
    assert status == 1 and "--watch" in err


@pytest.mark.parametrize("name", ["a.mp4", "a.mkv", "a.avi", "a.ts"])
def test_a_video_that_lacks_its_end_is_told_from_a_whole_one(name, tmp_path):
    whole = (path := write_numbered(tmp_path / name, range(30))).read_bytes()
    assert has_its_end(path)
    for kept in (0, 100, len(whole) // 2 + 1, len(whole) - 300):
        path.write_bytes(whole[:kept])
        assert not has_its_end(path) or (name == "a.ts" and not all(kept % size for size in (188, 192, 204)))


@pytest.mark.parametrize(
    ("folder", "expected"), [("/home/me", False), ("/nas/films", True), ("/nas/stick/x", False), ("/media", True)]
)
def test_network_disks_are_polled(folder, expected, monkeypatch):
    kinds = {"/": "ext4", "/nas": "nfs4", "/nas/stick": "fuseblk", "/media/far": "fuse.sshfs"}
    disks = [SimpleNamespace(mountpoint=place, fstype=kind, opts="rw") for place, kind in kinds.items()]
    monkeypatch.setattr(notices.psutil, "disk_partitions", lambda all: disks)
    assert notices.is_shared(Path(folder)) == expected
