import pytest

from tbsg import TbsgError
from tbsg_runtime.io.storage import atomic_file, atomic_folder, check_replaceable, reserved, write_bytes
from tests.children import write_listed


def test_a_failed_write_leaves_the_old_file_and_nothing_else(tmp_path):
    (tmp_path / "file").write_text("old")
    with pytest.raises(OSError, match="full"), atomic_file(tmp_path / "file") as scratch:
        scratch.write_text("half")
        raise OSError("the disk is full")
    assert [(path.name, path.read_text()) for path in tmp_path.iterdir()] == [("file", "old")]


def test_two_commands_at_once_get_different_folders(tmp_path):
    with reserved(None, tmp_path, "fast") as first, reserved(None, tmp_path, "fast") as second:
        write_bytes(second / "kept", b"")
    assert (first.name, [path.name for path in tmp_path.iterdir()]) == ("fast-1", ["fast-2"])


def test_a_folder_that_filled_up_meanwhile_is_not_replaced(tmp_path):
    with pytest.raises(TbsgError, match="meanwhile"), atomic_folder(tmp_path / "out"):
        (tmp_path / "out").mkdir()
        (tmp_path / "out/theirs").touch()
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "theirs"]


@pytest.mark.parametrize("theirs", ["b", "inner"])
def test_a_users_file_does_not_make_way_for_a_new_one_of_ours(tmp_path, theirs):
    write_listed(out := tmp_path / "out", "old", ["a"])
    (out / theirs).write_text("mine")
    with pytest.raises(TbsgError, match=f"{theirs} is not part of the old"):
        write_listed(out, "new", ["a", "b", "inner/c"])
    assert {path.name: path.read_text() for path in out.iterdir()} == {"record": "a", "a": "old", theirs: "mine"}


def test_a_record_cannot_have_files_deleted_outside_its_folder(tmp_path):
    write_listed(out := tmp_path / "out", "old", ["a"])
    (tmp_path / "outside").touch()
    (out / "record").write_text(f"a ../outside {tmp_path}/outside")
    write_listed(out, "new", ["a"])
    assert (tmp_path / "outside").exists() and (out / "a").read_text() == "new"


def test_only_a_file_with_our_mark_is_replaceable(tmp_path):
    path, filler = tmp_path / "file", b"\n" * 200_000
    check_replaceable(path, "by tbsg", "a plot")
    for data in (b"", b"by tbsg" + filler, filler + b"by tbsg"):
        path.write_bytes(data)
        check_replaceable(path, "by tbsg", "a plot")
    path.write_bytes(b"by another")
    (tmp_path / "link").symlink_to("unplugged")
    for theirs in (path, tmp_path, tmp_path / "link"):
        with pytest.raises(TbsgError, match="not replaced"):
            check_replaceable(theirs, "by tbsg", "a plot")
