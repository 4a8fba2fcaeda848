import pytest

from tbsg import TbsgError
from tbsg_runtime.io.storage import atomic_file, atomic_folder, reserved, write_bytes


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
    with pytest.raises(TbsgError, match="meanwhile"), atomic_folder(tmp_path / "out", overwrite=False):
        (tmp_path / "out").mkdir()
        (tmp_path / "out/theirs").touch()
    assert [path.name for path in tmp_path.rglob("*")] == ["out", "theirs"]
