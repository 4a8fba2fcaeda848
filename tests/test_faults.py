"""Kills and full disks: what was there before still opens, and a rerun completes and leaves nothing behind."""

import random
import shutil
import signal
from pathlib import Path

import pytest

from tbsg import SceneGraph
from tbsg.training.run import Run
from tbsg_runtime.bundles.bundle import Bundle
from tbsg_runtime.io.features import read_features
from tbsg_runtime.io.storage import atomic_file, atomic_folder, remove_leftovers
from tbsg_runtime.io.video.cut import cut
from tbsg_runtime.io.video.frames import Frames
from tests import children, helpers
from tests.children import command, in_child
from tests.helpers import as_options, write_data
from tests.videos import write_scenes

KILLED = -signal.SIGKILL


@pytest.fixture(autouse=True)
def empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder):
    return {path.relative_to(folder): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def hidden():
    return sorted(Path().rglob(".*"))


def finish(*arguments):
    ended = in_child(command, *arguments)
    assert ended.status == 0 and not hidden(), ended.output
    return ended


def kill(step, *arguments):
    assert in_child(command, *arguments, kill_at_step=step).status == KILLED


def fill_disk(file_bytes, *arguments):
    ended = in_child(command, *arguments, file_bytes=file_bytes)
    errors = [line for line in ended.output.splitlines() if line.startswith("error: ")]
    assert ended.status == 1 and len(errors) == 1 and "Traceback" not in ended.output, ended.output
    assert "out" in errors[0] and "Free some space" in errors[0] and not hidden()


def moments(steps, count):
    """One seeded step from each of `count` equal parts of a command."""
    rng = random.Random(0)
    return [rng.randrange(steps * part // count, steps * (part + 1) // count) for part in range(count)]


def put_back(saved):
    shutil.rmtree("out")
    shutil.copytree(saved, "out")


def test_a_folder_is_old_or_new_after_a_kill_at_any_step_and_the_users_files_never_move():
    folder, theirs = Path("out"), {Path("notes"): b"mine", Path("kept/notes"): b"mine"}
    old, new = ["a", "kept/b", "gone/c"], ["a", "fresh/d"]

    def whole(text, names):
        return {Path("record"): " ".join(names).encode(), **dict.fromkeys(map(Path, names), text), **theirs}

    for step in range(100):
        children.write_listed(folder, "old", old)
        for path, data in theirs.items():
            (folder / path).write_bytes(data)
        ended = in_child(children.write_listed, folder, "new", new, kill_at_step=step)
        assert theirs.items() <= contents(folder).items()
        children.listing_kind().check_free(folder, overwrite=True)
        assert contents(folder) in (whole(b"old", old), whole(b"new", new))
        remove_leftovers(Path())
        assert not hidden()
        if ended.status != KILLED:
            break
    assert (ended.status, contents(folder)) == (0, whole(b"new", new)) and not (folder / "gone").exists()


@pytest.mark.parametrize(
    ("arguments", "theirs"),
    [(["train"], "run.json"), (["export", "--untrained=fast", "--no-tensorrt"], "manifest.json")],
)
def test_a_folder_is_not_ours_for_having_a_file_of_our_name(tbsg, arguments, theirs):
    Path("site").mkdir()
    Path("site", theirs).write_text('{"format_version": 1, "name": "my site"}')
    before = contents("site")
    status, _, err = tbsg(*arguments, "--out=site", "--overwrite")
    assert status == 1 and "never replaced" in err and contents("site") == before


def test_another_tools_predictions_are_not_replaced(tbsg, bundle):
    Path("theirs.jsonl").write_text('{"qid": 0, "pred_relevant_windows": [[0, 1, 1]]}\n')
    status, _, err = tbsg("eval", bundle, "--annotations=a.txt", "--features=.", "--predictions=theirs.jsonl")
    assert status == 1 and "not replaced" in err


def test_what_a_live_process_is_writing_is_not_removed():
    Path(".mine.partial").touch()
    with atomic_folder(Path("folder")) as folder, atomic_file(Path("file")) as file:
        (folder / "part").write_text("kept")
        file.write_text("kept")
        assert in_child(remove_leftovers, Path()).status == 0
    assert Path("folder/part").read_text() == Path("file").read_text() == "kept"
    assert hidden() == [Path(".mine.partial")]


def test_train(tmp_path):
    data = [*write_data(tmp_path / "data", 6), "--annotations=data/all.txt", "--backbone=i3d"]
    train = ["train", *data, *as_options("fast", "train.epochs=2", "train.checkpoint_s=0"), "--out=out"]
    steps, weights = finish(*train).steps, Path("out/model.safetensors")
    first = weights.read_bytes()
    for step in moments(steps, 2):
        shutil.rmtree("out")
        kill(step, *train)
        finish(*train, "--resume")
        assert weights.read_bytes() == first

    Path("out/tensorboard/notes").write_text("mine")
    shutil.copytree("out", "saved")
    train.append("--set=train.seed=1")
    steps = finish(*train, "--overwrite").steps
    second = weights.read_bytes()
    assert Path("out/tensorboard/notes").read_text() == "mine"
    assert second != first and not Path("out/replacement").exists()
    for step in moments(steps, 3)[1:]:
        put_back("saved")
        kill(step, *train, "--overwrite")
        assert Run.open(Path("out")).record.finished and weights.read_bytes() in (first, second)
        finish(*(["train", "--resume"] if Path("out/replacement").exists() else [*train, "--overwrite"]))
        assert weights.read_bytes() == second

    put_back("saved")
    fill_disk(Path("out/checkpoint.safetensors").stat().st_size - 1000, *train, "--overwrite")
    assert contents("saved").items() <= contents("out").items()
    assert "Continue it with --resume" in in_child(command, *train).output
    finish("train", "--resume")
    assert weights.read_bytes() == second


def test_export(runs, bundle):
    arguments = ["export", runs("fast").folder, "--no-tensorrt"]
    shutil.copytree(bundle, "out")
    replacing = [*arguments, "--out=out", "--overwrite"]
    for file_bytes in (20_000, (bundle / "onnx/text.fp32.onnx").stat().st_size // 2):
        fill_disk(file_bytes, *replacing)
    steps = finish(*arguments).steps
    put_back(bundle)
    for step in moments(steps, 3)[:2]:
        kill(step, *replacing)
    assert contents("out") == contents(bundle) and hidden()
    Path("out/onnx/notes").write_text("mine")
    finish(*replacing)
    assert Path("out/onnx/notes").read_text() == "mine" and not list(Path("out").rglob("*fp16*"))
    assert list(Bundle("out").manifest.tolerances) == ["fp32"]

    kill(steps // 2, *arguments)
    assert [path.name for path in Path("bundles").glob("[!.]*")] == ["fast-1"]
    assert finish(*arguments).output.endswith("fast-2\n")


def test_extract(tmp_path, monkeypatch):
    monkeypatch.setenv("TBSG_CACHE", str(tmp_path / "cache"))
    helpers.random_zero_shot("siglip2")
    extract = ["extract", *(write_scenes(Path(f"{name}.mp4"), 4) for name in "ab"), "--out=out"]

    def lengths():
        """Each video's rows. A graph, if there is one, must have been made from them."""
        rows = {name: len(read_features(Path(f"out/{name}.npz")).rows) for name in "ab"}
        assert all(len(SceneGraph.load(path).frame_times_s) == rows[path.stem] for path in Path("out").glob("?.safe*"))
        return list(rows.values())

    finish(*extract)
    shutil.copytree("out", "saved")
    extract.append("--step=0.5")
    fill_disk(3000, *extract)
    assert contents("out") == contents("saved")
    for step in moments(finish(*extract).steps, 3):
        put_back("saved")
        kill(step, *extract)
        assert set(lengths()) <= {4, 8}
        finish(*extract)
        assert lengths() == [8, 8] and len(contents("out")) == 4


def test_a_full_disk_under_a_cut_is_not_blamed_on_the_video():
    ended = in_child(cut, Frames(write_scenes(Path("a.mp4"))), 0, 12, Path("cut.mp4"), file_bytes=1000)
    assert ended.output.endswith("File too large: 'cut.mp4'\n") and [*Path().iterdir()] == [Path("a.mp4")]


@pytest.mark.parametrize("arguments", [("export", "loop"), ("serve-bench", "loop"), ("search", "loop", "a door")])
def test_a_folder_that_cannot_be_read_is_not_called_missing(tbsg, arguments):
    Path("loop").symlink_to("loop")
    status, _, err = tbsg(*arguments)
    assert status == 1 and "symbolic links" in err
